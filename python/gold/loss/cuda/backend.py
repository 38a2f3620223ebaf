"""The `Backend` that runs the Triton kernels."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from gold.loss.chunks import Chunk, Scores
from gold.loss.cuda.first_atoms import pool_rows
from gold.loss.cuda.launch import ROLES, Arrays, DeviceArrays, KernelError, of_role, upload
from gold.loss.cuda.merged import MergedLoss
from gold.loss.cuda.prefix import PrefixLoss
from gold.loss.cuda.rows import describe
from gold.loss.cuda.sorted_l1 import LONGEST
from gold.loss.cuda.tail import Tail
from gold.loss.objective import Objective
from gold.loss.top_k import TopK


class TritonBackend:
    """Reads bfloat16, float16 and float32 logits as they are, and writes the gradient over the student's."""

    def __init__(self, objective: Objective) -> None:
        if max(objective.widths) > LONGEST.value:
            raise KernelError(f"a head of {max(objective.widths)} ids is wider than {LONGEST.value}")
        self.objective = objective
        atoms = objective.atoms
        self._loss = MergedLoss(objective) if atoms is None else PrefixLoss(atoms, objective.beta)
        self._layout = self._loss.layout if isinstance(self._loss, PrefixLoss) else None
        self._tables: dict[torch.device, DeviceArrays] = {}
        self._tails: dict[torch.device, Tail] = {}
        self._indices: WeakKeyDictionary[Chunk, DeviceArrays] = WeakKeyDictionary()

    def prepare(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        if device not in self._tables:
            matched = {
                f"{role}.matched": flags.astype(np.int8)
                for role, flags in zip(ROLES, self.objective.matched, strict=True)
            }
            (self._tables[device],) = upload([{**matched, **self._loss.tables}], device)
        shared, *plans = self._loss.plan(chunks)
        plans = [{**plan, **_ids_and_weights(chunk)} for chunk, plan in zip(chunks, plans, strict=True)]
        shared, *plans = upload([shared, *plans], device)
        for chunk, plan in zip(chunks, plans, strict=True):
            self._indices[chunk] = {**self._tables[device], **shared, **plan}

    def __call__(
        self, student_logits: Tensor, teacher: Tensor | TopK, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        indices, device = self._indices[chunk], student_logits.device
        # Triton launches on the current device, wherever its arguments are.
        with torch.cuda.device_of(student_logits):
            student_rows, student_statistics = self._describe(0, student_logits, indices)
            if isinstance(teacher, TopK):
                if device not in self._tails:
                    self._tails[device] = Tail(self.objective, device, self._layout)
                teacher = self._tails[device].fill(teacher, student_rows, chunk)
            teacher_rows, teacher_statistics = self._describe(1, teacher, indices)
            terms = self._loss([student_rows, teacher_rows], indices, len(chunk.groups), needs_gradient)
        scores = Scores(terms, student_statistics, teacher_statistics)
        return scores, student_logits if needs_gradient else None

    def _describe(self, side: int, logits: Tensor, indices: DeviceArrays) -> tuple[Any, Tensor]:
        """One side as the loss reads it, which for `prefix` is by first atom, and its part of `Scores`."""
        objective, role = self.objective, ROLES[side]
        compared = min(objective.widths) if objective.name == "jsd" else logits.shape[1]
        ids, matched = indices[f"{role}.ids"], indices[f"{role}.matched"]
        rows, statistics = describe(logits, ids, matched, compared, objective.temperatures[side])
        if self._layout is None:
            return rows, statistics
        return pool_rows(rows, self._layout, side, of_role(side, indices)), statistics


def _ids_and_weights(chunk: Chunk) -> Arrays:
    return {
        "student.ids": chunk.student_ids,
        "teacher.ids": chunk.teacher_ids,
        "group_weights": chunk.group_weights.astype(np.float32),
        "token_weights": chunk.token_weights.astype(np.float32),
    }
