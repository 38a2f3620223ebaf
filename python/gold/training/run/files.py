"""A run's output folder and hub branch. Its checkpoints are whole, finite, and record what they learnt."""

import io
import math
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from accelerate.utils import broadcast_object_list
from transformers import (
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from gold import disk
from gold.config import GOLDConfig
from gold.data.lineage import note_trained_model, seen_as_made
from gold.models.adapter_checks import refuse_unloaded_adapter
from gold.models.collectives import on_all_processes, on_any_process
from gold.models.loading import base_of
from gold.models.origin import note_tokenizer, origin_of
from gold.models.precision.check import (
    has_float32_attention,
    has_float32_layers,
    set_float32_attention,
    set_float32_layers,
)
from gold.models.saving import (
    complete_adapter,
    make_weights_readable,
    ready_to_serve,
    save_processor,
    save_without_weights,
)
from gold.models.sharding import is_sharded, local_parts, state_on_disk
from gold.rollout import new_prompts
from gold.rollout.teacher_answers import TeacherAnswers
from gold.teachers.self_teaching import AveragedTeacher
from gold.tokens.vocabulary import Vocabulary
from gold.training.parts import RunParts
from gold.training.probes import Probes
from gold.training.run import checkpoints, hub, record, resuming
from gold.training.run import folder as run_folder
from gold.training.run.record import Record

# Updates a run's averaged teachers after each step, and keeps them in its checkpoints.


def _path(checkpoint: Path, id: str | None) -> Path:
    """In a folder of its own, since vLLM would read a file beside the student's as part of the student."""
    return checkpoint / "ema_teacher" / f"weights{'' if id is None else '-' + quote(id, '')}.safetensors"


class Averaging(TrainerCallback):
    def __init__(self, teachers: Mapping[str | None, AveragedTeacher]) -> None:
        self._teachers = teachers
        self.resumed_from: Path | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        for id, teacher in self._teachers.items():
            if self.resumed_from and (path := _path(self.resumed_from, id)).exists():
                teacher.restore(path)
            elif self.resumed_from:
                teacher.update(1.0)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        for teacher in self._teachers.values():
            if state.global_step % teacher.period == 0:
                teacher.update(teacher.rate)

    def save(self, checkpoint: Path, writes: bool) -> None:
        for id, teacher in self._teachers.items():
            teacher.save(_path(checkpoint, id), writes)


# Finds out before the first step whether the run's student and checkpoints can be saved.


# Each keeps two numbers for a weight, in its dtype. Of other optimizers' state nothing is assumed.
_PLAIN_ADAMS = ("adamw_torch", "adamw_torch_fused")


class TrialSave(TrainerCallback):
    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        """`vocabulary` gives the student's, which a resumed run may replace."""
        self._vocabulary = vocabulary

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        def try_saving() -> None:
            if args.should_save:
                _try_files(parts["model"], self._vocabulary(), args)
                _check_room(parts["model"], args, state)

        on_all_processes(try_saving)


def _try_files(model: PreTrainedModel, vocabulary: Vocabulary, args: GOLDConfig) -> None:
    folder = Path(args.output_dir)
    try:
        with tempfile.TemporaryDirectory(prefix=checkpoints.STAGING, dir=folder) as scratch:
            save_without_weights(model, vocabulary, Path(scratch))
        with args._being_saved():
            torch.save(args, io.BytesIO())
    # Each library that writes a part has errors of its own.
    except Exception as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"the student could not be saved to {folder}, so it is not trained: {error}") from error


