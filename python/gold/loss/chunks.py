"""Cuts a batch's plan into chunks whose logits are small enough to hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gold.loss.plan import Plan


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive tokens of each side that hold whole groups. Row i of the logits predicts token i."""

    student: slice
    teacher: slice
    student_ids: NDArray[np.int64]
    teacher_ids: NDArray[np.int64]
    groups: NDArray[np.int64]
    """Relative to the chunk."""
    continues: NDArray[np.bool_]
    """Whether each group directly follows the one before, in the same completion."""
    group_weights: NDArray[np.float64]
    token_weights: NDArray[np.float64]
    """The weight of each student token's cross-entropy."""
    context: tuple[int, int, int]
    """How many groups, student tokens and teacher tokens at the start are only there to be read."""


class Scores(NamedTuple):
    """Unweighted results, for a chunk or for a whole batch."""

    terms: torch.Tensor
    """[groups, 2]: the divergence and the sorted distance."""
    student: torch.Tensor
    """[tokens, 3], at temperature 1: −ln P(token), the probability of matched ids, the likeliest id."""
    teacher: torch.Tensor
    """The same. A top k adds the probability that its entries cover, or NaN for a token with no scores."""

    def weighted_sum(
        self,
        part_weights: tuple[float, float],
        group_weights: NDArray[np.float64],
        token_weights: NDArray[np.float64],
    ) -> torch.Tensor:
        total = (self.terms * self.terms.new_tensor(np.outer(group_weights, part_weights))).sum()
        if token_weights.any():
            weights = self.student.new_tensor(token_weights)
            total = total + (self.student[:, 0].where(weights != 0, 0) * weights).sum()
        return total


def split(plan: Plan, size: int, group_weight: float, token_weight: float, look_back: int) -> Iterator[Chunk]:
    """Yields at least one chunk, each with `size` new tokens a side at most, unless one group is longer.

    A chunk also holds, with no weight, up to `look_back` groups that lead directly to its first.
    """
    groups = plan.groups
    group_weights, token_weights = plan.weights(group_weight, token_weight)
    continues = plan.continues
    totals = np.array([len(plan.student.ids), len(plan.teacher.ids)])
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
        back = 0
        while back < look_back and first < last and continues[first - back]:
            back += 1
        opening = groups[first - back, 0::2] if back else starts
        context = (back, int(starts[0] - opening[0]), int(starts[1] - opening[1]))
        student, teacher = slice(opening[0], ends[0]), slice(opening[1], ends[1])
        yield Chunk(
            student=student,
            teacher=teacher,
            student_ids=plan.student.ids[student],
            teacher_ids=plan.teacher.ids[teacher],
            groups=groups[first - back : last] - opening.repeat(2),
            continues=np.append(np.arange(back) > 0, continues[first:last]),
            group_weights=np.append(np.zeros(back), group_weights[first:last]),
            token_weights=np.append(np.zeros(context[1]), token_weights[starts[0] : ends[0]]),
            context=context,
        )
        if (ends == totals).all():
            return
        starts, first = ends, int(last)
