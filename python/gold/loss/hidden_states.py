"""Teaches the student's last hidden states to hold what the teacher's do.

A tuned teacher's probabilities say little more than its text. Its states also say what it has made of the
prompt, and what it nearly wrote. The two models' features differ, so a linear probe, which is trained beside
the student, predicts the teacher's from the student's. The student learns from the probe's error.
"""

import torch
from accelerate.utils import reduce
from torch import Tensor, nn

_LEAST_VARIANCE = 1e-6
_ADAM_BETAS, _ADAM_EPSILON = (0.9, 0.999), 1e-8


class _Standardiser(nn.Module):
    """Gives each feature of a model's states a mean of 0 and a variance of 1, over the rows of a step.

    A batch that is the whole step has its own mean. A running one would lag behind the student's, which then
    learns far less. But one row says little, so the last step stands in for a step's other batches.
    """

    last: Tensor
    """The last step's mean and variance."""
    last_batches: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("last", torch.zeros(2, width))
        self.register_buffer("last_batches", torch.ones(()))
        self._seen: list[Tensor] = []

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the standardised `states`, and the factors that took."""
        share, own_mean = 1 / self.last_batches, _mean(states.float())
        centred = states.float() - self.last[0].lerp(own_mean, share)
        own_variance = _mean(centred.square())
        self._seen.append(torch.stack([own_mean, own_variance]))
        scales = (self.last[1].lerp(own_variance, share) + _LEAST_VARIANCE).rsqrt()
        return centred * scales, scales

    def end_step(self) -> None:
        # A batch may have had no row for this teacher, and float16 may have overflowed.
        seen, self._seen = [each for each in self._seen if each.any() & each.isfinite().all()], []
        if seen:
            self.last = torch.stack(seen).mean(dim=0)
            self.last_batches.fill_(len(seen))


class Probe(nn.Module):
    """Predicts a teacher's standardised states from the student's.

    It has its own Adam, since the run's optimizer may be the user's, sharded, or scale its gradients.
    """

    weight: Tensor
    moments: Tensor
    steps: Tensor
    _gradient: Tensor
    """Of the step's batches so far."""

    def __init__(self, student_width: int, teacher_width: int) -> None:
        super().__init__()
        # From zeros, the student would learn nothing until the probe has.
        noise = torch.rand(student_width, teacher_width, generator=torch.Generator().manual_seed(0))
        self.register_buffer("weight", (2 * noise - 1) / student_width**0.5)
        self.register_buffer("moments", torch.zeros(2, student_width, teacher_width))
        self.register_buffer("steps", torch.zeros(()))
        self.student, self.teacher = _Standardiser(student_width), _Standardiser(teacher_width)
        self.register_buffer("_gradient", torch.zeros(student_width, teacher_width), persistent=False)

    def forward(self, student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
        """Returns the sum of each pair of states' mean squared error, times its weight.

        All processes call this together, even one that has no states.
        """
        with torch.no_grad(), torch.autocast(student.device.type, enabled=False):
            inputs, scales = self.student(student)
            errors = inputs @ self.weight - self.teacher(teacher.to(student.device))[0]
            weighted = errors * weights[:, None]
            self._gradient += inputs.T @ weighted
            # The way back through the standardising is written out, since it takes all processes too.
            gradient = 2 / errors.shape[1] * weighted @ self.weight.T
            through_moments = _mean(gradient) + inputs * _mean(gradient * inputs)
            gradient = scales * (gradient - through_moments / self.student.last_batches)
            loss = errors.square().mean(dim=1) @ weights
        carrier = (student.float() * gradient).sum()
        return loss + (carrier - carrier.detach())

    def update(self) -> None:
        """Takes a step of Adam, at a rate that falls with the width. All processes call this together."""
        gradient, self._gradient = reduce(self._gradient, reduction="sum"), torch.zeros_like(self.weight)
        self.student.end_step()
        self.teacher.end_step()
        # This teacher may have had no row, and float16 may have overflowed.
        if not (gradient.any() & gradient.isfinite().all()):
            return
        self.steps += 1
        first_beta, second_beta = _ADAM_BETAS
        first = self.moments[0].lerp_(gradient, 1 - first_beta) / (1 - first_beta**self.steps)
        second = self.moments[1].lerp_(gradient.square(), 1 - second_beta) / (1 - second_beta**self.steps)
        self.weight -= first / (second.sqrt() + _ADAM_EPSILON) / len(self.weight)


def _mean(values: Tensor) -> Tensor:
    """Returns the mean of the rows that all processes have."""
    sums = reduce(torch.cat([values.sum(dim=0), values.new_full([1], len(values))]), reduction="sum")
    return sums[:-1] / sums[-1].clamp(min=1)