def _check_room(model: PreTrainedModel, args: GOLDConfig, state: TrainerState) -> None:
    """Counts only what is sure to be written, so a run that fits is never refused."""
    trained = sum(_bytes(weight) for weight in model.parameters() if weight.requires_grad)
    student = trained if hasattr(model, "peft_config") else sum(map(_bytes, model.parameters()))
    has_adams_state = args.optim in _PLAIN_ADAMS and not args.save_only_model
    saves, checkpoint = _saves_left(args, state), student + 2 * trained * has_adams_state
    count = saves
    if args.save_total_limit and args.save_total_limit > 0:
        count = min(saves, max(args.save_total_limit - len(checkpoints.listed(Path(args.output_dir))), 0))
    needed = student + count * checkpoint
    if saves > count:
        # An old checkpoint is deleted only once the next one is whole.
        count += 1
        needed = count * checkpoint
    free = shutil.disk_usage(args.output_dir).free
    if free < needed:
        kept = f" and {count:,} checkpoints" if count else ""
        fewer = ", or keep less with save_total_limit, save_only_model or save_strategy='no'" if count else ""
        raise OSError(
            f"{args.output_dir} has {free / 1e6:,.1f} MB free, but needs {needed / 1e6:,.1f} MB for the "
            f"student{kept}. Make room or choose another output_dir{fewer}"
        )


def _bytes(weight: torch.Tensor) -> int:
    # ZeRO-3 leaves a weight empty, and notes its size.
    return getattr(weight, "ds_numel", weight.numel()) * weight.itemsize


