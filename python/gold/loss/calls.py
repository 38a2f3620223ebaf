"""Teaches, on the student's own samples, when to call a tool, where the two models write calls differently.

Compared token by token, a teacher that would call teaches its own format, which the student's tools never
answer. So the teacher is asked only whether it would call, and the student's template says how.
"""

import re
from dataclasses import replace

import numpy as np
import torch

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
        elif mistake := _first_mistake(own, sampled):
            place = turn.start + mistake[0]
            ids[place], dictated[place], is_dropped[turn] = mistake[1], True, True
        else:
            dictated[turn] |= formats.dictated(own, sampled, paired[turn], on_policy=False)
    groups = plan.groups[~is_dropped[plan.groups[:, 0]]]
    return replace(plan, student=replace(plan.student, ids=ids), groups=groups, dictated=dictated)


def _turns(tokens: Tokens, row: int) -> list[slice]:
    first, end = tokens.bounds[row : row + 2]
    starts = (first + np.flatnonzero(~tokens.follows[first:end])).tolist()
    return list(map(slice, starts, [*starts[1:], int(end)]))


def _likeliest(teacher: Distributions, token: int) -> torch.Tensor:
    found = teacher.logits(slice(token, token + 1))
    return found.ids[:, min(found.ids.shape[1] - 1, 1)] if isinstance(found, TopK) else found.argmax(dim=1)


def _first_mistake(vocabulary: Vocabulary, ids: list[int]) -> tuple[int, int] | None:
    """Where a turn leaves the frame of a call, before the arguments, and the id that belongs there."""
    form, text = vocabulary.turn.calls, vocabulary.markup.decode(ids)
    name = re.match(rf"{re.escape(form.opening)}([\w.\-]+)", text)
    frame = name[0] + form.before_arguments if name else form.opening
    if text.startswith(frame):
        return None
    wanted = vocabulary.markup.piecewise(frame.rstrip())
    return next(((at, id) for at, id in enumerate(wanted[: len(ids)]) if id != ids[at]), None)
