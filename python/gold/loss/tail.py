"""Turns a teacher's top k into whole rows, so that every kernel reads it as it reads a model's logits.

The tail is shared out as the student shares it. Its total is then taught, and its inner shape is not.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gold import _core
from gold.loss.backends import Backend
from gold.loss.chunks import Chunk, Scores
from gold.loss.objective import Objective
from gold.loss.projections import LogitBuffer
from gold.loss.top_k import LEAST_TAIL, TopK
from gold.models.transfer import to_device

_LEAST_WEIGHT = 1e-30
Indices = NDArray[np.int64]


def classes(objective: Objective) -> tuple[Indices, Indices]:
    """For each student id and each teacher id, the teacher id that stands for its class, or the width."""
    width = objective.widths[1]
    if objective.atoms is not None:
        student, teacher = objective.atoms.first_atoms()
        carriers = np.full(objective.atoms.classes, width)
        atoms, firsts = np.unique(teacher, return_index=True)
        carriers[atoms] = firsts
        return carriers[student], carriers[teacher]
    carriers = np.where(objective.partners < 0, width, objective.partners)
    # Ids with no match are compared by rank, so any of the teacher's can stand for one.
    if objective.name != "jsd" and len(spare := np.flatnonzero(~objective.matched[1])):
        carriers[carriers == width] = np.resize(spare, (carriers == width).sum())
    return carriers, np.arange(width)


def fill(
    top: TopK,
    log_tails: Tensor,
    student_logits: Tensor,
    student_rows: Tensor,
    tables: Sequence[Tensor],
    temperatures: tuple[float, float],
) -> Tensor:
    """The definition, in plain torch. `student_rows` has -1 where the student is in mid-token."""
    (carriers, owners), dtype = tables, log_tails.dtype
    weights = log_tails.new_zeros(len(top.ids), top.width + 1)
    if len(student_logits):
        logits = student_logits[student_rows].to(dtype)
        masses = logits.sub_(logits.amax(-1, keepdim=True)).div_(temperatures[0]).softmax(-1)
        weights.index_add_(1, carriers, masses.nan_to_num_(0))
    weights = weights[:, :-1].scatter(1, owners[top.ids], 0).pow_(temperatures[1])
    even = weights.mean(dim=1, keepdim=True).clamp(min=_LEAST_WEIGHT)
    # The walk goes on among the realised token's class, where every id needs a fair chance.
    weights += torch.where(owners == owners[top.ids[:, :1]], even, even * _core.Tail.FLOOR)
    weights.masked_fill_(student_rows[:, None] < 0, 1).scatter_(1, top.ids, 0)
    shifts = log_tails - weights.sum(dim=1).log()
    return weights.log_().add_(shifts[:, None]).scatter_(1, top.ids, top.log_probabilities.to(dtype))


class TopKBackend:
    """Lets `backend` score a top k. With `k`, any teacher is first cut to that many entries."""

    def __init__(self, backend: Backend, k: int | None) -> None:
        self.objective, self.prepare = backend.objective, backend.prepare
        self._backend, self._k, self._buffer = backend, k, LogitBuffer()
        self._tables: dict[torch.device, list[Tensor]] = {}

    def __call__(
        self, student_logits: Tensor, teacher: Tensor | TopK, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        if isinstance(teacher, TopK):
            top = teacher.narrowed(self._k) if self._k else teacher
        elif self._k:
            top = TopK.of_logits(teacher, chunk.teacher_ids, self._k)
        else:
            return self._backend(student_logits, teacher, chunk, needs_gradient)
        if student_logits.device.type == "cpu":
            student_logits = student_logits.to(torch.promote_types(student_logits.dtype, torch.float32))
        filled = self.fill(top, student_logits, chunk)
        scores, gradient = self._backend(student_logits, filled, chunk, needs_gradient)
        covered = (1 - top.tails.clamp(min=0))[:, None].to(scores.teacher)
        return scores._replace(teacher=torch.cat([scores.teacher, covered], dim=1)), gradient

    def fill(self, top: TopK, student_logits: Tensor, chunk: Chunk) -> Tensor:
        device, dtype = student_logits.device, torch.promote_types(student_logits.dtype, torch.float32)
        log_tails = top.tails.to(dtype).nan_to_num(0).clamp(min=LEAST_TAIL).log()
        rows = np.full(len(top.ids), -1)
        rows[chunk.groups[:, 2]] = chunk.groups[:, 0]
        if device.type == "cpu":
            dense = self._buffer.take(*top.shape, student_logits)
            floats = student_logits, top.log_probabilities.to(dtype), log_tails, dense
            arrays = tuple(values.numpy() for values in floats)
            self._kernel.fill(arrays, top.ids.numpy(), rows.tolist(), torch.get_num_threads())
            return dense
        if device not in self._tables:
            self._tables[device] = [to_device(ids, device) for ids in classes(self.objective)]
        with torch.autocast(device.type, enabled=False):
            on_device = to_device(rows, device), self._tables[device]
            return fill(top, log_tails, student_logits, *on_device, self.objective.temperatures)

    @cached_property
    def _kernel(self) -> _core.Tail:
        carriers, owners = classes(self.objective)
        return _core.Tail(carriers.tolist(), owners.tolist(), self.objective.temperatures)