def _saves_left(args: GOLDConfig, state: TrainerState) -> int:
    """How many checkpoints the run has yet to write."""
    if args.save_strategy == "no" or state.global_step >= state.max_steps:
        return 0
    saves = 1
    if args.save_strategy == "steps":
        interval = args.save_steps if args.save_steps >= 1 else math.ceil(args.save_steps * state.max_steps)
        saves = math.ceil(state.max_steps / interval) - int(state.global_step // interval)
    elif args.save_strategy == "epoch":
        saves = max(int(state.num_train_epochs - (state.epoch or 0)), 1)
    return saves


class RunFiles:
    """Claims the folder of `trainer`, and stages all that is written there, so that a kill loses nothing."""

    def __init__(self, trainer: Trainer, parts: RunParts, first_record: Record) -> None:
        self._trainer, self._parts, self._first_record = trainer, parts, first_record
        self._args: GOLDConfig = trainer.args
        self.record = {**first_record, "run_id": uuid.uuid4().hex}
        self.teacher_answers, self.probes = TeacherAnswers(), Probes()
        trainer.add_callback(self.probes)
        self.staging: Path | None = None
        """Where a checkpoint is being written, before it takes its name."""
        self.saved_at: tuple[str, int] | None = None
        """The run and the step of the student that was last saved to the output folder."""
        self.has_learnt = False
        """Whether any step so far could teach. Where only rewards do, that takes rewards that differ."""
        self._prompts: Sequence[str] = ()
        self._held: set[Path] = set()
        self._owns_branch = False
        averaged = {id: teacher for _, teacher, id in parts.pairings if isinstance(teacher, AveragedTeacher)}
        self._averaging = Averaging(averaged)
        trainer.add_callback(TrialSave(lambda: self._parts.student_vocabulary))
        if averaged:
            trainer.add_callback(self._averaging)

    def use(self, parts: RunParts) -> None:
        """Records `parts` anew, after resuming or a user has changed their choices, rows or teacher."""
        self._parts, self._first_record = parts, record.with_choices(self._first_record, parts, self._args)

    def note_functions(self, described: Mapping[str, object]) -> None:
        """Records more of what shapes the student, so that a resumed run notices a change."""
        self._first_record["functions"] |= record.as_json(described)

    @contextmanager
    def holding(self, folder: Path | None = None) -> Iterator[None]:
        """Keeps other runs out of `folder`, which is by default the output folder."""
        folder = folder or self._folder
        place = folder.resolve()
        if place in self._held or not self._trainer.is_world_process_zero():
            yield
            return
        with run_folder.locked(folder):
            self._held.add(place)
            try:
                yield
            finally:
                self._held.remove(place)

    def choose_checkpoint(self, wanted: str | os.PathLike[str] | bool | None) -> Path | None:
        """Returns the checkpoint that a value of `resume_from_checkpoint` means, if any."""
        if not wanted:
            return None
        run = record.refreshed(self._first_record, self._args)
        return resuming.choose(wanted, self._folder, run, self._args.save_only_model)

    @contextmanager
    def training_from(self, checkpoint: Path | None) -> Iterator[None]:
        """Begins a run, or goes on with that of `checkpoint`. Trainer's loop runs inside."""
        args, trainer, resumption = self._args, self._trainer, None
        (run_id,) = broadcast_object_list([uuid.uuid4().hex])
        run = {**record.refreshed(self._first_record, args), "run_id": run_id}
        if checkpoint is not None:
            resumption = resuming.Resumption(
                checkpoint, run, args, trainer.model, trainer.lr_scheduler, self._claim
            )
            saved = record.read(checkpoint) or {}
            self._restore_precision(saved)
            self._owns_branch, self.has_learnt = True, saved.get("has_learnt", True)
        self._check_teachers_keep_their_bases()
        if args.push_to_hub:
            self.open_branch()
        self.record, self._averaging.resumed_from = run, checkpoint
        teachers = [pairing.teacher.model for pairing in self._parts.pairings]
        self.probes.start(self._parts.student, teachers, args, checkpoint)
        note_trained_model(trainer.model, run)
        note_tokenizer(base_of(self._parts.student), self._parts.student_vocabulary.tokenizer)
        if resumption is None:
            self._claim(None)
            yield
            return
        trainer.add_callback(resumption)
        try:
            with resumption.finding_best_checkpoint():
                yield
        finally:
            trainer.remove_callback(resuming.Resumption)

    def has_changed_since(self, checkpoint: Path) -> bool:
        """Whether the run would now have other settings or data than `checkpoint`, on whichever machine."""
        saved, run = record.read(checkpoint), record.refreshed(self._first_record, self._args)
        if saved is None:
            return True
        return bool(record.differences(saved, run)) or not resuming.is_harmless(record.changes(saved, run))

    def note_prompts(self, written: Sequence[str], varied: Sequence[str]) -> None:
        """Records the prompts that the run will teach beside the data's, so that they judge no student."""
        self._prompts = written
        self._parts.datasets.made += [seen_as_made(prompts) for prompts in (written, varied) if prompts]
        self.use(self._parts)

    def _save_prompts(self) -> None:
        if self._prompts:
            disk.replace(self._folder / new_prompts.FILE_NAME, new_prompts.as_jsonl(self._prompts))

    def has_saved_student(self) -> bool:
        """Whether the output folder, as this process sees it, holds the student as it is now."""
        is_there = any((self._folder / name).exists() for name in ("config.json", "adapter_config.json"))
        return is_there and self.saved_at == (self.record["run_id"], self._trainer.state.global_step)

    def check_can_be_saved(self) -> None:
        """Raises in place of saving a student whose weights are spoiled, or whose adapter is gone."""
        model = self._trainer.model
        refuse_unloaded_adapter(model)
        is_spoiled = not all(part.isfinite().all() for part in local_parts(model))
        # A whole model may be saved by one process alone.
        if on_any_process(is_spoiled) if is_sharded(model) else is_spoiled:
            raise FloatingPointError(
                f"the student's weights are not finite after step {self._trainer.state.global_step}, "
                "so they are not saved"
            )

    def save_sharded(self, folder: Path, save: Callable[[str, Any], None]) -> None:
        """Gives `save` the weights through the disk. Trainer would gather all in one process's memory."""
        trainer, args = self._trainer, self._args
        plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
        saves_shards = plugin is not None and "FULL" not in str(plugin.state_dict_type)
        # A checkpoint with sharded state needs no whole model, unless it goes to the hub.
        if saves_shards and self.staging is not None and not args.push_to_hub:
            return
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        state = state_on_disk(
            model, folder if self.staging is None else self.staging.parent, args.should_save
        )
        if args.should_save:
            save(str(folder), state)

    def save_student(self, folder: Path, write: Callable[[str], None]) -> None:
        """Has `write`, Trainer's own way to save, put a student in `folder` that is ready to serve."""
        args, model, vocabulary = self._args, self._trainer.model, self._parts.student_vocabulary
        if self.staging is not None or not args.should_save:
            with args._being_saved(), ready_to_serve(model, vocabulary):
                write(str(folder))
                if args.should_save:
                    save_processor(model, vocabulary, folder)
                    if hasattr(model, "peft_config"):
                        # peft saves none, and the base may not stop where the student does.
                        model.generation_config.save_pretrained(folder)
            return
        staged = folder / f"{checkpoints.STAGING}-{args.process_index}"
        try:
            with self.holding(folder), args._being_saved():
                if record.run_id(record.read_if_whole(folder)) != self.record["run_id"]:
                    # An untrained student's run may yet resume from the checkpoints.
                    earlier = (
                        run_folder.outputs if self._trainer.state.global_step else run_folder.student_files
                    )
                    self._set_aside(folder, earlier(folder))
                shutil.rmtree(staged, ignore_errors=True)
                with ready_to_serve(model, vocabulary):
                    write(str(staged))
                    save_processor(model, vocabulary, staged)
                    complete_adapter(model, vocabulary.tokenizer, staged)
                make_weights_readable(staged)
                hub.write_card(staged / "README.md", self.record, model, vocabulary)
                self._set_aside(folder, run_folder.clashing(staged, folder))
                record.write(staged, self._current_record())
                run_folder.install_student(staged, folder)
                self._save_prompts()
        # Each library that writes a part has its own error for a full disk.
        except Exception as error:
            raise OSError(f"cannot save the student to {folder}: {error}") from error
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def save_checkpoint(self, folder: Path, write: Callable[[], None]) -> Path:
        """Has `write`, Trainer's own way to save, stage a checkpoint, and completes it. Returns its path."""
        state, accelerator, should_save = (
            self._trainer.state,
            self._trainer.accelerator,
            self._args.should_save,
        )
        checkpoint, staging = folder / f"checkpoint-{state.global_step}", folder / checkpoints.STAGING
        staged, best = staging / checkpoint.name, state.best_model_checkpoint
        if should_save:
            shutil.rmtree(staging, ignore_errors=True)
        accelerator.wait_for_everyone()
        self.staging = staging
        try:
            write()
            self._averaging.save(staged, should_save)
            if state.best_model_checkpoint != best:
                state.best_model_checkpoint = str(checkpoint)
            accelerator.wait_for_everyone()
            if should_save:
                self.teacher_answers.save(staged)
                self.probes.save(staged)
                checkpoints.save_prompt_encoder(self._trainer.model, staged)
                state.save_to_json(staged / checkpoints.STATE)
                checkpoints.publish(staged, checkpoint, self._current_record())
        except FloatingPointError:
            raise
        except Exception as error:
            shutil.rmtree(staging, ignore_errors=True)
            raise OSError(f"cannot save {checkpoint}: {error}. Earlier checkpoints are intact") from error
        finally:
            self.staging = None
        accelerator.wait_for_everyone()
        return checkpoint

    def delete_old_checkpoints(self, newest: Path) -> None:
        args = self._args
        if args.should_save:
            best = self._trainer.state.best_model_checkpoint
            checkpoints.rotate(newest, args.save_total_limit, best, args.save_only_model)

    def keep_only_the_best(self) -> None:
        """As in transformers, a finished run that may keep one checkpoint keeps its best."""
        best = self._trainer.state.best_model_checkpoint
        # After resuming into a new folder, the best may be among another folder's checkpoints.
        is_own = best and Path(best).parent.resolve() == Path(self._args.output_dir).resolve()
        if self._args.save_total_limit == 1 and is_own:
            self.delete_old_checkpoints(Path(best))

    def open_branch(self, token: str | None = None) -> None:
        """Makes the hub's branch that the run pushes to. Raises if it holds another run's model."""
        args = self._args
        is_guarded = (
            args.push_to_hub_revision or args.hub_model_revision != "main"
        ) and not self._owns_branch
        if self._trainer.is_world_process_zero() and (is_guarded or args.hub_revision is not None):
            hub.open_branch(
                self._trainer.hub_model_id,
                args.hub_revision or "main",
                token or args.hub_token,
                may_replace=args.overwrite_hub_revision or not is_guarded,
            )
        self._owns_branch = True

    @property
    def _folder(self) -> Path:
        return Path(self._args.output_dir)

    @property
    def _models(self) -> dict[str, Any]:
        """The models that this process holds, under the names that records use."""
        models = {"student": self._trainer.model}
        for _, teacher, id in self._parts.pairings:
            if teacher.model is not None:
                models["teacher" if id is None else f"teachers/{id}/teacher"] = teacher.model
        return models

    def _current_record(self) -> Record:
        """Returns the record with what has turned out since the run began."""
        attention = [name for name, model in self._models.items() if has_float32_attention(model)]
        layers = [name for name in attention if has_float32_layers(self._models[name])]
        found = {"float32_attention": attention, "float32_layers": layers, "has_learnt": self.has_learnt}
        return self.record | found

    def _check_teachers_keep_their_bases(self) -> None:
        """Refuses to set aside the base of a teacher that is an adapter, which could not be loaded again."""
        for pairing, spec in zip(self._parts.pairings, self._parts.teachers.specs, strict=True):
            if pairing.teacher.model is None or spec.args.teacher_model_kind:
                continue
            origin = origin_of(pairing.teacher.model)
            if origin.adapter_folder and Path(origin.name).resolve() == self._folder.resolve():
                raise ValueError(
                    f"{self._folder} holds the base of the teacher in {origin.adapter_folder}, and this run "
                    "would replace it. Choose another output_dir"
                )

    def _restore_precision(self, saved: Record) -> None:
        for name, model in self._models.items():
            if name in saved.get("float32_attention", ()):
                set_float32_attention(model, True)
            if name in saved.get("float32_layers", ()):
                set_float32_layers(model, self._args.is_bf16_chosen)

    def _claim(self, resumption: resuming.Resumption | None) -> None:
        """Makes the output folder this run's. A resumed run waits until it has loaded, in case that fails."""
        args, trainer, folder = self._args, self._trainer, self._folder
        # Every process sees the folder as it was. Then the first clears it, and each machine its own disk.
        for takes_turn in (trainer.is_world_process_zero(), args.should_save and args.process_index > 0):
            trainer.accelerator.wait_for_everyone()
            if not takes_turn:
                continue
            if resumption is None:
                run_folder.begin_start(folder, record.typed_settings(self.record))
                self._set_aside(folder, run_folder.outputs(folder))
            else:
                self._set_aside(folder, resumption.overtaken())
            record.write(folder, self.record)
            self._save_prompts()
            run_folder.end_start(folder)
        trainer.accelerator.wait_for_everyone()
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            self._check_shared(folder)

    def _check_shared(self, folder: Path) -> None:
        """Each process saves its own shards, so a checkpoint is whole only if all of them see `folder`."""
        # A network disk may remember that a file was missing, but it lists a folder afresh.
        is_seen = folder.is_dir() and record.FILE_NAME in os.listdir(folder)
        if not on_any_process(not is_seen):
            return
        problem = (
            f"some machines do not see {folder}, so a checkpoint would lack their shards. "
            "Use a shared disk, or set save_on_each_node=True"
        )
        if self._args.save_strategy != "no":
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=2)

    def _set_aside(self, folder: Path, paths: Sequence[Path]) -> None:
        """Moves an earlier run's `paths` out of the way. An adapter whose base is among them follows it."""
        place = run_folder.set_aside(folder, paths)
        if place is None:
            return
        moved = {folder.resolve() / path.name: place / path.name for path in paths}
        if (place / "config.json").exists():
            moved[folder.resolve()] = place
        for config in getattr(self._trainer.model, "peft_config", {}).values():
            base = config.base_model_name_or_path
            if base and Path(base).resolve() in moved:
                config.base_model_name_or_path = str(moved[Path(base).resolve()])
