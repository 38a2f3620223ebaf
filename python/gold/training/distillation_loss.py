"""The loss for custom loops and for the trainer."""

from dataclasses import fields
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gold._core import Atoms
from gold.data.batch import Batch
from gold.loss.backends import Backend, backend_for, chunk_size_for
from gold.loss.chunked import Side, WithGradients, run_chunks, select_positions
from gold.loss.chunks import split
from gold.loss.objective import resolve
from gold.loss.plan import make_plan
from gold.loss.projections import LogitBuffer, project
from gold.loss.result import Result
from gold.models.backbone import Backbone, unwrapped
from gold.options.fields import require_at_least
from gold.options.loss import LossOptions
from gold.tokens.aligner import Aligner


class DistillationLoss:
    """The distillation objective plus the student's cross-entropy.

    Args:
        aligner: The two tokenizers.
        config: A `GOLDConfig` to take the loss options from.
        chunk_size: How many tokens' logits exist at a time. By default 256 to 1,024, by device and size.
        **options: Loss options under their `GOLDConfig` names, which win over `config`.
    """

    def __init__(
        self,
        aligner: Aligner,
        config: LossOptions | None = None,
        *,
        chunk_size: int | None = None,
        **options: Any,
    ) -> None:
        names = [entry.name for entry in fields(LossOptions)]
        if unknown := [name for name in options if name not in names]:
            raise TypeError(f"unknown loss options {unknown}; the options are {names}")
        inherited = {name: getattr(config, name) for name in names} if config else {}
        self._options = LossOptions(**{**inherited, **options})
        self._options.check_loss_options()
        self.aligner = aligner
        self.objective = self._options.choose_objective(aligner.shares_vocabulary)
        self.chunk_size = chunk_size
        require_at_least(self, 1, "chunk_size")
        self._multiple = getattr(config, "pad_to_multiple_of", None)
        self._empty_caches()

    def _empty_caches(self) -> None:
        self._backends: dict[tuple[str, tuple[int, int]], Backend] = {}
        self._buffers = LogitBuffer(), LogitBuffer()
        self._bodies: WeakKeyDictionary[nn.Module, Backbone] = WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_backends", "_buffers", "_bodies")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_multiple": None, **state})
        self._empty_caches()

    def count(self, batch: Batch) -> Tensor:
        """[supervised groups, completion tokens] of a batch, on its device. Sum these over a step."""
        targets = make_plan(batch, self.aligner, self.objective, self._options)
        return torch.tensor([len(targets.groups), len(targets.student.ids)], device=batch["labels"].device)

    def __call__(
        self,
        student: Tensor,
        teacher: Tensor,
        batch: Batch,
        *,
        student_head: nn.Module | None = None,
        teacher_head: nn.Module | None = None,
        counts: Tensor | None = None,
    ) -> Tensor:
        """This batch's share of the loss.

        Args:
            student, teacher: [rows, length, features], as each model returned them: logits, or the
                hidden states that its head reads.
            batch: `labels` and `teacher_labels`, unshifted and -100 outside the completion, and
                optionally a `weight` for each row. `GOLDCollator` makes such batches.
            student_head, teacher_head: The module that maps hidden states to logits.
            counts: The sum of `count` over the whole optimizer step. By default, this batch's own.
        """
        return self._score(student, teacher, batch, (student_head, teacher_head), counts).loss

    def from_models(
        self, student: nn.Module, teacher: nn.Module, batch: Batch, *, counts: Tensor | None = None
    ) -> Tensor:
        """The same, from two causal language models and a `GOLDCollator`'s batch, as the trainer does it.

        It finds each model's head, and spends no work on padding. A model may be wrapped or sharded.
        """
        return self._score_models(student, teacher, batch, counts).loss

    def _score_models(
        self, student: nn.Module, teacher: nn.Module, batch: Batch, counts: Tensor | None
    ) -> Result:
        ours, theirs = self._body(student, "student"), self._body(teacher, "teacher")
        with torch.no_grad():
            teacher_states = theirs.states(
                teacher, batch["teacher_input_ids"], batch["teacher_attention_mask"]
            )

        def score(states: Tensor, head: nn.Module | None) -> Result:
            with theirs.frozen_head() as teacher_head:
                return self._score(states, teacher_states, batch, (head, teacher_head), counts)

        return ours.score(student, batch["input_ids"], batch["attention_mask"], score)

    def _body(self, model: nn.Module, role: str) -> Backbone:
        """Made on first use, when the model has been placed and can run."""
        if model not in self._bodies:
            self._bodies[model] = Backbone(unwrapped(model), role, self._multiple)
        return self._bodies[model]

    def _score(
        self,
        student: Tensor,
        teacher: Tensor,
        batch: Batch,
        heads: tuple[nn.Module | None, nn.Module | None],
        counts: Tensor | None,
    ) -> Result:
        targets = make_plan(batch, self.aligner, self.objective, self._options)
        for states, key in ((student, "labels"), (teacher, "teacher_labels")):
            if states.ndim != 3 or states.shape[:2] != batch[key].shape:
                raise ValueError(
                    f"{key} has shape {tuple(batch[key].shape)}, so that model's output must have those "
                    f"rows and positions and one more dimension; got {tuple(states.shape)}"
                )
        totals = [len(targets.groups), len(targets.student.ids)] if counts is None else counts.tolist()
        group_weight, token_weight = self._weights(*totals)
        # The backward pass applies this factor. Tiny weights would underflow in a half-precision head.
        scale = max(group_weight, token_weight) * float(abs(targets.row_weights).max(initial=0)) or 1.0

        trainable = [student, *(heads[0].parameters() if heads[0] else ())]
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in trainable)
        ours = Side(
            select_positions(student, targets.student), project(heads[0], self._buffers[0], needs_gradient)
        )
        theirs = Side(
            select_positions(teacher.detach(), targets.teacher), project(heads[1], self._buffers[1], False)
        )
        look_back = Atoms.LOOK_BACK if self.objective == "prefix" else 0
        ids = len(self.aligner.student.core) + len(self.aligner.teacher.core)
        size = self.chunk_size or chunk_size_for(student.device.type, student.dtype, ids)
        chunks = list(split(targets, size, group_weight / scale, token_weight / scale, look_back))
        objective, scores, gradients = run_chunks(ours, theirs, chunks, self._backend, needs_gradient)

        loss = scores.weighted_sum(objective.part_weights, *targets.weights(group_weight, token_weight))
        loss = loss.to(student.device, torch.promote_types(student.dtype, torch.float32))
        if needs_gradient:
            loss = WithGradients.apply(loss, scale, gradients, ours.states, *ours.projection.parameters)
        return Result(loss, targets, objective, scores)

    def _weights(self, groups: float, tokens: float) -> tuple[float, float]:
        """What one group's term and one token's cross-entropy count for."""
        return (
            self._options.uld_distillation_weight / groups if groups else 0.0,
            self._options.uld_crossentropy_weight / tokens if tokens else 0.0,
        )

    def _backend(self, device_type: str, widths: tuple[int, int]) -> Backend:
        if (device_type, widths) not in self._backends:
            objective = resolve(self.objective, self._options, self.aligner, widths)
            self._backends[device_type, widths] = backend_for(device_type, objective)
        return self._backends[device_type, widths]
