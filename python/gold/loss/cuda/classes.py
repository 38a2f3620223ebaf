"""The kernels that find each side's distribution over the classes of every term of `prefix`."""

import math

import triton
import triton.language as tl

from gold._core import Atoms
from gold.loss.cuda import terms as table
from gold.loss.cuda.elements import BLOCK, LOG_ZERO, LOWEST, program
from gold.loss.cuda.first_atoms import AtomRows, load_atoms
from gold.loss.cuda.rows import NORMS, PEAK, TOP, Rows
from gold.loss.cuda.terms import (
    BULK_SOURCE,
    ENTRY_BLOCK,
    Terms,
    class_logs,
    entry_logs,
    field,
    flags_of,
    in_bulk,
    load_entries,
    load_singled_out,
    mark_singled_out,
    place_of,
    scalars,
)

LOG_FLOOR, FLOOR = tl.constexpr(Atoms.LOG_FLOOR), tl.constexpr(math.exp(Atoms.LOG_FLOOR))
# Subtracting this much from one costs two bits at most.
MOST_TO_SUBTRACT = tl.constexpr(0.75)
# Classes are pooled in tiles of [classes, entries].
HEIGHT, WIDTH = tl.constexpr(32), tl.constexpr(16)


@triton.jit
def weigh_classes(student: AtomRows, teacher: AtomRows, terms: Terms) -> None:
    """Each stage reads what other threads wrote in the one before, so barriers stand between them."""
    term = program()
    mark_singled_out(student, terms, term)
    tl.debug_barrier()
    _weigh_entries(student, student, terms, term, 0)
    _weigh_entries(teacher, student, terms, term, 1)
    tl.debug_barrier()
    _pool_entries(terms, term, 0)
    _pool_entries(terms, term, 1)


@triton.jit
def _weigh_entries(
    atoms: AtomRows, student: AtomRows, terms: Terms, term: tl.tensor, side: tl.constexpr
) -> None:
    following, count = (
        field(terms, term, table.FOLLOWING + side),
        field(terms, term, table.ENTRY_COUNT + side),
    )
    bulk = tl.full((), LOG_ZERO, tl.float32)
    if following >= 0:
        bulk = _weigh_bulk(atoms, student, terms, term, following)
    # With the likeliest path at zero, adding a row to it loses no digits.
    top = tl.full((), LOWEST, tl.float64)
    for start in range(0, count, ENTRY_BLOCK):
        exists, rows, sources, _ = load_entries(terms, term, side, start + tl.arange(0, ENTRY_BLOCK))
        paths = _paths(atoms.rows, terms, term, side, rows, sources)
        top = tl.maximum(top, tl.max(tl.where(exists, paths, LOWEST)))

    peak, total = tl.full((), LOWEST, tl.float64), tl.full((), 0, tl.float64)
    for start in range(0, count, ENTRY_BLOCK):
        numbers = start + tl.arange(0, ENTRY_BLOCK)
        exists, rows, sources, _ = load_entries(terms, term, side, numbers)
        in_row = load_atoms(atoms, tl.maximum(following, 0), place_of(sources), place_of(sources) >= 0)
        in_row = tl.where(sources >= 0, 0.0, tl.where(sources == BULK_SOURCE, bulk, in_row))
        logs = (_paths(atoms.rows, terms, term, side, rows, sources) - top) + in_row.to(tl.float64)
        tl.store(entry_logs(terms, term, side) + numbers, logs, exists)
        raised = tl.maximum(peak, tl.max(tl.where(exists, logs, LOWEST)))
        total = total * tl.exp(peak - raised) + tl.sum(tl.where(exists, tl.exp(logs - raised), 0.0))
        peak = raised
    tl.store(scalars(terms, term) + table.BULK_TOTAL + side, bulk.to(tl.float64))
    tl.store(scalars(terms, term) + table.PEAK_ENTRY + side, peak)
    tl.store(scalars(terms, term) + table.ENTRY_TOTAL + side, tl.log(total))


