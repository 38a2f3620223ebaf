"""Teaches, on the student's own samples, when to call a tool, where the two models write calls differently.

Compared token by token, a teacher that would call teaches its own format, which the student's tools never
answer. So the teacher is asked only whether it would call, and the student's template says how.
"""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from gold.data.encoder import Encoder
from gold.data.parts import Parts
from gold.data.turns import shared_length
from gold.loss import formats
from gold.loss.distributions import Distributions
from gold.loss.plan import Plan, Tokens, is_paired
from gold.loss.top_k import TopK
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary


@torch.no_grad()
def with_calls(plan: Plan, teacher: Distributions, aligner: Aligner, on_policy: list[bool]) -> Plan:
    """Costs one wait for the device, since kernels need their weights beforehand."""
    own, theirs = aligner.student, aligner.teacher
    turns = [
        pair
        for row in np.flatnonzero(on_policy).tolist()
        if len(ours := _turns(plan.student, row)) == len(others := _turns(plan.teacher, row))
        for pair in zip(ours, others, strict=True)
    ]
    if own.turn.calls == theirs.turn.calls or not turns:
        return plan
    likeliest = torch.cat([_likeliest(teacher, read.start) for _, read in turns]).tolist()
    opener = theirs.markup.piecewise(theirs.turn.calls.opening)[:1]
    ids, dictated, paired = (
        plan.student.ids.copy(),
        plan.dictated.copy(),
        is_paired(plan.groups, len(plan.dictated)),
    )
    is_dropped = np.zeros(len(ids), bool)
    for (turn, read), first in zip(turns, likeliest, strict=True):
        sampled = ids[turn].tolist()
        if [first] != opener:
            # The teacher has read a call that it would not have made, so what follows says nothing for it.
            is_dropped[turn] = plan.teacher.ids[read][:1].tolist() == opener
            continue
        wanted, is_call = _as_it_should_be(own, sampled)
        place = shared_length(sampled, wanted)
        if is_call:
            dictated[turn] |= formats.dictated(own, sampled, paired[turn], on_policy=False) & (
                np.arange(len(sampled)) < place
            )
        # The teacher has read what does not parse as mere text.
        is_dropped[turn.start + place * is_call : turn.stop] = True
        if place < min(len(sampled), len(wanted)):
            ids[turn.start + place], dictated[turn.start + place] = wanted[place], True
    groups = plan.groups[~is_dropped[plan.groups[:, 1] - 1]]
    return replace(plan, student=replace(plan.student, ids=ids), groups=groups, dictated=dictated)


def _turns(tokens: Tokens, row: int) -> list[slice]:
    first, end = tokens.bounds[row : row + 2]
    starts = (first + np.flatnonzero(~tokens.follows[first:end])).tolist()
    return list(map(slice, starts, [*starts[1:], int(end)]))


def _likeliest(teacher: Distributions, token: int) -> torch.Tensor:
    found = teacher.logits(slice(token, token + 1))
    return found.ids[:, min(found.ids.shape[1] - 1, 1)] if isinstance(found, TopK) else found.argmax(dim=1)


def _as_it_should_be(vocabulary: Vocabulary, ids: list[int]) -> tuple[list[int], bool]:
    """A turn's calls as the template writes them, and True. Or else the start of a call, and False."""
    form, markup = vocabulary.turn.calls, vocabulary.markup
    text = markup.decode(vocabulary.split_at_stop(ids)[0])
    with suppress(ValueError, RecursionError):
        if (found := form.parse(text)) and ids[-1] in vocabulary.stop_ids:
            wanted = (
                Encoder(vocabulary).reply([0], Parts("", calls=markup.unescape(found[1])), False).completion
            )
            return (ids if markup.decode(wanted) == markup.decode(ids) else wanted), True
    name = re.match(rf"{re.escape(form.opening)}([\w.\-]+)", text)
    frame = name[0] + form.before_arguments if name else form.opening
    return [] if text.startswith(frame) else markup.piecewise(frame.rstrip()), False
