"""Rewards the answers that a teacher writes, so that a store keeps only the good ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import pyarrow
import pyarrow.compute
from transformers import PreTrainedTokenizerBase

from gold.data.encoder import Encoder
from gold.data.example import Example, Sample, read_parts
from gold.data.rows import read_row
from gold.data.samples import gives_reasoning_apart
from gold.data.stored import REWARD_COLUMN
from gold.generate.tasks import Row
from gold.options.data import ColumnOptions
from gold.rollout.rewards import Rewards
from gold.tokens.turn import ReasoningForm
from gold.tokens.vocabulary import Vocabulary


def with_rewards(
    rewards: Rewards,
    asked: Sequence[Example],
    rows: Sequence[Row],
    tokenizer: PreTrainedTokenizerBase | None,
    place: Callable[[int], str],
) -> list[Row]:
    """The data's own completions get no reward, and stay."""
    written = [index for index, example in enumerate(asked) if example.completion is None]
    examples = [_answered(asked[index], rows[index], tokenizer) for index in written]
    totals = rewards(examples, lambda at: place(written[at])).totals
    found = {
        index: float(total) for index, total in zip(written, totals, strict=True) if not math.isnan(total)
    }
    return [row | {REWARD_COLUMN: found.get(index)} for index, row in enumerate(rows)]


def _answered(asked: Example, row: Row, tokenizer: PreTrainedTokenizerBase | None) -> Example:
    """`asked` with the answer in `row` as its sample, which a reward reads as it would in training."""
    stored = read_row(row, ColumnOptions())
    text = read_parts(stored.last_turn).text(ReasoningForm()) if stored.last_turn else stored.completion or ""
    ids = tokenizer(text, add_special_tokens=False)["input_ids"] if tokenizer else []
    # With no tokenizer, the reasoning is apart if the chat server sent it in a field of its own.
    is_apart = _gives_reasoning_apart(tokenizer) if tokenizer else stored.last_turn is not None
    if not (stored.conversational and is_apart):
        return replace(asked, sample=Sample(ids, text))
    turn = stored.last_turn or {"role": "assistant", "content": text}
    return replace(asked, last_turn=turn, sample=Sample(ids, read_parts(turn).answer))


@lru_cache(maxsize=1)
def _gives_reasoning_apart(tokenizer: PreTrainedTokenizerBase | None) -> bool:
    return gives_reasoning_apart(Encoder(Vocabulary("teacher", tokenizer, (), None, True)))


def split_by_reward(rows: pyarrow.Table, least: float | None) -> tuple[pyarrow.Table, pyarrow.Table]:
    """The rows that are kept, and those whose reward is too low."""
    rewards = rows[REWARD_COLUMN]
    passes = (
        pyarrow.compute.greater(rewards, 0)
        if least is None
        else pyarrow.compute.greater_equal(rewards, least)
    )
    passes = passes.fill_null(True)
    return rows.filter(passes), rows.filter(pyarrow.compute.invert(passes))
