"""Fills in a teacher's rows of which only a top k is known. `gold.loss.top_k` defines how."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gold import _core
from gold.loss import top_k
from gold.loss.chunks import Chunk
from gold.loss.cuda.elements import program
from gold.loss.cuda.first_atoms import MANY_TOKENS, AtomRows, Layout, load_atoms, pool
from gold.loss.cuda.launch import launch, upload
from gold.loss.cuda.rows import Rows
from gold.loss.objective import Objective
from gold.loss.top_k import TopK
from gold.models.transfer import to_device

FLOOR, LEAST_WEIGHT = tl.constexpr(_core.Tail.FLOOR), tl.constexpr(top_k.LEAST_WEIGHT)
# A row holds logarithms of weights until it is finished. These two fit float16, and no weight has them.
NO_WEIGHT, LISTED = tl.constexpr(-1e4), tl.constexpr(1e4)
# A row is read again after it is written. With large programs, few run at once, and it stays in the cache.
BLOCK, WARPS = tl.constexpr(4096), 16
ENTRY_BLOCK = tl.constexpr(128)


class Entries(NamedTuple):
    """A chunk's top k."""

    ids: Tensor
    log_probabilities: Tensor
    columns: int
    log_tails: Tensor
    student_rows: Tensor


class Classes(NamedTuple):
    """For each teacher id."""

    places: Tensor
    """Of the student's ids that it carries, among the pooled ones and then the sole ones, or -1."""
    owners: Tensor
    width: int


class Tail:
    """The tables of one objective, on one device. With the `layout` of `prefix`, a class is an atom."""

    def __init__(self, objective: Objective, device: torch.device, layout: Layout | None) -> None:
        carriers, owners = top_k.classes(objective)
        if layout is None:
            tables = self._tables_to_pool(carriers, objective.widths[1])
        else:
            tables = {"places": np.where(owners == np.arange(len(owners)), layout.token_places[1], -1)}
        tables["owners"], self._power = owners, objective.temperatures[1]
        (self._tables,) = upload([{name: table.astype(np.int32) for name, table in tables.items()}], device)

    def _tables_to_pool(self, carriers: np.ndarray, width: int) -> dict[str, np.ndarray]:
        sizes = np.bincount(carriers, minlength=width + 1)[:width]
        # The largest classes first, as `pool_first_atoms` wants them. Ids with no class come last.
        order = np.argsort(-sizes, kind="stable")
        places = np.append(np.argsort(order), width)
        self._pooled, self._crowded = int((sizes > 1).sum()), int((sizes > MANY_TOKENS).sum())
        bounds = np.append(0, sizes[order].cumsum())
        self._sole_offset = int(bounds[self._pooled]) - self._pooled
        return {
            "places": np.where(sizes > 0, places[:width], -1),
            "members": np.argsort(places[carriers], kind="stable"),
            "bounds": bounds,
            "by_size": np.arange(self._pooled + 1),
        }

    def fill(self, top: TopK, student: Rows | AtomRows, chunk: Chunk) -> Tensor:
        """The teacher's log-probabilities. Beside half-precision logits they are float16, the finer kind."""
        by_class = student if isinstance(student, AtomRows) else self._by_class(student)
        logits = by_class.rows.logits
        student_rows = to_device(top_k.student_rows(chunk), logits.device)
        listed = top.log_probabilities.float().contiguous()
        entries = Entries(top.ids.contiguous(), listed, listed.shape[1], top.log_tails.float(), student_rows)
        filled = logits.new_empty(top.shape, dtype=torch.float16 if logits.itemsize == 2 else torch.float32)
        classes = Classes(self._tables["places"], self._tables["owners"], top.width)
        launch(fill_tails, len(filled), filled, entries, classes, by_class, float(self._power), warps=WARPS)
        return filled

    def _by_class(self, student: Rows) -> AtomRows:
        pooled = student.norms.new_empty((len(student.logits), self._pooled))
        by_class = AtomRows(student, pooled, self._pooled, self._tables["members"], self._sole_offset)
        if self._pooled:
            pool(by_class, self._tables, self._crowded)
        return by_class


