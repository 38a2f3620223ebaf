"""Teaches the student to copy the new names of a renamed row, which a small teacher often misspells.

Such a teacher begins "Rainbow" as "Rainy", or adds an s, and would teach that. So it is asked only whether it
would copy the name at all, and the prompt says how that is spelt.
"""

import math
import re
from collections.abc import Collection, Sequence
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
Span = tuple[int, int]
"""The first of the teacher's tokens, and the one after the last."""


@torch.no_grad()
def with_copied_names(
    plan: Plan, teacher: Distributions, aligner: Aligner, names: Sequence[Collection[str]]
) -> Plan:
    """Forces the tokens of each row's `names` that the teacher might begin anywhere. Waits for the device."""
    places = _places(plan.teacher, aligner.teacher, names)
    if not places:
        return plan
    starts = [first for spans in places for first, _ in spans]
    found = torch.cat([_log_probability(teacher, first, plan.teacher.ids[first]) for first in starts])
    chances = dict(zip(starts, found.tolist(), strict=True))
    is_name = np.zeros(len(plan.groups), bool)
    for spans in places:
        if max(chances[first] for first, _ in spans) >= _LEAST_LOG_PROBABILITY:
            for first, end in spans:
                is_name |= (plan.groups[:, 2] < end) & (plan.groups[:, 3] > first)
    forced = plan.forced | is_paired(plan.groups[is_name], len(plan.forced))
    return replace(plan, groups=plan.groups[~is_name], forced=forced)


def _places(tokens: Tokens, vocabulary: Vocabulary, names: Sequence[Collection[str]]) -> list[list[Span]]:
    """Returns, for each of each row's `names`, the spans where the row has it as a whole word."""
    places = []
    for start, ids, own in zip(tokens.bounds.tolist(), tokens.by_row(), names, strict=False):
        if not (own and len(ids)):
            continue
        spellings = vocabulary.markup.spellings(ids.tolist())
        ends, text = np.cumsum([len(spelling) for spelling in spellings]), b"".join(spellings)
        for name in own:
            found = re.finditer(rb"(?<![A-Za-z])%s(?![A-Za-z])" % re.escape(name.encode()), text)
            spans = (np.searchsorted(ends, [each.start() + 1, each.end()]).tolist() for each in found)
            places.append([(start + first, start + last + 1) for first, last in spans])
    return list(filter(None, places))


def _log_probability(teacher: Distributions, token: int, id: int) -> Tensor:
    found = teacher.logits(slice(token, token + 1))
    return found.log_probabilities[:, 0] if isinstance(found, TopK) else found.float().log_softmax(1)[:, id]
