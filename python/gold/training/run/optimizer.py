"""Keeps a trainer's optimizer and schedule fit for its next `train`, be they Trainer's or the user's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer

from gold.training.run.resuming import OPTIMIZER_SETTINGS

# A schedule may well end a little early, as when its steps were counted by hand.
_MOST_IDLE_SHARE = 0.1


class Optimizers:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._made: list[Any] = []
        """The optimizer and the schedule, as far as Trainer has made them."""
        self._made_for: list[Any] = []
        """The options that they were made for, and the weights."""

    def prepare(self, student: nn.Module, steps: int, is_resuming: bool) -> None:
        """Refuses the user's own if steps would teach nothing, and drops Trainer's if they are outdated."""
        trainer = self._trainer
        wanted = [getattr(trainer.args, name) for name in ("learning_rate", *OPTIMIZER_SETTINGS)]
        wanted.append(which_train(student))
        if self._is_users(trainer.optimizer):
            _check_holds_weights(trainer.optimizer, student)
        elif trainer.optimizer is not None and wanted != self._made_for:
            trainer.optimizer = trainer.lr_scheduler = None
        self._made_for = wanted
        if self._is_users(trainer.lr_scheduler) and not is_resuming:
            _check_lasts(trainer.lr_scheduler, steps)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Around training, in which Trainer makes what it lacks, and wraps what it was given."""
        names = [
            name for name in ("optimizer", "lr_scheduler") if not self._is_users(getattr(self._trainer, name))
        ]
        try:
            yield
        finally:
            self._made = [getattr(self._trainer, name) for name in names]

    def _is_users(self, part: object) -> bool:
        return part is not None and all(part is not each for each in self._made)


def which_train(student: nn.Module) -> list[bool]:
    return [weight.requires_grad for weight in student.parameters()]


def _check_holds_weights(optimizer: Any, student: nn.Module) -> None:
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if held.isdisjoint(id(weight) for weight in student.parameters() if weight.requires_grad):
        raise ValueError(
            "the optimizer holds none of the weights that the student trains. Load the student and add any "
            "adapter yourself, and make the optimizer from that model"
        )


def _check_lasts(schedule: Any, steps: int) -> None:
    """Only a `LambdaLR`, as transformers' schedules are, can be asked about steps that have not come."""
    most_idle = max(int(_MOST_IDLE_SHARE * steps), 1)
    if not isinstance(schedule, LambdaLR) or steps <= most_idle:
        return
    end = schedule.last_epoch + steps
    if not any(curve(step) for step in range(end - most_idle - 1, end) for curve in schedule.lr_lambdas):
        raise ValueError(
            f"the schedule's rate is 0 well before the end of the run's {steps:,} steps. Set max_steps or "
            "num_train_epochs to its length, or give the trainer a new one"
        )
