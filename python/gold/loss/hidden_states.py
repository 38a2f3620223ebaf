"""Teaches the student's last hidden states to hold what the teacher's do.

A sure teacher's probabilities say little more than its text. Its states also say what it has made of the
prompt, and what it nearly wrote. The two models' features differ, so a linear probe, which is trained beside
the student, predicts the teacher's from the student's. The student learns from the probe's error.
"""

import torch
from accelerate.utils import reduce
from torch import Tensor, nn

# The share of a feature's running mean and variance that each step replaces.
_MOMENTUM = 0.1
_LEAST_VARIANCE = 1e-6
_ADAM_BETAS, _ADAM_EPSILON = (0.9, 0.999), 1e-8


class Probe(nn.Module):
    """Predicts a teacher's standardised states from the student's.

    It changes only in `update`, so a row's loss does not depend on the batch or the process that has it.
    """

    weight: Tensor
    moments: Tensor
    """Adam's two."""
    means: Tensor
    variances: Tensor
    """Of the student's features, and then the teacher's."""
    steps: Tensor

    def __init__(self, student_width: int, teacher_width: int) -> None:
        super().__init__()
        self.widths = [student_width, teacher_width]
        self.register_buffer("weight", torch.zeros(student_width, teacher_width))
        self.register_buffer("moments", torch.zeros(2, student_width, teacher_width))
        self.register_buffer("means", torch.zeros(student_width + teacher_width))
        self.register_buffer("variances", torch.ones(student_width + teacher_width))
        self.register_buffer("steps", torch.zeros(()))
        self._sums: Tensor | None = None
        """Over this step's states so far: the gradient, each feature, its square, and their count."""

    def forward(self, student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
        """Returns the sum of each pair of states' mean squared error, times its weight."""
        with torch.autocast(student.device.type, enabled=False):
            centred = torch.cat([student.float(), teacher.to(student.device, torch.float32)], 1) - self.means
            inputs, targets = (centred * (self.variances + _LEAST_VARIANCE).rsqrt()).split(self.widths, 1)
            errors = inputs @ self.weight - targets
            with torch.no_grad():
                gradient = inputs.T @ (errors * weights[:, None])
                count = gradient.new_full([1], len(centred))
                sums = torch.cat([gradient.flatten(), centred.sum(0), centred.square().sum(0), count])
                self._sums = sums if self._sums is None else self._sums + sums
            return errors.square().mean(1) @ weights

    @torch.no_grad()
    def update(self) -> None:
        """Learns from the states of the step that has ended. All processes call this together."""
        sizes = [self.weight.numel(), len(self.means), len(self.means), 1]
        sums = self.weight.new_zeros(sum(sizes)) if self._sums is None else self._sums
        gradient, shifts, squares, count = reduce(sums, reduction="sum").split(sizes)
        self._sums = None
        # This teacher may have had no row, and float16 may have overflowed.
        if not (count > 0 and gradient.isfinite().all()):
            return
        # The first step has only shown the features' means and sizes.
        if self.steps:
            self._descend(gradient.view_as(self.weight))
        self.steps += 1
        share = self.steps.reciprocal().clamp(min=_MOMENTUM)
        shift = share * shifts / count
        self.variances.lerp_(squares / count, share).sub_(shift.square()).clamp_(min=0)
        self.means += shift

    def _descend(self, gradient: Tensor) -> None:
        """Takes a step of Adam, whose rate falls with the width as a student's does."""
        first_beta, second_beta = _ADAM_BETAS
        first = self.moments[0].lerp_(gradient, 1 - first_beta) / (1 - first_beta**self.steps)
        second = self.moments[1].lerp_(gradient.square(), 1 - second_beta) / (1 - second_beta**self.steps)
        self.weight -= first / (second.sqrt() + _ADAM_EPSILON) / len(self.weight)