@triton.jit
def fill_tails(
    filled: tl.tensor, entries: Entries, classes: Classes, student: AtomRows, power: tl.tensor
) -> None:
    """Each stage reads what other threads wrote in the one before, so barriers stand between them."""
    row = program()
    out, source = filled + row * classes.width, tl.load(entries.student_rows + row)
    weighed = tl.where(source >= 0, classes.width, 0)
    for start in range(0, classes.width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        places = tl.load(classes.places + ids, ids < weighed, -1)
        logs = load_atoms(student, tl.maximum(source, 0), places, places >= 0) * power
        # A student whose output is NaN must not make the teacher's look so.
        logs = tl.where(logs > NO_WEIGHT, logs, NO_WEIGHT)
        tl.store(out + ids, logs.to(out.dtype.element_ty), ids < classes.width)
    tl.debug_barrier()
    for start in range(0, entries.columns, ENTRY_BLOCK):
        exists, listed_ids, _ = _load_entries(entries, start)
        tl.store(out + tl.load(classes.owners + listed_ids), NO_WEIGHT, exists)
    tl.debug_barrier()
    for start in range(0, entries.columns, ENTRY_BLOCK):
        exists, listed_ids, _ = _load_entries(entries, start)
        tl.store(out + listed_ids, LISTED, exists)
    tl.debug_barrier()
    _share_out(out, entries, classes, source)
    tl.debug_barrier()
    for start in range(0, entries.columns, ENTRY_BLOCK):
        exists, listed_ids, listed_logs = _load_entries(entries, start)
        tl.store(out + listed_ids, listed_logs.to(out.dtype.element_ty), exists)


@triton.jit
def _load_entries(entries: Entries, start: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a block of this row's entries: whether each exists, its id and its log-probability."""
    columns = start + tl.arange(0, ENTRY_BLOCK)
    exists, places = columns < entries.columns, program() * entries.columns + columns
    return (
        exists,
        tl.load(entries.ids + places, exists, 0),
        tl.load(entries.log_probabilities + places, exists),
    )


@triton.jit
def _share_out(out: tl.tensor, entries: Entries, classes: Classes, source: tl.tensor) -> None:
    """Adds the floor to each unlisted id's weight, and scales them all to the tail's probability."""
    row = program()
    realised = tl.load(classes.owners + tl.load(entries.ids + row * entries.columns))
    # With no student's row, all ids are alike.
    floor = tl.where(source >= 0, FLOOR, 1.0)
    total = tl.full((BLOCK,), 0, tl.float32)
    floors = total
    for start in range(0, classes.width, BLOCK):
        weights, shares = _load_weights(out, classes, start, realised, floor)
        total += weights
        floors += shares
    even = tl.maximum(tl.sum(total) / classes.width, LEAST_WEIGHT)
    shift = tl.load(entries.log_tails + row) - tl.log(tl.sum(total) + even * tl.sum(floors))
    for start in range(0, classes.width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        weights, shares = _load_weights(out, classes, start, realised, floor)
        logs = tl.log(weights + even * shares) + shift
        tl.store(out + ids, logs.to(out.dtype.element_ty), ids < classes.width)


@triton.jit
def _load_weights(
    out: tl.tensor, classes: Classes, start: tl.tensor, realised: tl.tensor, floor: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For a block of ids: the student's weight, and the share of an even weight that is added to it."""
    ids = start + tl.arange(0, BLOCK)
    logs = tl.load(out + ids, ids < classes.width, LISTED).to(tl.float32)
    owners = tl.load(classes.owners + ids, ids < classes.width, 0)
    is_listed = logs == LISTED
    weights = tl.exp(tl.where(is_listed, NO_WEIGHT, logs))
    return weights, tl.where(is_listed, 0.0, tl.where(owners == realised, 1.0, floor))
