"""A batch's loss: aligns its tokens, has the teachers score them, and compares the student with that."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gold.data.example import Example
from gold.data.tensors import Pixels, Tensors, pixels_of
from gold.loss.calls import with_calls
from gold.loss.criterion import Criterion, Scored, Target, score_targets
from gold.loss.hidden_states import StatePairs
from gold.loss.plan import Plan, check_shape
from gold.loss.policy import with_importance
from gold.loss.projections import Distributions
from gold.models.backbone import Backbones
from gold.models.sharding import is_sharded
from gold.teachers.base import Request, Teacher
from gold.training.batch import StepBatch
from gold.training.probes import Probes


class Pairing(NamedTuple):
    """A loaded teacher, and how the student is compared with it."""

    criterion: Criterion
    teacher: Teacher
    id: str | None = None
    """None if the run has one teacher, which then needs no name."""

    @property
    def signature(self) -> str:
        """Tells this teacher's kept answers from another's."""
        return f"{self.id} {self.teacher.describe()['fingerprint']}"


def align(criteria: Sequence[Criterion], batch: StepBatch) -> None:
    """Sets `batch.plans`: for each teacher, the groups of tokens that spell the same text."""
    if batch.plans is None:
        batch.plans = [criterion.plan(view) for criterion, view in zip(criteria, batch.views, strict=True)]


class Distiller:
    """Compares a student with its teachers."""

    def __init__(
        self,
        pairings: Sequence[Pairing],
        backbones: Backbones,
        is_stale: bool = False,
        has_tools: bool = False,
        probes: Probes | None = None,
    ) -> None:
        """With `is_stale`, samples are weighted for having come from older weights."""
        self.pairings, self._backbones = pairings, backbones
        self._is_stale, self._has_tools, self._probes = is_stale, has_tools, probes
        self.align = partial(align, [pairing.criterion for pairing in pairings])

    def ask_teachers(self, batch: StepBatch) -> None:
        """Submits an aligned batch to each teacher, unless that was done ahead. A server starts at once."""
        assert batch.plans is not None
        if batch.pending_scores is None:
            parts = zip(self.pairings, batch.views, batch.plans, strict=True)
            batch.pending_scores = [
                _ask(pairing, view, plan, batch.examples) for pairing, view, plan in parts
            ]

    def loss(self, student: nn.Module, batch: StepBatch, counts: Tensor | None) -> Scored:
        """Returns the batch's share of a step with those `counts`. `student` may be wrapped or sharded.

        The local teachers run first, then the student up to its head. Only then are servers waited for.
        """
        self.align(batch)
        self.ask_teachers(batch)
        # Each is a context manager that can be entered once, so a second pass has to ask again.
        pending, batch.pending_scores = list(batch.pending_scores or ()), None
        view = batch.views[0]
        inputs = view["input_ids"], view["attention_mask"]
        check_shape(view, "labels", inputs[0].shape)
        backbone = self._backbones.of(student, "student", *inputs)
        with ExitStack() as stack:

            @cache
            def scores_of(index: int) -> Distributions | None:
                """Returns a teacher's scores. A local teacher runs its forward pass now."""
                scores = pending[index]
                return None if scores is None else stack.enter_context(scores)

            for index, pairing in enumerate(self.pairings):
                # Local teachers run here, before the student. A server goes on while the student runs, unless
                # that is sharded: it could not be saved if a teacher failed during its forward pass.
                if not pairing.teacher.is_remote or backbone.is_sharded:
                    scores_of(index)

            def compare(states: Tensor, head: nn.Module | None) -> Scored:
                distributions = [scores_of(index) for index in range(len(pending))]
                return self._compare(states, head, batch, distributions, counts)

            return backbone.score(student, *inputs, compare, self._students_pixels(view))

    @torch.no_grad()
    def state_pairs(self, student: nn.Module, batch: StepBatch, groups: float) -> list[StatePairs]:
        """Returns `Probes.pairs` for a batch, from a forward pass of each model that stops at its head."""
        self.align(batch)
        assert self._probes is not None
        assert batch.plans is not None
        targets = {}
        for index in self._probes.teachers:
            pairing, plan = self.pairings[index], batch.plans[index]
            with _ask(pairing, batch.views[index], plan, batch.examples) or nullcontext() as scores:
                if scores is not None and plan.shares.any():
                    targets[index] = Target(pairing.criterion, scores, plan)
        view = batch.views[0]
        inputs = view["input_ids"], view["attention_mask"]
        backbone = self._backbones.of(student, "student", *inputs)
        states = backbone.hidden_states(student, *inputs, self._students_pixels(view))
        return self._probes.pairs(states, targets, groups)

    def _students_pixels(self, view: Tensors) -> Pixels | None:
        return pixels_of(view, self.pairings[0].criterion.aligner.student, "input_ids", "attention_mask")

    def _compare(
        self,
        states: Tensor,
        head: nn.Module | None,
        batch: StepBatch,
        distributions: Sequence[Distributions | None],
        counts: Tensor | None,
    ) -> Scored:
        """Returns the loss of the student's hidden `states` against each teacher that has a row."""
        # The probes get the plans as they were aligned, which is how their survey saw them.
        targets, corrected = {}, []
        for index, plan in enumerate(batch.plans or ()):
            criterion, view, teacher = (
                self.pairings[index].criterion,
                batch.views[index],
                distributions[index],
            )
            if teacher is None or not plan.shares.any():
                continue
            targets[index] = Target(criterion, teacher, plan)
            if self._is_stale:
                plan = with_importance(plan, states, head, view, criterion.options.temperature)
            if self._has_tools:
                plan = with_calls(plan, teacher, criterion.aligner, view["on_policy"].tolist())
            corrected.append(Target(criterion, teacher, plan))
        scored = score_targets(states, head, corrected, counts)
        # Only a step has `counts`. As with rewards, the term changes its gradient but not the reported loss.
        if self._probes is not None and counts is not None and states.requires_grad:
            for term in self._probes.losses(self._probes.pairs(states, targets, float(counts[0]))):
                scored.loss = scored.loss + (term - term.detach())
        results = dict(zip(targets, scored.results, strict=True))
        return Scored(scored.loss, [results.get(index) for index in range(len(self.pairings))])


def _ask(
    pairing: Pairing, view: Tensors, plan: Plan, examples: Sequence[Example]
) -> AbstractContextManager[Distributions] | None:
    """Submits a teacher's own rows to it. Returns None if it has none, and can sit this batch out."""
    teacher, keys = pairing.teacher, ("teacher_input_ids", "teacher_attention_mask")
    ids, mask = (view[key] for key in keys)
    check_shape(view, "teacher_labels", ids.shape)
    if plan.shares.any():
        pixels = pixels_of(view, pairing.criterion.aligner.teacher, *keys)
        request = Request(ids, mask, plan.teacher.positions, examples, pixels)
        return teacher.submit(request.only(np.flatnonzero(plan.shares)))
    # Other processes may have rows for it, and wait for this one.
    if teacher.is_remote or (teacher.model is not None and is_sharded(teacher.model)):
        ids = torch.zeros((1, 2), dtype=torch.long)
        return teacher.submit(Request(ids, torch.ones_like(ids), plan.teacher.positions, ()))
    return None
