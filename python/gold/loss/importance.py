"""Corrects for samples that older weights wrote.

The loss compares whole distributions, so only the text *before* a token was left to chance. A token thus
counts by how much likelier the student now is to write that text than the sampler was.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gold.data.batch import Batch
from gold.loss.distributions import HeadDistributions
from gold.loss.plan import Plan
from gold.loss.projections import LogitBuffer, project
from gold.models.transfer import to_device

MOST_IMPORTANCE = 2.0
"""Truncation trades a little bias for a bounded variance."""
_CHUNK = 256


@torch.no_grad()
def with_importance(plan: Plan, hidden_states: Tensor, head: nn.Module | None, batch: Batch) -> Plan:
    """Costs a pass over the head and one wait for the device, since kernels need their weights beforehand."""
    tokens = plan.student
    if "sampler_log_probabilities" not in batch or not len(tokens.ids):
        return plan
    # The plan may hold a corrected id in place of the sampled one.
    ids, sampled = (
        batch[key].flatten()[tokens.positions + 1] for key in ("labels", "sampler_log_probabilities")
    )
    student = HeadDistributions(hidden_states, tokens.positions, project(head, LogitBuffer(), False))
    surprisals = []
    for start in range(0, len(ids), _CHUNK):
        logits = student.logits(chunk := slice(start, start + _CHUNK)).float()
        surprisals.append(cross_entropy(logits, to_device(ids[chunk], logits.device), reduction="none"))
    # Rows from the data have NaN. What is not finite in the student is reported by the loss.
    log_ratios = (-torch.cat(surprisals).cpu() - sampled).nan_to_num(0, 0, 0).double().numpy()
    before = log_ratios.cumsum() - log_ratios
    log_weights = before - before[tokens.bounds[tokens.rows]]
    return replace(plan, importance=np.exp(np.minimum(log_weights, np.log(MOST_IMPORTANCE))))
