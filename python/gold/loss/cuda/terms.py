"""The tables in which the Rust core's `Planner` lays out the terms of `prefix`, and how a kernel reads them.

A term singles out a few atoms, and all others are its *bulk*. A side's mass lies on *entries*: that bulk,
those atoms, and the tokens of earlier rows that still fit the text. Entries are pooled into *classes*.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gold.loss.cuda.elements import MOST_SLICES
from gold.loss.cuda.first_atoms import AtomRows

# The columns of `Terms.records`. From FOLLOWING on, the teacher's follows the student's.
GROUP, DEPTH, SCRATCH, REALISED, CLASSES, FLOORED, COMPARES_BULK, PLACES, PLACE_COUNT = map(
    tl.constexpr, range(9)
)
FOLLOWING, FIRST_ROW, LAST_ROW, BOUNDS, ENTRIES, ENTRY_COUNT, COLUMNS = map(tl.constexpr, range(9, 23, 2))
# The numbers that begin a term's scratch memory: three pairs of logarithms, three single numbers, and for
# each slice of the bulk its divergence and the sum of its slopes.
BULK_TOTAL, PEAK_ENTRY, ENTRY_TOTAL = map(tl.constexpr, range(0, 6, 2))
VALUE, WEIGHT, BULK_SLOPE, SLICE_SUMS = map(tl.constexpr, range(6, 10))
SCALARS = tl.constexpr(SLICE_SUMS.value + 2 * MOST_SLICES.value)
BULK_SOURCE = tl.constexpr(-1)
"""An entry's source is this, a token's id, or this less one and less an atom's place."""
ENTRY_BLOCK = tl.constexpr(256)


class Terms(NamedTuple):
    records: Tensor
    places: Tensor
    """Of the singled-out atoms."""
    bounds: Tensor
    """Where each class starts among its term's entries."""
    entries: Tensor
    """Rows of (row, source, class), with rows counted from the side's first."""
    scratch: Tensor
    """In float64, which costs nothing for so few."""
    singled_out: Tensor
    """[terms, flags]. An atom's flag stands at the student's id, and those of pooled atoms after all ids."""
    flags: int
    atoms: int


@triton.jit
def field(terms: Terms, term: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(terms.records + term * COLUMNS + column).to(tl.int64)


@triton.jit
def scalars(terms: Terms, term: tl.tensor) -> tl.tensor:
    return terms.scratch + field(terms, term, SCRATCH)


@triton.jit
def class_logs(terms: Terms, term: tl.tensor, side: tl.constexpr) -> tl.tensor:
    """Points to the log-probability of each class."""
    return scalars(terms, term) + SCALARS + side * field(terms, term, CLASSES)


@triton.jit
def entry_logs(terms: Terms, term: tl.tensor, side: tl.constexpr) -> tl.tensor:
    """Points to the logarithm of each entry's mass, up to a constant."""
    return class_logs(terms, term, 2) + side * field(terms, term, ENTRY_COUNT)


@triton.jit
def entry_slopes(terms: Terms, term: tl.tensor) -> tl.tensor:
    """Points to the loss's slope in each of the student's `entry_logs`."""
    return entry_logs(terms, term, 1) + field(terms, term, ENTRY_COUNT + 1)


@triton.jit
def load_entries(
    terms: Terms, term: tl.tensor, side: tl.constexpr, numbers: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Whether each exists, and its row in the chunk, its source and its class."""
    exists = numbers < field(terms, term, ENTRY_COUNT + side)
    entries = terms.entries + 3 * (field(terms, term, ENTRIES + side) + numbers)
    rows = field(terms, term, FIRST_ROW + side) + tl.load(entries, exists, 0)
    return exists, rows, tl.load(entries + 1, exists, BULK_SOURCE), tl.load(entries + 2, exists, 0)


@triton.jit
def place_of(sources: tl.tensor) -> tl.tensor:
    """Negative for a source that is no atom."""
    return -(sources + 1 - BULK_SOURCE)


@triton.jit
def load_singled_out(terms: Terms, term: tl.tensor, start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For a block of the term's singled-out atoms: whether each exists, and its place."""
    numbers = start + tl.arange(0, ENTRY_BLOCK)
    exists = numbers < field(terms, term, PLACE_COUNT)
    return exists, tl.load(terms.places + field(terms, term, PLACES) + numbers, exists, 0)


@triton.jit
def flags_of(student: AtomRows, places: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The columns of `Terms.singled_out` for the atoms at `places`."""
    is_sole = wanted & (places >= student.pooled_atoms)
    ids = tl.load(student.members + student.sole_offset + places, is_sole, 0)
    return tl.where(is_sole, ids, student.rows.width + places)


@triton.jit
def mark_singled_out(student: AtomRows, terms: Terms, term: tl.tensor) -> None:
    for start in range(0, field(terms, term, PLACE_COUNT), ENTRY_BLOCK):
        exists, places = load_singled_out(terms, term, start)
        tl.store(terms.singled_out + term * terms.flags + flags_of(student, places, exists), 1, exists)


@triton.jit
def in_bulk(terms: Terms, term: tl.tensor, flags: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(terms.singled_out + term * terms.flags + flags, wanted, 1) == 0
