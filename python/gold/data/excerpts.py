"""Rows that are taught in parts: a long document in windows, and a conversation a turn at a time."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gold.data.example import Example, read_parts
from gold.data.images import without_images
from gold.data.rows import read_row
from gold.data.tokenize import STUDENT, PairTokenizer
from gold.options.data import ColumnOptions
from gold.tokens.chat import IMAGE, Message
from gold.tokens.vocabulary import Vocabulary

# Splits a document that is longer than `max_length` into windows, so that it is taught to its end.


# A BOS and a stop token.
_SPECIAL_TOKENS = 2
# A window is tokenized by itself, which can take a few more tokens than it had in the document.
_SLACK = 8
_CONTEXT_SHARE = 1 / 8
# Up to the end of a word, where no tokenizer joins what comes next. A tokenizer takes 200 bytes a character.
_PIECE = re.compile(r".{1,200000}\Z|.{1,200000}(?<=\w)(?=\s)|.{1,200000}", re.DOTALL)


class Window(NamedTuple):
    """Places in a document. From `context` to `start` it is only read, and up to `end` it is taught."""

    context: int
    start: int
    end: int

    def of(self, document: Example) -> Example:
        """The window as a raw prompt and its completion. Only the last one ends with a stop token."""
        text = document.completion or ""
        return replace(
            document,
            prompt=text[self.context : self.start],
            completion=text[self.start : self.end],
            is_cut_off=document.is_cut_off or self.end < len(text),
        )


@dataclass(frozen=True)
class Splitter:
    """Cuts where every model's tokens end, so that a store's scores fit the windows too."""

    columns: ColumnOptions
    vocabularies: Sequence[Vocabulary]
    max_length: int

    def may_split(self, size: int) -> bool:
        """Whether a document of `size` bytes can have too many tokens."""
        return size + _SPECIAL_TOKENS > self.max_length

    def __call__(self, row: Mapping[str, Any]) -> list[Window]:
        """The windows of `row`. There are none unless it is a document that does not fit."""
        example = read_row(row, self.columns)
        text = example.completion or ""
        if not (example.is_document and self.may_split(len(text.encode()))):
            return []
        offsets = [_offsets(each, text) for each in self.vocabularies]
        if max(map(len, offsets)) + _SPECIAL_TOKENS <= self.max_length:
            return []
        cuts = reduce(np.intersect1d, map(_between_tokens, offsets))
        return self._windows(text, [each[:, 1] for each in offsets], cuts)

    def _windows(self, text: str, token_ends: list[NDArray[Any]], cuts: NDArray[Any]) -> list[Window]:
        room = max(self.max_length - _SPECIAL_TOKENS - _SLACK, self.max_length // 2)
        context_tokens = max(int(room * _CONTEXT_SHARE), 1)
        windows, context, start = [], 0, 0
        while start < len(text):
            limit = min(_move(ends, context, room, len(text)) for ends in token_ends)
            end = limit if limit == len(text) else _last_cut(text, cuts, start, limit)
            windows.append(Window(context, start, end))
            context = min(max(_move(ends, end, -context_tokens, len(text)) for ends in token_ends), end - 1)
            start = end
        return windows


def _offsets(vocabulary: Vocabulary, text: str) -> NDArray[Any]:
    """Returns the start and the end of each token of `text`. A book is tokenized a piece at a time."""
    pieces = (
        np.array(vocabulary.markup.offsets(piece[0]), np.int32).reshape(-1, 2) + piece.start()
        for piece in _PIECE.finditer(text)
    )
    return np.concatenate([np.empty((0, 2), np.int32), *pieces])


def _between_tokens(offsets: NDArray[Any]) -> NDArray[Any]:
    """The places in the text that no token lies across."""
    ends, next_starts = offsets[:-1, 1], offsets[1:, 0]
    return np.setdiff1d(ends, ends[next_starts < ends])


def _move(token_ends: NDArray[Any], place: int, tokens: int, length: int) -> int:
    """The place in the text that is `tokens` tokens after `place`, or before it if that is negative."""
    count = int(np.searchsorted(token_ends, place, side="right")) + tokens
    if count >= len(token_ends):
        return length
    return int(token_ends[count - 1]) if count > 0 else 0


def _last_cut(text: str, cuts: NDArray[Any], start: int, limit: int) -> int:
    """Where to end a window: after a word if there is one in its second half, and never at `start`."""
    first, last = np.searchsorted(cuts, [(start + limit) // 2, limit], side="right")
    candidates = [cut for cut in cuts[first:last].tolist() if start < cut < len(text)]
    after_words = [cut for cut in candidates if text[cut].isspace() and not text[cut - 1].isspace()]
    return max(after_words or candidates, default=max(limit, start + 1))


# Gives each of a conversation's answers a row of its own, where one row would not teach them all.
#
# Many templates strip the reasoning of every turn but the last. And a teacher's own context goes into the
# last question, so that it would score the earlier answers without having read it.


_REMEMBERED_SHAPES, _TRIED_TURNS = 4096, 8


class SingleTurn(NamedTuple):
    """The assistant's message at `position` in a conversation."""

    position: int

    def of(self, conversation: Example) -> Example:
        """Returns the conversation up to that message, with only that message taught."""
        *earlier, answer = _messages(conversation)[: self.position + 1]
        prompt = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in earlier]
        if self.position == len(conversation.prompt):
            return replace(conversation, prompt=prompt)
        return replace(
            conversation,
            prompt=prompt,
            completion=answer["content"],
            last_turn=answer,
            prompt_turns=min(conversation.prompt_turns, len(prompt)),
            is_cut_off=False,
            images=conversation.images[: sum(turn["content"].count(IMAGE) for turn in prompt)],
        )


