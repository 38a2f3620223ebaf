"""The loss of a planned batch, from the student's hidden states and its teachers' distributions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gold._core import Atoms
from gold.data.tensors import Tensors
from gold.loss.backends import TopKBackend, backend_for, chunk_size_for
from gold.loss.chunked import Track, WithGradients, run_chunks
from gold.loss.chunks import Chunk, Scores, split
from gold.loss.objective import Objective, resolve
from gold.loss.plan import Plan, make_plan
from gold.loss.policy import PolicyTerm
from gold.loss.projections import Distributions, HeadDistributions, LogitBuffer, project
from gold.models.transfer import to_device, to_host
from gold.options.loss import LossOptions
from gold.tokens.aligner import Aligner


class Result(NamedTuple):
    """What the metrics read of one teacher's part of the loss."""

    plan: Plan
    objective: Objective
    scores: Scores


@dataclass
class Scored:
    loss: Tensor
    results: Sequence[Result | None]
    """For each teacher. None if it has no row."""


class Target(NamedTuple):
    """What one teacher asks of a batch."""

    criterion: "Criterion"
    teacher: Distributions
    plan: Plan


class Criterion:
    def __init__(self, aligner: Aligner, options: LossOptions, chunk_size: int | None = None) -> None:
        self.aligner, self.options, self.chunk_size = aligner, options, chunk_size
        self.objective = options.choose_objective(aligner.shares_vocabulary)
        self._backends: dict[tuple[str, tuple[int, int]], TopKBackend] = {}
        self._buffers = [LogitBuffer() for _ in range(3)]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_backends": {}}

    @property
    def name(self) -> str:
        """What the user knows the objective as."""
        return "sft" if self.options.is_fine_tuning else self.objective

    def plan(self, batch: Tensors) -> Plan:
        return make_plan(to_host(batch), self.aligner, self.objective, self.options)

    def score(
        self,
        hidden_states: Tensor,
        head: nn.Module | None,
        teacher: Distributions,
        plan: Plan,
        counts: Tensor | None = None,
    ) -> Scored:
        """With no `head`, `hidden_states` are logits. `counts` are the step's, or else the plan's own."""
        return score_targets(hidden_states, head, [Target(self, teacher, plan)], counts)

    def weights(self, groups: float, tokens: float) -> tuple[float, float]:
        """What one group's term and one token's cross-entropy count for."""
        return (
            self.options.uld_distillation_weight / groups
            if groups and not self.options.is_fine_tuning
            else 0.0,
            self.options.uld_crossentropy_weight / tokens if tokens else 0.0,
        )

    def _chunks(self, plan: Plan, like: Tensor, group_weight: float, token_weight: float) -> list[Chunk]:
        look_back = Atoms.LOOK_BACK if self.objective == "prefix" else 0
        ids = len(self.aligner.student.core) + len(self.aligner.teacher.core)
        size = self.chunk_size or chunk_size_for(like.device.type, like.dtype, ids)
        return list(split(plan, size, group_weight, token_weight, look_back))

    def _backend(self, device_type: str, widths: tuple[int, int]) -> TopKBackend:
        if (device_type, widths) not in self._backends:
            objective = resolve(self.objective, self.options, self.aligner, widths)
            backend = backend_for(device_type, objective)
            self._backends[device_type, widths] = TopKBackend(backend, self.options.teacher_top_k)
        return self._backends[device_type, widths]


