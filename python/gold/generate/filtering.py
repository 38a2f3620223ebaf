"""Rewards the answers that a teacher writes, so that a store keeps only the good ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow
import pyarrow.compute

from gold.data.episode import Episode, Sample
from gold.data.parts import read_parts
from gold.data.rows import read_row
from gold.data.stored import REWARD_COLUMN
from gold.generate.authors import Row
from gold.options.data import ColumnOptions
from gold.rollout.rewards import Rewards
from gold.tokens.reasoning import ReasoningForm


def with_rewards(
    rewards: Rewards,
    asked: Sequence[Episode],
    rows: Sequence[Row],
    tokenizer: Any,
    place: Callable[[int], str],
) -> list[Row]:
    """The data's own completions get no reward, and stay."""
    written = [index for index, episode in enumerate(asked) if episode.completion is None]
    episodes = [replace(asked[index], sample=_sample(rows[index], tokenizer)) for index in written]
    totals = rewards(episodes, lambda at: place(written[at])).totals
    found = {
        index: float(total) for index, total in zip(written, totals, strict=True) if not math.isnan(total)
    }
    return [row | {REWARD_COLUMN: found.get(index)} for index, row in enumerate(rows)]


def _sample(row: Row, tokenizer: Any) -> Sample:
    episode = read_row(row, ColumnOptions())
    text = (
        read_parts(episode.last_turn).text(ReasoningForm()) if episode.last_turn else episode.completion or ""
    )
    return Sample(tokenizer(text, add_special_tokens=False)["input_ids"] if tokenizer else [], text)


def kept_rows(rows: pyarrow.Table, least: float | None) -> pyarrow.Table:
    rewards = rows[REWARD_COLUMN]
    passes = (
        pyarrow.compute.greater(rewards, 0)
        if least is None
        else pyarrow.compute.greater_equal(rewards, least)
    )
    return rows.filter(passes.fill_null(True))
