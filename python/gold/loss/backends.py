"""Scores one chunk of logits and gives the gradient of its weighted sum."""

from typing import Protocol

import torch
from torch import Tensor

from gold.loss import dense
from gold.loss.chunks import Chunk, Scores
from gold.loss.objective import Objective
from gold.loss.rust_backend import RustBackend


class Backend(Protocol):
    objective: Objective

    def __call__(
        self, student_logits: Tensor, teacher_logits: Tensor, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        """Logits are float32 or float64, and the student's may be overwritten."""


def backend_for(device_type: str, objective: Objective) -> Backend:
    return RustBackend(objective) if device_type == "cpu" else TorchBackend(objective)


class TorchBackend:
    """Runs the dense definition on the chunk, on any device."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def __call__(
        self, student_logits: Tensor, teacher_logits: Tensor, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        logits = student_logits.detach().requires_grad_(needs_gradient)
        with torch.enable_grad(), torch.autocast(logits.device.type, enabled=False):
            scores = dense.scores(logits, teacher_logits, chunk, self.objective)
            total = scores.weighted_sum(self.objective.part_weights, chunk.group_weights, chunk.token_weights)
        gradient = torch.autograd.grad(total, logits)[0] if needs_gradient else None
        return Scores(*(values.detach() for values in scores)), gradient