def score_targets(
    hidden_states: Tensor, head: nn.Module | None, targets: Sequence[Target], counts: Tensor | None
) -> Scored:
    """Returns the loss over all teachers, with the gradients of the head and the states already computed.

    The loss is `group_weight` times the objective's terms, plus `token_weight` times the cross-entropies.
    With rewards, the gradient also gets each sampled token's log-probability times its advantage.
    """
    first, plans = targets[0].criterion, [target.plan for target in targets]
    totals = np.sum([plan.counts for plan in plans], axis=0) if counts is None else counts
    groups, tokens = torch.as_tensor(totals).tolist()
    group_weight, token_weight = first.weights(groups, tokens)
    # The policy's term is a mean over the step's tokens, with logits that the temperature divides.
    policy_tokens, temperature = tokens or 1, first.options.temperature
    scale = _gradient_scale(plans[0], max(group_weight, token_weight), policy_tokens * temperature)
    logit_buffer, *spare_buffers = first._buffers

    trainable = [hidden_states, *(head.parameters() if head else ())]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in trainable)
    projection = project(head, logit_buffer, needs_gradient)
    student = HeadDistributions(
        hidden_states, np.concatenate([plan.student.positions for plan in plans]), projection
    )
    tracks, offset = [], 0
    for criterion, teacher, plan in targets:
        policy = None
        if plan.advantages is not None:
            policy = PolicyTerm(
                plan.sampled_ids, plan.policy_weights() / (policy_tokens * scale), temperature
            )
        chunks = criterion._chunks(plan, hidden_states, group_weight / scale, token_weight / scale)
        tracks.append(Track(teacher, chunks, criterion._backend, offset, policy))
        offset += len(plan.student.ids)
    gradients = run_chunks(student, tracks, needs_gradient, spare_buffers)

    results = [Result(plan, *track.results()) for plan, track in zip(plans, tracks, strict=True)]
    # Rewards change the gradient, but are not in the loss that is reported.
    loss, *others = (
        scores.weighted_sum(objective.part_weights, *plan.weights(group_weight, token_weight))
        for plan, objective, scores in results
    )
    loss = sum(others, loss).to(hidden_states.device, torch.promote_types(hidden_states.dtype, torch.float32))
    if needs_gradient:
        loss = WithGradients.apply(loss, scale, gradients, student.hidden_states, *projection.parameters)
    return Scored(loss, results)


def _gradient_scale(plan: Plan, largest_weight: float, policy_divisor: float) -> float:
    """Returns the largest weight that any term has in the loss.

    Tiny weights would underflow in a half-precision head. So the chunks get theirs divided by this, and the
    backward pass multiplies the gradient by it again.
    """
    largest_advantage = 0 if plan.advantages is None else float(abs(plan.advantages).max())
    largest = max(largest_weight, largest_advantage / policy_divisor)
    return largest * float(abs(plan.row_weights).max(initial=0)) or 1.0


# Tells which model is the cause of a loss that is not finite.


CAUSES = (
    "The teacher's output is not finite. Check its weights, and use bfloat16 or float32 in place of float16",
    "The student's output is not finite. Try a lower learning rate, or bfloat16 in place of float16",
    "The teacher's logits hold -inf where the student's do not, which beta=1 cannot score. Lower beta",
    "The student's logits hold -inf for a token that it is taught. Mask ids with a finite value",
)
"""The columns of `row_faults`. One can bring about those after it."""
# The kernels of `prefix` read -inf as a vast finite number.
_VAST = 1e9


def row_faults(result: Result, has_cross_entropy: bool) -> Tensor:
    """[rows, len(CAUSES)] of bool, on the device of the loss. Nothing is read back from it."""
    plan, scores = result.plan, result.scores

    def any_in_row(rows: np.ndarray, flags: Tensor) -> Tensor:
        counts = flags.new_zeros(len(plan.row_weights), dtype=torch.long)
        return counts.index_add_(0, to_device(rows, flags.device), flags.long()) > 0

    is_infinite = any_in_row(plan.group_rows, ~(scores.terms.sum(dim=1) < _VAST))
    is_reverse = result.objective.beta == 1
    is_target = to_device(plan.forced | has_cross_entropy, scores.student.device)
    is_ruled_out = any_in_row(plan.student.rows, scores.student[:, 0].isinf() & is_target)
    faults = (
        any_in_row(plan.teacher.rows, scores.teacher[:, 0].isnan()),
        any_in_row(plan.student.rows, scores.student[:, 0].isnan()),
        is_infinite & is_reverse,
        is_infinite | is_ruled_out,
    )
    return torch.stack(faults, dim=1)
