"""`prefix`: the Rust core plans a batch's terms, and kernels compare their sides and write the gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gold._core import Atoms, Planner
from gold.loss.chunks import Chunk
from gold.loss.cuda import terms as table
from gold.loss.cuda.classes import pool_classes, weigh_entries
from gold.loss.cuda.elements import BLOCK, divergence, program
from gold.loss.cuda.first_atoms import AtomRows, Layout, load_atoms, pool_rows
from gold.loss.cuda.launch import Arrays, DeviceArrays, for_role, launch, of_role
from gold.loss.cuda.rows import Rows, log_probabilities, write_gradient
from gold.loss.cuda.terms import (
    BULK_SOURCE,
    COLUMNS,
    ENTRY_BLOCK,
    Terms,
    class_logs,
    entry_logs,
    entry_slopes,
    field,
    in_bulk,
    load_entries,
    mark_singled_out,
    place_of,
    scalars,
)


class Comparison(NamedTuple):
    student: AtomRows
    teacher: AtomRows
    terms: Terms
    pooled_slopes: Tensor
    """Beside the student's pooled atoms: the slopes in those that are singled out."""
    beta: float


@triton.jit
def _bulk_shifts(terms: Terms, term: tl.tensor, side: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The logarithms of the bulk's share of its row, and of the first class's share of the term."""
    total = tl.load(scalars(terms, term) + table.BULK_TOTAL + side)
    return total.to(tl.float32), tl.load(class_logs(terms, term, side)).to(tl.float32)


@triton.jit
def _compare_atoms(
    comparison: Comparison,
    term: tl.tensor,
    shifts: tl.tuple,
    places: tl.tensor,
    wanted: tl.tensor,
    student: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The divergence's shares and slopes, given the student's log-probabilities of those atoms."""
    teacher = load_atoms(
        comparison.teacher, field(comparison.terms, term, table.FOLLOWING + 1), places, wanted
    )
    log_s, log_t = (student - shifts[0][0]) + shifts[0][1], (teacher - shifts[1][0]) + shifts[1][1]
    shares, grads = divergence(log_s, log_t, comparison.beta)
    return tl.where(wanted, shares, 0.0), tl.where(wanted, grads, 0.0)


@triton.jit
def _compare_bulks(comparison: Comparison, term: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    terms = comparison.terms
    row = field(terms, term, table.FOLLOWING)
    shifts = _bulk_shifts(terms, term, 0), _bulk_shifts(terms, term, 1)
    total = tl.full((BLOCK,), 0, tl.float32)
    total_slope = total
    for start in range(0, terms.atoms, BLOCK):
        places = start + tl.arange(0, BLOCK)
        wanted = in_bulk(terms, term, places, places < terms.atoms)
        student = load_atoms(comparison.student, row, places, wanted)
        shares, grads = _compare_atoms(comparison, term, shifts, places, wanted, student)
        total += shares
        total_slope += grads
    return tl.sum(total).to(tl.float64), tl.sum(total_slope).to(tl.float64)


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
    value, bulk_slope = tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)
    if compares_bulk != 0:
        value, bulk_slope = _compare_bulks(comparison, term)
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
def prefix_gradient(
    comparison: Comparison, token_places: tl.tensor, row_terms: tl.tensor, token_weights: tl.tensor
) -> None:
    """A program reads only the student's row that it writes."""
    row, terms, logits = program(), comparison.terms, comparison.student.rows
    first, end, token = (
        tl.load(row_terms + 3 * row + 1),
        tl.load(row_terms + 3 * row + 2),
        tl.load(logits.ids + row),
    )
    # The slopes in the logarithm of the row's total and in the realised token, which nearly cancel.
    row_slope, token_slope = tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)
    for term in range(first, end):
        first_row = field(terms, term, table.FIRST_ROW)
        for start in range(0, field(terms, term, table.ENTRY_COUNT), ENTRY_BLOCK):
            rows, ids, grads = _load_slopes(comparison, term, start)
            # All of a term's entries share its first row's total.
            row_slope -= tl.sum(tl.where((rows >= row) & (row > first_row), grads, 0.0))
            passes = (rows > row) & (row >= first_row)
            token_slope += tl.sum(tl.where(passes | ((rows == row) & (ids == token)), grads, 0.0))
    own_term = tl.load(row_terms + 3 * row).to(tl.int64)
    _write_row(
        comparison,
        token_places,
        own_term,
        row_slope.to(tl.float32),
        token_slope.to(tl.float32),
        token_weights,
    )

    gradient = logits.logits + row * logits.width
    for term in range(first, end):
        # A term names an id once, but may name one that another thread has just written.
        tl.debug_barrier()
        for start in range(0, field(terms, term, table.ENTRY_COUNT), ENTRY_BLOCK):
            rows, ids, grads = _load_slopes(comparison, term, start)
            wanted = (rows == row) & (ids >= 0) & (ids != token)
            written = tl.load(gradient + ids, wanted, 0.0)
            summed = written.to(tl.float32) + grads.to(tl.float32) * logits.inverse_temperature
            tl.store(gradient + ids, summed.to(written.dtype), wanted)


