"""`GOLDTrainer`: gives `transformers.Trainer` gold's loaders, step, evaluation and files."""

import math
import os
import pkgutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import GenerationConfig, PreTrainedModel, Trainer

from gold.config import GOLDConfig
from gold.data.collator import GOLDCollator
from gold.data.order import StreamError, UsableRows
from gold.data.tensors import IGNORE_INDEX, PIXELS, Tensors, pixels_of, unpad
from gold.generation.base import seeded
from gold.generation.local import generate
from gold.loss.criterion import Scored, row_faults
from gold.models.collectives import let_gloo_finish_at_exit
from gold.models.cpu_matmul import torch_optimizations
from gold.models.sharding import asked_sharding, check_setup, is_sharded
from gold.models.transfer import to_device
from gold.options.fields import changed, is_unset
from gold.patches import use_one_gpu
from gold.quiet import without_unasked_messages
from gold.rollout.answers import AnswerScorer, Scorer, reading_source_answers
from gold.rollout.functions import FunctionError
from gold.rollout.surroundings import USERS_FOLDER
from gold.teachers.base import UnavailableError
from gold.teachers.self_teaching import SelfTeacher
from gold.training import evaluating, metrics
from gold.training.autocast import StudentsAutocast
from gold.training.batch import StepBatch
from gold.training.build import Builder
from gold.training.held_out import prefers_last_student
from gold.training.hooks import Hooks, LossAlone, adopt_collator
from gold.training.loaders import describe_row, wrap_dataloader
from gold.training.new_tokens import FasterNewRows
from gold.training.reporting import ShowChoices, replace_printers
from gold.training.run import record, resuming
from gold.training.run.checkpoints import damage, restore
from gold.training.run.files import RunFiles
from gold.training.run.folder import check_free, check_log_is_golds
from gold.training.run.hub import add_to_card, without_private_files
from gold.training.run.signals import Guard
from gold.training.run.state import Run
from gold.types import RowSource

if TYPE_CHECKING:
    from peft import PeftConfig

    from gold.evaluation.report import Report


