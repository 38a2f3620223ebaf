"""The kernels of `prefix` over the *bulk*: all the atoms that a term does not single out."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gold.loss.cuda.elements import BLOCK, LOG_ZERO, divergence, program
from gold.loss.cuda.first_atoms import AtomRows, load_atoms
from gold.loss.cuda.rows import log_probabilities, write_gradient


class Bulks(NamedTuple):
    """Covers the terms in which some side has a following row."""

    singled_out: Tensor
    """[terms, atoms], by place."""
    atoms: int


class Comparison(NamedTuple):
    """Tensors have one entry a term, and pairs are (student, teacher)."""

    sides: tuple[AtomRows, AtomRows]
    bulks: Bulks
    following: tuple[Tensor, Tensor]
    """The row, or -1 in mid-token."""
    totals: tuple[Tensor, Tensor]
    """The logarithm of the bulk's share of that row."""
    shares: tuple[Tensor, Tensor]
    """The logarithm of the bulk's share of the term, where both sides have a row."""
    beta: float


@triton.jit
def _in_bulk(bulks: Bulks, term: tl.tensor, places: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(bulks.singled_out + term * bulks.atoms + places, wanted, 1) == 0


@triton.jit
def sum_bulk(side: AtomRows, bulks: Bulks, following: tl.tensor, totals: tl.tensor) -> None:
    """Sums the bulk itself, since one minus the other atoms would cancel."""
    term = program()
    row = tl.load(following + term)
    if row >= 0:
        peak = tl.full((), LOG_ZERO, tl.float32)
        total = tl.full((BLOCK,), 0, tl.float32)
        for start in range(0, bulks.atoms, BLOCK):
            places = start + tl.arange(0, BLOCK)
            logs = load_atoms(side, row, places, _in_bulk(bulks, term, places, places < bulks.atoms))
            raised = tl.maximum(peak, tl.max(logs))
            total = total * tl.exp(peak - raised) + tl.exp(logs - raised)
            peak = raised
        tl.store(totals + term, peak + tl.log(tl.sum(total)))


@triton.jit
def _compare(
    comparison: Comparison, term: tl.tensor, places: tl.tensor, in_bulk: tl.tensor, student: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The divergence's shares and slopes, given the student's log-probabilities of those atoms."""
    teacher = load_atoms(comparison.sides[1], tl.load(comparison.following[1] + term), places, in_bulk)
    log_s = (student - tl.load(comparison.totals[0] + term)) + tl.load(comparison.shares[0] + term)
    log_t = (teacher - tl.load(comparison.totals[1] + term)) + tl.load(comparison.shares[1] + term)
    shares, slopes = divergence(log_s, log_t, comparison.beta)
    return tl.where(in_bulk, shares, 0.0), tl.where(in_bulk, slopes, 0.0)


@triton.jit
def compare_bulks(comparison: Comparison, divergences: tl.tensor) -> None:
    """Where both sides have a row: the divergence within the bulk, and the sum of its slopes."""
    term, bulks = program(), comparison.bulks
    row = tl.load(comparison.following[0] + term)
    if (row >= 0) & (tl.load(comparison.following[1] + term) >= 0):
        total = tl.full((BLOCK,), 0, tl.float32)
        total_slope = total
        for start in range(0, bulks.atoms, BLOCK):
            places = start + tl.arange(0, BLOCK)
            in_bulk = _in_bulk(bulks, term, places, places < bulks.atoms)
            student = load_atoms(comparison.sides[0], row, places, in_bulk)
            shares, slopes = _compare(comparison, term, places, in_bulk, student)
            total += shares
            total_slope += slopes
        tl.store(divergences + 2 * term, tl.sum(total))
        tl.store(divergences + 2 * term + 1, tl.sum(total_slope))


@triton.jit
def prefix_gradient(
    comparison: Comparison,
    token_places: tl.tensor,
    row_terms: tl.tensor,
    term_weights: tl.tensor,
    total_slopes: tl.tensor,
    pooled_slopes: tl.tensor,
    row_slopes: tl.tensor,
    token_weights: tl.tensor,
) -> None:
    """All of the gradient but that of single tokens. A program reads only the student's row that it writes.

    `total_slopes` are those in the student's `totals`, `pooled_slopes` in its singled-out pooled atoms,
    and `row_slopes` in the logarithm of each row's total.
    """
    row, side = program(), comparison.sides[0]
    rows, term = side.rows, tl.load(row_terms + row)
    for start in range(0, rows.width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        inside = ids < rows.width
        logits = tl.load(rows.logits + row * rows.width + ids, inside, 0.0)
        logs = log_probabilities(rows, row, logits)
        slopes = tl.full((BLOCK,), 0, tl.float32)
        if term >= 0:
            places = tl.load(token_places + ids, inside, 0)
            in_bulk = _in_bulk(comparison.bulks, term, places, inside)
            is_pooled, pooled_at = places < side.pooled_atoms, row * side.pooled_atoms + places
            atom_logs = tl.where(is_pooled, tl.load(side.pooled + pooled_at, is_pooled, 0.0), logs)
            slopes = tl.load(total_slopes + term) * tl.exp(atom_logs - tl.load(comparison.totals[0] + term))
            if tl.load(comparison.following[1] + term) >= 0:
                slopes += (
                    tl.load(term_weights + term) * _compare(comparison, term, places, in_bulk, atom_logs)[1]
                )
            singled_slopes = tl.load(pooled_slopes + pooled_at, inside & is_pooled & ~in_bulk, 0.0)
            slopes = tl.where(in_bulk, slopes, singled_slopes) * tl.exp(logs - atom_logs)
        slopes += tl.load(row_slopes + row) * tl.exp(logs)
        write_gradient(rows, row, ids, logits, slopes, token_weights)
