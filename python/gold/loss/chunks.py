"""Cuts a batch's plan into chunks whose logits are small enough to hold, and walks them for `prefix`."""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gold._core import Atoms
from gold.loss.plan import Plan
from gold.models.transfer import to_device

# Cuts a batch's plan into chunks whose logits are small enough to hold.


class LookBack(NamedTuple):
    """How much of a chunk's start belongs to the chunk before, and is only there to be read."""

    groups: int
    student_tokens: int
    teacher_tokens: int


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
    context: LookBack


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
        chunks_left = math.ceil(remaining / size)
        share = math.ceil(remaining / chunks_left)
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
        context = LookBack(back, starts[0] - opening[0], starts[1] - opening[1])
        student, teacher = map(slice, opening, ends)
        # Repeated in full, since NumPy is slow to broadcast over rows this short.
        origins = np.array([opening]).repeat(2, axis=1).repeat(last - first + back, axis=0)
        chunk = Chunk(
            student=student,
            teacher=teacher,
            student_ids=plan.student.ids[student],
            teacher_ids=plan.teacher.ids[teacher],
            groups=groups[first - back : last] - origins,
            continues=continues[first - back : last].copy(),
            group_weights=group_weights[first - back : last].copy(),
            token_weights=token_weights[student].copy(),
            context=context,
        )
        if back:
            # The groups before the chunk's own are only read, and the first of them continues nothing.
            chunk.continues[0] = False
            chunk.group_weights[:back] = 0
            chunk.token_weights[: context.student_tokens] = 0
        yield chunk
        if ends == totals:
            return
        starts, first = ends, last


# The Rust core's walk of a chunk, as the arrays that `prefix` reads in torch and in Triton.


Indices = NDArray[np.int64]
REST = 2


class Walk(NamedTuple):
    """One side. Its mass in a term lies on *ends*: tokens that are reached through realised ones."""

    following: Indices
    """For each term, the row of the token that begins there, or -1 in mid-token."""
    realised: Indices
    """For each term, the atom that comes next in the text."""
    ends: Indices
    """Rows of (term, row, id). First the branches, then the realised token before a following row."""
    atoms: Indices
    """What each branch goes on with."""
    steps: Indices
    """Rows of (end, row): the realised tokens that lead to each end from its term's first row."""


class Terms(NamedTuple):
    """Those in which neither side has a following row come last."""

    groups: Indices
    earlier: Indices
    """Rows of (term, an earlier term of the same student token)."""
    sides: list[Walk]


def walk_chunk(chunk: Chunk, atoms: Atoms) -> Terms:
    places, walked = atoms.walk(chunk)
    order = np.argsort((walked[0][0][:, 0] < 0) & (walked[1][0][:, 0] < 0), kind="stable")
    earlier = np.argsort(order)[_before(np.arange(len(places)), places[:, 1])]
    sides = zip(walked, (chunk.student_ids, chunk.teacher_ids), strict=True)
    return Terms(places[order, 0], earlier, [_side(side, ids, order) for side, ids in sides])


def _before(numbers: Indices, counts: Indices) -> Indices:
    """Rows of (i, n), for the `counts[i]` numbers n that come right before `numbers[i]`."""
    owners = np.arange(len(numbers)).repeat(counts)
    return np.stack([owners, numbers[owners] - counts.cumsum()[owners] + np.arange(len(owners))], axis=1)


def _side(walked: tuple[Indices, Indices], ids: Indices, order: Indices) -> Walk:
    positions, branches = walked
    following, realised = positions[order].T
    branches[:, 0] = np.argsort(order)[branches[:, 0]]
    firsts = branches[np.diff(branches[:, 0], prepend=-1) != 0]
    first_rows = np.zeros_like(following)
    first_rows[firsts[:, 0]] = firsts[:, 1]
    # With no branch, the following row gets all the mass, whatever the rows before it say.
    terms = firsts[following[firsts[:, 0]] >= 0, 0]
    onward = np.stack([terms, following[terms] - 1, ids[following[terms] - 1]], axis=1)
    ends = np.concatenate([branches[:, :3], onward])
    steps = _before(ends[:, 1], ends[:, 1] - first_rows[ends[:, 0]])
    return Walk(following, realised, ends, branches[:, 3], steps)
