"""Which checkpoint a run goes on from, and what becomes of settings that have changed since."""

import json
import os
import re
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from gold.config import GOLDConfig
from gold.data.lineage import record_in_memory
from gold.data.order import set_epoch, shuffling_seed
from gold.models.origin import Origin, changed_settings, computing_settings, origin_of
from gold.options.data import COLUMN_FIELDS
from gold.patches import report_rates
from gold.quiet import without_message
from gold.training import reporting
from gold.training.defaults.memory import rows_of_a_step
from gold.training.run import checkpoints, record
from gold.training.run import folder as run_folder
from gold.training.run.record import upgrade_record

# The optimizer's state holds these.
OPTIMIZER_SETTINGS = ("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_SCHEDULE_SETTINGS = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
_ADAPTIVE_SCHEDULES = {"reduce_lr_on_plateau", "greedy"}
_UNCOMPARED_IN_ADAPTER = {
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "auto_mapping",
    "revision",
}
# These decide which rows are trained on, and how they are read.
_DATA_SETTINGS = (
    *("defaults", "dataset_test_size", "chat_prompts"),
    *COLUMN_FIELDS,
    *("use_privileged_context", "privileged_context_column", "max_length", "truncation_mode"),
)
# A finished run may be opened on another machine, only to save and judge its student.
_OF_THE_MACHINE = {"processes", "use_cpu", "bf16"}
# With other values of these, an evaluation still measures what it did.
_OF_TRAINING_ALONE = {
    *(entry.name for entry in fields(TrainingArguments)),
    *("processes", "lmbda", "lmbda_warmup_steps", "vary_prompts", "fingerprints.training_data"),
    *("new_prompts", "prompt_writer", "task_description"),
}
_OF_THE_BATCH = {"per_device_train_batch_size", "gradient_accumulation_steps"}


def wanted_checkpoint(option: Any) -> Any:
    """Reads `resume_from_checkpoint`, where `true` means the last checkpoint in the output folder."""
    return {"true": True, "false": None}.get(option.lower(), option) if isinstance(option, str) else option


def choose(
    wanted: str | os.PathLike[str] | bool, folder: Path, current: record.Record, only_model: bool
) -> Path | None:
    """The checkpoint to resume from. True is the run's last whole one, or None if it made none."""
    if not isinstance(wanted, bool):
        return check_named_checkpoint(wanted)
    found = checkpoints.listed(folder)
    own = [path for path in found if not _is_of_another_run(path, folder, current)]
    for path in reversed(own):
        problem = checkpoints.damage(path, only_model)
        if not problem:
            return path
        warnings.warn(f"passing over {path}: {problem}", stacklevel=2)
    if own:
        raise ValueError(f"there is no whole checkpoint to resume from in {str(folder)!r}")
    warnings.warn(f"the run in {folder} made no checkpoint, so it starts over", stacklevel=2)
    return None


def check_named_checkpoint(name: str | os.PathLike[str]) -> Path:
    """Returns the path of a checkpoint that the user has named. Raises unless it is whole."""
    path = Path(name).expanduser()
    problem = checkpoints.damage(path)
    if problem:
        raise ValueError(f"cannot resume from {os.fspath(name)!r}: {problem}")
    return path


def is_harmless(changes: Collection[str]) -> bool:
    """Whether the settings with those names differ only as they do on another machine."""
    return set(changes) <= _OF_THE_MACHINE | (_OF_THE_BATCH if "processes" in changes else set())


def _is_of_another_run(checkpoint: Path, folder: Path, current: record.Record) -> bool:
    saved, last = record.read_if_whole(checkpoint), record.read_if_whole(folder)
    if saved is None:
        return False
    if run_folder.was_starting(folder, record.typed_settings(current)):
        is_other_student = saved["student"]["name"] != current["student"]["name"]
        # A run may be made longer, and gold's own choices then follow.
        chosen = set(saved.get("chosen", ())) & set(current["chosen"])
        changes = [
            name
            for name, (old, new) in record.changes(saved, current).items()
            if not (name in chosen or (name in ("max_steps", "num_train_epochs") and new > old))
        ]
        return bool(is_other_student or changes or record.differences(saved, current))
    # Before runs had ids, a second run left the first one's checkpoints where they were.
    is_unnamed = last is not None and "run_id" not in last and not last["settings"]["resume_from_checkpoint"]
    return is_unnamed and record.run_id(saved) != record.run_id(last)


class Resumption(TrainerCallback):
    """One resumed call of `train`. `record` becomes that of what really runs."""

    def __init__(
        self,
        checkpoint: Path,
        current: record.Record,
        args: GOLDConfig,
        model: PreTrainedModel,
        scheduler: Any,
        claim_folder: Callable[["Resumption"], None],
    ) -> None:
        self._claim_folder, self._despite_changes = claim_folder, args.resume_despite_changes
        self.checkpoint, self.record, self._folder = checkpoint, current, Path(args.output_dir)
        self._saved = saved = record.read(checkpoint)
        state = json.loads((checkpoint / checkpoints.STATE).read_bytes())
        self.step, self._best = state["global_step"], Path(state.get("best_model_checkpoint") or "").name
        self._was_finished = self.step >= state["max_steps"]
        self._old_best = state.get("best_model_checkpoint")
        self._is_in_place = checkpoint.resolve().parent == self._folder.resolve()
        self._changes: dict[str, tuple[Any, Any]] = {}
        if not checkpoints.has_optimizer(checkpoint):
            warnings.warn(
                f"{checkpoint} holds only weights, so the optimizer and the schedule start anew", stacklevel=2
            )
        if saved is None:
            return
        # A run that began by dealing out a stream's files, and not its rows, has to keep that order.
        current["shares_files"] = upgrade_record(saved)["shares_files"] and saved["processes"] > 1
        # The first release knew images by their paths, and a run that it began goes on doing so.
        if saved["fingerprints"]["training_data"] == current["data_with_paths"]:
            current["fingerprints"]["training_data"] = current["data_with_paths"]
        differences = record.differences(saved, current)
        if differences:
            message = f"{checkpoint} is from a run that differs in {' and '.join(differences)}"
            if {"the training data", "the student tokenizer", "the split of long rows"} & set(differences):
                message += _changed_data_settings(saved, current)
            self._refuse(message)
        if checkpoints.has_optimizer(checkpoint):
            self._keep_settings(saved, args, scheduler)
            if current.get("reads_images") and "freeze_vision_tower" in record.changes(saved, current):
                raise ValueError(
                    f"freeze_vision_tower cannot change, since the optimizer in {checkpoint} has other "
                    "weights. Start a new run with that checkpoint as its student"
                )
        self._changes = {
            **record.changes(saved, current),
            **_adapter_changes(checkpoint, model),
            **_config_changes(checkpoint, saved, model),
            **{
                f"fingerprints.{name}": (value, current["fingerprints"].get(name))
                for name, value in saved["fingerprints"].items()
                if value != current["fingerprints"].get(name)
            },
        }
        if hasattr(model, "active_peft_config"):
            self._check_adapter(saved["student"], origin_of(model))
            current["student"]["adapter"] = saved["student"].get("adapter", current["student"]["adapter"])
        else:
            self._check_student(saved["student"], current["student"], record_in_memory(model))
            current["student"] = saved["student"]
        before = {name: old for name, (old, _) in self._changes.items()}
        earlier = [{"until_step": self.step, "settings": before}] if before else []
        current["earlier_settings"] = [*upgrade_record(saved)["earlier_settings"], *earlier]
        if self._is_in_place:
            current["run_id"] = record.run_id(saved)

    def _refuse(self, message: str) -> None:
        """Raises, or only warns if the user has asked to resume despite changes."""
        if not self._despite_changes:
            raise ValueError(f"{message}. To go on all the same, set resume_despite_changes=True")
        warnings.warn(message, stacklevel=3)

    def _check_student(self, saved: record.Record, current: record.Record, its_run: Any) -> None:
        """The checkpoint's weights replace the student's, so naming another student would do nothing.

        `its_run` is the record of the last run that trained the student in this process, if any.
        """
        if current["name"] and self._is_of_this_run(Path(current["name"])):
            return
        old, new = saved["name"], current["name"]
        if old == new:
            is_anothers = its_run is not None and record.run_id(its_run) != record.run_id(self._saved)
            known_by = "fingerprint" if is_anothers else "files"
            if len({saved.get(known_by), current.get(known_by)} - {None}) > 1:
                self._refuse(
                    f"{new!r} has other weights than when the run began, and {self.checkpoint} replaces "
                    "them. To train that student, leave out resume_from_checkpoint"
                )
            return
        message = f"the student stays {old!r}: {self.checkpoint} replaces the weights of {new!r}"
        if None in (saved.get("fingerprint"), current.get("fingerprint")):
            warnings.warn(message, stacklevel=3)
        elif saved["fingerprint"] != current["fingerprint"]:
            self._refuse(f"{message}. To train that student, leave out resume_from_checkpoint")

    def _check_adapter(self, saved: record.Record, origin: Origin) -> None:
        """As `_check_student`, for a student that is a saved adapter."""
        folder, fingerprint = origin.adapter_folder, origin.adapter_fingerprint
        if folder and saved.get("adapter", fingerprint) != fingerprint and not self._is_of_this_run(folder):
            self._refuse(
                f"the adapter in {folder} is not the one that the run began with, and {self.checkpoint} "
                "replaces its weights. To train that adapter, leave out resume_from_checkpoint"
            )

    def _is_of_this_run(self, folder: Path) -> bool:
        if folder.resolve() == self.checkpoint.resolve():
            return True
        return record.run_id(record.read_if_whole(folder)) == record.run_id(self._saved)

    def _keep_settings(self, saved: record.Record, args: GOLDConfig, scheduler: Any) -> None:
        """Puts back the settings that the checkpoint's state would override."""
        settings, plugin = self.record["settings"], args.deepspeed_plugin
        is_fixed = (
            {saved["settings"]["lr_scheduler_type"], settings["lr_scheduler_type"]} & _ADAPTIVE_SCHEDULES
            or not isinstance(scheduler, LambdaLR | None)
            or "layerwise" in saved["settings"]["optim"]
            or (plugin is not None and "scheduler" in plugin.deepspeed_config)
        )
        kept = OPTIMIZER_SETTINGS + (_SCHEDULE_SETTINGS if is_fixed else ())
        for name, (old, new) in record.changes(saved, self.record).items():
            if name in kept:
                self._refuse(
                    f"{name} stays {old!r}, as in {self.checkpoint}. For {new!r}, start a new run with "
                    "that checkpoint as its student"
                )
                value = getattr(args, name)
                setattr(args, name, type(value)(old) if isinstance(value, Enum) else old)
                settings[name] = old

    def overtaken(self) -> list[Path]:
        """What the output folder holds that this run must neither overwrite nor take for its own."""
        folder, own = self._folder, record.run_id(self._saved)
        if not self._is_in_place:
            return run_folder.outputs(folder)
        others = [
            path
            for path in checkpoints.listed(folder)
            if not (path.name == self._best and checkpoints.step(path) <= self.step)
            and not checkpoints.damage(path)
            and (checkpoints.step(path) > self.step or record.run_id(record.read(path)) not in (own, None))
        ]
        is_other_folder = record.run_id(record.read_if_whole(folder)) != own
        # The saved student may be the only copy of a best checkpoint that was deleted.
        has_lost_best = bool(self._best) and not (folder / self._best).is_dir()
        is_other_student = others or self._changes or is_other_folder or has_lost_best
        return others + (run_folder.student_files(folder) if is_other_student else [])

    def finding_best_checkpoint(self) -> AbstractContextManager[None]:
        """Drops Trainer's message that the best checkpoint is gone, if it has only moved with its folder."""
        if self._best and (self.checkpoint.parent / self._best).is_dir():
            return without_message("transformers.trainer", f"The best checkpoint {self._old_best} ")
        return nullcontext()

    def _check_place_in_data(self, saved: record.Record, is_stream: bool, epoch: float) -> None:
        """A checkpoint knows its place in the data only as a number of steps."""
        if saved.get("is_stream", self.record["is_stream"]) != self.record["is_stream"]:
            self._refuse(
                f"the data was {'' if saved['is_stream'] else 'not '}streamed before, and the other way has "
                "another order, so rows would be skipped or repeated"
            )
        orders = [_order(each["settings"], is_stream) for each in (upgrade_record(saved), self.record)]
        if orders[0] != orders[1] and (is_stream or epoch % 1):
            self._refuse(
                f"the rows came {orders[0]}, and would now come {orders[1]}, so some would be skipped or "
                "repeated. To change only the seed of sampling, keep the old one as data_seed"
            )
        old, new = (rows_of_a_step(each["settings"], each["processes"]) for each in (saved, self.record))
        if old != new:
            self._refuse(
                f"a step had {old} rows, and would now have {new}, so rows would be skipped or repeated. "
                f"Make per_device_train_batch_size x gradient_accumulation_steps x processes equal {old}"
            )
        elif is_stream and self.record["shares_files"] and saved["processes"] != self.record["processes"]:
            self._refuse(
                f"the stream was shared between {saved['processes']} processes, and with another number "
                "rows would be skipped or repeated"
            )

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._saved is not None and not (self._was_finished and state.global_step >= state.max_steps):
            is_stream = not has_length(parts["train_dataloader"])
            self._check_place_in_data(self._saved, is_stream, state.epoch or 0)
        # With several processes, Trainer's own call does not reach the sampler once batches are skipped.
        set_epoch(parts["train_dataloader"], int(state.epoch or 0))
        # Trainer has just taken these intervals, and this path, from the checkpoint.
        state.compute_steps(args, state.max_steps)
        if self._best and (best := self.checkpoint.parent / self._best).is_dir():
            state.best_model_checkpoint = str(best)
        is_measured_anew = not self._changes.keys() <= _OF_TRAINING_ALONE
        if is_measured_anew:
            _set_evaluations_aside(state)
        named = ", ".join(f"{name} from {old!r} to {new!r}" for name, (old, new) in self._changes.items())
        if named and self._saved is not None and state.global_step >= state.max_steps:
            if any(name.startswith(("adapter.", "config.")) for name in self._changes):
                raise ValueError(
                    f"{self.checkpoint} has no step left to take, and was not trained with these "
                    f"changes: {named}. To train anew, leave out resume_from_checkpoint"
                )
            message = (
                f"{self.checkpoint} has no step left to take, so these changes do nothing: {named}. "
                "To train anew, leave out resume_from_checkpoint"
            )
            if is_harmless(self._changes):
                warnings.warn(message, stacklevel=2)
            else:
                self._refuse(message)
            kept = {name: value for name, value in self._saved.items() if name not in ("files", "checksums")}
            self._changes = {}
            self.record |= {"earlier_settings": [], **kept, "run_id": self.record["run_id"]}
        elif named:
            warnings.warn(f"after step {self.step}, the resumed run changes {named}", stacklevel=2)
        if self._changes and (
            is_measured_anew or self._changes.keys() & {"metric_for_best_model", "greater_is_better"}
        ):
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        self._claim_folder(self)
        if state.is_world_process_zero:
            reporting.rewind(self._folder, self.step)


def _order(settings: record.Record, is_stream: bool) -> str:
    """Describes the order in which a run with those `settings` takes its rows."""
    seed = shuffling_seed(settings, is_stream)
    return "unshuffled" if seed is None else f"shuffled by the seed {seed}"


def _set_evaluations_aside(state: TrainerState) -> None:
    """Renames the scores so far, so that none is compared with one of another loss or of other rows."""
    state.log_history = [
        {re.sub("^eval_", "earlier_eval_", name): value for name, value in log.items()}
        for log in state.log_history
    ]


def _changed_data_settings(saved: record.Record, current: record.Record) -> str:
    """Sentences that name the flags which may be why the same files now give other rows."""
    old, new = upgrade_record(saved)["settings"], current["settings"]
    sentences = ""
    for name in _DATA_SETTINGS:
        if old.get(name) != new.get(name):
            before = f"no --{name}" if old.get(name) is None else f"--{name} {old[name]}"
            now = "none" if new.get(name) is None else f"--{name} {new[name]}"
            sentences += f". That run had {before}, and this one has {now}"
    return sentences


def _adapter_changes(checkpoint: Path, model: PreTrainedModel) -> dict[str, tuple[Any, Any]]:
    path, config = checkpoint / "adapter_config.json", getattr(model, "active_peft_config", None)
    if config is None or not path.exists():
        return {}
    saved = json.loads(path.read_bytes())
    changes = {}
    for name, value in config.to_dict().items():
        old, new = saved.get(name), record.as_json(value)
        if isinstance(value, set) and isinstance(old, list):
            old, new = sorted(old), sorted(value)
        if name in saved.keys() - _UNCOMPARED_IN_ADAPTER and old != new:
            changes[f"adapter.{name}"] = old, new
    return changes


def _config_changes(
    checkpoint: Path, saved: record.Record, model: PreTrainedModel
) -> dict[str, tuple[Any, Any]]:
    """An adapter's checkpoint has no config, so the record has that of its base."""
    path, old = checkpoint / "config.json", saved["student"].get("config", {})
    if path.exists() and not old:
        whole = json.loads(path.read_bytes())
        old = whole.get("text_config", whole)
    changes = changed_settings(old, computing_settings(model.config))
    return {f"config.{name}": values for name, values in changes.items()}


def reschedule(scheduler: LambdaLR, rates: list[float]) -> None:
    """Puts a loaded schedule on the curve of this run's settings, whose peaks are `rates`."""
    scheduler.base_lrs = list(rates)
    for group, rate, curve in zip(scheduler.optimizer.param_groups, rates, scheduler.lr_lambdas, strict=True):
        group["initial_lr"], group["lr"] = rate, rate * curve(scheduler.last_epoch)
    report_rates(scheduler)
