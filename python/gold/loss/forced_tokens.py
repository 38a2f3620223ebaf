"""The tokens of the student's own format that no token of the teacher's stands for.

A teacher with another template cannot score them, but the student's template is certain of them, so they
are taught by cross-entropy: its tags around reasoning, and the frame of its tool calls.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gold.tokens.chat import shared_length
from gold.tokens.vocabulary import Vocabulary

Mask = NDArray[np.bool_]


def first_mistake(vocabulary: Vocabulary, ids: list[int]) -> tuple[int, int] | None:
    """Where a sample fails to open its reasoning, and the id that belongs there."""
    turn, markup = vocabulary.turn, vocabulary.markup
    if opens_reasoning(vocabulary, ids):
        return None
    lead = "" if turn.reasoning.has_field else turn.lead
    wanted = markup.piecewise(lead + turn.reasoning.opening)
    return next(((at, id) for at, id in enumerate(wanted[: len(ids)]) if id != ids[at]), None)


def find_forced(vocabulary: Vocabulary, ids: list[int], is_paired: Mask, on_policy: bool) -> Mask:
    """Which tokens of a turn the template teaches. Of a sample, only its opening."""
    spellings = vocabulary.markup.spellings(ids)
    ends = np.cumsum([len(spelling) for spelling in spellings])
    starts, text = np.append(0, ends[:-1]), b"".join(spellings)

    def touching(start: int, end: int) -> Mask:
        return (starts < end) & (ends > start)

    turn, mask = vocabulary.turn, np.zeros(len(ids), bool)
    if on_policy:
        mask = touching(0, shared_length(text.lstrip(b" "), turn.reasoning.opening.encode().lstrip(b" ")))
        return mask & ~is_paired
    begun, ended, closed = _reasoning(vocabulary, text)
    # A student is not led into reasoning that nobody teaches it.
    if ended <= begun or is_paired[touching(begun, ended)].any():
        mask = touching(0, begun) | touching(ended - 1, closed) if closed else touching(0, begun)
    for span in _frames(vocabulary, text, ended, int(starts[-1]) if ids[-1] in vocabulary.stop_ids else None):
        mask |= touching(*span)
    mask &= ~is_paired
    # A teacher says only that the turn ends, and not with which stop token.
    mask[-1] |= ids[-1] == turn.call_end_id != turn.end_id
    return mask


def opens_reasoning(vocabulary: Vocabulary, ids: list[int]) -> bool:
    return vocabulary.markup.decode(ids[:32]).lstrip().startswith(vocabulary.turn.reasoning.opening.strip())


def begins_with_block(vocabulary: Vocabulary, ids: list[int]) -> bool:
    """Whether a turn opens a think block, or at once closes the one that its prompt has opened."""
    start = vocabulary.markup.decode(ids[:32]).lstrip()
    return opens_reasoning(vocabulary, ids) or bool(vocabulary.turn.reasoning.empty_block.match(start))


def answer_start(vocabulary: Vocabulary, ids: list[int]) -> int:
    """The first token after a turn's closed reasoning, or 0 if it has none."""
    spellings = vocabulary.markup.spellings(ids)
    closed = _reasoning(vocabulary, b"".join(spellings))[2]
    return int((np.cumsum([len(spelling) for spelling in spellings]) <= closed).sum()) if closed else 0


def _reasoning(vocabulary: Vocabulary, text: bytes) -> tuple[int, int, int]:
    """Where the reasoning begins, where it ends, and where the answer then begins. 0 for what is absent."""
    form = vocabulary.turn.reasoning
    opening, (_, tag, after_tag) = (
        form.opening.strip().encode(),
        form.closing.encode().partition(form.end_tag.encode()),
    )
    has_opened = text.lstrip().startswith(opening)
    begun = len(text) - len(text.lstrip().removeprefix(opening).lstrip()) if has_opened else 0
    thought, closes, rest = text.partition(tag)
    if not closes:
        return begun, len(text) if has_opened else 0, 0
    rest = rest[shared_length(rest, after_tag.rstrip()) :].lstrip()
    return min(begun, len(thought)), len(thought.rstrip()), len(text) - len(rest)


def _frames(
    vocabulary: Vocabulary, text: bytes, reasoned: int, stop: int | None
) -> Iterator[tuple[int, int]]:
    """Each takes in the byte before it, which one side's token may have joined to a line break."""
    turn = vocabulary.turn
    call = turn.calls.opening.strip().encode()
    if call and (called := text.find(call, reasoned)) >= 0:
        yield len(text[:called].rstrip()) - 1, len(text)
    if turn.trail and stop is not None:
        yield stop - len(turn.trail) - 1, stop
