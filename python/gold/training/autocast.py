"""Takes accelerate's autocast off the student wherever it should compute as the saved one does.

accelerate puts a `forward` with autocast on the model, and can only take it off for good. Outside gold's own
passes nothing centres the head, so a student such as pythia-70m would write nonsense through it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import Trainer

from gold.models.precision.dtypes import compute_dtype
from gold.patches import attention_of


def can_run_in_float32(trainer: Trainer) -> bool:
    """Whether the student, without autocast, computes as it does once it is saved and loaded again."""
    model = trainer.model
    takes_only_half = "flash" in attention_of(model.config)
    is_float32 = all(weight.dtype == torch.float32 for weight in model.parameters())
    return is_float32 and not (takes_only_half or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def _take_off(trainer: Trainer) -> dict[str, Any]:
    """Returns the student's attributes that put its autocast back."""
    attributes = vars(trainer.model)
    wrapped = dict(attributes)
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    return {name: value for name, value in wrapped.items() if attributes.get(name) is not value}


@contextmanager
def as_when_saved(trainer: Trainer) -> Iterator[None]:
    """Turns mixed precision off where it can, since its rounding changes which answers are right."""
    if not can_run_in_float32(trainer):
        with trainer.accelerator.autocast():
            yield
        return
    taken_off = _take_off(trainer)
    try:
        yield
    finally:
        vars(trainer.model).update(taken_off)


class StudentsAutocast:
    """Has autocast on the student only while the trainer works, so that its user gets the plain model."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._is_on = trainer, False
        self._taken_off: dict[str, Any] = {}

    @contextmanager
    def on(self) -> Iterator[None]:
        trainer = self._trainer
        if self._is_on or not compute_dtype(trainer.args):
            yield
            return
        vars(trainer.model).update(self._taken_off)
        self._is_on = True
        try:
            yield
        finally:
            self._is_on = False
            self._taken_off = _take_off(trainer) if can_run_in_float32(trainer) else {}
