"""Finds out before the first step whether the run's student and checkpoints can be saved."""

import io
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from gold.config import GOLDConfig
from gold.models.collectives import on_all_processes
from gold.models.saving import save_without_weights
from gold.tokens.vocabulary import Vocabulary
from gold.training.run import checkpoints

# Each keeps two numbers for a weight, in its dtype. Of other optimizers' state nothing is assumed.
_PLAIN_ADAMS = ("adamw_torch", "adamw_torch_fused")


class TrialSave(TrainerCallback):
    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        """`vocabulary` gives the student's, which a resumed run may replace."""
        self._vocabulary = vocabulary

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        def try_saving() -> None:
            if args.should_save:
                _try_files(parts["model"], self._vocabulary(), args)
                _check_room(parts["model"], args, state)

        on_all_processes(try_saving)


def _try_files(model: Any, vocabulary: Vocabulary, args: GOLDConfig) -> None:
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


def _check_room(model: Any, args: GOLDConfig, state: Any) -> None:
    """Counts only what is sure to be written, so a run that fits is never refused."""
    trained = sum(_bytes(weight) for weight in model.parameters() if weight.requires_grad)
    student = trained if hasattr(model, "peft_config") else sum(map(_bytes, model.parameters()))
    has_adams_state = args.optim in _PLAIN_ADAMS and not args.save_only_model
    count = _new_checkpoints(args, state)
    needed = student + count * (student + 2 * trained * has_adams_state)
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


def _new_checkpoints(args: GOLDConfig, state: Any) -> int:
    """How many more checkpoints the folder will hold at the end than it does now."""
    if args.save_strategy == "no" or state.global_step >= state.max_steps:
        return 0
    saves = 1
    if args.save_strategy == "steps":
        interval = args.save_steps if args.save_steps >= 1 else math.ceil(args.save_steps * state.max_steps)
        saves = math.ceil(state.max_steps / interval) - int(state.global_step // interval)
    elif args.save_strategy == "epoch":
        saves = max(int(state.num_train_epochs - (state.epoch or 0)), 1)
    if args.save_total_limit and args.save_total_limit > 0:
        held = len(checkpoints.listed(Path(args.output_dir)))
        return min(saves, max(args.save_total_limit - held, 0))
    return saves
