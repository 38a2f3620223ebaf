"""Cuts a batch's targets into chunks whose logits are small enough to hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gold.loss.targets import Targets


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive tokens of each side that hold whole groups. Row i of the logits predicts token i."""

    student: slice
    teacher: slice
    student_ids: NDArray[np.int64]
    teacher_ids: NDArray[np.int64]
    groups: NDArray[np.int64]
    """Relative to the chunk."""
    group_weights: NDArray[np.float64]
    token_weights: NDArray[np.float64]
    """The weight of each student token's cross-entropy."""


class Scores(NamedTuple):
    """Unweighted results, for a chunk or for a whole batch."""

    terms: torch.Tensor
    """The objective at each group."""
    student_surprisals: torch.Tensor
    """−ln P(token) at temperature 1, for each student token."""


def split(targets: Targets, size: int, group_weight: float, token_weight: float) -> Iterator[Chunk]:
    """Yields chunks of at most `size` tokens a side, unless one group is longer. At least one."""
    groups = targets.groups
    group_weights = group_weight * targets.row_weights[targets.group_rows]
    token_weights = token_weight * targets.row_weights[targets.student.rows]
    totals = np.array([len(targets.student.ids), len(targets.teacher.ids)])
    starts, first = np.zeros(2, np.int64), 0
    while True:
        # Even shares, since a sliver of a chunk costs a whole pass over each head.
        remaining = max((totals - starts).max(), 1)
        share = -(-remaining // -(-remaining // size))
        ends = np.minimum(starts + min(share + share // 8, size), totals)
        last = min(np.searchsorted(groups[:, 2 * side + 1], ends[side], side="right") for side in (0, 1))
        if last < len(groups):
            ends = np.minimum(ends, groups[last, 0::2])
            if (ends == starts).all():
                ends, last = groups[last, 1::2], last + 1
        student, teacher = slice(starts[0], ends[0]), slice(starts[1], ends[1])
        yield Chunk(
            student=student,
            teacher=teacher,
            student_ids=targets.student.ids[student],
            teacher_ids=targets.teacher.ids[teacher],
            groups=groups[first:last] - starts.repeat(2),
            group_weights=group_weights[first:last],
            token_weights=token_weights[student],
        )
        if (ends == totals).all():
            return
        starts, first = ends, int(last)