@triton.jit
def _weigh_bulk(
    atoms: AtomRows, student: AtomRows, terms: Terms, term: tl.tensor, row: tl.tensor
) -> tl.tensor:
    """The bulk's log-probability: what the other atoms leave, unless that is so little that it cancels."""
    others = tl.full((), 0, tl.float32)
    for start in range(0, field(terms, term, table.PLACE_COUNT), ENTRY_BLOCK):
        exists, places = load_singled_out(terms, term, start)
        others += tl.sum(tl.exp(load_atoms(atoms, row, places, exists)))
    bulk = tl.log(1 - others)
    if others > MOST_TO_SUBTRACT:
        bulk = _sum_bulk(atoms, student, terms, term, row)
    return bulk


@triton.jit
def _sum_bulk(atoms: AtomRows, student: AtomRows, terms: Terms, term: tl.tensor, row: tl.tensor) -> tl.tensor:
    peak = tl.full((), LOG_ZERO, tl.float32)
    total = tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, terms.atoms, BLOCK):
        places = start + tl.arange(0, BLOCK)
        exists = places < terms.atoms
        wanted = in_bulk(terms, term, flags_of(student, places, exists), exists)
        logs = load_atoms(atoms, row, places, wanted)
        raised = tl.maximum(peak, tl.max(logs))
        total = total * tl.exp(peak - raised) + tl.exp(logs - raised)
        peak = raised
    return peak + tl.log(tl.sum(total))


@triton.jit
def _paths(
    logits: Rows, terms: Terms, term: tl.tensor, side: tl.constexpr, rows: tl.tensor, sources: tl.tensor
) -> tl.tensor:
    """The log-probability of the realised tokens before each entry's row, and then of a branch itself."""
    paths = tl.where(sources >= 0, _token_logs(logits, rows, tl.maximum(sources, 0)), 0.0)
    for row in range(field(terms, term, table.FIRST_ROW + side), field(terms, term, table.LAST_ROW + side)):
        paths += tl.where(rows > row, _token_logs(logits, row, tl.load(logits.ids + row)), 0.0)
    return paths


@triton.jit
def _token_logs(logits: Rows, rows: tl.tensor, ids: tl.tensor) -> tl.tensor:
    norms = logits.norms + rows * NORMS
    shifted = tl.load(logits.logits + rows * logits.width + ids).to(tl.float64) - tl.load(norms + PEAK)
    logs = shifted * logits.inverse_temperature + tl.load(norms + TOP)
    return tl.where(logs < LOG_ZERO, LOG_ZERO, logs)


@triton.jit
def _pool_entries(terms: Terms, term: tl.tensor, side: tl.constexpr) -> None:
    count, bounds = field(terms, term, table.CLASSES), terms.bounds + field(terms, term, table.BOUNDS + side)
    entries, peak = entry_logs(terms, term, side), tl.load(scalars(terms, term) + table.PEAK_ENTRY + side)
    total = tl.load(scalars(terms, term) + table.ENTRY_TOTAL + side)
    with_floors = tl.log(1 + (side * field(terms, term, table.FLOORED)).to(tl.float64) * FLOOR)
    for start in range(0, count, HEIGHT):
        classes = start + tl.arange(0, HEIGHT)
        starts = tl.load(bounds + classes, classes < count, 0)
        sizes = tl.load(bounds + classes + 1, classes < count, 0) - starts
        # Each class has its own peak, so one far below the term's does not underflow.
        peaks, totals = tl.full((HEIGHT,), LOWEST, tl.float64), tl.full((HEIGHT,), 0, tl.float64)
        for offset in range(0, tl.max(sizes), WIDTH):
            columns = offset + tl.arange(0, WIDTH)[None, :]
            inside = columns < sizes[:, None]
            logs = tl.load(entries + starts[:, None] + columns, inside, float("-inf"))
            raised = tl.maximum(peaks, tl.max(logs, 1))
            totals = totals * tl.exp(peaks - raised) + tl.sum(tl.exp(logs - raised[:, None]), 1)
            peaks = raised
        pooled = tl.where(sizes > 0, (peaks - peak) + (tl.log(totals) - total), LOG_FLOOR)
        tl.store(class_logs(terms, term, side) + classes, pooled - with_floors, classes < count)
