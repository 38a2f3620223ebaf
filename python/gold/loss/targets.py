"""From a batch's labels to the positions and groups that the loss supervises."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from gold.align import Aligner
from gold.data.batch import IGNORED, Batch
from gold.loss.options import LossOptions


@dataclass(frozen=True, eq=False)
class Tokens:
    """One side's completion tokens, with all rows laid end to end."""

    ids: NDArray[np.int64]
    rows: NDArray[np.int64]
    positions: NDArray[np.int64]
    """The index, in the flattened [rows × length] states, of the state that predicts each token."""
    bounds: NDArray[np.int64]
    """Where each row starts, and where the last one ends."""

    @classmethod
    def from_labels(cls, labels: torch.Tensor) -> "Tokens":
        # Nothing predicts a row's first position.
        predicted = labels[:, 1:].cpu().numpy()
        rows, columns = np.nonzero(predicted != IGNORED)
        bounds = np.searchsorted(rows, np.arange(len(labels) + 1))
        return cls(predicted[rows, columns].astype(np.int64), rows, rows * labels.shape[1] + columns, bounds)

    def by_row(self) -> list[NDArray[np.int64]]:
        return [self.ids[start:end] for start, end in pairwise(self.bounds)]

    def ends_with(self, stop_ids: tuple[int, ...]) -> NDArray[np.bool_]:
        """For each row, whether its last token is one of `stop_ids`."""
        return np.array([len(ids) > 0 and ids[-1] in stop_ids for ids in self.by_row()], dtype=bool)


@dataclass(frozen=True, eq=False)
class Targets:
    student: Tokens
    teacher: Tokens
    groups: NDArray[np.int64]
    """[groups, 4]: half-open ranges of student and of teacher tokens."""
    row_weights: NDArray[np.float64]

    @property
    def group_rows(self) -> NDArray[np.int64]:
        return self.student.rows[self.groups[:, 0]]

    def weights(
        self, group_weight: float, token_weight: float
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """What each group's term and each student token's cross-entropy count for."""
        return group_weight * self.row_weights[self.group_rows], token_weight * self.row_weights[
            self.student.rows
        ]


def find_targets(batch: Batch, aligner: Aligner, objective: str, options: LossOptions) -> Targets:
    missing = [key for key in ("labels", "teacher_labels") if key not in batch]
    if missing:
        raise ValueError(f"the batch has no {' or '.join(missing)}; its keys are {list(batch)}")
    rows = len(batch["labels"])
    weights = batch["weight"].cpu().double().numpy() if "weight" in batch else np.ones(rows)
    if len(batch["teacher_labels"]) != rows or weights.shape != (rows,):
        raise ValueError(
            f"labels has {rows} rows, but teacher_labels has {len(batch['teacher_labels'])} "
            f"and weight has shape {weights.shape}"
        )
    student, teacher = Tokens.from_labels(batch["labels"]), Tokens.from_labels(batch["teacher_labels"])
    skip_stop = objective in ("uld", "hybrid") and (
        options.uld_skip_student_eos or options.uld_skip_teacher_eos
    )
    if objective == "jsd" or not options.use_extended_uld:
        lengths = np.diff(student.bounds), np.diff(teacher.bounds)
        if skip_stop:
            lengths = (
                lengths[0] - student.ends_with(aligner.student.stop_ids),
                lengths[1] - teacher.ends_with(aligner.teacher.stop_ids),
            )
        return Targets(student, teacher, _by_position(student, teacher, np.minimum(*lengths)), weights)
    alignment = aligner.align(student.by_row(), teacher.by_row())
    skipped = alignment.offsets[1:, 0][alignment.stopped & skip_stop] - 1
    return Targets(student, teacher, np.delete(alignment.spans, skipped, axis=0), weights)


def _by_position(student: Tokens, teacher: Tokens, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    offsets = np.arange(len(student.ids)) - student.bounds[student.rows]
    ours = np.flatnonzero(offsets < lengths[student.rows])
    theirs = teacher.bounds[student.rows[ours]] + offsets[ours]
    return np.stack([ours, ours + 1, theirs, theirs + 1], axis=1)
