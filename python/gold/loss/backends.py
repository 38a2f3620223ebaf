"""Scores one chunk of logits and gives the gradient of its weighted sum."""

from typing import Protocol

import torch
from torch import Tensor

from gold import _core
from gold.loss import dense
from gold.loss.chunks import Chunk, Scores
from gold.loss.objective import Objective


class Backend(Protocol):
    def __call__(
        self, student_logits: Tensor, teacher_logits: Tensor, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        """Logits are float32 or float64, and the student's may be overwritten."""


def backend_for(device_type: str, objective: Objective) -> Backend:
    return RustBackend(objective) if device_type == "cpu" else TorchBackend(objective)


class RustBackend:
    def __init__(self, objective: Objective) -> None:
        shared = objective.widths, objective.temperatures, objective.beta
        if objective.name == "jsd":
            self._kernel = _core.Kernel.jsd(*shared)
        else:
            self._kernel = _core.Kernel.hybrid(
                *shared, objective.matches, objective.part_weights, objective.bayesian
            )

    def __call__(
        self, student_logits: Tensor, teacher_logits: Tensor, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        logits = student_logits.numpy(), teacher_logits.numpy()
        results = self._kernel.run(logits, chunk, needs_gradient, torch.get_num_threads())
        return Scores(*map(torch.from_numpy, results)), student_logits if needs_gradient else None


class TorchBackend:
    """Runs the dense definition on the chunk, on any device."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def __call__(
        self, student_logits: Tensor, teacher_logits: Tensor, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        logits = student_logits.detach().requires_grad_(needs_gradient)
        with torch.enable_grad(), torch.autocast(logits.device.type, enabled=False):
            scores = dense.scores(logits, teacher_logits, chunk, self._objective)
        gradient = None
        if needs_gradient:
            weights = [logits.new_tensor(chunk.group_weights), logits.new_tensor(chunk.token_weights)]
            (gradient,) = torch.autograd.grad([scores.terms, scores.student_surprisals], logits, weights)
        return Scores(*(values.detach() for values in scores)), gradient
