"""`transformers.Trainer` with sampling before each step and distillation as its loss."""

import math
import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset
from transformers import GenerationConfig

from gold import vllm
from gold.config import GOLDConfig
from gold.data.adapter import CollatorAdapter
from gold.data.batch import IGNORE_INDEX, PREFIXES, Batch, pad_prompts, unpad, unpad_prompts
from gold.data.collator import GOLDCollator
from gold.data.order import RepeatingSampler, RepeatingStream, UsableRows, without_filler
from gold.data.scan import place
from gold.loss.faults import row_faults
from gold.loss.result import Result
from gold.models import generation
from gold.models.backbone import unwrapped
from gold.models.precision.centring import PreciseHead
from gold.models.precision.check import check_rounding
from gold.models.precision.frozen import hold_frozen
from gold.models.sharding.setups import check_setup
from gold.models.sharding.teacher import place_teacher
from gold.options.fields import changed
from gold.rollout import answers as evaluation
from gold.rollout.completions import Source, draw_source, fill_completions
from gold.rollout.engine import Generations, Sampler
from gold.training import metrics
from gold.training.completion_log import log_completions
from gold.training.pair import COLLATOR_OPTIONS
from gold.training.preparation import prepare
from gold.training.run.durable import DurableTrainer
from gold.training.run.folder import check_free
from gold.training.run.record import make_record
from gold.training.run.workers import shield_workers


