"""Rewards the answers that a teacher writes, so that a store keeps only the good ones."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute

from gold.data.episode import Episode, Sample
from gold.data.parts import read_parts
from gold.data.rows import read_row
from gold.data.stored import REWARD_COLUMN
from gold.generate.tasks import Row
from gold.models.identity import digest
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
    episodes = [_with_answer(asked[index], rows[index], tokenizer) for index in written]
    totals = rewards(episodes, lambda at: place(written[at])).totals
    found = {
        index: float(total) for index, total in zip(written, totals, strict=True) if not math.isnan(total)
    }
    return [row | {REWARD_COLUMN: found.get(index)} for index, row in enumerate(rows)]


def _with_answer(asked: Episode, row: Row, tokenizer: Any) -> Episode:
    """`asked` with the answer in `row`, which a reward function then reads as it reads a student's sample."""
    episode = read_row(row, ColumnOptions())
    answer = whole = episode.completion or ""
    last_turn = None
    if episode.conversational:
        last_turn = episode.last_turn or {"role": "assistant", "content": answer}
        parts = read_parts(last_turn)
        answer, whole = parts.answer, parts.text(ReasoningForm())
    ids = tokenizer(whole, add_special_tokens=False)["input_ids"] if tokenizer else []
    return replace(asked, last_turn=last_turn, sample=Sample(ids, answer))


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


def source_checksum(names: Sequence[str]) -> str:
    """A checksum of loaded reward functions' files, and of the modules imported from beside them."""
    paths = []
    for name in names:
        source = name.rpartition(":")[0]
        file = source if source.endswith(".py") else getattr(sys.modules.get(source), "__file__", None)
        if file:
            paths.append(Path(file).expanduser().resolve())
    folders = {path.parent for path in paths}
    beside = set()
    for module_name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute would import it.
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or module_name.partition(".")[0] == "gold":
            continue
        path = Path(os.path.realpath(file))
        if not folders.isdisjoint(path.parents) and "site-packages" not in path.parts and path.is_file():
            beside.add(path)
    return digest(path.read_bytes() for path in [*paths, *sorted(beside - set(paths))])
