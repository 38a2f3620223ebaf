"""Teaches the student's last hidden states to hold what the teacher's do.

A tuned teacher's probabilities say little more than its text. Its states also say what it has made of the
prompt, and what it nearly wrote. The two models' features differ, so a linear probe, which is trained beside
the student, predicts the teacher's from the student's. The student learns from the probe's error.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from accelerate.utils import reduce
from torch import Tensor, nn

_LEAST_VARIANCE = 1e-6
_ADAM_BETAS, _ADAM_EPSILON = (0.9, 0.999), 1e-8


class StatePairs(NamedTuple):
    """A batch's states of both models, at the places where they have read the same text."""

    student: Tensor
    teacher: Tensor
    weights: Tensor


class _Standardiser:
    """Gives each feature of a model's states a mean of 0 and a variance of 1, over the rows of a step.

    A running mean would lag behind the student's, which then learns far less.
    """

    def __init__(self, batches: Sequence[Tensor]) -> None:
        self.count = _total(torch.full([], len(each), device=each.device) for each in batches).clamp(min=1)
        self._mean = _total(each.float().sum(dim=0) for each in batches) / self.count
        squares = _total((each.float() - self._mean).square().sum(dim=0) for each in batches)
        self.scales = (squares / self.count + _LEAST_VARIANCE).rsqrt()

    def __call__(self, states: Tensor) -> Tensor:
        return (states.float() - self._mean) * self.scales


class Probe(nn.Module):
    """Predicts a teacher's standardised states from the student's.

    A step calls `survey` with all of its batches, then the probe with each of them, and then `update`.
    It has its own Adam, since the run's optimizer may be the user's, sharded, or scale its gradients.
    """

    weight: Tensor
    moments: Tensor
    steps: Tensor

    def __init__(self, student_width: int, teacher_width: int) -> None:
        super().__init__()
        # From zeros, the student would learn nothing until the probe has.
        noise = torch.rand(student_width, teacher_width, generator=torch.Generator().manual_seed(0))
        self.register_buffer("weight", (2 * noise - 1) / student_width**0.5)
        self.register_buffer("moments", torch.zeros(2, student_width, teacher_width))
        self.register_buffer("steps", torch.zeros(()))
        self._gradient: Tensor | None = None

    def survey(self, batches: Sequence[StatePairs]) -> None:
        """Works out all that depends on a whole step. All processes call this together."""
        with torch.no_grad(), torch.autocast(self.weight.device.type, enabled=False):
            self._student = _Standardiser([batch.student for batch in batches])
            self._teacher = _Standardiser([batch.teacher for batch in batches])
            self._gradient = torch.zeros_like(self.weight)
            sums = self.weight.new_zeros(2, len(self.weight))
            for batch in batches:
                inputs, errors, gradient = self._compare(batch)
                self._gradient += inputs.T @ (errors * batch.weights[:, None])
                sums += torch.stack([gradient.sum(dim=0), (gradient * inputs).sum(dim=0)])
            self._through_mean, self._through_variance = _total([sums]) / self._student.count

    def forward(self, batch: StatePairs) -> Tensor:
        """Returns the sum of each pair of states' mean squared error, times its weight."""
        with torch.no_grad(), torch.autocast(self.weight.device.type, enabled=False):
            inputs, errors, gradient = self._compare(batch)
            # The way back through the standardising is written out, since it takes the whole step too.
            gradient = self._student.scales * (
                gradient - self._through_mean - inputs * self._through_variance
            )
            loss = errors.square().mean(dim=1) @ batch.weights
        carrier = (batch.student.float() * gradient).sum()
        return loss + (carrier - carrier.detach())

    def _compare(self, batch: StatePairs) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the student's standardised states, the probe's errors, and the gradient for the former."""
        inputs = self._student(batch.student)
        errors = inputs @ self.weight - self._teacher(batch.teacher)
        return inputs, errors, 2 / errors.shape[1] * (errors * batch.weights[:, None]) @ self.weight.T

    def update(self) -> None:
        """Takes a step of Adam, at a rate that falls with the width. All processes call this together."""
        if self._gradient is None:
            return
        gradient, self._gradient = reduce(self._gradient, reduction="sum"), None
        # This teacher may have had no row, and float16 may have overflowed.
        if not (gradient.any() & gradient.isfinite().all()):
            return
        self.steps += 1
        first_beta, second_beta = _ADAM_BETAS
        first = self.moments[0].lerp_(gradient, 1 - first_beta) / (1 - first_beta**self.steps)
        second = self.moments[1].lerp_(gradient.square(), 1 - second_beta) / (1 - second_beta**self.steps)
        self.weight -= first / (second.sqrt() + _ADAM_EPSILON) / len(self.weight)


def _total(terms: Iterable[Tensor]) -> Tensor:
    """Returns the sum of all processes' `terms`."""
    return reduce(torch.stack(list(terms)).sum(dim=0), reduction="sum")
