"""Connects the hooks of `transformers.Trainer` to the loaders, the rollouts and the distiller."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gold.config import GOLDConfig
from gold.data.adapter import CollatorAdapter
from gold.data.batch import Batch
from gold.data.collator import GOLDCollator
from gold.loss.plan import EpisodeBatch
from gold.models.backbone import Backbones
from gold.models.precision.frozen import round_adapter_base
from gold.models.sharding.setups import asked_sharding, check_setup
from gold.models.speed import tuned
from gold.models.transfer import Mirror, to_device
from gold.options.fields import changed
from gold.rollout.answers import Scorer
from gold.rollout.rollout import draw_source
from gold.rollout.teacher_answers import TeacherAnswers
from gold.training import metrics, tally
from gold.training.completion_log import log_completions
from gold.training.defaults import deepspeed
from gold.training.defaults.memory import batch_for_same_step
from gold.training.defaults.schedule import is_clearly_better
from gold.training.distiller import Distiller, plan_batch
from gold.training.evaluation import EvaluatingTrainer
from gold.training.feed import Feed
from gold.training.loaders import equip
from gold.training.own_collator import is_trls_chat_collator, with_settings_of_trls_collator
from gold.training.preparation import Parts, Preparation
from gold.training.progress import ShowChoices
from gold.training.rewarding import with_advantages
from gold.training.run import record
from gold.training.run.folder import check_free
from gold.training.splitting import BatchSplitter
from gold.training.verdict import explain, has_moved
from gold.vllm.colocate import ColocatedEngine
from gold.vllm.server import ServerEngine


class GOLDTrainer(EvaluatingTrainer):
    """Distils `teacher_model` into `model`. Each is a model, a hub name or a folder.

    Several teachers are a mapping from the ids that the rows' `teacher_id` holds.

    Without `teacher_model`, the teacher is the one that `args` names or whose server it gives, or else the
    one whose scores `train_dataset` holds, or else a frozen copy of the student. A copy has something to
    teach only with a context of its own, rewards or cross-entropy. `processing_class` is the student's
    tokenizer, and `data_collator` a `GOLDCollator` or an ordinary transformers collator.
    `peft_config` trains an adapter. With `score_completions`, each evaluation also generates greedily,
    calls `score_completions(completions, rows)` and reports the dict of numbers that it returns.
    `reward_funcs` score the student's samples, and `tools` and the methods of what `environment_factory`
    makes can be called in them. All three are as in TRL.
    The other arguments are those of `transformers.Trainer`.

    `trainer.args` is a copy of `args`, in which gold has chosen the options that were left unset. Without an
    `eval_dataset`, it holds some of the training rows out.

    >>> args = GOLDConfig("runs/student", max_steps=1, save_strategy="no", disable_tqdm=True)
    >>> models = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
    >>> trainer = GOLDTrainer(*models, args, train_dataset=[{"question": "A colour?", "answer": "Teal."}])
    >>> trainer.args.learning_rate
    0.00011
    """

    model_wrapped: nn.Module
    eval_dataset: Any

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
        score_completions: Scorer | None = None,
        reward_funcs: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
    ) -> None:
        args = GOLDConfig() if args is None else args
        if not isinstance(args, GOLDConfig):
            raise TypeError(
                f"args must be a gold.GOLDConfig, got {type(args).__module__}.{type(args).__name__}"
            )
        if data_collator is not None and not callable(data_collator):
            raise TypeError(f"data_collator must be callable with a list of rows, got {data_collator!r:.80}")
        if train_dataset is not None and args.process_index == 0:
            check_free(Path(args.output_dir))
        if is_trls_chat_collator(data_collator):
            args, data_collator = with_settings_of_trls_collator(data_collator, args), None
        if type(data_collator) is GOLDCollator:
            # The run sets its lengths. A subclass is used as it is, since it may keep a state of its own.
            data_collator = copy.copy(data_collator)
        own = data_collator if isinstance(data_collator, GOLDCollator) else None
        self._preparation = Preparation(
            args,
            model,
            teacher_model,
            train_dataset,
            eval_dataset,
            tokenizer=processing_class,
            peft_config=peft_config,
            own_collator=own,
            optimizer=optimizers[0],
            reward_funcs=reward_funcs,
            tools=tools,
            environment_factory=environment_factory,
        )
        args, parts = self._preparation.args, self._preparation.parts()
        run = record.make_record(parts, args)
        round_adapter_base(parts.student, args)
        self._given_collator = data_collator
        self._use(parts, args)
        for name in changed(args, ["wandb_entity", "wandb_project", "wandb_run_group"]):
            os.environ[name.upper()] = getattr(args, name)
        super().__init__(
            run,
            self._aligner.student,
            {id: teacher for _, teacher, id in parts.pairings},
            model=parts.student,
            args=args,
            data_collator=self.data_collator,
            train_dataset=train_dataset,
            eval_dataset=parts.eval_dataset,
            processing_class=(tokenizer := self._aligner.student.tokenizer),
            compute_metrics=compute_metrics,
            callbacks=[ShowChoices(lambda: self._parts.choices), *(callbacks or ())],
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        check_setup(self.accelerator, args)
        if not asked_sharding(args):
            parts.roster.share_with(self.model)
        if args.n_gpu > 1:
            warnings.warn(
                "using one GPU: start with `accelerate launch` or `torchrun` to use all", stacklevel=2
            )
            args._n_gpu = 1
            self._train_batch_size = args.train_batch_size
        # The loss is already a share of the whole step, so Trainer must not divide it again.
        self.model_accepts_loss_kwargs = True
        engine = ServerEngine if args.vllm_mode == "server" else ColocatedEngine
        self._engine = engine(self.model, tokenizer, args, self.accelerator) if args.use_vllm else None
        self._sampled_ahead: tuple[list[EpisodeBatch], Callable[[], list[EpisodeBatch]]] | None = None
        self._feed, self._mirror = Feed(args, self.accelerator), Mirror()
        self._score_completions = score_completions
        self._kept_step: int | None = None
        """The step of the student that `train` ended with, if it compared checkpoints."""
        self._has_new_teacher = False
        self._has_judge = False
        """Whether `gold train` judges the student's answers, and gives the verdict after its table."""
        self._training_tally: list[tally.Entry] = []
        self._evaluation_tally = []
        self._training_meter, self._evaluation_meter = self._new_meter(), self._new_meter()

    def _use(self, parts: Parts, args: GOLDConfig) -> None:
        """Sets all that depends on gold's choices."""
        self._parts, self._aligner, given = parts, parts.collator.aligner, self._given_collator
        self._collator = given if isinstance(given, GOLDCollator) else parts.collator
        is_ordinary = given is not None and given is not self._collator
        self.data_collator = (
            CollatorAdapter(self._collator, given) if given and is_ordinary else self._collator
        )
        self.generation_config = parts.sampling["student"]
        is_batch_chosen = "per_device_train_batch_size" in parts.choices.replaced
        # These optimizers change the weights during the backward pass, which therefore cannot be repeated.
        steps_early = "lomo" in args.optim or "layerwise" in args.optim
        may_split = is_batch_chosen and args.world_size == 1 and not (steps_early or asked_sharding(args))
        self._splitter = BatchSplitter() if may_split else None
        self._distiller = Distiller(
            parts.pairings,
            Backbones(args.pad_to_multiple_of),
            args.max_staleness > 0,
            bool(parts.toolbox) and args.distillation_weight != 0,
        )

    def _take_up_choices(self, saved: record.Record) -> None:
        """Prepares the run again if the one that it resumes had other values for the unset options."""
        recorded, choices = record.recorded_settings(saved), self._parts.choices
        recorded = recorded | batch_for_same_step(recorded, saved["processes"], choices)
        if self.args.can_sample and "uld_crossentropy_weight" in saved.get("chosen", ()):
            # gold chose that weight for the data's answers. On samples it would only harden them.
            recorded = recorded | {"uld_crossentropy_weight": self.args.uld_crossentropy_weight}
        holdout_version = (saved.get("held_out") or {}).get("version", 1)
        held_out = self._parts.datasets.held_out
        if choices.differ_from(recorded) or (held_out and held_out.keys_of.version != holdout_version):
            is_held_out_by_gold = self.eval_dataset is self._parts.eval_dataset
            self._use(self._preparation.parts(recorded, holdout_version), self.args)
            self._vocabulary, self._train_batch_size = self._aligner.student, self.args.train_batch_size
            self._first_record = record.with_choices(self._first_record, self._parts, self.args)
            if self.is_deepspeed_enabled:
                deepspeed.update_plugin(self.accelerator.state.deepspeed_plugin, self.args)
            if is_held_out_by_gold:
                self.eval_dataset = self._parts.eval_dataset

    @property
    def teacher_model(self) -> Any:
        """With several teachers, their models by id."""
        models = {id: teacher.model for id, teacher in self._teachers.items()}
        return models.get(None, models)

    @teacher_model.setter
    def teacher_model(self, model: Any) -> None:
        if None not in self._teachers or self.args.teacher_model_kind:
            raise ValueError(
                "only a run's sole teacher can be replaced, and not one that follows the student"
            )
        self._teachers[None].model, self._has_new_teacher = model, True
        self._teacher_answers = TeacherAnswers()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_deepspeed_enabled and self.deepspeed is not None and self.optimizer is None:
            raise ValueError(
                "DeepSpeed cannot train after evaluate(): use eval_on_start=True for a first score"
            )
        if self._parts.nothing_to_learn and not self._has_new_teacher:
            raise ValueError(self._parts.nothing_to_learn)
        self._training_meter, self._training_tally = self._new_meter(), []
        self._kept_step = None
        if self._engine is not None:
            self._engine.forget_weights()
        is_wrapped = any(isinstance(part, DistributedDataParallel) for part in self.model_wrapped.modules())
        if self.args.world_size > 1 and not (is_wrapped or self.is_fsdp_enabled or self.is_deepspeed_enabled):
            # Evaluating first marks the model as prepared, and accelerate would then leave out DDP.
            self.model_wrapped = self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
            self.model._is_accelerate_prepared = False
        with tuned(self.args):
            output = super().train(*args, **kwargs)
        if not self._has_judge and (verdict := self._verdict()):
            warnings.warn(verdict, stacklevel=2)
        return output

    def _load_best_model(self) -> None:
        state, name = self.state, "eval_" + self.args.metric_for_best_model.removeprefix("eval_")
        last = next((log for log in reversed(state.log_history) if name in log), None)
        is_golds_idea = (
            "load_best_model_at_end" in self._parts.choices.replaced and self.args.defaults != "trl"
        )
        if (
            is_golds_idea
            and last
            and not is_clearly_better(state.best_metric, last[name], name.endswith("loss"))
        ):
            self._kept_step = state.global_step
            return
        super()._load_best_model()
        self._kept_step = state.best_global_step

    def _verdict(self, did_answers_improve: bool | None = None) -> str | None:
        """What to tell the user if the held-out scores did not improve. All processes call this together."""
        logs = [log for log in self.state.log_history if "eval_loss" in log]
        if len(logs) < 2 or logs[0]["step"]:
            return None
        first, last = logs[0], next((log for log in logs if log["step"] == self._kept_step), logs[-1])
        if has_moved(first, last) if did_answers_improve is None else did_answers_improve:
            return None
        suited_rate = self._preparation.suited_rate(self.model)
        return explain(first, last, self.args, self.state.global_step, suited_rate)

    def get_train_dataloader(self) -> Any:
        if self.train_dataset is None:
            raise ValueError("training needs a train_dataset")
        datasets = self._parts.datasets
        config = self.args.accelerator_config
        may_share = self._record["shares_files"] and not (config.split_batches or config.dispatch_batches)
        rows = datasets.training_rows(self.train_dataset, may_share)
        return self._get_dataloader(
            rows, "Training", self._train_batch_size, datasets.training_order, is_training=True
        )

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        drops_last = self.args.dataloader_drop_last
        if not is_training:
            # A score is of all the rows, however they fall into batches.
            dataset, self.args.dataloader_drop_last = self._parts.datasets.evaluation_rows(dataset), False
        try:
            loader = super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        finally:
            self.args.dataloader_drop_last = drops_last
        equip(
            loader,
            self._collator,
            partial(plan_batch, self._distiller.criteria),
            self.accelerator.dispatch_batches,
        )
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
        loaded, ends_epoch = self._feed.take(epoch_iterator, num_batches, step)
        if not loaded:
            return [], None
        ahead, self._sampled_ahead = self._sampled_ahead, None
        try:
            batches = (ahead[1] if ahead and ahead[0] is loaded else self._start_rollout(loaded, step))()
        except FloatingPointError as error:
            rows = [int(row) for batch in loaded for row in batch.tensors.get("row_number", ())]
            raise FloatingPointError(
                f"at step {step + 1}, on rows {rows} of train_dataset, {error}"
            ) from None
        if ends_epoch:
            batches[-1] = self._parts.datasets.without_filler(
                batches[-1], self.train_dataset, self._train_batch_size, self.accelerator
            )
        for batch in batches if self._parts.toolbox else ():
            for row in batch.student_samples:
                self._training_tally += tally.tool_entries(batch.episodes[row])
        columns: dict[tuple[int, int], dict[str, Any]] = {}
        if self._parts.rewards:
            describe = partial(self._describe_row, self.train_dataset)
            batches, entries, columns = with_advantages(
                self._parts.rewards, batches, 1 - args.teachers_share, describe, self.state
            )
            self._training_tally += entries
        tensors = [batch.tensors for batch in batches]
        if args.log_completions and (step + 1) % args.log_completions_steps == 0:
            log_completions(
                tensors, columns, step + 1, self._aligner.student, args, self.callback_handler.callbacks
            )
        counts = self._distiller.submit(self._splitter.begin_step(batches) if self._splitter else batches)
        if step + 1 < self.state.max_steps and not ends_epoch:
            self._work_ahead(epoch_iterator, step + 1)
        return tensors, self._sum_over_processes(counts)

    def _work_ahead(self, epoch_iterator: Iterator[Batch], step: int) -> None:
        """Gives a server its part of `step`, to do while the step before it trains."""
        source = draw_source(self.args, self.args.seed, step, self.state.max_steps)
        is_split = self._splitter is not None and self._splitter.most_rows is not None
        if source == "data" and not is_split and any(each.is_remote for each in self._teachers.values()):
            self._distiller.prefetch(self._feed.peek(epoch_iterator, step))
        elif source == "student" and self.args.max_staleness:
            batches = self._feed.peek(epoch_iterator, step)
            self._sampled_ahead = batches, self._start_rollout(batches, step)

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        step = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)
        if self._splitter is None or num_items_in_batch is None:
            return step(inputs)
        return self._splitter.train_on(inputs, step, model, self._distiller, self._training_meter)

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        device = self.args.device
        placed = super()._prepare_inputs(
            {
                key: to_device(value, device) if isinstance(value, Tensor) else value
                for key, value in inputs.items()
            }
        )
        self._mirror.remember(inputs, placed)
        return placed

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The batch's share of the step's loss.

        `num_items_in_batch` holds the step's supervised groups and its completion tokens. A single number,
        as in transformers, stands for both.
        """
        inputs = self._mirror.on_host(inputs)
        if num_items_in_batch is not None:
            num_items_in_batch = torch.as_tensor(num_items_in_batch).expand(2)
        with self.accelerator.autocast():
            result = self._distiller.score(model, inputs, num_items_in_batch)
        loss = result.loss
        if num_items_in_batch is not None:
            self._training_meter.add(self._measure(result, inputs, self.train_dataset))
            # DDP averages the processes' gradients, and these shares must add up.
            loss = loss * self.accelerator.num_processes
        return (loss, {"loss": loss}) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            meter, self._training_meter = self._training_meter, self._new_meter()
            meter.stop()
            totals = self.accelerator.reduce(meter.totals, reduction="sum")
            summary = metrics.summarise(totals, self._distiller.criteria, meter.seconds)
            if self._parts.rewards or self._parts.toolbox:
                summary, self._training_tally = tally.means(gather_object(self._training_tally)) | summary, []
            logs = {**logs, **summary, "loss": logs["loss"]}
        if logs.get("frac_reward_zero_std") == 1 and self.args.teachers_share < 1:
            warnings.warn("every prompt's samples got equal rewards, so these teach nothing", stacklevel=2)
        if math.inf in (logs.get("cross_entropy"), logs.get("eval_cross_entropy")):
            warnings.warn(
                "the student's logits hold -inf for a token of the text, so its cross_entropy is infinite",
                stacklevel=2,
            )
        super().log(logs, start_time)