class TurnSplitter:
    """Finds the rows to split. `tokenizers` has one for each teacher."""

    def __init__(
        self, tokenizers: Sequence[PairTokenizer], is_too_long: Callable[[Example], bool] | None = None
    ) -> None:
        """`is_too_long` tells the turns whose prompts would lose their start, and with it the system turn."""
        self._tokenizers, self._is_too_long = tokenizers, is_too_long
        # Encoding is slow, and what a template keeps depends only on a conversation's shape.
        self._helps_by_shape: dict[object, bool] = {}

    def __call__(self, row: Mapping[str, Any]) -> list[SingleTurn]:
        """Returns the turns of `row` that each need a row. There are none if it is taught well whole."""
        options = self._tokenizers[0].options
        example = read_row(row, options)
        # A store has scores only for the conversation as a whole.
        if example.stored or not example.has_earlier_turns_to_teach:
            return []
        turns = _taught_turns(example, example.prompt_turns if options.completion_only_loss else 1)
        shape = _shape(example)
        helps = self._helps_by_shape.get(shape)
        if helps is None:
            helps = bool(turns) and self._helps(without_images(example), turns)
            if len(self._helps_by_shape) < _REMEMBERED_SHAPES:
                self._helps_by_shape[shape] = helps
        return self._fitting(example, turns) if helps else []

    def _fitting(self, example: Example, turns: list[SingleTurn]) -> list[SingleTurn]:
        """Leaves out the last turns, as cutting the whole conversation would."""
        is_too_long = self._is_too_long
        if is_too_long is None:
            return turns
        return turns[: bisect_left(turns, True, lo=1, key=lambda turn: is_too_long(turn.of(example)))]

    def _helps(self, example: Example, turns: list[SingleTurn]) -> bool:
        def lost(each: Example) -> int:
            return sum(sum(tokenizer.lost_tokens(each)) for tokenizer in self._tokenizers)

        # Earlier turns are written without the think block that opens every answer when the model is served.
        if self._tokenizers[0].encoders[STUDENT].closes_open_block:
            return True
        lost_whole = lost(example)
        # Each turn is encoded with all before it, so trying every one would take quadratic time.
        tried = turns[:: math.ceil(len(turns) / _TRIED_TURNS)]
        return lost_whole > 0 and fmean(lost(turn.of(example)) for turn in tried) * len(turns) < lost_whole


def turns_for_a_store(
    conversation: Example, keeps_reasoning: bool, has_late_instruction: bool
) -> list[SingleTurn]:
    """Returns the turns that each need a row in a store. There are none if it can hold the whole.

    A store is for any student, so it goes by what some template would lose.
    """
    if conversation.completion is None or not conversation.has_earlier_turns_to_teach:
        return []
    turns, messages = _taught_turns(conversation, 1), _messages(conversation)
    reasons_earlier = any(read_parts(messages[turn.position]).reasoning for turn in turns[:-1])
    has_late_context = has_late_instruction or conversation.privileged_context
    return turns if has_late_context or (keeps_reasoning and reasons_earlier) else []


def _taught_turns(conversation: Example, first: int) -> list[SingleTurn]:
    return [
        SingleTurn(position)
        for position, turn in enumerate(_messages(conversation))
        if position >= first and turn["role"] == "assistant" and turn.get("weight") != 0
    ]


def _messages(conversation: Example) -> list[Message]:
    assert not isinstance(conversation.prompt, str)
    if conversation.completion is None:
        return conversation.prompt
    last = conversation.last_turn or {"role": "assistant", "content": conversation.completion}
    return [*conversation.prompt, last]


def _shape(conversation: Example) -> object:
    """All that decides whether a turn is lost, and none of the text."""
    turns = []
    for message in _messages(conversation):
        parts = read_parts(message)
        is_taught = message.get("weight") != 0
        turns.append(
            (message["role"], is_taught, bool(parts.reasoning), bool(parts.answer), len(parts.calls))
        )
    switches = [item for item in conversation.template_options.items() if isinstance(item[1], bool)]
    return tuple(turns), tuple(switches), conversation.prompt_turns, bool(conversation.privileged_context)
