"""Gives each of a conversation's answers a row of its own, where one row would not teach them all.

Many templates strip the reasoning of every turn but the last. And a teacher's own context goes into the last
question, so that it would score the earlier answers without having read it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gold.data.example import Example
from gold.data.images import without_images
from gold.data.parts import read_parts
from gold.data.rows import read_row
from gold.data.tokenize import PairTokenizer
from gold.tokens.chat import IMAGE, Message

_REMEMBERED_SHAPES = 4096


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

    def __init__(self, tokenizers: Sequence[PairTokenizer]) -> None:
        self._tokenizers = tokenizers
        # Encoding is slow, and what a template keeps depends only on a conversation's shape.
        self._helps_by_shape: dict[object, bool] = {}

    def __call__(self, row: Any) -> list[SingleTurn]:
        """Returns the turns of `row` that each need a row. There are none if it is taught well whole."""
        options = self._tokenizers[0].options
        example = read_row(row, options)
        # A store has scores only for the conversation as a whole.
        if example.stored or not example.has_earlier_turns_to_teach:
            return []
        first = example.prompt_turns if options.completion_only_loss else 1
        turns = [
            SingleTurn(position)
            for position, turn in enumerate(_messages(example))
            if position >= first and turn["role"] == "assistant" and turn.get("weight") != 0
        ]
        shape = _shape(example)
        helps = self._helps_by_shape.get(shape)
        if helps is None:
            helps = bool(turns) and self._helps(without_images(example), turns)
            if len(self._helps_by_shape) < _REMEMBERED_SHAPES:
                self._helps_by_shape[shape] = helps
        return turns if helps else []

    def _helps(self, example: Example, turns: list[SingleTurn]) -> bool:
        def lost(each: Example) -> int:
            return sum(sum(tokenizer.lost_tokens(each)) for tokenizer in self._tokenizers)

        lost_whole = lost(example)
        return lost_whole > 0 and sum(lost(turn.of(example)) for turn in turns) < lost_whole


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
