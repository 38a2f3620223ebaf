"""Joins a teacher, the student's backbone and the criterion."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gold.data.batch import Batch
from gold.data.episode import Episode
from gold.loss.criterion import Criterion, Result
from gold.loss.distributions import Distributions
from gold.loss.importance import with_importance
from gold.loss.plan import EpisodeBatch, Plan, check_shape
from gold.models.backbone import Backbones
from gold.teachers.protocol import Request, Teacher

_READ_AHEAD = ("labels", "teacher_labels", "weight", "teacher_input_ids", "teacher_attention_mask")


class _Submitted(NamedTuple):
    read: dict[str, Tensor]
    plan: Plan
    distributions: AbstractContextManager[Distributions]
    episodes: Sequence[Episode]

    def fits(self, batch: Batch) -> bool:
        """A subclass's `compute_loss` may have changed the batch since."""
        return all(self._is_same(batch, key) for key in self.read)

    def episodes_of(self, batch: Batch) -> Sequence[Episode]:
        return self.episodes if self._is_same(batch, "teacher_input_ids") else ()

    def _is_same(self, batch: Batch, key: str) -> bool:
        return key in batch and torch.equal(self.read[key], batch[key])


class Distiller:
    def __init__(
        self, criterion: Criterion, teacher: Teacher, backbones: Backbones, is_stale: bool = False
    ) -> None:
        """With `is_stale`, samples are weighted for having come from older weights."""
        self._is_stale = is_stale
        self.criterion, self.teacher, self._backbones = criterion, teacher, backbones
        self._waiting: list[_Submitted] = []
        self._prefetched: list[tuple[EpisodeBatch, _Submitted]] = []

    def prefetch(self, batches: Iterable[EpisodeBatch]) -> None:
        """Asks the teacher about a later step's batches."""
        self._prefetched = [(batch, self._submit(batch)) for batch in batches]

    def submit(self, batches: Iterable[EpisodeBatch]) -> Tensor:
        """Plans a step's batches, unless they have been, and asks the teacher. Returns their counts."""
        self._waiting = list(map(self._submit, batches))
        return torch.tensor([submitted.plan.counts for submitted in self._waiting]).sum(dim=0)

    def score(self, student: nn.Module, batch: Batch, counts: Tensor | None) -> Result:
        """Of any batch on the host, submitted or not. `student` may be wrapped or sharded."""
        ahead = self._waiting.pop(0) if self._waiting else None
        if not (ahead and ahead.fits(batch)):
            ahead = self._submit(EpisodeBatch(batch, ahead.episodes_of(batch) if ahead else ()))
        plan, distributions = ahead.plan, ahead.distributions
        inputs = batch["input_ids"], batch["attention_mask"]
        check_shape(batch, "labels", inputs[0].shape)
        backbone = self._backbones.of(student, "student", *inputs)
        with ExitStack() as stack:
            teacher = cache(lambda: stack.enter_context(distributions))
            # A sharded student could not be saved if the teacher failed in the middle of its forward pass.
            if not self.teacher.is_remote or backbone.is_sharded:
                teacher()

            def score(states: Tensor, head: nn.Module | None) -> Result:
                weighted = with_importance(plan, states, head, batch) if self._is_stale else plan
                return self.criterion.score(states, head, teacher(), weighted, counts)

            return backbone.score(student, *inputs, score)

    def _submit(self, batch: EpisodeBatch) -> _Submitted:
        if self._prefetched and self._prefetched[0][0] is batch:
            return self._prefetched.pop(0)[1]
        tensors, plan = batch.tensors, batch.plan or self.criterion.plan(batch.tensors)
        inputs = tensors["teacher_input_ids"], tensors["teacher_attention_mask"]
        check_shape(tensors, "teacher_labels", inputs[0].shape)
        read = {key: tensors[key].clone() for key in _READ_AHEAD if key in tensors}
        request = Request(*inputs, plan.teacher.positions, batch.episodes)
        return _Submitted(read, plan, self.teacher.submit(request), batch.episodes)