class GOLDTrainer(DurableTrainer):
    """Distils `teacher_model` into `model`. Each is a model, a hub name or a folder.

    Without `teacher_model`, the teacher is `args.teacher_model_name_or_path`, or else a frozen copy of
    the student. `processing_class` is the student's tokenizer, and `data_collator` a `GOLDCollator` or
    an ordinary transformers collator.
    `peft_config` trains an adapter. With `score_completions`, each evaluation also generates greedily,
    calls `score_completions(completions, rows)` and reports the dict of numbers that it returns.
    The other arguments are those of `transformers.Trainer`.
    """

    args: GOLDConfig
    model_wrapped: nn.Module

    def __init__(
        self,
        model: Any = None,
        teacher_model: Any = None,
        args: GOLDConfig | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        peft_config: Any = None,
        *,
        score_completions: evaluation.Scorer | None = None,
    ) -> None:
        args = GOLDConfig() if args is None else args
        _check_arguments(args, data_collator)
        if train_dataset is not None and args.process_index == 0:
            check_free(Path(args.output_dir))
        is_own = isinstance(data_collator, GOLDCollator)
        self._pair, self._data = prepare(
            args,
            model,
            teacher_model,
            train_dataset,
            eval_dataset,
            tokenizer=processing_class,
            peft_config=peft_config,
            own_collator=is_own,
        )
        training = None if train_dataset is None else self._data.survey(train_dataset, "train_dataset")
        run = make_record(self._pair, args, training.fingerprint if training else None)
        hold_frozen(self._pair.student, self._pair.teacher, args)
        place_teacher(self._pair.teacher, args)
        self._own_collator = data_collator if isinstance(data_collator, GOLDCollator) else self._pair.collator
        if data_collator is not None and not is_own:
            data_collator = CollatorAdapter(self._own_collator, data_collator)
        self.teacher_model = self._pair.teacher
        self.generation_config = self._pair.sampling["student"]
        for name in changed(args, ["wandb_entity", "wandb_project", "wandb_run_group"]):
            os.environ[name.upper()] = getattr(args, name)
        super().__init__(
            run,
            model=self._pair.student,
            args=args,
            data_collator=data_collator or self._own_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=self._pair.aligner.student.tokenizer,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        check_setup(self.accelerator, args)
        if args.n_gpu > 1:
            warnings.warn(
                "using one GPU: start with `accelerate launch` or `torchrun` to use all", stacklevel=2
            )
            args._n_gpu = 1
            self._train_batch_size = args.train_batch_size
        # The loss is already a share of the whole step, so Trainer must not divide it again.
        self.model_accepts_loss_kwargs = True
        self._engine = (
            vllm.start_engine(self.model, self.processing_class, args, self.accelerator)
            if args.use_vllm
            else None
        )
        self._score_completions = score_completions
        self._has_checked_rounding = False
        self._training_meter, self._evaluation_meter = metrics.Meter(args.device), metrics.Meter(args.device)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_deepspeed_enabled and self.deepspeed is not None and self.optimizer is None:
            raise ValueError(
                "DeepSpeed cannot train after evaluate(): use eval_on_start=True for a first score"
            )
        self._training_meter = metrics.Meter(self.args.device)
        if self._engine is not None:
            self._engine.forget_weights()
        is_wrapped = any(isinstance(part, DistributedDataParallel) for part in self.model_wrapped.modules())
        if self.args.world_size > 1 and not (is_wrapped or self.is_fsdp_enabled or self.is_deepspeed_enabled):
            # Evaluating first marks the model as prepared, and accelerate would then leave out DDP.
            self.model_wrapped = self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
            self.model._is_accelerate_prepared = False
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        rows, args = self.train_dataset, self.args
        if rows is None:
            raise ValueError("training needs a train_dataset")
        seed = args.seed if args.data_seed is None else args.data_seed
        if isinstance(rows, IterableDataset):
            rows = RepeatingStream(
                rows,
                args.num_generations,
                seed if args.shuffle_dataset else None,
                self._data.stream_inspector,
            )
        else:
            rows = UsableRows(rows, self._data.survey(rows, "train_dataset").usable)
        shuffled = args.shuffle_dataset or args.train_sampling_strategy == "random"
        return self._get_dataloader(
            dataset=rows,
            description="Training",
            batch_size=self._train_batch_size,
            sampler_fn=lambda rows: RepeatingSampler(
                len(rows), args.num_generations, seed if shuffled else None
            ),
            is_training=True,
        )

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        if not is_training:
            dataset = self._data.evaluation_rows(dataset)
        loader = super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        shield_workers(getattr(loader, "base_dataloader", loader))
        return loader

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """One optimizer step's batches with their completions, and its counts over all processes."""
        args, step = self.args, self.state.global_step
        if step >= self.state.max_steps > 0:
            # Resumed from its last checkpoint, Trainer would take one more step before it noticed.
            self.control.should_training_stop = True
            return [], None
        self._training_meter.start()
        # A loader draws from the global generator, at moments that a resumed run cannot repeat.
        with generation.seeded(args.device, args.seed, step):
            batches = list(islice(epoch_iterator, num_batches))
        if not batches:
            return [], None
        try:
            source = draw_source(args, step, self.state.max_steps)
            batches = self._complete(batches, source, step, args.process_index)
        except FloatingPointError as error:
            rows = [
                number
                for batch in batches
                if "row_number" in batch
                for number in batch["row_number"].tolist()
            ]
            raise FloatingPointError(
                f"at step {step + 1}, on rows {rows} of train_dataset, {error}"
            ) from None
        if self._last_batch_has_filler():
            total_rows = (
                len(self._data.survey(self.train_dataset, "train_dataset").usable) * args.num_generations
            )
            batches[-1] = without_filler(
                batches[-1], total_rows, self._train_batch_size, args.process_index, args.world_size
            )
        if args.log_completions and (step + 1) % args.log_completions_steps == 0:
            log_completions(
                batches, step + 1, self._pair.aligner.student, args, self.callback_handler.callbacks
            )
        counts = torch.stack([self._pair.loss.count(batch) for batch in batches]).sum(dim=0)
        return batches, self.accelerator.reduce(counts.to(device), reduction="sum")

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        """The batch's share of the step's loss. `num_items_in_batch` holds the step's two counts."""
        result = self._score(model, inputs, num_items_in_batch)
        loss = result.loss
        if num_items_in_batch is not None:
            self._training_meter.add(metrics.row_sums(result, inputs, self._pair.aligner))
            self._watch(result, inputs, self.train_dataset)
            # DDP averages the processes' gradients, and these shares must add up.
            loss = loss * self.accelerator.num_processes
        return (loss, {"loss": loss}) if return_outputs else loss

    def _score(self, model: nn.Module, batch: Batch, counts: Tensor | None) -> Result:
        with self.accelerator.autocast():
            if not self._has_checked_rounding:
                self._has_checked_rounding = True
                for role, reader in (("student", unwrapped(model)), ("teacher", self.teacher_model)):
                    keys = (f"{PREFIXES[role]}{name}" for name in ("input_ids", "attention_mask"))
                    check_rounding(reader, role, *(batch[key] for key in keys))
            return self._pair.loss._score_models(model, self.teacher_model, batch, counts)

    def _watch(self, result: Result, batch: Batch, train_dataset: Any = None) -> None:
        def describe(row: int) -> str:
            text = self._pair.aligner.student.core.decode(unpad_prompts(batch, "")[row])
            where = "a row"
            if train_dataset is not None and "row_number" in batch:
                where = place(train_dataset, "train_dataset", int(batch["row_number"][row]))
            return f"{where}, whose prompt ends {text[-60:]!r}"

        self._guard.watch(row_faults(result, bool(self.args.uld_crossentropy_weight)), describe)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            meter, self._training_meter = self._training_meter, metrics.Meter(self.args.device)
            meter.stop()
            totals = self.accelerator.reduce(meter.totals, reduction="sum")
            logs = {**logs, **metrics.summarise(totals, self._pair.loss, meter.seconds), "loss": logs["loss"]}
        if math.inf in (logs.get("cross_entropy"), logs.get("eval_cross_entropy")):
            warnings.warn(
                "the student's logits hold -inf for a token of the text, so its cross_entropy is infinite",
                stacklevel=2,
            )
        super().log(logs, start_time)

    def generate_on_policy_outputs(
        self, model: Any, inputs: Batch, generation_config: GenerationConfig, pad_token_id: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor, list[str], list[str]]:
        """Samples from `inputs["prompts"]`, which are padded on the left.

        Returns `input_ids`, `attention_mask` and `labels` for the prompts with their completions, then
        the prompts and the completions as text. Training calls this once for each on-policy step.
        """
        with self.accelerator.autocast():
            ids, mask, labels = generation.generate(
                self.accelerator.unwrap_model(model), inputs, generation_config
            )
        if pad_token_id is not None:
            ids = ids.masked_fill(mask == 0, pad_token_id)
        sampled = labels != IGNORE_INDEX
        prompts, completions = (
            [self.processing_class.decode(row) for row in unpad(ids, part)]
            for part in (mask.bool() & ~sampled, sampled)
        )
        return ids, mask, labels, prompts, completions

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._training_meter.stop()
        self._evaluation_meter = meter = metrics.Meter(self.args.device)
        meter.start()
        # Loading draws from the global generator, and evaluating must not change what is trained.
        with generation.seeded(self.args.device, self.args.seed):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        meter.stop()
        self._guard.check_losses("during evaluation")
        if not output.num_samples:
            raise ValueError("the evaluation set has no rows")
        results = metrics.summarise(meter.totals, self._pair.loss, meter.seconds)
        if self._score_completions is not None:
            results |= self._score_answers(self._score_completions, dataloader.dataset)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in results.items()})
        return output

    @torch.no_grad()
    def prediction_step(
        self,
        model: nn.Module,
        inputs: Batch,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        prompts_key = zlib.crc32(inputs["prompts"].cpu().numpy().tobytes())
        (batch,) = self._complete([self._prepare_inputs(inputs)], "data", prompts_key)
        result = self._score(model, batch, None)
        self._watch(result, batch)
        self._evaluation_meter.add(
            self.accelerator.gather_for_metrics(metrics.row_sums(result, batch, self._pair.aligner))
        )
        if prediction_loss_only:
            return result.loss, None, None
        with self.accelerator.autocast(), PreciseHead(self.model.get_output_embeddings()).applied():
            logits = model(
                input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False
            ).logits
        return result.loss, logits, batch["labels"]

    def _score_answers(self, scorer: evaluation.Scorer, dataset: Any) -> dict[str, float]:
        rows = list(dataset)
        process, processes = self.args.process_index, self.args.world_size
        # Equal shares, since every process must join each call to a sharded model.
        size = -(-len(rows) // processes)
        share = [rows[index % len(rows)] for index in range(size * process, size * (process + 1))]
        with self.accelerator.autocast():
            answers = evaluation.answer(
                self.model,
                share,
                self._own_collator,
                self.generation_config,
                self.args.eval_batch_size,
            )
        scores = scorer(gather_object(answers)[: len(rows)], rows)
        if not isinstance(scores, Mapping):
            raise TypeError(f"score_completions must return a dict of numbers, got {scores!r:.80}")
        return {name: float(value) for name, value in scores.items()}

    def _last_batch_has_filler(self) -> bool:
        accelerator = self.accelerator
        evens_out = accelerator.even_batches and not (
            accelerator.split_batches or self.args.dataloader_drop_last
        )
        is_sized = not isinstance(self.train_dataset, IterableDataset)
        return (
            self.args.world_size > 1
            and evens_out
            and is_sized
            and accelerator.gradient_state.end_of_dataloader
        )

    def _complete(self, batches: Sequence[Batch], source: Source, *seed_key: int) -> list[Batch]:
        def through_generate(labels_for: Callable[[Batch], Tensor]) -> Sampler:
            def sample(prompts: list[list[int]]) -> Generations:
                # A process with no prompt must still take part in gathering sharded weights.
                labels = labels_for(pad_prompts(prompts or [[0]], pad_id=0))[: len(prompts)]
                return Generations(unpad(labels, labels != IGNORE_INDEX))

            return sample

        def student(prompts: Batch) -> Tensor:
            return self.generate_on_policy_outputs(self.model, prompts, self.generation_config)[2]

        def teacher(prompts: Batch) -> Tensor:
            with self.accelerator.autocast():
                return generation.generate(self.teacher_model, prompts, self._pair.sampling["teacher"])[2]

        samplers = {"student": through_generate(student), "teacher": through_generate(teacher)}
        if self._engine is not None and torch.is_grad_enabled():
            samplers["student"] = partial(
                self._engine.sample,
                student=self.model,
                config=self.generation_config,
                step=self.state.global_step,
            )
        # The pair's own collator knows every stop token of the models, which a user's may not.
        overrides = type(self._own_collator).with_completions is not GOLDCollator.with_completions
        with generation.seeded(self.args.device, self.args.seed, *seed_key):
            return fill_completions(
                batches,
                source,
                self.args,
                self._own_collator if overrides else self._pair.collator,
                samplers,
                self._pair.context_lengths,
                self._on_any_process,
            )


def _check_arguments(args: Any, collator: Any) -> None:
    if not isinstance(args, GOLDConfig):
        raise TypeError(f"args must be a gold.GOLDConfig, got {type(args).__module__}.{type(args).__name__}")
    args.check()
    if collator is not None and not callable(collator):
        raise TypeError(f"data_collator must be callable with a list of rows, got {collator!r:.80}")
    if not isinstance(collator, GOLDCollator):
        return
    for name in changed(args, COLLATOR_OPTIONS):
        if getattr(args, name) != getattr(collator, name):
            raise ValueError(
                f"{name} is {getattr(args, name)!r} in args but {getattr(collator, name)!r} in data_collator"
            )
