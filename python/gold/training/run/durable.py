"""The part of the trainer that saves, resumes and stops."""

import os
import shutil
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch.optim.lr_scheduler import LambdaLR

from gold.data.multi_teacher import teacher_name
from gold.models.precision.attention import (
    has_float32_attention,
    has_float32_layers,
    set_float32_attention,
    set_float32_layers,
)
from gold.models.saving import complete_adapter, ready_to_serve, save_processor
from gold.models.sharding.gathering import state_on_disk
from gold.models.sharding.weights import is_sharded, local_parts
from gold.models.transfer import to_device
from gold.rollout.functions import FunctionError
from gold.rollout.teacher_answers import TeacherAnswers
from gold.teachers.averaged import AveragedTeacher
from gold.teachers.protocol import Teacher, UnavailableError
from gold.tokens.vocabulary import Vocabulary
from gold.training.progress import replace_printers
from gold.training.run import checkpoints, hub, record, resuming
from gold.training.run import folder as run_folder
from gold.training.run.averaging import Averaging
from gold.training.run.guards import Guard
from gold.training.run.pushing import PushingTrainer
from gold.training.run.restoring import restore
from gold.training.run.trial_save import TrialSave


class DurableTrainer(PushingTrainer):
    """A `Trainer` whose checkpoints are whole, finite, and say what they were trained on."""

    def __init__(
        self,
        run: record.Record,
        vocabulary: Vocabulary,
        teachers: Mapping[str | None, Teacher],
        **arguments: Any,
    ) -> None:
        self._vocabulary, self._teachers = vocabulary, teachers
        self._record = {**run, "run_id": uuid.uuid4().hex}
        self._first_record = run
        self._staging: Path | None = None
        self._held: set[Path] = set()
        self._teacher_answers = TeacherAnswers()
        super().__init__(**arguments)
        replace_printers(self)
        self._guard = Guard(self.accelerator)
        self.add_callback(self._guard)
        self.add_callback(TrialSave(lambda: self._vocabulary))
        averaged = {id: teacher for id, teacher in teachers.items() if isinstance(teacher, AveragedTeacher)}
        self._averaging = Averaging(averaged)
        if averaged:
            self.add_callback(self._averaging)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = Path(self.args.output_dir)
        with self._holding(folder):
            resumption = self._begin(resume_from_checkpoint, folder)
            self._averaging.resumed_from = resumption.checkpoint if resumption else None
            if resumption is not None:
                self.add_callback(resumption)
            finding_best = resumption.finding_best_checkpoint() if resumption else nullcontext()
            try:
                with self._guard.catching_signals(), finding_best:
                    output = super().train(resumption and str(resumption.checkpoint), *args, **kwargs)
                    # A signal during the last step's evaluation would cost the caller's save.
                    is_stopping = self._guard.agree_to_stop("after the last step")
                    if is_stopping and self.args.save_strategy == "no":
                        self._save_checkpoint(self.model_wrapped, None)
                    return output
            except (UnavailableError, FunctionError) as error:
                if not self.state.global_step:
                    raise
                self.model.zero_grad()
                self._save_checkpoint(self.model_wrapped, None)
                saved = folder / f"checkpoint-{self.state.global_step}"
                raise type(error)(f"{error}\nSaved {saved}. Go on with resume_from_checkpoint") from error
            finally:
                self.remove_callback(resuming.Resumption)

    @property
    def _models(self) -> dict[str, Any]:
        return {"student": self.model} | {
            teacher_name(id): teacher.model for id, teacher in self._teachers.items()
        }

    def _current_record(self) -> record.Record:
        roles = [role for role, model in self._models.items() if model and has_float32_attention(model)]
        whole = [role for role in roles if has_float32_layers(self._models[role])]
        return {**self._record, "float32_attention": roles, "float32_layers": whole}

    @contextmanager
    def _holding(self, folder: Path) -> Iterator[None]:
        """Keeps other runs out of `folder`."""
        if (place := folder.resolve()) in self._held or not self.is_world_process_zero():
            yield
            return
        with run_folder.locked(folder):
            self._held.add(place)
            try:
                yield
            finally:
                self._held.remove(place)

    def _find_checkpoint(self, wanted: Any) -> Path | None:
        """The checkpoint that `wanted` means, if any. Options that were left unset take its run's values."""
        if not wanted:
            return None
        run = record.refreshed(self._first_record, self.args)
        checkpoint = resuming.choose(wanted, Path(self.args.output_dir), run, self.args.save_only_model)
        if checkpoint is not None and (saved := record.read(checkpoint)):
            self._take_up_choices(saved)
        return checkpoint

    def _take_up_choices(self, saved: record.Record) -> None:
        raise NotImplementedError

    def _begin(self, wanted: Any, folder: Path) -> resuming.Resumption | None:
        args, resumption = self.args, None
        (run_id,) = broadcast_object_list([uuid.uuid4().hex])
        checkpoint = self._find_checkpoint(wanted)
        run = {**record.refreshed(self._first_record, args), "run_id": run_id}
        if checkpoint is not None:
            self._teacher_answers.restore(checkpoint)
            resumption = resuming.Resumption(
                checkpoint, run, args, self.model, self.lr_scheduler, partial(self._claim, folder)
            )
            for role in (record.read(checkpoint) or {}).get("float32_attention", ()):
                if model := self._models.get(role):
                    set_float32_attention(model, True)
            for role in (record.read(checkpoint) or {}).get("float32_layers", ()):
                if model := self._models.get(role):
                    set_float32_layers(model, args.is_bf16_chosen)
            self._owns_branch = True
        if args.push_to_hub:
            self._open_branch()
        self._record = run
        if resumption is None:
            self._claim(folder, None)
        return resumption

    def _claim(self, folder: Path, resumption: resuming.Resumption | None) -> None:
        """Makes `folder` this run's. A resumed run waits until it has loaded, in case that fails."""
        args, run = self.args, self._record
        # Every process sees the folder as it was. Then the first clears it, and each machine its own disk.
        for takes_turn in (self.is_world_process_zero(), args.should_save and args.process_index > 0):
            self.accelerator.wait_for_everyone()
            if not takes_turn:
                continue
            if resumption is None:
                run_folder.begin_start(folder, record.typed_settings(run))
                self._set_aside(folder, run_folder.outputs(folder))
            else:
                self._set_aside(folder, resumption.overtaken())
            record.write(folder, run)
            run_folder.end_start(folder)
        self.accelerator.wait_for_everyone()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            self._check_shared(folder)

    def _check_shared(self, folder: Path) -> None:
        """Each process saves its own shards, so a checkpoint is whole only if all of them see `folder`."""
        # A network disk may remember that a file was missing, but it lists a folder afresh.
        is_seen = folder.is_dir() and record.FILE_NAME in os.listdir(folder)
        if not self._on_any_process(not is_seen):
            return
        problem = (
            f"some machines do not see {folder}, so a checkpoint would lack their shards. "
            "Use a shared disk, or set save_on_each_node=True"
        )
        if self.args.save_strategy != "no":
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=2)

    def _set_aside(self, folder: Path, paths: Sequence[Path]) -> None:
        if (place := run_folder.set_aside(folder, paths)) is None:
            return
        # An adapter's base may be among what has moved.
        moved = {folder.resolve() / path.name: place / path.name for path in paths}
        if (place / "config.json").exists():
            moved[folder.resolve()] = place
        for config in getattr(self.model, "peft_config", {}).values():
            if (base := config.base_model_name_or_path) and Path(base).resolve() in moved:
                config.base_model_name_or_path = str(moved[Path(base).resolve()])

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # Sharded state is saved under the model's own names.
        if self.is_fsdp_enabled or any(Path(resume_from_checkpoint).glob("pytorch_model_fsdp*")):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            restore(self.model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        best = Path(self.state.best_model_checkpoint or "")
        if problem := checkpoints.damage(best):
            raise ValueError(f"cannot load the best checkpoint, {best}: {problem}")
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            super()._load_best_model()
        else:
            restore(self.model, best)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        rates = list(getattr(self.lr_scheduler, "base_lrs", ()))
        super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(self.lr_scheduler, LambdaLR):
            resuming.reschedule(self.lr_scheduler, rates)

    def _on_any_process(self, flag: bool) -> bool:
        return bool(self._sum_over_processes(torch.tensor(int(flag))))

    def _sum_over_processes(self, values: torch.Tensor) -> torch.Tensor:
        """From the host to the host. A process that is alone has no need to wait for its device."""
        if self.accelerator.num_processes == 1:
            return values
        return self.accelerator.reduce(to_device(values, self.args.device), reduction="sum").cpu()

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        is_spoiled = not all(part.isfinite().all() for part in local_parts(self.model))
        # A whole model may be saved by one process alone.
        if self._on_any_process(is_spoiled) if is_sharded(self.model) else is_spoiled:
            raise FloatingPointError(
                f"the student's weights are not finite after step {self.state.global_step}, "
                "so they are not saved"
            )
        folder = Path(output_dir or self.args.output_dir).expanduser()
        # An adapter is small, and under ZeRO-3 Trainer gathers nothing else.
        is_small = self.is_deepspeed_enabled and hasattr(self.model, "peft_config")
        if is_small or not is_sharded(self.model):
            super().save_model(str(folder), _internal_call)
            return
        # A checkpoint with sharded state needs no whole model, unless it goes to the hub.
        saves_shards = self.is_fsdp_enabled and "FULL" not in str(
            self.accelerator.state.fsdp_plugin.state_dict_type
        )
        if saves_shards and self._staging is not None and not self.args.push_to_hub:
            return
        # Trainer would gather the whole model in one process's memory.
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        scratch = folder if self._staging is None else self._staging.parent
        state = state_on_disk(model, scratch, self.args.should_save)
        if self.args.should_save:
            self._save(str(folder), state_dict=state)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._staging is not None or not self.args.should_save:
            with self.args._being_saved(), ready_to_serve(self.model, self._vocabulary):
                super()._save(output_dir, state_dict)
                self._save_processor(output_dir or self.args.output_dir)
            return
        folder = Path(output_dir or self.args.output_dir)
        staged = folder / f"{checkpoints.STAGING}-{self.args.process_index}"
        try:
            with self._holding(folder), self.args._being_saved():
                if record.run_id(record.read_if_whole(folder)) != self._record["run_id"]:
                    # An untrained student's run may yet resume from the checkpoints.
                    earlier = run_folder.outputs if self.state.global_step else run_folder.student_files
                    self._set_aside(folder, earlier(folder))
                shutil.rmtree(staged, ignore_errors=True)
                with ready_to_serve(self.model, self._vocabulary):
                    super()._save(str(staged), state_dict)
                    self._save_processor(staged)
                    complete_adapter(self.model, self._vocabulary.tokenizer, staged)
                hub.write_card(staged / "README.md", self._record, hasattr(self.model, "peft_config"))
                self._set_aside(folder, run_folder.clashing(staged, folder))
                record.write(staged, self._current_record())
                run_folder.install_student(staged, folder)
        # Each library that writes a part has its own error for a full disk.
        except Exception as error:
            raise OSError(f"cannot save the student to {folder}: {error}") from error
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _save_processor(self, folder: str | Path) -> None:
        if self.args.should_save:
            save_processor(self.model, self._vocabulary, folder)

    def _get_output_dir(self, trial: Any) -> str:
        return super()._get_output_dir(trial) if self._staging is None else str(self._staging)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder, name = Path(self._get_output_dir(trial)), f"checkpoint-{self.state.global_step}"
        staging, best = folder / checkpoints.STAGING, self.state.best_model_checkpoint
        if self.args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        self._staging = staging
        try:
            super()._save_checkpoint(model, trial)
            self._averaging.save(staging / name, self.args.should_save)
            if self.state.best_model_checkpoint != best:
                self.state.best_model_checkpoint = str(folder / name)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                self._teacher_answers.save(staging / name)
                self.state.save_to_json(staging / name / checkpoints.STATE)
                checkpoints.publish(staging / name, folder / name, self._current_record())
        except FloatingPointError:
            raise
        except Exception as error:
            shutil.rmtree(staging, ignore_errors=True)
            raise OSError(f"cannot save {folder / name}: {error}. Earlier checkpoints are intact") from error
        finally:
            self._staging = None
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder / name))
        if self.args.should_save:
            limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
            checkpoints.rotate(folder / name, limit, best, self.args.save_only_model)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:
            super()._push_from_checkpoint(checkpoint_folder)
