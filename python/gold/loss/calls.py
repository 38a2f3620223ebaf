"""Teaches, on the student's own samples, when to call a tool, where the two models write calls differently.

Compared token by token, a teacher that would call teaches its own format, which the student's tools never
answer. So the teacher is asked only whether it would call, and the student's template says how.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from gold.data.encoder import Encoder
from gold.data.example import Parts
from gold.loss import forced_tokens
from gold.loss.plan import Plan, Tokens, is_paired
from gold.loss.projections import Distributions
from gold.loss.top_k import TopK
from gold.tokens.aligner import Aligner
from gold.tokens.calls import checked_call
from gold.tokens.chat import shared_length
from gold.tokens.vocabulary import Vocabulary


class _Choice(NamedTuple):
    """A place where a call could begin, and the rest of that turn."""

    student: slice
    teacher: slice


@torch.no_grad()
def with_calls(plan: Plan, teacher: Distributions, aligner: Aligner, on_policy: list[bool]) -> Plan:
    """Costs one wait for the device, since kernels need their weights beforehand."""
    own, theirs = aligner.student, aligner.teacher
    if own.turn.calls == theirs.turn.calls or not (choices := list(_choices(plan, aligner, on_policy))):
        return plan
    sign, encoder = _sign(theirs), Encoder(own)
    # The teacher can be asked only as far as what it has read agrees with its sign.
    agreed = [shared_length(plan.teacher.ids[read].tolist(), sign) for _, read in choices]
    asked = [
        slice(read.start, min(read.start + min(count + 1, len(sign)), read.stop))
        for (_, read), count in zip(choices, agreed, strict=True)
    ]
    likeliest = iter(torch.cat([_likeliest(teacher, tokens) for tokens in asked]).tolist())
    ids, forced = plan.student.ids.copy(), plan.forced.copy()
    paired, is_dropped = is_paired(plan.groups, len(ids)), np.zeros(len(ids), bool)
    for (turn, _), tokens, count in zip(choices, asked, agreed, strict=True):
        wish = list(islice(likeliest, tokens.stop - tokens.start))
        if is_dropped[turn.start]:
            continue
        if wish != sign[: len(wish)]:
            # The teacher has read a call that it would not have made, so what follows says nothing for it.
            is_dropped[turn] = count == len(sign)
            continue
        sampled = ids[turn].tolist()
        wanted, is_call = _as_it_should_be(encoder, sampled)
        place = shared_length(sampled, wanted)
        if is_call:
            frame = forced_tokens.find_forced(own, sampled, paired[turn], on_policy=False)
            forced[turn.start : turn.start + place] |= frame[:place]
        # The teacher has read what does not parse as mere text.
        is_dropped[turn.start + place * is_call : turn.stop] = True
        if place < min(len(sampled), len(wanted)):
            ids[turn.start + place], forced[turn.start + place] = wanted[place], True
    groups = plan.groups[~is_dropped[plan.groups[:, 1] - 1]]
    return replace(plan, student=replace(plan.student, ids=ids), groups=groups, forced=forced)


def _sign(vocabulary: Vocabulary) -> list[int]:
    """What tells a call from an answer: a tag, or else all of its opening that cannot join the name."""
    ids = vocabulary.markup.piecewise(vocabulary.turn.calls.opening)
    return ids[:1] if ids[0] in vocabulary.tokenizer.added_tokens_decoder else ids[:-1] or ids


def _choices(plan: Plan, aligner: Aligner, on_policy: list[bool]) -> Iterator[_Choice]:
    """The start of each sampled turn, and the end of its reasoning."""
    own, theirs = aligner.student, aligner.teacher
    # A longer closing already says whether a call or an answer follows.
    is_open_ended = all(
        side.turn.reasoning.closing.strip() == side.turn.reasoning.end_tag for side in (own, theirs)
    )
    for row in np.flatnonzero(on_policy).tolist():
        turns, others = _turns(plan.student, row), _turns(plan.teacher, row)
        for turn, read in zip(turns, others, strict=True) if len(turns) == len(others) else ():
            sampled, heard = plan.student.ids[turn].tolist(), plan.teacher.ids[read].tolist()
            start, their_start = (
                forced_tokens.answer_start(own, sampled),
                forced_tokens.answer_start(theirs, heard),
            )
            reasons = start > 0 or forced_tokens.opens_reasoning(theirs, heard)
            is_opened_by_prompt = reasons and not forced_tokens.opens_reasoning(own, sampled)
            # What is forced here is the opening of the reasoning.
            if not (is_opened_by_prompt or plan.forced[turn.start]):
                yield _Choice(turn, read)
            if is_open_ended and 0 < start < len(sampled) and their_start < len(heard):
                yield _Choice(
                    slice(turn.start + start, turn.stop), slice(read.start + their_start, read.stop)
                )


def _turns(tokens: Tokens, row: int) -> list[slice]:
    first, end = tokens.bounds[row : row + 2]
    starts = (first + np.flatnonzero(~tokens.follows[first:end])).tolist()
    return list(map(slice, starts, [*starts[1:], int(end)]))


def _likeliest(teacher: Distributions, tokens: slice) -> torch.Tensor:
    found = teacher.logits(tokens)
    return found.ids[:, min(found.ids.shape[1] - 1, 1)] if isinstance(found, TopK) else found.argmax(dim=1)


def _as_it_should_be(encoder: Encoder, ids: list[int]) -> tuple[list[int], bool]:
    """A turn's calls as the template writes them, and True. Or else the start of a call, and False."""
    vocabulary, markup = encoder.vocabulary, encoder.markup
    form = vocabulary.turn.calls
    text = markup.decode(vocabulary.split_at_stop(ids)[0])

    def written(calls: list[dict[str, Any]]) -> list[int]:
        return encoder.reply([0], Parts("", calls=markup.unescape(calls)), False).completion

    with suppress(ValueError, RecursionError):
        found = form.parse(text)
        if found and ids[-1] in vocabulary.stop_ids:
            wanted = written(found[1])
            return (ids if markup.decode(wanted) == markup.decode(ids) else wanted), True
    name = re.match(rf"{re.escape(form.opening)}([\w.\-]+)", text)
    frame = name[0] + form.before_arguments if name else form.opening
    if not text.startswith(frame):
        return markup.piecewise(frame.rstrip()), False
    with suppress(ValueError, RecursionError):
        # Arguments that are whole leave only the closing to be mended.
        if name and form.is_one_object and ids[-1] in vocabulary.stop_ids:
            call = checked_call(name[1], json.JSONDecoder().raw_decode(text, len(frame))[0], 0)
            return written([call]), False
    return [], False
