"""`jsd`, `uld` and `hybrid`: a divergence over the matched ids, and a sorted distance over the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from gold.loss.chunks import Chunk
from gold.loss.cuda.elements import BLOCK, divergence, program
from gold.loss.cuda.launch import ROLES, Arrays, DeviceArrays, launch
from gold.loss.cuda.rows import Rows, Vectors, load_logs, log_probabilities, merge, write_gradient
from gold.loss.cuda.sorted_l1 import Entries, sorted_l1
from gold.loss.objective import Objective

# In the table of partners: an id that is compared by rank, and one that is not compared.
RANKED, DROPPED = tl.constexpr(-1), tl.constexpr(-2)


class MatchedRows(NamedTuple):
    student: Vectors
    teacher: Vectors
    partners: Tensor
    """The teacher id that each student id matches."""
    beta: float


class MergedLoss:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        matches = objective.matches[:0] if objective.name == "uld" else objective.matches
        self._has_matches, self._has_ranks = len(matches) > 0, objective.name != "jsd"
        partners = np.full(objective.widths[0], (RANKED if self._has_ranks else DROPPED).value, np.int32)
        partners[matches[:, 0]] = matches[:, 1]
        ranked = {
            f"{role}.ranked": np.delete(np.arange(width, dtype=np.int32), ids)
            for role, width, ids in zip(ROLES, objective.widths, matches.T, strict=True)
        }
        self.tables: Arrays = {"partners": partners, **ranked}

    def plan(self, chunks: Sequence[Chunk]) -> list[Arrays]:
        """What the chunks share, and then each one's own."""
        return [{}, *map(self._plan, chunks)]

    def _plan(self, chunk: Chunk) -> Arrays:
        plan = {}
        for role, spans in zip(ROLES, np.hsplit(chunk.groups, 2), strict=True):
            plan[f"{role}.spans"] = spans
            plan[f"{role}.bases"] = spans[:, 1] - 1 if self._objective.bayesian else spans[:, 0]
        rows = np.arange(len(chunk.student_ids))
        groups = np.searchsorted(chunk.groups[:, 1], rows, side="right")
        starts = np.append(chunk.groups[:, 0], len(rows))
        row_groups = np.where(starts[groups] <= rows, groups, -1)
        return {**plan, "row_groups": row_groups}

    def __call__(self, sides: list[Rows], indices: DeviceArrays, groups: int, needs_gradient: bool) -> Tensor:
        student, teacher = (
            merge(rows, indices[f"{role}.spans"], indices[f"{role}.bases"])
            for role, rows in zip(ROLES, sides, strict=True)
        )
        pairing = MatchedRows(student, teacher, indices["partners"], float(self._objective.beta))
        # [groups, 2] each: the value, and the sum of its slopes in ln s. Both stay aligned.
        results = student.tops.new_zeros((2, groups + groups % 2, 2))
        divergences, distances = results
        if self._has_matches:
            launch(compare_matched, groups, pairing, divergences)
        signs = indices["student.matched"]  # A placeholder, which is not read without ranks.
        if self._has_ranks:
            student_ids, teacher_ids = (indices[f"{role}.ranked"] for role in ROLES)
            signs = sorted_l1(
                Entries(student, student_ids, len(student_ids)),
                Entries(teacher, teacher_ids, len(teacher_ids)),
                distances,
                groups,
            )
        if needs_gradient:
            weights = indices["group_weights"], indices["token_weights"]
            found = indices["row_groups"], divergences, distances, signs
            part_weights = map(float, self._objective.part_weights)
            launch(merged_gradient, len(sides[0].logits), pairing, *found, *weights, *part_weights)
        return results.as_strided((groups, 2), (2, results.stride(0)))


@triton.jit
def _compare(
    pairing: MatchedRows, group: tl.tensor, ids: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """At the student's `ids`: the partners, ln s, and the divergence's shares and slopes."""
    inside = ids < pairing.student.rows.width
    partners = tl.load(pairing.partners + ids, inside, DROPPED)
    matched = partners >= 0
    log_s = load_logs(pairing.student, group, ids, inside)
    shares, grads = divergence(log_s, load_logs(pairing.teacher, group, partners, matched), pairing.beta)
    return partners, log_s, tl.where(matched, shares, 0.0), tl.where(matched, grads, 0.0)


@triton.jit
def compare_matched(pairing: MatchedRows, divergences: tl.tensor) -> None:
    group = program()
    total = tl.full((BLOCK,), 0, tl.float32)
    total_slope = total
    for start in range(0, pairing.student.rows.width, BLOCK):
        _, _, shares, grads = _compare(pairing, group, start + tl.arange(0, BLOCK))
        total += shares
        total_slope += grads
    tl.store(divergences + 2 * group, tl.sum(total))
    tl.store(divergences + 2 * group + 1, tl.sum(total_slope))


@triton.jit
def merged_gradient(
    pairing: MatchedRows,
    row_groups: tl.tensor,
    divergences: tl.tensor,
    distances: tl.tensor,
    signs: tl.tensor,
    group_weights: tl.tensor,
    token_weights: tl.tensor,
    divergence_weight: tl.tensor,
    distance_weight: tl.tensor,
) -> None:
    """Of the student's logits, a program reads only the row that it overwrites."""
    row, rows = program(), pairing.student.rows
    group = tl.load(row_groups + row)
    grouped = group >= 0
    is_base = tl.load(pairing.student.bases + group, grouped, -1) == row
    weight = tl.load(group_weights + group, grouped, 0.0)
    total_slope = divergence_weight * tl.load(divergences + 2 * group + 1, grouped, 0.0)
    total_slope += distance_weight * tl.load(distances + 2 * group + 1, grouped, 0.0)
    for start in range(0, rows.width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = tl.load(rows.logits + row * rows.width + ids, ids < rows.width, 0.0)
        if is_base:
            partners, log_s, _, grads = _compare(pairing, group, ids)
            sign = tl.load(signs + group * rows.width + ids, partners == RANKED, 0).to(tl.float32)
            grads = divergence_weight * grads + distance_weight * sign * tl.exp(log_s)
        else:
            # This row's token scales the whole vector.
            grads = tl.where(ids == tl.load(rows.ids + row), total_slope, 0.0)
        grads -= total_slope * tl.exp(log_probabilities(rows, row, logits))
        write_gradient(
            rows, row, ids, logits, tl.where(ids < rows.compared, weight * grads, 0.0), token_weights
        )
