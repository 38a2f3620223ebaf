"""Runs heads and a backend chunk by chunk, taking the gradient as it goes.

No logits are kept for the backward pass, and none are computed twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gold.loss.backends import TopKBackend
from gold.loss.chunks import Chunk, Scores
from gold.loss.objective import Objective
from gold.loss.policy import PolicyTerm
from gold.loss.projections import Distributions, HeadDistributions, LogitBuffer
from gold.models.transfer import to_device
from gold.patches import is_graph_retained

# How much larger than the largest chunk a shared pass may be.
_MOST_GROWTH = 1.5


class Track:
    """One teacher's chunks. Its student tokens start at `offset` among those of all teachers."""

    def __init__(
        self,
        teacher: Distributions,
        chunks: Sequence[Chunk],
        backend_for: Callable[[str, tuple[int, int]], TopKBackend],
        offset: int,
        policy: PolicyTerm | None,
    ) -> None:
        self.chunks, self._teacher, self._backend_for, self._offset = chunks, teacher, backend_for, offset
        self._policy = policy
        self._scores: dict[Chunk, Scores] = {}

    def tokens(self, chunk: Chunk) -> slice:
        return slice(chunk.student.start + self._offset, chunk.student.stop + self._offset)

    def score(self, student_logits: Tensor, chunk: Chunk, needs_gradient: bool) -> Tensor | None:
        """Keeps the chunk's scores, and returns its gradient, which may overwrite `student_logits`."""
        teacher_logits, device = self._teacher.logits(chunk.teacher), student_logits.device
        if not self._scores:
            # Only now are the heads' widths and device known.
            widths = student_logits.shape[1], teacher_logits.shape[1]
            _check_ids([chunk.student_ids for chunk in self.chunks], widths[0], "student")
            _check_ids([chunk.teacher_ids for chunk in self.chunks], widths[1], "teacher")
            self._backend = self._backend_for(device.type, widths)
            self._backend.prepare(self.chunks, device)
        # It comes first, since the backend writes over the logits.
        rewarded = self._policy.gradient(student_logits, chunk) if self._policy and needs_gradient else None
        self._scores[chunk], gradient = self._backend(
            student_logits, teacher_logits.to(device), chunk, needs_gradient
        )
        if gradient is not None and rewarded is not None:
            gradient.add_(rewarded)
        return gradient

    def results(self) -> tuple[Objective, Scores]:
        parts, contexts = zip(*((self._scores[chunk], chunk.context) for chunk in self.chunks), strict=True)
        scores = Scores(*map(_join, zip(*parts, strict=True), zip(*contexts, strict=True)))
        # Rounding takes the divergence of equal predictions just below zero.
        scores.terms.clamp_(min=0)
        return self._backend.objective, scores


@torch.no_grad()
def run_chunks(
    student: HeadDistributions, tracks: Sequence[Track], needs_gradient: bool, spares: Sequence[LogitBuffer]
) -> list[Tensor | None]:
    """The gradients of the student's states and head parameters. Several tracks need two `spares`."""
    state_gradient = torch.zeros_like(student.hidden_states) if needs_gradient else None
    for together in _overlapping(tracks, student.positions):
        tokens: Any
        if len(together) == 1:
            ((track, chunk),) = together
            tokens = track.tokens(chunk)
            gradient = track.score(student.logits(tokens), chunk, needs_gradient)
        else:
            tokens, gradient = _score_together(student, together, needs_gradient, spares)
        if state_gradient is not None and gradient is not None:
            share = student.projection.backward(gradient).to(state_gradient.device)
            if isinstance(tokens, slice):
                state_gradient[tokens].add_(share)
            else:
                state_gradient.index_add_(0, tokens, share.to(state_gradient.dtype))
        # Otherwise this chunk's logits would outlive the making of the next.
        del gradient
    return [state_gradient, *student.projection.gradients]


def _overlapping(tracks: Sequence[Track], positions: np.ndarray) -> list[list[tuple[Track, Chunk]]]:
    """Chunks of several teachers that cover much the same positions can share a pass over the head."""
    chunks = [(track, chunk) for track in tracks for chunk in track.chunks]
    if len(tracks) == 1:
        return [[each] for each in chunks]
    own = {chunk: set(positions[track.tokens(chunk)].tolist()) for track, chunk in chunks}
    most, covered = _MOST_GROWTH * max(map(len, own.values())), set[int]()
    found: list[list[tuple[Track, Chunk]]] = []
    for track, chunk in sorted(chunks, key=lambda each: min(own[each[1]], default=0)):
        if (
            2 * len(covered & own[chunk]) < max(min(len(covered), len(own[chunk])), 1)
            or len(covered | own[chunk]) > most
        ):
            found.append([])
            covered = set()
        found[-1].append((track, chunk))
        covered |= own[chunk]
    return found


def _score_together(
    student: HeadDistributions,
    together: Sequence[tuple[Track, Chunk]],
    needs_gradient: bool,
    spares: Sequence[LogitBuffer],
) -> tuple[Tensor, Tensor | None]:
    """One token for each position that the chunks cover, and the sum of their gradients there."""
    tokens = [np.r_[track.tokens(chunk)] for track, chunk in together]
    joined = np.concatenate(tokens)
    _, firsts, places = np.unique(student.positions[joined], True, True)
    distinct = to_device(joined[firsts], student.hidden_states.device)
    logits = student.logits(distinct)
    total = None
    by_chunk = to_device(places, logits.device).split(list(map(len, tokens)))
    for (track, chunk), rows in zip(together, by_chunk, strict=True):
        own = torch.index_select(logits, 0, rows, out=spares[0].take(len(rows), logits.shape[1], logits))
        gradient = track.score(own, chunk, needs_gradient)
        if gradient is not None:
            total = spares[1].take(len(logits), logits.shape[1], gradient).zero_() if total is None else total
            total.index_add_(0, rows, gradient.to(total.dtype))
    return distinct, total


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
        is_last_use = not is_graph_retained()
        if is_last_use:
            ctx.gradients = None
        multiply = Tensor.mul_ if is_last_use else Tensor.mul
        return None, None, None, *(None if g is None else multiply(g, factor.to(g.device)) for g in gradients)
