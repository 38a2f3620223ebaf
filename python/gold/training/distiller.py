"""Joins the teachers, the student's backbone and their criteria."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gold.data.batch import ADVANTAGE, SHARE, Batch, teacher_view
from gold.data.episode import Episode
from gold.data.pixels import pixels_of
from gold.loss.calls import with_calls
from gold.loss.criterion import Criterion, Scored, Target, score_targets
from gold.loss.distributions import Distributions
from gold.loss.importance import with_importance
from gold.loss.plan import EpisodeBatch, Plan, check_shape
from gold.models.backbone import Backbones
from gold.models.sharding.weights import is_sharded
from gold.teachers.protocol import Request, Teacher
from gold.tokens.vocabulary import Vocabulary

_READ_AHEAD = (
    "labels",
    "teacher_labels",
    "weight",
    "teacher_input_ids",
    "teacher_attention_mask",
    SHARE,
    ADVANTAGE,
)


class Pairing(NamedTuple):
    """A teacher, and how the student is compared with it."""

    criterion: Criterion
    teacher: Teacher
    id: str | None = None
    """None for a run's only teacher."""


def plan_batch(criteria: Mapping[str | None, Criterion], batch: Batch) -> list[Plan]:
    return [criterion.plan(teacher_view(batch, id)) for id, criterion in criteria.items()]


class _Submitted(NamedTuple):
    read: dict[str, Tensor]
    plans: Sequence[Plan]
    distributions: list[AbstractContextManager[Distributions] | None]
    """None for a teacher that can sit this batch out."""
    episodes: Sequence[Episode]

    def fits(self, batch: Batch, ending: str = "") -> bool:
        """A subclass's `compute_loss` may have changed the batch since."""
        keys = (key for key in self.read if key.endswith(ending))
        return all(key in batch and torch.equal(self.read[key], batch[key]) for key in keys)


class Distiller:
    def __init__(
        self,
        pairings: Sequence[Pairing],
        backbones: Backbones,
        is_stale: bool = False,
        has_tools: bool = False,
    ) -> None:
        """With `is_stale`, samples are weighted for having come from older weights."""
        self.pairings, self._backbones, self._is_stale = pairings, backbones, is_stale
        self._has_tools = has_tools
        self.criteria = {pairing.id: pairing.criterion for pairing in pairings}
        self._waiting: list[_Submitted] = []
        self._prefetched: list[tuple[EpisodeBatch, _Submitted]] = []

    def prefetch(self, batches: Iterable[EpisodeBatch]) -> None:
        """Asks the teachers about a later step's batches."""
        self._prefetched = [(batch, self._submit(batch)) for batch in batches]

    def submit(self, batches: Iterable[EpisodeBatch]) -> Tensor:
        """Plans a step's batches, unless they have been, and asks the teachers. Returns their counts."""
        self._waiting = list(map(self._submit, batches))
        return torch.from_numpy(
            np.sum([plan.counts for each in self._waiting for plan in each.plans], axis=0)
        )

    def score(self, student: nn.Module, batch: Batch, counts: Tensor | None) -> Scored:
        """Of any batch on the host, submitted or not. `student` may be wrapped or sharded."""
        ahead = self._waiting.pop(0) if self._waiting else None
        if not (ahead and ahead.fits(batch)):
            episodes = ahead.episodes if ahead and ahead.fits(batch, "teacher_input_ids") else ()
            ahead = self._submit(EpisodeBatch(batch, episodes))
        plans, asked = ahead.plans, ahead.distributions
        inputs = batch["input_ids"], batch["attention_mask"]
        check_shape(batch, "labels", inputs[0].shape)
        backbone = self._backbones.of(student, "student", *inputs)
        with ExitStack() as stack:

            @cache
            def wait_for(index: int) -> Distributions | None:
                return None if (context := asked[index]) is None else stack.enter_context(context)

            for index, pairing in enumerate(self.pairings):
                # A sharded student could not be saved if a teacher failed during its forward pass.
                if not pairing.teacher.is_remote or backbone.is_sharded:
                    wait_for(index)

            def score(states: Tensor, head: nn.Module | None) -> Scored:
                targets = {}
                for index, (pairing, plan) in enumerate(zip(self.pairings, plans, strict=True)):
                    if (teacher := wait_for(index)) is not None and _has_rows(plan):
                        weighted, temperature = plan, pairing.criterion.options.temperature
                        if self._is_stale:
                            weighted = with_importance(plan, states, head, batch, temperature)
                        if self._has_tools:
                            weighted = with_calls(
                                weighted, teacher, pairing.criterion.aligner, batch["on_policy"].tolist()
                            )
                        targets[index] = Target(pairing.criterion, teacher, weighted)
                scored = score_targets(states, head, list(targets.values()), counts)
                by_index = dict(zip(targets, scored.results, strict=True))
                return Scored(scored.loss, list(map(by_index.get, range(len(plans)))))

            pixels = pixels_of(
                batch, self.pairings[0].criterion.aligner.student, "input_ids", "attention_mask"
            )
            return backbone.score(student, *inputs, score, pixels)

    def _submit(self, batch: EpisodeBatch) -> _Submitted:
        if self._prefetched and self._prefetched[0][0] is batch:
            return self._prefetched.pop(0)[1]
        tensors, plans = batch.tensors, batch.plans or plan_batch(self.criteria, batch.tensors)
        read = {key: tensors[key].clone() for key in tensors if key.rpartition("/")[2] in _READ_AHEAD}
        asked = [
            _ask(teacher, criterion.aligner.teacher, teacher_view(tensors, id), plan, batch.episodes)
            for (criterion, teacher, id), plan in zip(self.pairings, plans, strict=True)
        ]
        return _Submitted(read, plans, asked, batch.episodes)


def _has_rows(plan: Plan) -> bool:
    return plan.shares is None or bool(plan.shares.any())


def _ask(
    teacher: Teacher, vocabulary: Vocabulary, view: Batch, plan: Plan, episodes: Sequence[Episode]
) -> AbstractContextManager[Distributions] | None:
    inputs = view["teacher_input_ids"], view["teacher_attention_mask"]
    check_shape(view, "teacher_labels", inputs[0].shape)
    request = Request(
        *inputs,
        plan.teacher.positions,
        episodes,
        pixels_of(view, vocabulary, "teacher_input_ids", "teacher_attention_mask"),
    )
    if plan.shares is None:
        return teacher.submit(request)
    if _has_rows(plan):
        return teacher.submit(request.only(np.flatnonzero(plan.shares)))
    # Other processes may have rows for it, and wait for this one.
    if teacher.is_remote or (teacher.model is not None and is_sharded(teacher.model)):
        ids = torch.zeros((1, 2), dtype=torch.long)
        return teacher.submit(Request(ids, torch.ones_like(ids), plan.teacher.positions, ()))
    return None
