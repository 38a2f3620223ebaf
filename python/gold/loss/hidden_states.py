"""Teaches the student's last hidden states to hold what the teacher's do.

A sure teacher's probabilities say little more than its text. Its states also say what it has made of the
prompt, and what it nearly wrote. The two models' features differ, so a linear probe, which is trained beside
the student, predicts the teacher's from the student's. The student learns from the probe's error.
"""

import torch
from accelerate.utils import reduce
from torch import Tensor, nn

_LEAST_VARIANCE = 1e-6
_ADAM_BETAS, _ADAM_EPSILON = (0.9, 0.999), 1e-8


class Probe(nn.Module):
    """Predicts a teacher's standardised states from the student's.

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
        """Of the step's batches so far."""

    def forward(self, student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
        """Returns the sum of each pair of states' mean squared error, times its weight."""
        with torch.autocast(student.device.type, enabled=False):
            inputs = _standardised(student)
            errors = inputs @ self.weight - _standardised(teacher.to(student.device))
            gradient = inputs.detach().T @ (errors.detach() * weights[:, None])
            self._gradient = gradient if self._gradient is None else self._gradient + gradient
            return errors.square().mean(dim=1) @ weights

    def update(self) -> None:
        """Takes a step of Adam, at a rate that falls with the width. All processes call this together."""
        own = torch.zeros_like(self.weight) if self._gradient is None else self._gradient
        gradient, self._gradient = reduce(own, reduction="sum"), None
        # This teacher may have had no row, and float16 may have overflowed.
        if not (gradient.any() & gradient.isfinite().all()):
            return
        self.steps += 1
        first_beta, second_beta = _ADAM_BETAS
        first = self.moments[0].lerp_(gradient, 1 - first_beta) / (1 - first_beta**self.steps)
        second = self.moments[1].lerp_(gradient.square(), 1 - second_beta) / (1 - second_beta**self.steps)
        self.weight -= first / (second.sqrt() + _ADAM_EPSILON) / len(self.weight)


def _standardised(states: Tensor) -> Tensor:
    """Gives each feature a mean of 0 and a variance of 1 over the batch.

    A running mean would lag behind the student's, which then learns far less.
    """
    centred = states.float() - states.float().mean(dim=0)
    return centred * (centred.square().mean(dim=0) + _LEAST_VARIANCE).rsqrt()
