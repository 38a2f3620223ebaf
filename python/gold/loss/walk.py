"""The Rust core's walk of a chunk, as the arrays that `prefix` reads in torch and in Triton."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gold._core import Atoms
from gold.loss.chunks import Chunk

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
