"""The half of the trainer that saves, resumes, stops and pushes."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import rotate_checkpoints

from gold.config import GOLDConfig
from gold.run import checkpoints, hub, record
from gold.run.guards import Guard
from gold.sharding.weights import is_sharded, local_parts


class DurableTrainer(Trainer):
    """A `Trainer` whose checkpoints are whole, finite, and say what they were trained on."""

    args: GOLDConfig

    def __init__(self, run: record.Record, **arguments: Any) -> None:
        self._record = run
        self._staging: Path | None = None
        self._owns_branch = False
        super().__init__(**arguments)
        self._guard = Guard(self.accelerator)
        self.add_callback(self._guard)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = Path(self.args.output_dir)
        checkpoint = checkpoints.choose(resume_from_checkpoint, folder) if resume_from_checkpoint else None
        if checkpoint is not None:
            self._check_same_run(checkpoint)
            self._owns_branch = True
        if self.args.push_to_hub:
            self._open_branch()
        # Every process has seen the folder as it was.
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            record.write(folder, self._record)
        self.accelerator.wait_for_everyone()
        if (self.is_fsdp_enabled or self.is_deepspeed_enabled) and not (folder / record.FILE_NAME).exists():
            warnings.warn(
                f"this machine does not see {folder}, so checkpoints will lack its shards. "
                "Use a shared disk, or set save_on_each_node=True",
                stacklevel=2,
            )
        with self._guard.catching_signals():
            return super().train(checkpoint and str(checkpoint), *args, **kwargs)

    def _check_same_run(self, checkpoint: Path) -> None:
        saved = record.read(checkpoint)
        if changes := saved and record.differences(saved, self._record):
            message = f"{checkpoint} is from a run that differs in {' and '.join(changes)}"
            if not self.args.resume_despite_changes:
                raise ValueError(f"{message}. To go on all the same, set resume_despite_changes=True")
            warnings.warn(message, stacklevel=2)

    def _on_any_process(self, flag: bool) -> bool:
        return bool(
            self.accelerator.reduce(torch.tensor(int(flag), device=self.args.device), reduction="sum")
        )

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        is_spoiled = not all(part.isfinite().all() for part in local_parts(self.model))
        # A whole model may be saved by one process alone.
        if self._on_any_process(is_spoiled) if is_sharded(self.model) else is_spoiled:
            raise FloatingPointError(
                f"the student's weights are not finite after step {self.state.global_step}, "
                "so they are not saved"
            )
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save:
            record.write(folder, self._record)
        # With sharded state Trainer saves no model. That suits only a checkpoint that stays here.
        saves_shards = self.is_fsdp_enabled and "FULL" not in str(
            self.accelerator.state.fsdp_plugin.state_dict_type
        )
        if saves_shards and (self._staging is None or self.args.push_to_hub):
            state = self.accelerator.get_state_dict(self.model)
            if self.args.should_save:
                self._save(str(folder), state_dict=state)
        super().save_model(str(folder), _internal_call)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        with self.args._being_saved():
            super()._save(*args, **kwargs)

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
            if self.state.best_model_checkpoint != best:
                self.state.best_model_checkpoint = str(folder / name)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                self.state.save_to_json(staging / name / "trainer_state.json")
                checkpoints.publish(staging / name, folder / name, self._record)
        except FloatingPointError:
            raise
        # Each library that writes a part has its own error for a full disk.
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
            rotate_checkpoints(
                str(folder), save_total_limit=limit, best_model_checkpoint=best, use_mtime=True
            )

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:
            with self.args._being_saved():
                super()._push_from_checkpoint(checkpoint_folder)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.hub_revision is not None or self.args.push_to_hub_revision:
            if self.hub_model_id is None:
                self.init_hf_repo(**{name: kwargs[name] for name in ("token", "private") if name in kwargs})
            self._open_branch(kwargs.get("token"))
        return super().push_to_hub(*args, **kwargs)

    def _open_branch(self, token: str | None = None) -> None:
        args = self.args
        is_guarded = (
            args.push_to_hub_revision or args.hub_model_revision != "main"
        ) and not self._owns_branch
        if self.is_world_process_zero() and (is_guarded or args.hub_revision is not None):
            hub.open_branch(
                self.hub_model_id,
                args.hub_revision or "main",
                token or args.hub_token,
                may_replace=args.overwrite_hub_revision or not is_guarded,
            )
        self._owns_branch = True

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            hub.add_to_card(Path(self.args.output_dir) / "README.md", self._record)
