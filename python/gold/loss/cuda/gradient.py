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
        _find_pooled_slopes(comparison, own_term, row)


@triton.jit
def _find_pooled_slopes(comparison: Comparison, term: tl.tensor, row: tl.tensor) -> None:
    """Those of the bulk. `compare_terms` has written the others."""
    terms, student, own = comparison.terms, comparison.student, scalars(comparison.terms, term)
    bulks = load_bulk(comparison, term, 0), load_bulk(comparison, term, 1)
    for start in range(0, student.pooled_atoms, BLOCK):
        places = start + tl.arange(0, BLOCK)
        inside, in_row = places < student.pooled_atoms, row * student.pooled_atoms + places
        wanted = in_bulk(terms, term, student.rows.width + places, inside)
        in_the_bulk = tl.exp(tl.load(student.pooled + in_row, inside, 0.0) - bulks[0][1])
        grads = tl.load(own + table.BULK_SLOPE).to(tl.float32) * in_the_bulk
        if field(terms, term, table.COMPARES_BULK) != 0:
            compared = compare_pooled(comparison, bulks, places, wanted)
            grads += tl.load(own + table.WEIGHT).to(tl.float32) * compared[1]
        tl.store(comparison.pooled_slopes + in_row, grads, wanted)


@triton.jit
def prefix_gradient(
    comparison: Comparison, row_terms: tl.tensor, row_slopes: tl.tensor, token_weights: tl.tensor
) -> None:
    """A program reads only those of the student's logits that it writes."""
    row, own = program_and_slice(comparison.slices)
    rows, own_term = comparison.student.rows, tl.load(row_terms + 3 * row).to(tl.int64)
    gradient, token = rows.logits + row * rows.width, tl.load(rows.ids + row).to(tl.int32)
    row_slope, token_slope = tl.load(row_slopes + 2 * row), tl.load(row_slopes + 2 * row + 1)
    for start in range(own * BLOCK, rows.width, comparison.slices * BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = tl.load(gradient + ids, ids < rows.width, 0.0)
        logs = log_probabilities(rows, row, logits)
        grads = tl.full((BLOCK,), 0, tl.float32)
        if own_term >= 0:
            grads = _slopes_through_atoms(comparison, own_term, row, ids, logs)
        grads += row_slope * tl.exp(logs) + tl.where(ids == token, token_slope, 0.0)
        write_gradient(rows, row, ids, logits, grads, token_weights)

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
def _slopes_through_atoms(
    comparison: Comparison, term: tl.tensor, row: tl.tensor, ids: tl.tensor, logs: tl.tensor
) -> tl.tensor:
    """What the student's `ids` get from their first atoms, in the `term` in which their row follows."""
    terms, student, own = comparison.terms, comparison.student, scalars(comparison.terms, term)
    bulks = load_bulk(comparison, term, 0), load_bulk(comparison, term, 1)
    inside = ids < student.rows.width
    partners = tl.load(comparison.partners + ids, inside, 0)
    is_pooled, places = partners < 0, -1 - partners
    wanted = in_bulk(terms, term, ids, inside) & ~is_pooled
    # A token takes its share of the slope in its pooled atom, or else of that in the bulk's total.
    slopes = tl.load(comparison.pooled_slopes + row * student.pooled_atoms + places, is_pooled, 0.0)
    totals = tl.load(student.pooled + row * student.pooled_atoms + places, is_pooled, 0.0)
    slopes = tl.where(is_pooled, slopes, tl.load(own + table.BULK_SLOPE).to(tl.float32))
    grads = slopes * tl.exp(logs - tl.where(is_pooled, totals, bulks[0][1]))
    if field(terms, term, table.COMPARES_BULK) != 0:
        compared = compare_sole(comparison, bulks, logs, partners, wanted)
        grads += tl.load(own + table.WEIGHT).to(tl.float32) * compared[1]
    return tl.where(is_pooled | wanted, grads, 0.0)
