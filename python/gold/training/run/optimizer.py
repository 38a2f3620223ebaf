"""Keeps a trainer's optimizer and schedule fit for its next `train`, be they Trainer's or the user's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer

from gold.patches import will_remake_schedule
from gold.training.run.resuming import OPTIMIZER_SETTINGS

# A schedule may well end a little early, as when its steps were counted by hand.
_MOST_IDLE_SHARE = 0.1


class Optimizers:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._made: Any = None
        """The optimizer, if Trainer has made it."""
        self._made_for: list[Any] = []
        """The options that it was made for, and the weights."""

    def prepare(self, student: nn.Module, steps: int | None, is_resuming: bool) -> None:
        """Refuses the user's own if steps would teach nothing, and drops Trainer's if they are outdated.

        `steps` are the whole run's, if they are known.
        """
        trainer = self._trainer
        wanted = [getattr(trainer.args, name) for name in ("learning_rate", *OPTIMIZER_SETTINGS)]
        wanted.append(which_train(student))
        if self._has_users_optimizer:
            _check_holds_weights(trainer.optimizer, student)
        elif trainer.optimizer is not None and wanted != self._made_for:
            trainer.optimizer = trainer.lr_scheduler = None
        self._made_for = wanted
        schedule = trainer.lr_scheduler
        # Only a `LambdaLR`, as transformers' schedules are, can be asked about steps that have not come.
        if isinstance(schedule, LambdaLR) and steps and not will_remake_schedule(trainer):
            # A checkpoint puts the schedule back to its run's own count.
            _check_lasts(schedule, 0 if is_resuming else schedule.last_epoch, steps)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Around training, in which Trainer makes an optimizer, or wraps the one that it was given."""
        is_users = self._has_users_optimizer
        try:
            yield
        finally:
            self._made = None if is_users else self._trainer.optimizer

    @property
    def _has_users_optimizer(self) -> bool:
        return self._trainer.optimizer is not None and self._trainer.optimizer is not self._made


def which_train(student: nn.Module) -> list[bool]:
    return [weight.requires_grad for weight in student.parameters()]


def _check_holds_weights(optimizer: Any, student: nn.Module) -> None:
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if held.isdisjoint(id(weight) for weight in student.parameters() if weight.requires_grad):
        raise ValueError(
            "the optimizer holds none of the weights that the student trains. Load the student and add any "
            "adapter yourself, and make the optimizer from that model"
        )


def _check_lasts(schedule: LambdaLR, start: int, steps: int) -> None:
    most_idle, end = max(int(_MOST_IDLE_SHARE * steps), 1), start + steps
    if steps <= most_idle:
        return
    if not any(curve(step) for step in range(end - most_idle - 1, end) for curve in schedule.lr_lambdas):
        raise ValueError(
            f"the schedule's rate is 0 well before the end of the run's {steps:,} steps. Set max_steps or "
            "num_train_epochs to its length, or give the trainer a new one"
        )
