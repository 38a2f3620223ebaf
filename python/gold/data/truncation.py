"""Shortens a row. Where a model starts to read is its own affair, and completions are cut between groups."""

from collections.abc import Sequence
from itertools import chain

from gold.data.encoder import Encoder
from gold.data.example import EncodedTurn, Turns
from gold.tokens.aligner import Aligner

# Enough for a first group, such as a character in bytes.
_LEAST_ROOM = 4


def keep_start(
    turns: Turns, encoders: Sequence[Encoder], aligner: Aligner, limits: Sequence[int], reserve: int
) -> Turns:
    """Drops the end. A prompt that leaves next to no room gives up its start for `reserve` tokens."""
    opening = [
        _with_room_to_answer(side, encoder, limit, reserve)
        for side, encoder, limit in zip(turns[0], encoders, limits, strict=True)
    ]
    kept: list[Sequence[EncodedTurn]] = []
    room = list(limits)
    for turn in [opening, *turns[1:]]:
        room = [left - len(sample.context) for left, sample in zip(room, turn, strict=True)]
        if not _fits(_lengths(turn), room):
            ends = [group[1::2] for group in _groups(turn, aligner) if _fits(group[1::2], room)]
            if ends or not kept:
                cut = max(ends, default=(0, 0))
                kept.append(
                    [EncodedTurn(context, ids[:end]) for (context, ids), end in zip(turn, cut, strict=True)]
                )
            break
        kept.append(turn)
        room = [left - length for left, length in zip(room, _lengths(turn), strict=True)]
    return kept


def _with_room_to_answer(turn: EncodedTurn, encoder: Encoder, limit: int, reserve: int) -> EncodedTurn:
    context, completion = turn
    # An empty think block is none of the answer, so it gets room of its own.
    block = encoder.vocabulary.empty_block_length(completion)
    wanted = min(len(completion) - block, reserve)
    if len(context) + block + min(wanted, _LEAST_ROOM) <= limit:
        return turn
    return EncodedTurn(encoder.keep_end(context, max(limit - block - wanted, 1)), completion)


def keep_end(turns: Turns, encoders: Sequence[Encoder], aligner: Aligner, limits: Sequence[int]) -> Turns:
    """Drops the start. Of a completion that does not fit whole, the start becomes context."""
    # The first supervised token needs something to follow, and a BOS stays however the other side is cut.
    held = [
        1 + (limit > 2 and encoder.has_bos(turn.context))
        for encoder, turn, limit in zip(encoders, turns[0], limits, strict=True)
    ]
    first, room = len(turns) - 1, [limit - count for limit, count in zip(limits, held, strict=True)]
    while first:
        left = [left - sum(map(len, sample)) for left, sample in zip(room, turns[first], strict=True)]
        if min(left) <= 0:
            break
        first, room = first - 1, left
    lengths = _lengths(turns[first])
    starts = [(0, 0), *(group[0::2] for group in _groups(turns[first], aligner)), lengths]
    cut = min(start for start in starts if _fits((lengths[0] - start[0], lengths[1] - start[1]), room))
    opening = []
    for side, ((context, ids), start) in enumerate(zip(turns[first], cut, strict=True)):
        before = [*chain.from_iterable(chain(*turn[side]) for turn in turns[:first]), *context, *ids[:start]]
        opening.append(
            EncodedTurn(
                encoders[side].keep_end(before, room[side] + held[side] - len(ids) + start), ids[start:]
            )
        )
    return [opening, *turns[first + 1 :]]


def keep_context(turn: EncodedTurn, encoder: Encoder, max_length: int) -> EncodedTurn:
    context = encoder.keep_end(turn.context, max_length - 1)
    return EncodedTurn(context, turn.completion[: max_length - len(context)])


def keep_completion(turn: EncodedTurn, encoder: Encoder, max_length: int) -> EncodedTurn:
    completion = turn.completion[: max_length - 1]
    return EncodedTurn(encoder.keep_end(turn.context, max_length - len(completion)), completion)


def _fits(lengths: Sequence[int], room: Sequence[int]) -> bool:
    return lengths[0] <= room[0] and lengths[1] <= room[1]


def _lengths(turn: Sequence[EncodedTurn]) -> tuple[int, int]:
    return len(turn[0].completion), len(turn[1].completion)


def _groups(turn: Sequence[EncodedTurn], aligner: Aligner) -> list[tuple[int, int, int, int]]:
    return aligner.align([turn[0].completion], [turn[1].completion]).groups(0)
