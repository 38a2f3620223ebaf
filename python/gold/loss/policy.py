"""The policy gradient of rewarded samples, as in GRPO, and the weights for samples of older weights.

The policy is the student at the sampling temperature. The kernels take their cross-entropy at temperature 1,
and of the ids that a template would have written, so this term has a gradient of its own.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gold.data.tensors import SAMPLER_SCORES, Tensors
from gold.loss.chunks import Chunk
from gold.loss.plan import Plan
from gold.loss.projections import HeadDistributions, LogitBuffer, project
from gold.models.transfer import to_device


class PolicyTerm(NamedTuple):
    """The sum over a batch's student tokens of `weights` × −ln P(`ids`), with P at `temperature`."""

    ids: NDArray[np.int64]
    weights: NDArray[np.float64]
    temperature: float

    def gradient(self, logits: Tensor, chunk: Chunk) -> Tensor | None:
        """Its gradient for the `logits` of `chunk`, in new memory. None if no token there has a weight."""
        weights = self.weights[chunk.student] / self.temperature
        # The tokens that a chunk only looks back at were counted in the chunk before.
        weights[: chunk.context.student_tokens] = 0
        if not weights.any():
            return None
        # A softmax in place, so that only one more copy of the logits is held.
        gradient = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        gradient.sub_(gradient.amax(dim=1, keepdim=True)).div_(self.temperature).exp_()
        factors = to_device(weights[:, None], gradient.device, gradient.dtype)
        gradient.mul_(factors / gradient.sum(dim=1, keepdim=True))
        return gradient.scatter_add_(1, to_device(self.ids[chunk.student, None], gradient.device), -factors)


# Corrects for samples that older weights wrote.
#
# Distillation compares whole distributions, so only the text *before* a token was left to chance. A token
# thus counts by how much likelier the student now is to write that text than the sampler was. A reward
# depends on every token of its sample, so an advantage counts by that ratio for the whole sample.


MOST_IMPORTANCE = 2.0
"""Truncation trades a little bias for a bounded variance."""
_CHUNK = 256
# Float32 cannot tell a probability that is closer than this to 1 from 1.
_LEAST_REMAINDER = 1e-7


@torch.no_grad()
def with_importance(
    plan: Plan, hidden_states: Tensor, head: nn.Module | None, batch: Tensors, temperature: float
) -> Plan:
    """`plan` with its importance weights, for samples that were drawn at `temperature`.

    It costs a pass over the head and one wait for the device, since kernels need their weights beforehand.
    """
    tokens = plan.student
    if SAMPLER_SCORES not in batch or not len(tokens.ids):
        return plan
    student = HeadDistributions(hidden_states, tokens.positions, project(head, LogitBuffer(), False))
    temperatures = [1.0] if plan.advantages is None else [1.0, temperature]
    current = _log_probabilities(student, plan.sampled_ids, temperatures)
    # Rows from the data have NaN. What is not finite in the student is reported by the loss.
    sampler = batch[SAMPLER_SCORES].flatten()[tokens.positions + 1].double()

    log_ratios = (current[0] - sampler).nan_to_num(0, 0, 0).numpy()
    before = log_ratios.cumsum() - log_ratios
    plan = replace(plan, importance=_truncated(before - before[tokens.bounds[tokens.rows]]))
    if plan.advantages is None:
        return plan
    tempered_sampler = _at_temperature(sampler, current[0], current[1], temperature)
    log_ratios = (current[1] - tempered_sampler).nan_to_num(0, 0, 0).numpy()
    by_sample = np.zeros(len(plan.advantages))
    np.add.at(by_sample, tokens.rows, log_ratios)
    return replace(plan, advantages=np.multiply(plan.advantages, _truncated(by_sample)))


def _log_probabilities(
    student: HeadDistributions, ids: NDArray[np.int64], temperatures: list[float]
) -> Tensor:
    """[temperatures, tokens], on the host: the student's log-probability of each of `ids`."""
    nlls = []
    for start in range(0, len(ids), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        logits = student.logits(chunk).float()
        targets = to_device(ids[chunk], logits.device)
        nlls.append(
            torch.stack([cross_entropy(logits / each, targets, reduction="none") for each in temperatures])
        )
    return -torch.cat(nlls, dim=1).cpu().double()


def _at_temperature(sampler: Tensor, student: Tensor, tempered_student: Tensor, temperature: float) -> Tensor:
    """The sampler's log-probabilities at `temperature`, from those at 1, which are all that vLLM reports.

    The sampler is taken to share the rest of its probability among the other ids as the student does. Their
    log-odds for the sampled id then differ by 1 / `temperature` of what they differ by at temperature 1.
    """

    def log_odds(log_probability: Tensor) -> Tensor:
        return log_probability - (-log_probability.expm1()).clamp(min=_LEAST_REMAINDER).log()

    shift = (log_odds(sampler) - log_odds(student)) / temperature
    return torch.nn.functional.logsigmoid(log_odds(tempered_student) + shift)


def _truncated(log_weights: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.exp(np.minimum(log_weights, np.log(MOST_IMPORTANCE)))
