"""`max_length` and `max_completion_length`, from the longest rows and from what the models can read."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from gold.data.example import Example
from gold.data.scan import stable_text
from gold.data.tokenize import ExampleTokenizer
from gold.models.profile import trained_length
from gold.options.fields import is_unset
from gold.rollout.teacher_answers import LEAST_ANSWER_ROOM, answer_room
from gold.training.defaults.choices import Choices

MOST_TOKENS = 32_768
"""The highest `max_length` that gold chooses by itself for training."""
# Also the size of a document's windows, where no other row is longer.
_LEAST_TOKENS = 1024
# Room for an answer whose length nobody knows yet.
_OPEN_ANSWER, _OPEN_REASONING = 1024, 4096
# Rows are picked for measuring by a guess from their bytes, and another may have more tokens.
_MARGIN = 1.25


class Longest(NamedTuple):
    """In the tokens of whichever model needs most."""

    prompt: int = 0
    answer: int = 0
    row: int = 0

    @classmethod
    def of(cls, rows: Sequence[Any], tokenizer: ExampleTokenizer) -> "Longest":
        prompt = answer = whole = 0
        for row in rows:
            (tokenized,) = tokenizer.tokenize_rows([row])
            for side in (side for pair in tokenized.pairs if pair for side in (pair.student, pair.teacher)):
                prompt = max(prompt, len(side.prompt))
                answer = max(answer, sum(len(turn.completion) for turn in side.turns))
                whole = max(whole, len(side.ids))
        return cls(prompt, answer, whole)


def readable_length(models: Sequence[Any], hard_limits: Sequence[int | None]) -> int:
    """The most tokens that every model of a run can read, up to `MOST_TOKENS`."""
    trained = (trained_length(model) for model in models if model is not None)
    return min(filter(None, [*trained, MOST_TOKENS, *hard_limits]))


def completion_room(longest: Longest, ceiling: int, is_open: bool, reasons: bool, keeps_prompts: bool) -> int:
    """The tokens to allow a sampled answer. If it `is_open`, the data's are no guide to its length.

    In a run that `keeps_prompts`, a long one shortens only its own answer.
    """
    wanted = answer_room(longest.answer)
    if is_open:
        wanted = max(wanted, _OPEN_REASONING if reasons else _OPEN_ANSWER)
    if keeps_prompts:
        least = ceiling // 2
    else:
        # Prompts come first, but one that cannot fit anyway must not leave all rows without room.
        left = ceiling - longest.prompt
        least = min(left, ceiling // 4) if left >= LEAST_ANSWER_ROOM else ceiling // 4
    return min(wanted, max(ceiling - math.ceil(longest.prompt * _MARGIN), least, 1))


def row_room(longest: Longest, completion: int, ceiling: int) -> int:
    """The `max_length` that cuts no row, and no prompt for the sake of `completion` tokens."""
    needed = max(longest.row * _MARGIN, longest.prompt * _MARGIN + completion, _LEAST_TOKENS)
    return min(64 * math.ceil(needed / 64), ceiling)


def choose_lengths(
    choices: Choices, longest: Longest, readable: int, is_open: bool, reasons: bool, keeps_prompts: bool
) -> None:
    args = choices.args
    ceiling = readable if is_unset(args, "max_length") else min(args.max_length or readable, readable)
    room = completion_room(longest, ceiling, is_open, reasons, keeps_prompts)
    reason = "room for answers of unknown length" if is_open else "room for twice the longest answer"
    if room < completion_room(longest, 2 * MOST_TOKENS, is_open, reasons, True):
        reason = f"the room that the prompts leave in {ceiling:,} tokens"
    choices.choose("lengths", reason, max_completion_length=room)

    length = row_room(longest, args.max_completion_length, ceiling)
    reason = (
        f"the longest row has {longest.row:,} tokens" if longest.row else "the size of a document's windows"
    )
    if longest.row > length:
        limit = "gold chooses by itself" if length == MOST_TOKENS else "every model can read"
        reason += f", which is more than {limit}, so it is not taught whole"
    choices.choose("lengths", reason, max_length=length)
    choices.fill(truncation_mode="split")


def has_longer_prompt(tokenizer: ExampleTokenizer, limit: int, example: Example) -> bool:
    """Whether `example` fills `limit` tokens before the first answer that is taught."""
    # Tokenizing is slow, and a token is at least a byte. The other half is for the template's own text.
    if len(stable_text([example.prompt, example.template_options]).encode(errors="replace")) < limit // 2:
        return False
    readers = compress(tokenizer.pairs, tokenizer.router.shares(example))
    return any(pair.first_prompt_length(example) >= limit for pair in readers)
