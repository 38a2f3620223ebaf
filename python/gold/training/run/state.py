"""A trainer's run: what gold has built for it, what a user may change before `train`, and how that went."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel, Trainer

from gold.config import GOLDConfig
from gold.data.lineage import lineage_of
from gold.generation.base import seeded
from gold.models.adapter_checks import frozen_new_tokens, report_faults, unsaved_weights
from gold.models.cpu_matmul import torch_optimizations
from gold.options.teachers import teacher_name
from gold.patches import mark_as_unprepared
from gold.teachers.resolve import replace_model
from gold.training.build import Builder
from gold.training.defaults import deepspeed
from gold.training.held_out import NO_IMPROVEMENT, explain, has_moved
from gold.training.hooks import Hooks
from gold.training.metrics import Meter
from gold.training.parts import RunParts
from gold.training.preflight import check_rewards, check_tools, check_unchanged, fixed_options
from gold.training.run import record
from gold.training.run.files import RunFiles
from gold.training.run.optimizer import Optimizers, which_train
from gold.training.run_data import by_name
from gold.training.step import Step
from gold.training.variation import variation_of
from gold.training.vllm_sampler import check_prompts_fit, start_vllm
from gold.types import RowSource

_OF_THE_LENGTH = (
    "max_steps",
    "num_train_epochs",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
)
_MAKERS_OF_STEPS = ("get_train_dataloader", "create_scheduler", "create_optimizer_and_scheduler")


class Run:
    """gold's side of a `GOLDTrainer`. The commands and the judge work through it."""

    kept_step: int | None = None
    """The step of the student that `train` ended with, if it compared checkpoints."""
    training_seconds: float | None = None
    """What the last `train` took. None for a resumed run, whose earlier parts are not known."""
    began_trained = False
    """Whether the last `train` went on from what an earlier one of this trainer had taught."""
    has_judge = False
    """Whether `gold train` judges the student's answers, and gives the verdict after its table."""
    score_answers: Callable[..., dict[str, float]] | None = None
    """Scores the student's greedy answers at each evaluation, as `AnswerScorer.score` does."""

    def __init__(
        self,
        trainer: Trainer,
        builder: Builder,
        parts: RunParts,
        files: RunFiles,
        make_hooks: Callable[[RunParts], Hooks],
    ) -> None:
        self.trainer, self.builder, self.files = trainer, builder, files
        self._args: GOLDConfig = trainer.args
        self._make_hooks = make_hooks
        self.vllm = start_vllm(trainer, parts)
        self._use(parts)
        self.evaluation_meter = self.step.new_meter()
        """What the last evaluation measured."""
        self.first_evaluation_meter: Meter | None = None
        """What the one before step 1 did."""
        self.other_splits: list[RowSource] = []
        """Those that `gold train` does not train on. Their prompts must not be made by chance."""
        self._has_new_teacher = False
        self._is_half_built = False
        """Whether building the run anew has failed, and left its options half chosen."""
        self.optimizers = Optimizers(trainer, parts.student)
        trainer.add_callback(self.optimizers)

    def _use(self, parts: RunParts) -> None:
        """Sets all that depends on gold's choices, which change if the run turns out to be a resumed one."""
        self.parts, self.hooks = parts, self._make_hooks(parts)
        self.files.teacher_answers.ids |= parts.first_answers
        self.step = Step(self.trainer, parts, self.hooks, self.files, self.vllm)
        self.trainer.data_collator = self.hooks.data_collator
        self.trainer.generation_config = parts.sampling[None]
        self._fixed_options = fixed_options(self._args, parts.teachers, parts.choices)
        self._built_length = self._length()
        self._built_reading = _reading_of(self.trainer.processing_class)
        self._followed: Path | None = None
        """The checkpoint whose run's choices these parts were built with."""

    def _length(self) -> list[float]:
        return [getattr(self._args, name) for name in _OF_THE_LENGTH]

    @property
    def has_kept_an_earlier_student(self) -> bool:
        return self.kept_step not in (None, self.trainer.state.global_step)

    def check_options(self) -> None:
        """Raises if a user has changed an option that the run was built on, or one that it does not read."""
        check_unchanged(self.trainer.args, self._fixed_options)
        self.hooks.refuse_unread_members()

    def replace_teacher(self, model: PreTrainedModel) -> None:
        criterion, teacher, id = self.parts.pairings[0]
        if id is not None or self._args.teacher_model_kind or self.parts.teachers.specs[0].store:
            raise ValueError(
                "only a run's sole teacher can be replaced, and not a store's or one that follows the student"
            )
        if not isinstance(model, Module):
            raise TypeError(
                "only a loaded model can be assigned to teacher_model. For a name, make a new trainer"
            )
        specs = self.parts.teachers.specs
        replace_model(teacher, model, criterion.aligner.teacher, self.parts.student, self._args)
        specs[0], self._has_new_teacher = replace(specs[0], source=model), True
        self.parts.teachers.note_objects()
        self.files.teacher_answers.forget()
        self.files.use(self.parts)

    def begin_training(self, is_resuming: bool) -> None:
        """Refuses a run that cannot work, and clears what an earlier `train` or `evaluate` has left."""
        trainer = self.trainer
        if trainer.is_deepspeed_enabled and trainer.deepspeed is not None and trainer.optimizer is None:
            raise ValueError(
                "DeepSpeed cannot train after evaluate(): use eval_on_start=True for a first score"
            )
        self._follow_assignments(is_resuming)
        if self.parts.teaching.nothing_to_learn:
            raise ValueError(self.parts.teaching.nothing_to_learn)
        self.step.meter, self.kept_step = self.step.new_meter(), None
        if self.vllm is not None:
            check_prompts_fit(self.vllm, self.parts, trainer.train_dataset)
            self.vllm.forget_weights()
        is_wrapped = any(
            isinstance(part, DistributedDataParallel) for part in trainer.model_wrapped.modules()
        )
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if self._args.world_size > 1 and not (is_wrapped or is_sharded):
            # The trainer has evaluated first.
            trainer.model_wrapped = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
            mark_as_unprepared(trainer.model)

    def _follow_assignments(self, is_resuming: bool) -> None:
        """Takes up what a user has assigned. Other rows or another teacher get new choices and checks."""
        trainer = self.trainer
        has_student = any(module is self.parts.student for module in trainer.model.modules())
        if trainer.args is not self._args or not has_student:
            raise ValueError("a trainer's model and args cannot be replaced. Make a new trainer")
        self.check_tokenizer()
        if not self._is_half_built:
            self.check_options()
        if not is_resuming:
            self._follow_changed_teachers()
        # A resumed run keeps the choices that it began with, however long it becomes.
        has_new_length = self._length() != self._built_length and not is_resuming
        if self._has_new_rows() or has_new_length or self._has_new_teacher or self._is_half_built:
            self._build_anew(self.began_trained if is_resuming else trainer.state.global_step > 0)
        # `lmbda` may have been assigned.
        check_rewards(self.parts.rewards, self._args)
        check_tools(self.parts.toolbox, self._args)
        self._check_adapter(is_resuming)
        self.optimizers.prepare(self.parts.student)
        if not (is_resuming or any(map(self.hooks.overrides, _MAKERS_OF_STEPS))):
            # Before the folder's earlier results are moved aside.
            self.optimizers.check_schedule(0, self.parts.steps)

    def _follow_changed_teachers(self) -> None:
        """The answers that a teacher wrote before it was trained further are no longer its own."""
        for spec in self.parts.teachers.changed_objects():
            if spec.id is not None or spec.store:
                raise ValueError(
                    f"{teacher_name(spec.id)} has changed since this trainer was made. Make a new trainer"
                )
            self.replace_teacher(spec.source)

    def check_tokenizer(self) -> None:
        if not self._is_half_built and _reading_of(self.trainer.processing_class) != self._built_reading:
            raise ValueError(
                "the tokenizer's template or tokens have changed since the trainer was made. Change them "
                "first, and pass it to a new trainer as processing_class"
            )

    def _check_adapter(self, is_resuming: bool) -> None:
        """Refuses one that would lose layers which were unfrozen since, or could not write a new token."""
        student, vocabulary, faults = self.parts.student, self.parts.student_vocabulary, list[str]()
        if not hasattr(student, "active_peft_config"):
            return
        if which_train(student) != self.optimizers.first_trained:
            faults += unsaved_weights(student, "default")
        # A run that was begun so can only go on as it is.
        if not is_resuming:
            first_rows = (tried.first_pair.student for tried in self.parts.dry_runs.values())
            taught = {*vocabulary.stop_ids[:1], *(id for row in first_rows for id in row.labels)}
            faults += frozen_new_tokens(student, vocabulary.tokenizer, taught)
        report_faults(faults, self._args.defaults != "trl")

    def _has_new_rows(self) -> bool:
        rows, parts = self.trainer.train_dataset, self.parts
        if rows is not parts.datasets.training_source or self.trainer.eval_dataset is not parts.eval_dataset:
            return True
        # A list may have been changed in place.
        return rows is not None and parts.datasets.known_scan(rows) is not parts.training

    def _build_anew(self, was_trained: bool) -> None:
        """Chooses and checks again for the trainer's rows. A user's collator and sampling settings stay."""
        trainer, room = self.trainer, self._args.max_completion_length
        collator, sampling = trainer.data_collator, trainer.generation_config
        has_own_collator = collator is not self.hooks.data_collator
        self._is_half_built = True
        rows = trainer.train_dataset, trainer.eval_dataset
        lineage = lineage_of(self.files.record) if was_trained else None
        self._adopt(self.builder.rebuild_with(*rows, self.parts, lineage))
        self._is_half_built = self._has_new_teacher = False
        if has_own_collator:
            trainer.data_collator = collator
        if sampling.max_new_tokens == room:
            sampling.max_new_tokens = self._args.max_completion_length
        trainer.generation_config = self.parts.sampling[None] = sampling

    def _adopt(self, parts: RunParts) -> None:
        """Goes on with `parts` that were built anew, for assigned rows or for a run that is resumed."""
        trainer = self.trainer
        trainer.eval_dataset = parts.eval_dataset
        self._use(parts)
        self.files.use(parts)
        if trainer.is_deepspeed_enabled:
            deepspeed.update_plugin(trainer.accelerator.state.deepspeed_plugin, self._args)

    def follow_eval_dataset(self) -> None:
        """Keeps the prompts that are trained on out of the scores of an `eval_dataset` that was assigned."""
        if self.trainer.eval_dataset is not self.parts.eval_dataset:
            for name, rows in by_name(None, self.trainer.eval_dataset).items():
                self.parts.datasets.find_overlap(rows, name)

    def find_checkpoint(self, wanted: Any) -> Path | None:
        """Returns the checkpoint that `wanted` means, if any. Options left unset take its run's values."""
        checkpoint = self.files.choose_checkpoint(wanted)
        if checkpoint is None:
            self.began_trained = self.trainer.state.global_step > 0
        saved = None if checkpoint is None or checkpoint == self._followed else record.read(checkpoint)
        parts = None if saved is None else self.builder.rebuild_for(record.resumed_choices(saved, self.parts))
        if parts is not None:
            self._adopt(parts)
            self._followed = checkpoint
        if saved is not None:
            self.parts.datasets.made += [run for run in lineage_of(saved) if run.is_made]
        return checkpoint

    def prepare_variation(self) -> None:
        """Sets up any varying of prompts, for which models may first have to write and try some."""
        trainer, args = self.trainer, self._args
        judged = [trainer.eval_dataset, self.builder.reader.first_held_out_rows, *self.other_splits]
        saved = self.files.teacher_answers.prompts
        with trainer.accelerator.autocast(), torch_optimizations(args), seeded(args.device, args.seed):
            variation = variation_of(self.parts, trainer.train_dataset, judged, self.step.writers, saved)
        self.step.variation = variation
        if variation is not None:
            self.files.note_prompts(variation.written, variation.short_variations())

    def verdict(self, did_answers_improve: bool | None = None) -> str | None:
        """Returns what to tell the user if the held-out scores did not improve. All processes call this."""
        state = self.trainer.state
        logs = [log for log in state.log_history if "eval_loss" in log]
        if len(logs) < 2 or logs[0]["step"]:
            return None
        first, last = logs[0], next((log for log in logs if log["step"] == self.kept_step), logs[-1])
        if has_moved(first, last, self._args) if did_answers_improve is None else did_answers_improve:
            return None
        if self.parts.teaching.held_out_rows_lack_context and "eval_reward" not in first:
            # Their loss says nothing of what was taught.
            return None if did_answers_improve is None else NO_IMPROVEMENT
        suited_rate = self.builder.suited_rate(self.trainer.model)
        return explain(first, last, self._args, state.global_step, suited_rate)


def _reading_of(tokenizer: Any) -> tuple[object, ...]:
    """What the run's ids, stop tokens and alignments were made from."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    return tokenizer.chat_template, tokenizer.eos_token, len(tokenizer)
