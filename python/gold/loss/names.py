"""Teaches the student to copy the new names of a renamed row, which a small teacher often misspells.

Such a teacher begins "Rainbow" as "Rainy", or adds an s, and would teach that. So it is asked only whether it
would copy the name at all, and the prompt says how that is spelt.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gold.loss.plan import Plan, Tokens, is_paired
from gold.loss.projections import Distributions
from gold.loss.top_k import TopK
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary

# A teacher that has no mind to copy gives the start of a random word far less.
_LEAST_LOG_PROBABILITY = math.log(1e-3)


@torch.no_grad()
def with_copied_names(
    plan: Plan, teacher: Distributions, aligner: Aligner, names: Sequence[Collection[str]]
) -> Plan:
    """Forces the tokens of each row's `names` wherever the teacher might begin them. Waits for the device."""
    spans = list(_spans(plan.teacher, aligner.teacher, names))
    if not spans:
        return plan
    chances = torch.cat([_log_probability(teacher, first, plan.teacher.ids[first]) for first, _ in spans])
    is_name = np.zeros(len(plan.groups), bool)
    for (first, end), chance in zip(spans, chances.tolist(), strict=True):
        if chance >= _LEAST_LOG_PROBABILITY:
            is_name |= (plan.groups[:, 2] < end) & (plan.groups[:, 3] > first)
    forced = plan.forced | is_paired(plan.groups[is_name], len(plan.forced))
    return replace(plan, groups=plan.groups[~is_name], forced=forced)


def _spans(
    tokens: Tokens, vocabulary: Vocabulary, names: Sequence[Collection[str]]
) -> Iterator[tuple[int, int]]:
    """Yields, wherever a row has one of its `names`, the first token and the one after the last."""
    for start, ids, own in zip(tokens.bounds.tolist(), tokens.by_row(), names, strict=False):
        if not (own and len(ids)):
            continue
        spellings = vocabulary.markup.spellings(ids.tolist())
        ends = np.cumsum([len(spelling) for spelling in spellings])
        for found in re.finditer(b"|".join(re.escape(name.encode()) for name in own), b"".join(spellings)):
            first, last = np.searchsorted(ends, [found.start() + 1, found.end()]).tolist()
            yield start + first, start + last + 1


def _log_probability(teacher: Distributions, token: int, id: int) -> Tensor:
    found = teacher.logits(slice(token, token + 1))
    return found.log_probabilities[:, 0] if isinstance(found, TopK) else found.float().log_softmax(1)[:, id]