class GOLDTrainer(Trainer):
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

    args: GOLDConfig
    model_wrapped: nn.Module
    eval_dataset: Any
    optimizer: Any
    lr_scheduler: Any

    @without_unasked_messages()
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
        peft_config: "PeftConfig | None" = None,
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
        if train_dataset is not None and args.process_index == 0:
            check_free(Path(args.output_dir))
            check_log_is_golds(Path(args.output_dir))
        USERS_FOLDER.begin_run()
        collator, args = adopt_collator(data_collator, args)
        has_own_loader = type(self).get_train_dataloader is not _OWN_METHODS["get_train_dataloader"]
        if has_own_loader and is_unset(args, "dataset_test_size"):
            # Only gold's loader knows which rows to pass over.
            args.dataset_test_size = 0
        builder = Builder(
            args,
            model,
            teacher_model,
            train_dataset,
            eval_dataset,
            tokenizer=processing_class,
            peft_config=peft_config,
            own_collator=collator if isinstance(collator, GOLDCollator) else None,
            optimizer=optimizers[0],
            reward_funcs=reward_funcs,
            tools=tools,
            environment_factory=environment_factory,
            has_own_loss=type(self).compute_loss is not _OWN_METHODS["compute_loss"],
        )
        args, parts = builder.args, builder.build()
        first_record = record.make_record(parts, args)
        for name in changed(args, ["wandb_entity", "wandb_project", "wandb_run_group"]):
            os.environ[name.upper()] = getattr(args, name)
        super().__init__(
            model=parts.student,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=parts.eval_dataset,
            processing_class=parts.student_vocabulary.tokenizer,
            compute_metrics=compute_metrics,
            callbacks=[ShowChoices(lambda: self._run.parts.choices), *(callbacks or ())],
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        replace_printers(self)
        if builder.derived:
            self.add_callback(FasterNewRows(builder.derived.new_ids))
        self._guard = Guard(self.accelerator)
        self.add_callback(self._guard)
        files = RunFiles(self, parts, first_record)
        check_setup(self.accelerator, args)
        if args.world_size > 1:
            let_gloo_finish_at_exit()
        if not asked_sharding(args):
            parts.teachers.share_weights_with(self.model)
        if args.n_gpu > 1:
            warnings.warn(
                "using one GPU: start with `accelerate launch` or `torchrun` to use all", stacklevel=3
            )
            use_one_gpu(args)
        # The loss is already a share of the whole step, so Trainer must not divide it again.
        self.model_accepts_loss_kwargs = True
        make_hooks = partial(Hooks, self, _OWN_METHODS, given=collator)
        self._run = Run(self, builder, parts, files, make_hooks)
        if score_completions is not None:
            self._run.score_answers = AnswerScorer(reading_source_answers(score_completions)).score
        self._train_batch_size = args.train_batch_size
        self._is_evaluating = self._has_made_loader = False
        self._autocast = StudentsAutocast(self)

    @property
    def teacher_model(self) -> Any:
        """The teacher's model. With several teachers, their models by id."""
        models = {
            id: teacher.as_model if isinstance(teacher, SelfTeacher) else teacher.model
            for _, teacher, id in self._run.parts.pairings
        }
        return models.get(None, models)

    @teacher_model.setter
    def teacher_model(self, model: PreTrainedModel) -> None:
        self._run.replace_teacher(model)

    # Starting, resuming and ending a run.

    @without_unasked_messages()
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        if resume_from_checkpoint is None and not self.state.global_step:
            resume_from_checkpoint = resuming.wanted_checkpoint(self.args.resume_from_checkpoint)
        run.begin_training(is_resuming=bool(resume_from_checkpoint))
        start = time.perf_counter()
        with closing(run.parts.toolbox), run.files.holding(), self._autocast.on(), run.optimizers.noting():
            checkpoint = run.find_checkpoint(resume_from_checkpoint)
            if checkpoint is not None:
                run.files.teacher_answers.restore(checkpoint)
            # A resumed run takes the batch size that it had.
            self._train_batch_size = self.args.train_batch_size
            run.prepare_variation()
            try:
                with run.files.training_from(checkpoint), self._guard.catching_signals():
                    output = super().train(checkpoint and str(checkpoint), *args, **kwargs)
                    # A signal during the last step's evaluation would cost the caller's save.
                    is_stopping = self._guard.agree_to_stop("after the last step")
                    if is_stopping and self.args.save_strategy == "no":
                        self._save_checkpoint(self.model_wrapped, None)
            except (UnavailableError, FunctionError, StreamError) as error:
                # Saving takes all processes.
                if not (self.state.global_step and self._have_all_processes_met(error)):
                    raise
                self.model.zero_grad()
                self._save_checkpoint(self.model_wrapped, None)
                saved = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
                raise type(error)(f"{error}\nSaved {saved}. Go on with resume_from_checkpoint") from error
        run.training_seconds = None if checkpoint else time.perf_counter() - start
        verdict = None if run.has_judge else run.verdict()
        if verdict:
            warnings.warn(verdict, stacklevel=3)
        return output

    def _have_all_processes_met(self, error: Exception) -> bool:
        """Processes agree on a teacher's or a function's failure. A faulty row they meet if all read it."""
        if self.args.world_size == 1 or not isinstance(error, StreamError):
            return True
        is_dealt_out = self._run.files.record["shares_files"] or self.args.accelerator_config.dispatch_batches
        return not (is_dealt_out or isinstance(error, OSError))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        # At a limit of one, Trainer would delete every other folder whose name begins as a checkpoint's does.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            output = super()._finalize_training(*args, **kwargs)
        finally:
            self.args.save_total_limit = limit
        self._run.files.keep_only_the_best()
        return output

    def _load_best_model(self) -> None:
        state = self.state
        if prefers_last_student(state, self.args, self._run.parts.choices):
            self._run.kept_step = state.global_step
            return
        self.accelerator.wait_for_everyone()
        best = Path(state.best_model_checkpoint or "")
        problem = damage(best)
        if problem:
            raise ValueError(f"cannot load the best checkpoint, {best}: {problem}")
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            super()._load_best_model()
        else:
            restore(self.model, best)
        self._run.kept_step = state.best_global_step

    # Loading rows.

    def get_train_dataloader(self) -> Any:
        if self.train_dataset is None:
            has_environments = self._run.parts.toolbox.has_environments
            hint = ". If the environment gives the whole task, its rows can be {'prompt': ''}"
            raise ValueError(f"training needs a train_dataset{hint if has_environments else ''}")
        datasets, config = self._run.parts.datasets, self.args.accelerator_config
        may_share = self._run.files.record["shares_files"] and not (
            config.split_batches or config.dispatch_batches
        )
        rows = datasets.training_rows(self.train_dataset, may_share)
        self._has_made_loader = True
        return self._get_dataloader(
            rows, "Training", self._train_batch_size, datasets.training_order, is_training=True
        )

    def get_test_dataloader(self, test_dataset: RowSource) -> Any:
        return super().get_test_dataloader(self._run.parts.datasets.predicted_rows(test_dataset))

    def _get_dataloader(
        self, dataset: RowSource, *args: Any, is_training: bool = False, **kwargs: Any
    ) -> Any:
        usual = self.args.dataloader_drop_last, self.args.dataloader_persistent_workers
        if not is_training:
            if not isinstance(dataset, UsableRows):
                dataset = self._run.parts.datasets.evaluation_rows(dataset, not self._is_evaluating)
            # A score is of all the rows, however they fall into batches. And Trainer would keep a loader with
            # persistent workers, and use it for any other rows.
            self.args.dataloader_drop_last = self.args.dataloader_persistent_workers = False
        try:
            loader = super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        finally:
            self.args.dataloader_drop_last, self.args.dataloader_persistent_workers = usual
        # A loader that a user asks for gives plain tensors.
        collate = self._run.hooks.loaders_collate() if self.is_in_train or self._is_evaluating else None
        wrap_dataloader(loader, collate, self._run.step.distiller.align)
        return loader

    # A step.

    def get_batch_samples(
        self, epoch_iterator: Iterator[Tensors], num_batches: int, device: torch.device
    ) -> tuple[list[Tensors], Tensor | None]:
        """Returns one optimizer step's batches with their completions, and its counts over all processes."""
        if self.state.global_step >= self.state.max_steps > 0:
            # Resumed from its last checkpoint, Trainer would take one more step before it noticed.
            self.control.should_training_stop = True
            return [], None
        self._run.check_options()
        if self.is_in_train and self._run.parts.datasets.held_out and not self._has_made_loader:
            raise ValueError(
                "your get_train_dataloader would train on the rows of train_dataset that are held out. "
                "Set dataset_test_size=0, and give an eval_dataset if you want one"
            )
        self._run.step.meter.start()
        batches, counts = self._run.step.prepare(epoch_iterator, num_batches)
        self._run.hooks.begin_step()
        if self._run.step.splitter is not None:
            self._run.step.splitter.begin_step([len(batch.examples) for batch in batches])
        return list(map(self._run.hooks.hand_over, batches)), counts

    def training_step(self, model: nn.Module, inputs: Tensors, num_items_in_batch: Any = None) -> Tensor:
        forward_and_backward = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)
        splitter = self._run.step.splitter
        with torch_optimizations(self.args), self._run.hooks.counting(num_items_in_batch):
            if splitter is None or num_items_in_batch is None:
                return forward_and_backward(inputs)
            return splitter.train_on(
                inputs, forward_and_backward, self._run.hooks.split, model, self._run.step.meter
            )

    def _prepare_inputs(self, inputs: Tensors) -> Tensors:
        """Puts the tensors that a user's code is to get on the device.

        The loss moves what it needs itself.
        """
        if isinstance(inputs, StepBatch):
            return inputs
        device = self.args.device
        placed = super()._prepare_inputs(
            {
                key: to_device(value, device) if torch.is_tensor(value) else value
                for key, value in inputs.items()
            }
        )
        self._run.hooks.remember_copies(inputs, placed)
        return placed

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Tensors,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """Returns the batch's share of the step's loss.

        `num_items_in_batch` holds the step's supervised groups and its completion tokens. A single number,
        as in transformers, stands for both.
        """
        batch = self._run.hooks.take_back(inputs)
        if num_items_in_batch is None:
            num_items_in_batch = self._run.hooks.step_counts
        counts = None if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).expand(2)
        if counts is not None:
            self._run.step.survey_states(model, batch, counts)
        with self.accelerator.autocast():
            scored = self._run.step.distiller.loss(model, batch, counts)
        loss = scored.loss
        if counts is not None:
            self._run.step.meter.add(self._measure(scored, batch, self.train_dataset))
            # DDP averages the processes' gradients, and these shares must add up.
            loss = loss * self.accelerator.num_processes
        return (loss, LossAlone(loss=loss)) if return_outputs else loss

    def generate_on_policy_outputs(
        self,
        model: PreTrainedModel,
        inputs: Tensors,
        generation_config: GenerationConfig,
        pad_token_id: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, list[str], list[str]]:
        """Samples from `inputs["prompts"]`, which are padded on the left.

        Returns `input_ids`, `attention_mask` and `labels` for the prompts with their completions, then the
        prompts and the completions as text. Without `use_vllm`, each on-policy step calls your override.
        """
        pixels = pixels_of(inputs, self._run.parts.student_vocabulary, "prompts", "prompt_attention_mask")
        if pixels:
            inputs = {**inputs, PIXELS: pixels}
        with self.accelerator.autocast():
            ids, mask, labels = generate(self.accelerator.unwrap_model(model), inputs, generation_config)
        if pad_token_id is not None:
            ids = ids.masked_fill(mask == 0, pad_token_id)
        sampled = labels != IGNORE_INDEX
        prompts, completions = (
            [
                self.processing_class.decode(row, clean_up_tokenization_spaces=False)
                for row in unpad(ids, part)
            ]
            for part in (mask.bool() & ~sampled, sampled)
        )
        return ids, mask, labels, prompts, completions

    def _measure(self, scored: Scored, batch: StepBatch, dataset: RowSource | None) -> Tensor:
        """Returns each row's sums for the metrics, and has the guard watch for a loss that is not finite."""
        for pairing, result in zip(self._run.parts.pairings, scored.results, strict=True):
            if result is not None:
                describe = partial(
                    describe_row, batch, self._run.parts.student_vocabulary, dataset, pairing.id
                )
                self._guard.watch(row_faults(result, bool(self.args.uld_crossentropy_weight)), describe)
        return metrics.measure(scored, batch.views, self._run.parts.pairings)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            meter, self._run.step.meter = self._run.step.meter, self._run.step.new_meter()
            meter.stop()
            meter.totals = self.accelerator.reduce(meter.totals, reduction="sum")
            if self._run.parts.rewards or self._run.parts.toolbox:
                meter.entries = gather_object(meter.entries)
            logs = {**logs, **meter.summary(), "loss": logs["loss"]}
        if logs.get("frac_reward_zero_std") == 1 and self.args.teachers_share < 1:
            warnings.warn("every prompt's samples got equal rewards, so these teach nothing", stacklevel=2)
        if math.inf in (logs.get("cross_entropy"), logs.get("eval_cross_entropy")):
            warnings.warn(
                "the student's logits hold -inf for a token of the text, so its cross_entropy is infinite",
                stacklevel=2,
            )
        super().log(logs, start_time)

    # Evaluating.

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        self._run.check_tokenizer()
        # A string names one of the trainer's own sets.
        if eval_dataset is None or isinstance(eval_dataset, str):
            self._run.follow_eval_dataset()
        was_evaluating, self._is_evaluating = self._is_evaluating, True
        try:
            return super().evaluate(eval_dataset, *args, **kwargs)
        finally:
            self._is_evaluating = was_evaluating

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._run.step.meter.stop()
        self._run.evaluation_meter = meter = self._run.step.new_meter()
        if self.is_in_train and self.state.global_step == 0:
            self._run.first_evaluation_meter = meter
        meter.start()
        # Loading draws from the global generator, and evaluating must not change what is trained.
        with seeded(self.args.device, self.args.seed), self._autocast.on():
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        meter.stop()
        self._guard.check_losses("during evaluation")
        if not output.num_samples:
            raise ValueError("the evaluation set has no rows")
        evaluating.add_metrics(output.metrics, metric_key_prefix, self._run, dataloader.dataset)
        if not self.is_in_train:
            self._run.parts.toolbox.close()
        return output

    @torch.no_grad()
    def prediction_step(
        self,
        model: nn.Module,
        inputs: Tensors,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        batch = self._run.step.prepare_evaluation(
            self._run.hooks.from_loader(inputs), self._run.evaluation_meter
        )
        with self.accelerator.autocast(), torch_optimizations(self.args):
            scored = self._run.step.distiller.loss(model, batch, None)
        sums = self._measure(scored, batch, None)
        self._run.evaluation_meter.add_held_out(self.accelerator.gather_for_metrics(sums))
        if prediction_loss_only:
            return scored.loss, None, None
        return scored.loss, *evaluating.logits_and_labels(model, batch, self._run)

    @without_unasked_messages()
    def write_report(self, **options: Any) -> "Report":
        """Judges the student on the held-out rows, and writes the report of `gold train` to `output_dir`.

        `options` are that command's flags for judging, such as `scorers`. The result prints as the table.
        All processes call this together. After `save_model`, the student's card gets the table too.
        """
        # Judging builds on the trainer, so it cannot be imported here.
        return pkgutil.resolve_name("gold.evaluation.run:write_report")(self, **options)

    # Saving, loading and pushing. `RunFiles` does the work around each of Trainer's own methods.

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir).expanduser()
        self._run.files.check_can_be_saved()
        if folder == Path(self.args.output_dir):
            self._run.files.saved_at = self._run.files.record["run_id"], self.state.global_step
        # An adapter is small, and under ZeRO-3 Trainer gathers nothing else.
        is_small = self.is_deepspeed_enabled and hasattr(self.model, "peft_config")
        if is_small or not is_sharded(self.model):
            super().save_model(str(folder), _internal_call)
            return
        self._run.files.save_sharded(folder, self._save)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        write = partial(super()._save, state_dict=state_dict)
        self._run.files.save_student(Path(output_dir or self.args.output_dir), write)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._run.files.staging or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: PreTrainedModel, trial: Any) -> None:
        write = partial(super()._save_checkpoint, model, trial)
        checkpoint = self._run.files.save_checkpoint(Path(self._get_output_dir(trial)), write)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))
        self._run.files.delete_old_checkpoints(checkpoint)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: PreTrainedModel | None = None
    ) -> None:
        # Sharded state is saved under the model's own names.
        if self.is_fsdp_enabled or any(Path(resume_from_checkpoint).glob("pytorch_model_fsdp*")):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            restore(self.model, Path(resume_from_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        rates = list(getattr(self.lr_scheduler, "base_lrs", ()))
        super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(self.lr_scheduler, LambdaLR):
            resuming.reschedule(self.lr_scheduler, rates)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        # Trainer also asks while the checkpoint is still being written.
        if self._run.files.staging is None:
            with self.args._being_saved(), without_private_files(self.args):
                super()._push_from_checkpoint(checkpoint_folder)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.hub_revision is not None or self.args.push_to_hub_revision:
            if self.hub_model_id is None:
                self.init_hf_repo(**{name: kwargs[name] for name in ("token", "private") if name in kwargs})
            self._run.files.open_branch(kwargs.get("token"))
        with without_private_files(self.args):
            return super().push_to_hub(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            add_to_card(Path(self.args.output_dir) / "README.md", self._run.files.record)


# Taken now, since a user may assign to the class later.
_OWN_METHODS = {name: getattr(GOLDTrainer, name) for name in dir(GOLDTrainer)}
