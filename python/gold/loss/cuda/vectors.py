"""The merge of each group's tokens into one vector: a row of logits with a shift in log space."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gold.loss.cuda.elements import log_mass, program
from gold.loss.cuda.launch import launch
from gold.loss.cuda.rows import NORMS, PEAK, TOKEN_LOG, TOP, Rows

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