@triton.jit
def _write_row(
    comparison: Comparison,
    token_places: tl.tensor,
    term: tl.tensor,
    row_slope: tl.tensor,
    token_slope: tl.tensor,
    token_weights: tl.tensor,
) -> None:
    """`term` is the one in which this row follows, or -1."""
    row, terms, side = program(), comparison.terms, comparison.student
    rows = side.rows
    for start in range(0, rows.width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        inside = ids < rows.width
        logits = tl.load(rows.logits + row * rows.width + ids, inside, 0.0)
        logs = log_probabilities(rows, row, logits)
        grads = tl.full((BLOCK,), 0, tl.float32)
        if term >= 0:
            own, shifts = scalars(terms, term), (_bulk_shifts(terms, term, 0), _bulk_shifts(terms, term, 1))
            places = tl.load(token_places + ids, inside, 0)
            wanted = in_bulk(terms, term, places, inside)
            is_pooled, pooled_at = places < side.pooled_atoms, row * side.pooled_atoms + places
            atom_logs = tl.where(is_pooled, tl.load(side.pooled + pooled_at, inside & is_pooled, 0.0), logs)
            grads = tl.load(own + table.BULK_SLOPE).to(tl.float32) * tl.exp(atom_logs - shifts[0][0])
            if field(terms, term, table.COMPARES_BULK) != 0:
                compared = _compare_atoms(comparison, term, shifts, places, wanted, atom_logs)
                grads += tl.load(own + table.WEIGHT).to(tl.float32) * compared[1]
            singled = tl.load(comparison.pooled_slopes + pooled_at, inside & is_pooled & ~wanted, 0.0)
            grads = tl.where(wanted, grads, singled) * tl.exp(logs - atom_logs)
        grads += row_slope * tl.exp(logs) + tl.where(ids == tl.load(rows.ids + row), token_slope, 0.0)
        write_gradient(rows, row, ids, logits, grads, token_weights)


class PrefixLoss:
    def __init__(self, atoms: Atoms, beta: float) -> None:
        self._beta, self._planner = float(beta), Planner(atoms)
        self._layout = Layout(atoms, self._planner.places())
        self.tables: Arrays = {**for_role(0, self._layout.tables(0)), **for_role(1, self._layout.tables(1))}

    def plan(self, chunks: Sequence[Chunk]) -> list[Arrays]:
        """What the chunks share, and then each one's own."""
        shared, planned = self._planner.plan(chunks)
        return [
            dict(zip(("places", "bounds", "entries"), shared, strict=True)),
            *(
                dict(zip(("records", "row_terms", "group_bounds", "scratch"), own, strict=True))
                for own in planned
            ),
        ]

    def __call__(self, sides: list[Rows], indices: DeviceArrays, groups: int, needs_gradient: bool) -> Tensor:
        student, teacher = (
            pool_rows(sides[side], self._layout, side, of_role(side, indices)) for side in (0, 1)
        )
        count, atoms, like = (
            len(indices["records"]) // COLUMNS.value,
            len(self._layout.places),
            student.pooled,
        )
        terms = Terms(
            **{name: indices[name] for name in ("records", "places", "bounds", "entries")},
            scratch=like.new_empty(indices["scratch"], dtype=torch.float64),
            singled_out=like.new_zeros((count, atoms), dtype=torch.int8),
            atoms=atoms,
        )
        comparison = Comparison(student, teacher, terms, torch.empty_like(like), self._beta)
        values = like.new_empty((groups, 2))
        launch(mark_singled_out, count, terms)
        launch(weigh_entries, count, student, teacher, terms)
        launch(pool_classes, count, terms, warps=4)
        launch(compare_terms, count, comparison, indices["group_weights"])
        launch(sum_groups, groups, terms, indices["group_bounds"], values, warps=1)
        if needs_gradient:
            tables = indices["student.places"], indices["row_terms"], indices["token_weights"]
            launch(prefix_gradient, len(like), comparison, *tables)
        return values
