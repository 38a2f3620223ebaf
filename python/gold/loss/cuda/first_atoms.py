"""Sums rows of probabilities by first atom, in log space.

Most atoms begin one token a side, and are read straight from the logits. Only the others are pooled
and stored. They have the first *places* in an order of the atoms that both sides share.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from gold._core import Atoms
from gold.loss.cuda.elements import LOG_ZERO, program_and_slice, slices_of
from gold.loss.cuda.launch import Arrays, DeviceArrays, launch
from gold.loss.cuda.rows import Rows, log_probabilities

# Atoms are pooled in tiles of [atoms, tokens]: wide ones for those that begin many tokens.
TILE, WIDE = tl.constexpr(1024), tl.constexpr(64)
MANY_TOKENS = 16


class Layout:
    """Pairs are (student, teacher)."""

    def __init__(self, atoms: Atoms, places: NDArray[np.int64]) -> None:
        self.places, self.token_places = places, [places[first] for first in atoms.first_atoms()]
        counts = [np.bincount(side, minlength=len(places)) for side in self.token_places]
        self.pooled_atoms = int(((counts[0] != 1) | (counts[1] != 1)).sum())
        # For each side: its ids in order of place, and where each place starts among them.
        self._members = [np.argsort(side, kind="stable") for side in self.token_places]
        self._bounds = [np.append(0, side.cumsum()) for side in counts]
        self.crowded_atoms = [int((side > MANY_TOKENS).sum()) for side in counts]

    def tables(self, side: int) -> Arrays:
        sizes = np.diff(self._bounds[side])[: self.pooled_atoms]
        tables = {
            "members": self._members[side],
            "bounds": self._bounds[side],
            # Atoms of like size share a tile.
            "by_size": np.argsort(-sizes, kind="stable"),
        }
        return {name: table.astype(np.int32) for name, table in tables.items()}

    def partners(self) -> NDArray[np.int32]:
        """For each of the student's ids: the teacher's id of its atom, or -1 less a pooled atom's place."""
        places = self.token_places[0]
        is_pooled = places < self.pooled_atoms
        teacher_ids = self._members[1][self._bounds[1][np.where(is_pooled, 0, places)]]
        return np.where(is_pooled, -1 - places, teacher_ids).astype(np.int32)


class AtomRows(NamedTuple):
    """One side's rows, summed by first atom."""

    rows: Rows
    pooled: Tensor
    """[rows, pooled atoms]: log-probabilities."""
    pooled_atoms: int
    members: Tensor
    sole_offset: int
    """How much further on than its place the only id of an atom stands in `members`."""


def pool_rows(rows: Rows, layout: Layout, side: int, tables: DeviceArrays) -> AtomRows:
    pooled = rows.norms.new_empty((len(rows.logits), layout.pooled_atoms))
    atom_rows = AtomRows(
        rows, pooled, layout.pooled_atoms, tables["members"], rows.width - len(layout.places)
    )
    pool(atom_rows, tables, layout.crowded_atoms[side])
    return atom_rows


def pool(side: AtomRows, tables: DeviceArrays, crowded: int) -> None:
    """Fills `side.pooled`. The first `crowded` atoms by size begin many tokens."""
    slices = slices_of(side.rows.width)
    arguments = side, tables["bounds"], tables["by_size"], crowded, slices
    launch(pool_first_atoms, len(side.pooled) * slices, *arguments)


@triton.jit
def pool_first_atoms(
    side: AtomRows, bounds: tl.tensor, by_size: tl.tensor, crowded: tl.tensor, slices: tl.tensor
) -> None:
    _pool_tiles(side, bounds, by_size, 0, crowded, slices, WIDE)
    _pool_tiles(side, bounds, by_size, crowded, side.pooled_atoms, slices, 1)


@triton.jit
def _pool_tiles(
    side: AtomRows,
    bounds: tl.tensor,
    by_size: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    slices: tl.tensor,
    width: tl.constexpr,
) -> None:
    row, own = program_and_slice(slices)
    rows = side.rows
    height: tl.constexpr = TILE // width
    for start in range(first + own * height, end, slices * height):
        ranks = start + tl.arange(0, height)
        places = tl.load(by_size + ranks, ranks < end, 0)
        starts = tl.load(bounds + places)
        sizes = tl.where(ranks < end, tl.load(bounds + places + 1) - starts, 0)
        # Each atom has its own peak, so one far below the row's does not underflow.
        peaks = tl.full((height,), LOG_ZERO, tl.float32)
        totals = tl.full((height,), 0, tl.float32)
        for offset in range(0, tl.max(sizes), width):
            columns = offset + tl.arange(0, width)[None, :]
            inside = columns < sizes[:, None]
            ids = tl.load(side.members + starts[:, None] + columns, inside, 0)
            logits = tl.load(rows.logits + row * rows.width + ids, inside, float("-inf"))
            logs = log_probabilities(rows, row, logits)
            raised = tl.maximum(peaks, tl.max(logs, 1))
            masses = tl.where(inside, tl.exp(logs - raised[:, None]), 0.0)
            totals = totals * tl.exp(peaks - raised) + tl.sum(masses, 1)
            peaks = raised
        pooled = peaks + tl.log(tl.where(sizes > 0, totals, 1.0))
        tl.store(side.pooled + row * side.pooled_atoms + places, pooled, ranks < end)


@triton.jit
def load_atoms(side: AtomRows, row: tl.tensor, places: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The log-probabilities of the atoms at `places`, and LOG_ZERO where they are not wanted."""
    is_pooled, is_sole = wanted & (places < side.pooled_atoms), wanted & (places >= side.pooled_atoms)
    pooled = tl.load(side.pooled + row * side.pooled_atoms + places, is_pooled, 0.0)
    ids = tl.load(side.members + side.sole_offset + places, is_sole, 0)
    logits = tl.load(side.rows.logits + row * side.rows.width + ids, is_sole, float("-inf"))
    return tl.where(is_pooled, pooled, log_probabilities(side.rows, row, logits))
