"""Rows of logits: one pass over each for its statistics and softmaxes, and their merge for each group.

A group's tokens become one vector: a row of logits with a shift in log space.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gold.loss.cuda.elements import LOWEST, log_mass, program
from gold.loss.cuda.launch import launch

# The columns of `Rows.norms`. A top is the log-probability of the peak, the greatest logit.
PEAK, TOP, TOKEN_LOG = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
PLAIN_PEAK, PLAIN_TOP, NORMS = tl.constexpr(3), tl.constexpr(4), tl.constexpr(5)
# Each block costs a maximum over all of a program's threads, so these are larger than others.
SUM_BLOCK = tl.constexpr(2048)


class Rows(NamedTuple):
    """One side of a chunk."""

    logits: Tensor
    ids: Tensor
    norms: Tensor
    """[rows, NORMS]: for the objective's softmax, and for the plain one at temperature 1."""
    width: int
    compared: int
    """How many ids the objective's softmax covers."""
    inverse_temperature: float


def describe(
    logits: Tensor, ids: Tensor, matched: Tensor, compared: int, temperature: float
) -> tuple[Rows, Tensor]:
    """The normalised rows, and their part of `Scores`."""
    norms = logits.new_empty((len(logits), NORMS.value), dtype=torch.float32)
    statistics = norms.new_empty((len(logits), 3))
    rows = Rows(logits, ids, norms, logits.shape[1], compared, 1 / temperature)
    launch(describe_rows, len(logits), rows, matched, statistics, warps=4)
    return rows, statistics


@triton.jit
def _sum_masses(
    logits: tl.tensor, count: tl.tensor, inverse_temperature: tl.tensor, matched: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of the first `count` logits: the peak, where its block starts, the total and the matched ids' part."""
    peak, peak_start = tl.full((), LOWEST, tl.float32), tl.full((), 0, tl.int32)
    total = tl.full((SUM_BLOCK,), 0, tl.float32)
    matched_total = total
    for start in tl.range(0, count, SUM_BLOCK, num_stages=3):
        ids = start + tl.arange(0, SUM_BLOCK)
        block = tl.load(logits + ids, ids < count, float("-inf")).to(tl.float32)
        is_matched = tl.load(matched + ids, ids < count, 0) != 0
        greatest = tl.max(block)
        peak_start = tl.where(greatest > peak, start, peak_start)
        raised = tl.maximum(peak, greatest)
        masses = tl.exp((block - raised) * inverse_temperature)
        decay = tl.exp((peak - raised) * inverse_temperature)
        total = total * decay + masses
        matched_total = matched_total * decay + tl.where(is_matched, masses, 0.0)
        peak = raised
    return peak, peak_start, tl.sum(total), tl.sum(matched_total)


@triton.jit
def describe_rows(rows: Rows, matched: tl.tensor, statistics: tl.tensor) -> None:
    row = program()
    logits = rows.logits + row * rows.width
    plain_peak, peak_start, plain_sum, matched_sum = _sum_masses(logits, rows.width, 1.0, matched)
    peak, total = plain_peak, plain_sum
    if (rows.inverse_temperature != 1) | (rows.compared != rows.width):
        tempered = _sum_masses(logits, rows.compared, rows.inverse_temperature, matched)
        peak, total = tempered[0], tempered[2]

    ids = peak_start + tl.arange(0, SUM_BLOCK)
    block = tl.load(logits + ids, ids < rows.width, float("-inf")).to(tl.float32)
    likeliest = tl.min(tl.where(block == plain_peak, ids, rows.width - 1))
    token_logit = tl.load(logits + tl.load(rows.ids + row)).to(tl.float32)
    top, plain_top = -tl.log(total), -tl.log(plain_sum)
    norms = rows.norms + row * NORMS
    tl.store(norms + PEAK, peak)
    tl.store(norms + TOP, top)
    tl.store(norms + TOKEN_LOG, log_mass(token_logit, peak, rows.inverse_temperature, top))
    tl.store(norms + PLAIN_PEAK, plain_peak)
    tl.store(norms + PLAIN_TOP, plain_top)
    tl.store(statistics + row * 3, (plain_peak - token_logit) - plain_top)
    tl.store(statistics + row * 3 + 1, matched_sum / plain_sum)
    tl.store(statistics + row * 3 + 2, likeliest.to(tl.float32))


@triton.jit
def log_probabilities(rows: Rows, row: tl.tensor, logits: tl.tensor) -> tl.tensor:
    norms = rows.norms + row * NORMS
    return log_mass(logits, tl.load(norms + PEAK), rows.inverse_temperature, tl.load(norms + TOP))


@triton.jit
def write_gradient(
    rows: Rows, row: tl.tensor, ids: tl.tensor, logits: tl.tensor, grads: tl.tensor, weights: tl.tensor
) -> None:
    """Replaces `logits` by the gradient of the cross-entropy plus `grads`, those in the tempered logits."""
    gradient = grads * rows.inverse_temperature
    weight = tl.load(weights + row)
    if weight != 0:
        norms = rows.norms + row * NORMS
        masses = tl.exp((logits.to(tl.float32) - tl.load(norms + PLAIN_PEAK)) + tl.load(norms + PLAIN_TOP))
        gradient += weight * tl.where(ids == tl.load(rows.ids + row), masses - 1, masses)
    tl.store(rows.logits + row * rows.width + ids, gradient.to(logits.dtype), ids < rows.width)


SPAN_BLOCK = tl.constexpr(32)


class Vectors(NamedTuple):
    """One side's merged vectors."""

    rows: Rows
    bases: Tensor
    """For each group, the row that gives the full distribution."""
    tops: Tensor
    """For each group, the logarithm of its greatest entry."""


def merge(rows: Rows, spans: Tensor, bases: Tensor) -> Vectors:
    tops = rows.norms.new_empty(len(bases))
    launch(merge_groups, len(bases), rows.norms, spans, bases, tops, warps=1)
    return Vectors(rows, bases, tops)


@triton.jit
def merge_groups(norms: tl.tensor, spans: tl.tensor, bases: tl.tensor, tops: tl.tensor) -> None:
    group = program()
    base, end = tl.load(bases + group), tl.load(spans + 2 * group + 1)
    logs = tl.full((SPAN_BLOCK,), 0, tl.float32)
    for start in range(tl.load(spans + 2 * group), end, SPAN_BLOCK):
        rows = start + tl.arange(0, SPAN_BLOCK).to(tl.int64)
        logs += tl.load(norms + rows * NORMS + tl.where(rows == base, TOP, TOKEN_LOG), rows < end, 0.0)
    tl.store(tops + group, tl.sum(logs))


@triton.jit
def base_logits(vectors: Vectors, group: tl.tensor) -> tl.tensor:
    """A pointer to the logits of a group's base row."""
    return vectors.rows.logits + tl.load(vectors.bases + group) * vectors.rows.width


@triton.jit
def load_logs(vectors: Vectors, group: tl.tensor, ids: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The logarithms of a group's entries at `ids`, and LOG_ZERO where they are not wanted."""
    rows, base = vectors.rows, tl.load(vectors.bases + group)
    logits = tl.load(rows.logits + base * rows.width + ids, wanted, float("-inf"))
    peak = tl.load(rows.norms + base * NORMS + PEAK)
    return log_mass(logits, peak, rows.inverse_temperature, tl.load(vectors.tops + group))
