"""Cuts a batch's plan into chunks whose logits are small enough to hold."""

import operator
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gold.loss.plan import Plan
from gold.models.transfer import to_device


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
        like = self.terms.device, self.terms.dtype
        total = (self.terms * to_device(np.outer(group_weights, part_weights), *like)).sum()
        if token_weights.any():
            weights = to_device(token_weights, *like)
            total = total + (self.student[:, 0].where(weights != 0, 0) * weights).sum()
        return total


def split(plan: Plan, size: int, group_weight: float, token_weight: float, look_back: int) -> Iterator[Chunk]:
    """Yields at least one chunk, each with `size` new tokens a side at most, unless one group is longer.

    A chunk also holds, with no weight, up to `look_back` groups that lead directly to its first.
    """
    groups, continues = plan.groups, plan.continues
    group_weights, token_weights = plan.weights(group_weight, token_weight)
    totals, group_ends = [len(plan.student.ids), len(plan.teacher.ids)], (groups[:, 1], groups[:, 3])
    starts, first = [0, 0], 0
    while True:
        # Even shares, since a sliver of a chunk costs a whole pass over each head.
        remaining = max(*map(operator.sub, totals, starts), 1)
        share = -(-remaining // -(-remaining // size))
        ends = list(map(min, (start + min(share + share // 8, size) for start in starts), totals))
        last = min(map(bisect_right, group_ends, ends))
        if last < len(groups):
            ends = list(map(min, ends, groups[last, 0::2].tolist()))
            if ends == starts:
                ends, last = groups[last, 1::2].tolist(), last + 1
        back = 0
        while back < look_back and first < last and continues[first - back]:
            back += 1
        opening = groups[first - back, 0::2].tolist() if back else starts
        context = (back, starts[0] - opening[0], starts[1] - opening[1])
        student, teacher = map(slice, opening, ends)
        chunk = Chunk(
            student=student,
            teacher=teacher,
            student_ids=plan.student.ids[student],
            teacher_ids=plan.teacher.ids[teacher],
            groups=groups[first - back : last] - np.array(opening).repeat(2),
            continues=continues[first - back : last].copy(),
            group_weights=group_weights[first - back : last].copy(),
            token_weights=token_weights[student].copy(),
            context=context,
        )
        chunk.continues[: bool(back)] = chunk.group_weights[:back] = chunk.token_weights[: context[1]] = 0
        yield chunk
        if ends == totals:
            return
        starts, first = ends, last
