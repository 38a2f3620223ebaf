"""Rewards the answers that a teacher writes, so that a store keeps only the good ones."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import pyarrow
import pyarrow.compute

from gold.data.encoder import Encoder
from gold.data.example import Example, Sample, read_parts
from gold.data.rows import read_row
from gold.data.samples import gives_reasoning_apart, with_sample, with_turn
from gold.data.stored import REWARD_COLUMN, SAMPLE_COLUMN
from gold.generate.tasks import Row
from gold.options.data import ColumnOptions
from gold.rollout.rewards import Rewards
from gold.tokens.turn import FIELDS


def with_rewards(
    rewards: Rewards,
    asked: Sequence[Example],
    rows: Sequence[Row],
    encoder: Encoder | None,
    place: Callable[[int], str],
) -> list[Row]:
    """The data's own completions get no reward, and stay."""
    written = [index for index, example in enumerate(asked) if example.completion is None]
    examples = [_answered(asked[index], rows[index], encoder) for index in written]
    totals = rewards(examples, lambda at: place(written[at])).totals
    found = {
        index: float(total) for index, total in zip(written, totals, strict=True) if not math.isnan(total)
    }
    return [row | {REWARD_COLUMN: found.get(index)} for index, row in enumerate(rows)]


def _answered(asked: Example, row: Row, encoder: Encoder | None) -> Example:
    """`asked` with the answer in `row` as its sample, which a reward reads as it would in training."""
    # A row that was written with no rewards has only the text that is taught.
    written, stored = json.loads(row.get(SAMPLE_COLUMN) or "{}"), read_row(row, ColumnOptions())
    if encoder and "ids" in written:
        return with_sample(encoder, asked, encoder.encode(asked).prompt, written["ids"])
    turn = (
        written.get("turn") or stored.last_turn or {"role": "assistant", "content": stored.completion or ""}
    )
    parts = read_parts(turn)
    if encoder is None:
        # The reasoning is apart if the chat server sent it in a field of its own.
        is_apart = parts.calls or any(map(turn.get, FIELDS))
        text = parts.answer if is_apart else turn["content"]
        return replace(asked, last_turn=turn if is_apart else None, sample=Sample([], text))
    answered = with_turn(stored, parts, stored.is_cut_off) if stored.conversational else stored
    *_, last = encoder.encode(answered).turns.values()
    sampled = with_sample(encoder, asked, encoder.encode(asked).prompt, last.completion)
    if parts.tags and not (parts.calls or gives_reasoning_apart(encoder)):
        # The template may space the tags otherwise than the teacher did.
        return replace(asked, sample=Sample(last.completion, turn["content"]))
    return sampled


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
