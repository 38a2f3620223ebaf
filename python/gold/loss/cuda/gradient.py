"""The kernels that turn the slopes in the entries of `prefix` into the gradient in the student's logits.

`row_terms` has three numbers for each of the student's rows: the term in which it follows or else -1, and
the range of the terms that read it.
"""

import triton
import triton.language as tl

from gold.loss.cuda import terms as table
from gold.loss.cuda.comparison import Comparison, compare_pooled, compare_sole, load_bulk
from gold.loss.cuda.elements import BLOCK, program, program_and_slice
from gold.loss.cuda.rows import log_probabilities, write_gradient
from gold.loss.cuda.terms import ENTRY_BLOCK, entry_slopes, field, in_bulk, load_entries, place_of, scalars


@triton.jit
def _load_term(comparison: Comparison, term: tl.tensor) -> tl.tuple:
    """A term's number, both bulks, the slope in the student's, its weight, and whether it compares them."""
    own = scalars(comparison.terms, term)
    return (
        term,
        (load_bulk(comparison, term, 0), load_bulk(comparison, term, 1)),
        tl.load(own + table.BULK_SLOPE).to(tl.float32),
        tl.load(own + table.WEIGHT).to(tl.float32),
        field(comparison.terms, term, table.COMPARES_BULK) != 0,
    )


@triton.jit
def _load_slopes(
    comparison: Comparison, term: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a block of the student's entries: the row, a single token's id or else -1, and the slope."""
    student, numbers = comparison.student, start + tl.arange(0, ENTRY_BLOCK)
    exists, rows, sources, _ = load_entries(comparison.terms, term, 0, numbers)
    is_sole = place_of(sources) >= student.pooled_atoms
    sole_ids = tl.load(student.members + student.sole_offset + place_of(sources), is_sole, -1)
    grads = tl.load(entry_slopes(comparison.terms, term) + numbers, exists, 0.0)
    return rows, tl.where(sources >= 0, sources, sole_ids), grads


@triton.jit
def find_row_slopes(comparison: Comparison, row_terms: tl.tensor, row_slopes: tl.tensor) -> None:
    """Fills `row_slopes`, [rows, 2], with the slopes in each row's total and in its realised token."""
    row, terms = program(), comparison.terms
    token = tl.load(comparison.student.rows.ids + row)
    # In float64, since the two nearly cancel.
    row_slope, token_slope = tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)
    for term in range(tl.load(row_terms + 3 * row + 1), tl.load(row_terms + 3 * row + 2)):
        first_row = field(terms, term, table.FIRST_ROW)
        for start in range(0, field(terms, term, table.ENTRY_COUNT), ENTRY_BLOCK):
            rows, ids, grads = _load_slopes(comparison, term, start)
            # All of a term's entries share its first row's total.
            row_slope -= tl.sum(tl.where((rows >= row) & (row > first_row), grads, 0.0))
            passes = (rows > row) & (row >= first_row)
            token_slope += tl.sum(tl.where(passes | ((rows == row) & (ids == token)), grads, 0.0))
    tl.store(row_slopes + 2 * row, row_slope.to(tl.float32))
    tl.store(row_slopes + 2 * row + 1, token_slope.to(tl.float32))
    own_term = tl.load(row_terms + 3 * row).to(tl.int64)
    if own_term >= 0:
        _find_pooled_slopes(comparison, _load_term(comparison, own_term), row)


@triton.jit
def _find_pooled_slopes(comparison: Comparison, term: tl.tuple, row: tl.tensor) -> None:
    """Those of the bulk. `compare_terms` has written the others."""
    number, bulks, bulk_slope, weight, compares_bulk = term
    student = comparison.student
    for start in range(0, student.pooled_atoms, BLOCK):
        places = start + tl.arange(0, BLOCK)
        inside, in_row = places < student.pooled_atoms, row * student.pooled_atoms + places
        wanted = in_bulk(comparison.terms, number, student.rows.width + places, inside)
        grads = bulk_slope * tl.exp(tl.load(student.pooled + in_row, inside, 0.0) - bulks[0][1])
        if compares_bulk:
            grads += weight * compare_pooled(comparison, bulks, places, wanted)[1]
        tl.store(comparison.pooled_slopes + in_row, grads, wanted)


