"""Turns a teacher's top k into whole rows, so that every kernel reads it as it reads a model's logits.

The tail is shared out as the student shares it. Its total is then taught, and its inner shape is not.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gold import _core
from gold.loss.chunks import Chunk
from gold.loss.objective import Objective
from gold.loss.top_k import TopK

LEAST_WEIGHT = 1e-30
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


def student_rows(chunk: Chunk) -> Indices:
    """For each of the teacher's tokens, the student's row that begins with it, or -1."""
    rows = np.full(len(chunk.teacher_ids), -1)
    rows[chunk.groups[:, 2]] = chunk.groups[:, 0]
    return rows


def fill(
    top: TopK,
    student_logits: Tensor,
    student_rows: Tensor,
    tables: Sequence[Tensor],
    temperatures: tuple[float, float],
) -> Tensor:
    """The definition, in plain torch. `student_rows` has -1 where the student is in mid-token."""
    (carriers, owners), dtype = tables, student_logits.dtype
    log_tails = top.log_tails.to(dtype)
    weights = log_tails.new_zeros(len(top.ids), top.width + 1)
    if len(student_logits):
        logits = student_logits[student_rows]
        masses = logits.sub_(logits.amax(-1, keepdim=True)).div_(temperatures[0]).softmax(-1)
        weights.index_add_(1, carriers, masses.nan_to_num_(0))
    weights = weights[:, :-1].scatter(1, owners[top.ids], 0).pow_(temperatures[1])
    even = weights.mean(dim=1, keepdim=True).clamp(min=LEAST_WEIGHT)
    # The walk goes on among the realised token's class, where every id needs a fair chance.
    weights += torch.where(owners == owners[top.ids[:, :1]], even, even * _core.Tail.FLOOR)
    weights.masked_fill_(student_rows[:, None] < 0, 1).scatter_(1, top.ids, 0)
    shifts = log_tails - weights.sum(dim=1).log()
    return weights.log_().add_(shifts[:, None]).scatter_(1, top.ids, top.log_probabilities.to(dtype))
