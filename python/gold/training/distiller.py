"""Joins a teacher, the student's backbone and the criterion."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gold.data.batch import Batch
from gold.loss.criterion import Criterion, Result
from gold.loss.distributions import Distributions
from gold.loss.plan import EpisodeBatch, Plan, check_shape
from gold.models.backbone import Backbones
from gold.teachers.protocol import Request, Teacher

_READ_AHEAD = ("labels", "teacher_labels", "weight", "teacher_input_ids", "teacher_attention_mask")


class _Submitted(NamedTuple):
    read: dict[str, Tensor]
    plan: Plan
    distributions: AbstractContextManager[Distributions]

    def fits(self, batch: Batch) -> bool:
        """A subclass's `compute_loss` may have changed the batch since."""
        return all(
            key in batch and torch.equal(value, batch[key].to(value.device))
            for key, value in self.read.items()
        )


class Distiller:
    def __init__(self, criterion: Criterion, teacher: Teacher, backbones: Backbones) -> None:
        self.criterion, self.teacher, self._backbones = criterion, teacher, backbones
        self._waiting: list[_Submitted] = []

    def submit(self, batches: Iterable[EpisodeBatch]) -> Tensor:
        """Plans a step's batches, unless they have been, and asks the teacher. Returns their counts."""
        self._waiting = list(map(self._submit, batches))
        return torch.tensor([submitted.plan.counts for submitted in self._waiting]).sum(dim=0)

    def score(self, student: nn.Module, batch: Batch, counts: Tensor | None) -> Result:
        """Of any batch, submitted or not. `student` may be wrapped or sharded."""
        ahead = self._waiting.pop(0) if self._waiting else None
        _, plan, distributions = ahead if ahead and ahead.fits(batch) else self._submit(EpisodeBatch(batch))
        inputs = batch["input_ids"], batch["attention_mask"]
        check_shape(batch, "labels", inputs[0].shape)
        backbone = self._backbones.of(student, "student", *inputs)
        with distributions as teacher:
            return backbone.score(
                student,
                *inputs,
                lambda states, head: self.criterion.score(states, head, teacher, plan, counts),
            )

    def _submit(self, batch: EpisodeBatch) -> _Submitted:
        tensors, plan = batch.tensors, batch.plan or self.criterion.plan(batch.tensors)
        inputs = tensors["teacher_input_ids"], tensors["teacher_attention_mask"]
        check_shape(tensors, "teacher_labels", inputs[0].shape)
        read = {key: tensors[key].clone() for key in _READ_AHEAD if key in tensors}
        return _Submitted(
            read, plan, self.teacher.submit(Request(*inputs, plan.teacher.positions, batch.episodes))
        )
