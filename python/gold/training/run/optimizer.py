"""Keeps a trainer's optimizer and schedule fit for its next `train`, be they Trainer's or the user's own."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from gold.patches import is_trainers_schedule, keep_schedule
from gold.training.run.resuming import OPTIMIZER_SETTINGS

# A schedule may well end a little early, as when its steps were counted by hand.
_MOST_IDLE_SHARE = 0.1
_MOST_TRIED_STEPS = 100_000


class Optimizers(TrainerCallback):
    def __init__(self, trainer: Trainer, student: nn.Module) -> None:
        self._trainer = trainer
        self._made: Any = None
        """The optimizer, if Trainer has made it."""
        self._made_for: list[Any] = []
        """The options that it was made for, and the weights."""
        self._last_schedule: Any = None
        self.first_trained = which_train(student)

    def prepare(self, student: nn.Module) -> None:
        """Refuses the user's optimizer if it lacks weights, and drops Trainer's if it is outdated."""
        trainer = self._trainer
        wanted = [getattr(trainer.args, name) for name in ("learning_rate", *OPTIMIZER_SETTINGS)]
        wanted.append(which_train(student))
        if self._has_users_optimizer:
            self._check_holds_weights(student)
        elif trainer.optimizer is not None and wanted != self._made_for:
            trainer.optimizer = trainer.lr_scheduler = None
        self._made_for = wanted
        if self._last_schedule is not None and trainer.lr_scheduler is not self._last_schedule:
            keep_schedule(trainer)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        """Only now are any run's steps known, and the schedule is where any checkpoint left it."""
        self.check_schedule(state.global_step, state.max_steps)

    def check_schedule(self, taken: int, steps: int) -> None:
        """Refuses a schedule of the user's that ends before the run's `steps`, of which some are `taken`."""
        schedule = getattr(self._trainer.lr_scheduler, "scheduler", self._trainer.lr_scheduler)
        can_be_tried = isinstance(schedule, LRScheduler) and not isinstance(schedule, ReduceLROnPlateau)
        if can_be_tried and not is_trainers_schedule(self._trainer):
            _check_lasts(schedule, taken, steps)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Around training, in which Trainer makes an optimizer, or wraps the one that it was given."""
        is_users = self._has_users_optimizer
        try:
            yield
        finally:
            self._made = None if is_users else self._trainer.optimizer
            self._last_schedule = self._trainer.lr_scheduler

    @property
    def _has_users_optimizer(self) -> bool:
        return self._trainer.optimizer is not None and self._trainer.optimizer is not self._made

    def _check_holds_weights(self, student: nn.Module) -> None:
        """An optimizer may leave weights out on purpose, but hardly those that were unfrozen after it."""
        groups = self._trainer.optimizer.param_groups
        held = {id(weight) for group in groups for weight in group["params"]}
        if held.isdisjoint(id(weight) for weight in student.parameters() if weight.requires_grad):
            raise ValueError(
                "the optimizer holds none of the weights that the student trains. Load the student and add "
                "any adapter yourself, and make the optimizer from that model"
            )
        for (name, weight), did_train in zip(student.named_parameters(), self.first_trained, strict=False):
            if weight.requires_grad and not did_train and id(weight) not in held:
                raise ValueError(
                    f"{name} has been unfrozen, but your optimizer does not hold it. Add it with "
                    "add_param_group, or assign a new optimizer"
                )


def which_train(student: nn.Module) -> list[bool]:
    return [weight.requires_grad for weight in student.parameters()]


def _check_lasts(schedule: LRScheduler, taken: int, steps: int) -> None:
    """Steps a copy of `schedule` to the end of the run."""
    most_idle = max(int(_MOST_IDLE_SHARE * steps), 1)
    if not most_idle < steps - taken <= _MOST_TRIED_STEPS:
        return
    twin, idle = _copy_without_weights(schedule), 0
    if twin is None:
        return
    remedy = "Set max_steps or num_train_epochs to its length, or give the trainer a new one"
    with warnings.catch_warnings():
        # torch misses the optimizer's steps.
        warnings.simplefilter("ignore")
        for _ in range(taken, steps):
            idle = 0 if any(group["lr"] for group in twin.optimizer.param_groups) else idle + 1
            try:
                twin.step()
            except ValueError as error:
                raise ValueError(f"the schedule is shorter than the run ({error}). {remedy}") from None
    # A new schedule that never rises must go by something else than its steps, such as the trainer's state.
    is_unknown = idle == steps - taken and schedule.last_epoch == 0
    if idle > most_idle and not is_unknown:
        raise ValueError(
            f"the schedule's rate is 0 well before the end of the run's {steps:,} steps. {remedy}"
        )


def _copy_without_weights(schedule: LRScheduler) -> LRScheduler | None:
    """Returns a copy with an optimizer of its own, or None if the schedule holds what cannot be copied."""
    groups = (group | {"params": [torch.zeros(())]} for group in schedule.optimizer.param_groups)
    shared: dict[int, Any] = {id(schedule.optimizer): torch.optim.SGD(copy.deepcopy(list(groups)))}
    # To copy a method is to copy its object, which may be the trainer.
    shared |= {id(function): function for function in getattr(schedule, "lr_lambdas", ())}
    try:
        return copy.deepcopy(schedule, shared)
    except TypeError:
        return None
