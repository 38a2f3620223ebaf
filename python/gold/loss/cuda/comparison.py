"""The kernels that compare the two sides in each term of `prefix`, and find the slopes in its entries."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gold.loss.cuda import terms as table
from gold.loss.cuda.elements import BLOCK, MOST_SLICES, divergence, program, program_and_slice
from gold.loss.cuda.first_atoms import AtomRows
from gold.loss.cuda.rows import log_probabilities
from gold.loss.cuda.terms import (
    BULK_SOURCE,
    ENTRY_BLOCK,
    Terms,
    class_logs,
    entry_logs,
    entry_slopes,
    field,
    in_bulk,
    load_entries,
    place_of,
    scalars,
)


class Comparison(NamedTuple):
    student: AtomRows
    teacher: AtomRows
    terms: Terms
    partners: Tensor
    """`Layout.partners`. With it the student's row is read in order, and only the teacher's is gathered."""
    slices: int
    pooled_slopes: Tensor
    """The loss's slopes in the student's pooled atoms."""
    beta: float


@triton.jit
def load_bulk(comparison: Comparison, term: tl.tensor, side: tl.constexpr) -> tl.tuple:
    """The side's row, and the logarithms of the bulk's share of it and of the bulk's share of the term."""
    terms = comparison.terms
    total = tl.load(scalars(terms, term) + table.BULK_TOTAL + side).to(tl.float32)
    share = tl.load(class_logs(terms, term, side)).to(tl.float32)
    return field(terms, term, table.FOLLOWING + side), total, share


