"""Runs heads and a backend chunk by chunk, taking the gradient as it goes.

No logits are kept for the backward pass, and none are computed twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gold.loss.chunks import Chunk, Scores
from gold.loss.distributions import Distributions, HeadDistributions
from gold.loss.objective import Objective
from gold.loss.tail import TopKBackend
from gold.models.transfer import to_device


@torch.no_grad()
def run_chunks(
    student: HeadDistributions,
    teacher: Distributions,
    chunks: Sequence[Chunk],
    backend_for: Callable[[str, tuple[int, int]], TopKBackend],
    needs_gradient: bool,
) -> tuple[Objective, Scores, list[Tensor | None]]:
    """The objective, its scores, and the gradients of the student's states and head parameters."""
    state_gradient = torch.zeros_like(student.hidden_states) if needs_gradient else None
    parts = []
    for chunk in chunks:
        student_logits = student.logits(chunk.student)
        teacher_logits = teacher.logits(chunk.teacher)
        if chunk is chunks[0]:
            # Only now are the heads' widths and device known.
            device, widths = student_logits.device, (student_logits.shape[1], teacher_logits.shape[1])
            _check_ids([chunk.student_ids for chunk in chunks], widths[0], "student")
            _check_ids([chunk.teacher_ids for chunk in chunks], widths[1], "teacher")
            backend = backend_for(device.type, widths)
            backend.prepare(chunks, device)
        scores, gradient = backend(student_logits, teacher_logits.to(device), chunk, needs_gradient)
        del student_logits, teacher_logits
        parts.append(scores)
        if state_gradient is not None and gradient is not None:
            state_gradient[chunk.student].add_(
                student.projection.backward(gradient).to(state_gradient.device)
            )
        # Otherwise this chunk's logits would outlive the making of the next.
        del gradient
    contexts = zip(*(chunk.context for chunk in chunks), strict=True)
    scores = Scores(*map(_join, zip(*parts, strict=True), contexts))
    # Rounding takes the divergence of equal predictions just below zero.
    scores.terms.clamp_(min=0)
    return backend.objective, scores, [state_gradient, *student.projection.gradients]


def _join(parts: Sequence[Tensor], contexts: Sequence[int]) -> Tensor:
    """End to end, without the rows at the start of each that were only its context."""
    kept = [np.arange(len(part)) >= skipped for part, skipped in zip(parts, contexts, strict=True)]
    joined = torch.cat(list(parts))
    return joined.index_select(0, to_device(np.flatnonzero(np.concatenate(kept)), joined.device))


def _check_ids(parts: list[np.ndarray], width: int, role: str) -> None:
    ids = np.concatenate(parts)
    outside = ids[(ids < 0) | (ids >= width)]
    if len(outside):
        raise ValueError(
            f"the {role}'s label {outside[0]} is outside its {width} logits. "
            f"If hidden states were given, pass {role}_head too"
        )


class WithGradients(torch.autograd.Function):
    """Ties a value to `inputs`, whose gradients are already known: `scale` times `gradients`."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, scale: float, gradients: Sequence[Tensor | None], *inputs: Tensor
    ) -> Tensor:
        ctx.scale, ctx.gradients = scale, gradients
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = ctx.gradients, upstream * ctx.scale
        if gradients is None:
            raise RuntimeError("this loss was already backpropagated; pass retain_graph=True the first time")
        # A head's gradient is too large to copy when it can be handed over.
        is_last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
        if is_last_use:
            ctx.gradients = None
        multiply = Tensor.mul_ if is_last_use else Tensor.mul
        return None, None, None, *(None if g is None else multiply(g, factor.to(g.device)) for g in gradients)
