"""Greedy answers to held-out rows, for scoring."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import GenerationConfig

from gold.data.collator import GOLDCollator
from gold.data.pixels import prompts_of
from gold.models.generation import sample
from gold.rollout.tool_loop import ToolLoop

T = TypeVar("T")
Row = Mapping[str, Any]
Scorer = Callable[[list[str], list[Row]], Mapping[str, float]]
"""From the student's completions and their rows to metrics."""


def as_greedy(sampling: GenerationConfig) -> GenerationConfig:
    greedy = copy.deepcopy(sampling)
    greedy.do_sample, greedy.temperature, greedy.top_p, greedy.top_k = False, None, None, None
    return greedy


def answer(
    model: Any,
    rows: Sequence[Row],
    collator: GOLDCollator,
    sampling: GenerationConfig,
    batch_size: int,
    tool_loop: ToolLoop | None = None,
) -> list[str]:
    """The model's likeliest answer to each row, with the limits of `sampling`. With tools, its last turn."""
    greedy, vocabulary, answers = as_greedy(sampling), collator.aligner.student, []
    for start in range(0, len(rows), batch_size):
        if tool_loop is not None:
            asked = list(map(collator._read, rows[start : start + batch_size]))
            episodes, _ = tool_loop.run(asked, collator, "student", partial(sample, model), greedy)
            answers += [episode.completion or "" for episode in episodes]
            continue
        batch = collator(rows[start : start + batch_size])
        samples = sample(model, prompts_of(batch, "", vocabulary), greedy).ids
        for ids, conversational in zip(samples, batch["conversational"].tolist(), strict=True):
            answers.append(
                vocabulary.text([id for id in ids if id not in (greedy.eos_token_id or ())], conversational)
            )
    return answers


def in_shares(work: Callable[[list[Any]], list[T]], items: Sequence[Any]) -> list[T]:
    """Equal shares, since every process must join each call to a sharded model. All get the whole result."""
    state = PartialState()
    size = -(-len(items) // state.num_processes)
    share = [items[(size * state.process_index + index) % len(items)] for index in range(size)]
    return gather_object(work(share))[: len(items)]


def score_answers(
    scorer: Scorer, answer_rows: Callable[[list[Row]], list[str]], rows: list[Row]
) -> dict[str, float]:
    scores = scorer(in_shares(answer_rows, rows), rows)
    if not isinstance(scores, Mapping):
        raise TypeError(f"score_completions must return a dict of numbers, got {scores!r:.80}")
    return {name: float(value) for name, value in scores.items()}