@triton.jit
def _compare_atoms(
    comparison: Comparison, bulks: tl.tuple, student: tl.tensor, teacher: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The divergence's shares and slopes, given both sides' log-probabilities of some atoms of the bulk."""
    log_s, log_t = (student - bulks[0][1]) + bulks[0][2], (teacher - bulks[1][1]) + bulks[1][2]
    shares, grads = divergence(log_s, log_t, comparison.beta)
    return tl.where(wanted, shares, 0.0), tl.where(wanted, grads, 0.0)


@triton.jit
def compare_sole(
    comparison: Comparison, bulks: tl.tuple, student: tl.tensor, partners: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`_compare_atoms` for atoms that begin one token a side."""
    rows, row = comparison.teacher.rows, bulks[1][0]
    logits = tl.load(rows.logits + row * rows.width + partners, partners >= 0, 0.0)
    return _compare_atoms(comparison, bulks, student, log_probabilities(rows, row, logits), wanted)


@triton.jit
def compare_pooled(
    comparison: Comparison, bulks: tl.tuple, places: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`_compare_atoms` for pooled atoms."""
    count = comparison.student.pooled_atoms
    student = tl.load(comparison.student.pooled + bulks[0][0] * count + places, places < count, 0.0)
    teacher = tl.load(comparison.teacher.pooled + bulks[1][0] * count + places, places < count, 0.0)
    return _compare_atoms(comparison, bulks, student, teacher, wanted)


@triton.jit
def compare_bulks(comparison: Comparison) -> None:
    term, own = program_and_slice(comparison.slices)
    terms, student, rows = comparison.terms, comparison.student, comparison.student.rows
    total = tl.full((BLOCK,), 0, tl.float32)
    total_slope = total
    if field(terms, term, table.COMPARES_BULK) != 0:
        bulks = load_bulk(comparison, term, 0), load_bulk(comparison, term, 1)
        row = bulks[0][0]
        for start in range(own * BLOCK, rows.width, comparison.slices * BLOCK):
            ids = start + tl.arange(0, BLOCK)
            inside = ids < rows.width
            partners = tl.load(comparison.partners + ids, inside, -1)
            logs = log_probabilities(rows, row, tl.load(rows.logits + row * rows.width + ids, inside, 0.0))
            wanted = in_bulk(terms, term, ids, inside) & (partners >= 0)
            shares, grads = compare_sole(comparison, bulks, logs, partners, wanted)
            total += shares
            total_slope += grads
        for start in range(own * BLOCK, student.pooled_atoms, comparison.slices * BLOCK):
            places = start + tl.arange(0, BLOCK)
            wanted = in_bulk(terms, term, rows.width + places, places < student.pooled_atoms)
            shares, grads = compare_pooled(comparison, bulks, places, wanted)
            total += shares
            total_slope += grads
    sums = scalars(terms, term) + table.SLICE_SUMS + 2 * own
    tl.store(sums, tl.sum(total).to(tl.float64))
    tl.store(sums + 1, tl.sum(total_slope).to(tl.float64))


@triton.jit
def _compare_classes(
    comparison: Comparison, term: tl.tensor, classes: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The student's logarithms, and the divergence's shares and slopes."""
    log_s = tl.load(class_logs(comparison.terms, term, 0) + classes, wanted, 0.0)
    log_t = tl.load(class_logs(comparison.terms, term, 1) + classes, wanted, 0.0)
    shares, grads = divergence(log_s, log_t, comparison.beta)
    return log_s, tl.where(wanted, shares, 0.0), tl.where(wanted, grads, 0.0)


@triton.jit
def compare_terms(comparison: Comparison, group_weights: tl.tensor) -> None:
    term, terms = program(), comparison.terms
    compares_bulk, count = field(terms, term, table.COMPARES_BULK), field(terms, term, table.CLASSES)
    slices = tl.arange(0, MOST_SLICES)
    sums, exists = scalars(terms, term) + table.SLICE_SUMS + 2 * slices, slices < comparison.slices
    value, bulk_slope = tl.sum(tl.load(sums, exists, 0.0)), tl.sum(tl.load(sums + 1, exists, 0.0))
    total_slope = bulk_slope
    for start in range(compares_bulk, count, ENTRY_BLOCK):
        classes = start + tl.arange(0, ENTRY_BLOCK)
        _, shares, grads = _compare_classes(comparison, term, classes, classes < count)
        value += tl.sum(shares)
        total_slope += tl.sum(grads)

    # The chain rule: inside a token, a term counts by the teacher's chance of getting there.
    log_reach = tl.full((), 0, tl.float64)
    for earlier in range(term - field(terms, term, table.DEPTH), term):
        log_reach += tl.load(class_logs(terms, earlier, 1) + field(terms, earlier, table.REALISED))
    weight = tl.exp(log_reach) * tl.load(group_weights + field(terms, term, table.GROUP))
    tl.store(scalars(terms, term) + table.VALUE, tl.exp(log_reach) * value)
    tl.store(scalars(terms, term) + table.WEIGHT, weight)
    _find_entry_slopes(comparison, term, weight, bulk_slope, total_slope)


@triton.jit
def _find_entry_slopes(
    comparison: Comparison, term: tl.tensor, weight: tl.tensor, bulk_slope: tl.tensor, total_slope: tl.tensor
) -> None:
    terms, pooled_atoms = comparison.terms, comparison.student.pooled_atoms
    own = scalars(terms, term)
    # The bulk's atoms are divided by its total before they take the class's share.
    of_bulk = -weight * bulk_slope
    for start in range(0, field(terms, term, table.ENTRY_COUNT), ENTRY_BLOCK):
        numbers = start + tl.arange(0, ENTRY_BLOCK)
        exists, rows, sources, classes = load_entries(terms, term, 0, numbers)
        log_s, _, grads = _compare_classes(comparison, term, classes, exists)
        grads = tl.where(classes < field(terms, term, table.COMPARES_BULK), bulk_slope, grads)
        logs = tl.load(entry_logs(terms, term, 0) + numbers, exists, 0.0) - tl.load(own + table.PEAK_ENTRY)
        in_class = tl.exp((logs - tl.load(own + table.ENTRY_TOTAL)) - log_s)
        grads = tl.where(exists, weight * (grads - tl.exp(log_s) * total_slope) * in_class, 0.0)
        tl.store(entry_slopes(terms, term) + numbers, grads, exists)
        places = place_of(sources)
        is_pooled = (places >= 0) & (places < pooled_atoms)
        tl.store(comparison.pooled_slopes + rows * pooled_atoms + places, grads.to(tl.float32), is_pooled)
        of_bulk += tl.sum(tl.where(sources == BULK_SOURCE, grads, 0.0))
    tl.store(own + table.BULK_SLOPE, of_bulk)


@triton.jit
def sum_groups(terms: Terms, group_bounds: tl.tensor, values: tl.tensor) -> None:
    group, total = program(), tl.full((), 0, tl.float64)
    for term in range(tl.load(group_bounds + group), tl.load(group_bounds + group + 1)):
        total += tl.load(scalars(terms, term) + table.VALUE)
    tl.store(values + 2 * group, total.to(tl.float32))
    tl.store(values + 2 * group + 1, 0.0)
