"""A teacher's predictions as its likeliest ids and the total of the rest, and whole rows made from those."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gold import _core
from gold.loss.chunks import Chunk
from gold.loss.objective import Objective
from gold.models.transfer import to_device

# A teacher's predictions as its likeliest ids, and the total of the rest.


# What is left of a sum of single-precision probabilities is not known more finely.
LEAST_TAIL = 1e-6


@dataclass(frozen=True, eq=False)
class TopK:
    ids: Tensor
    """[tokens, entries]: the realised token, then the likeliest ids in order. Short rows repeat the first."""
    log_probabilities: Tensor
    """At temperature 1."""
    tails: Tensor
    """[tokens]: the probability of all other ids. NaN for a token with no scores, which counts as certain."""
    width: int

    @classmethod
    def of_logits(cls, logits: Tensor, realised: Any, k: int) -> "TopK":
        logs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        first = to_device(realised, logs.device)[:, None]
        ids = torch.cat([first, logs.topk(min(k, logs.shape[1])).indices], dim=1)
        listed = logs.gather(1, ids)
        return cls(ids, listed, 1 - _mass(ids, listed), logs.shape[1])

    @classmethod
    def of_lists(
        cls,
        realised: Sequence[int],
        ids: Sequence[Collection[int]],
        log_probabilities: Sequence[Collection[float]],
        width: int,
        log_tails: Sequence[float] | None = None,
    ) -> "TopK":
        """Each token's entries, in any order, include it unless there are none. Ids past `width` are tail."""
        lengths = np.fromiter(map(len, ids), int)
        flat_ids = np.fromiter(chain.from_iterable(ids), np.int64)
        flat_logs = np.fromiter(chain.from_iterable(log_probabilities), np.float32)
        return cls.of_arrays(realised, lengths, flat_ids, flat_logs, width, log_tails)

    @classmethod
    def of_arrays(
        cls,
        realised: Sequence[int],
        lengths: np.ndarray,
        ids: np.ndarray,
        log_probabilities: np.ndarray,
        width: int,
        log_tails: Sequence[float] | None = None,
    ) -> "TopK":
        """The same, with the entries of all tokens end to end."""
        first = np.asarray(realised, np.int64)[:, None]
        is_entry = np.arange(lengths.max(initial=1)) < lengths[:, None]
        table, logs = np.full(is_entry.shape, width), np.full(is_entry.shape, -np.inf, np.float32)
        table[is_entry], logs[is_entry] = ids, log_probabilities
        if not ((table == first).any(axis=1) | (lengths == 0)).all():
            raise ValueError("the teacher's scores leave out a token of the text")
        own = np.where(table == first, logs, 0).min(axis=1, keepdims=True)
        order = np.argsort(np.where(table < width, -logs, np.inf), axis=1, kind="stable")
        table, logs = np.take_along_axis(table, order, 1), np.take_along_axis(logs, order, 1)
        entries = (
            torch.from_numpy(np.hstack([filler, np.where(table < width, values, filler)]))
            for filler, values in ((first, table), (own, logs))
        )
        listed_ids, listed = entries
        tails = 1 - _mass(listed_ids, listed) if log_tails is None else listed.new_tensor(log_tails).exp()
        return cls(listed_ids, listed, tails.masked_fill(torch.from_numpy(lengths == 0), torch.nan), width)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the logits which it stands for."""
        return len(self.ids), self.width

    @property
    def log_tails(self) -> Tensor:
        return self.tails.nan_to_num(0).clamp(min=LEAST_TAIL).log()

    def logits(self, tokens: slice) -> "TopK":
        return TopK(self.ids[tokens], self.log_probabilities[tokens], self.tails[tokens], self.width)

    def to(self, device: torch.device) -> "TopK":
        ids, logs, tails = (
            to_device(part, device) for part in (self.ids, self.log_probabilities, self.tails)
        )
        return TopK(ids, logs, tails, self.width)

    def narrowed(self, k: int) -> "TopK":
        ids, listed = self.ids[:, : k + 1].contiguous(), self.log_probabilities[:, : k + 1].contiguous()
        dropped = _mass(self.ids, self.log_probabilities) - _mass(ids, listed)
        return TopK(ids, listed, self.tails + dropped, self.width)


def _mass(ids: Tensor, log_probabilities: Tensor) -> Tensor:
    masses = log_probabilities.exp()
    return masses[:, 0] + masses.masked_fill(ids == ids[:, :1], 0).sum(dim=1)


# Turns a teacher's top k into whole rows, so that every kernel reads it as it reads a model's logits.
#
# The tail is shared out as the student shares it. Its total is then taught, and its inner shape is not.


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