@triton.jit
def prefix_gradient(
    comparison: Comparison, row_terms: tl.tensor, row_slopes: tl.tensor, token_weights: tl.tensor
) -> None:
    """A program reads only those of the student's logits that it writes."""
    row, own = program_and_slice(comparison.slices)
    rows, own_term = comparison.student.rows, tl.load(row_terms + 3 * row).to(tl.int64)
    if own_term >= 0:
        _write_slice(comparison, _load_term(comparison, own_term), row_slopes, token_weights)
    else:
        _write_slice(comparison, None, row_slopes, token_weights)

    gradient, token = rows.logits + row * rows.width, tl.load(rows.ids + row)
    for term in range(tl.load(row_terms + 3 * row + 1), tl.load(row_terms + 3 * row + 2)):
        # A term names an id once, but may name one that another thread has just written.
        tl.debug_barrier()
        for first in range(0, field(comparison.terms, term, table.ENTRY_COUNT), ENTRY_BLOCK):
            entry_rows, entry_ids, slopes = _load_slopes(comparison, term, first)
            is_own = (entry_rows == row) & (entry_ids // BLOCK % comparison.slices == own)
            wanted = is_own & (entry_ids >= 0) & (entry_ids != token)
            written = tl.load(gradient + entry_ids, wanted, 0.0)
            summed = written.to(tl.float32) + slopes.to(tl.float32) * rows.inverse_temperature
            tl.store(gradient + entry_ids, summed.to(written.dtype), wanted)


@triton.jit
def _write_slice(
    comparison: Comparison, term: tl.tuple | None, row_slopes: tl.tensor, token_weights: tl.tensor
) -> None:
    """`term` is the one in which the row follows, as `_load_term` gives it."""
    row, own = program_and_slice(comparison.slices)
    rows = comparison.student.rows
    token = tl.load(rows.ids + row).to(tl.int32)
    row_slope, token_slope = tl.load(row_slopes + 2 * row), tl.load(row_slopes + 2 * row + 1)
    for start in range(own * BLOCK, rows.width, comparison.slices * BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = tl.load(rows.logits + row * rows.width + ids, ids < rows.width, 0.0)
        logs = log_probabilities(rows, row, logits)
        grads = row_slope * tl.exp(logs) + tl.where(ids == token, token_slope, 0.0)
        if term is not None:
            grads += _slopes_through_atoms(comparison, term, row, ids, logs)
        write_gradient(rows, row, ids, logits, grads, token_weights)


@triton.jit
def _slopes_through_atoms(
    comparison: Comparison, term: tl.tuple, row: tl.tensor, ids: tl.tensor, logs: tl.tensor
) -> tl.tensor:
    """What the student's `ids` get from their first atoms."""
    number, bulks, bulk_slope, weight, compares_bulk = term
    student, inside = comparison.student, ids < comparison.student.rows.width
    partners = tl.load(comparison.partners + ids, inside, 0)
    is_pooled, places = partners < 0, -1 - partners
    wanted = in_bulk(comparison.terms, number, ids, inside) & ~is_pooled
    # A token takes its share of the slope in its pooled atom, or else of that in the bulk's total.
    slopes = tl.load(comparison.pooled_slopes + row * student.pooled_atoms + places, is_pooled, 0.0)
    totals = tl.load(student.pooled + row * student.pooled_atoms + places, is_pooled, 0.0)
    grads = tl.where(is_pooled, slopes, bulk_slope) * tl.exp(logs - tl.where(is_pooled, totals, bulks[0][1]))
    if compares_bulk:
        grads += weight * compare_sole(comparison, bulks, logs, partners, wanted)[1]
    return tl.where(is_pooled | wanted, grads, 0.0)
