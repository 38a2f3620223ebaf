"""Greedy answers to held-out rows, for scoring."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import GenerationConfig

from gold.rollout.writer import Writer

T = TypeVar("T")
Row = Mapping[str, Any]
Scorer = Callable[[list[str], list[Row]], Mapping[str, float]]
"""From the student's completions and their rows to metrics."""


def as_greedy(sampling: GenerationConfig) -> GenerationConfig:
    greedy = copy.deepcopy(sampling)
    greedy.do_sample, greedy.temperature, greedy.top_p, greedy.top_k = False, None, None, None
    return greedy


def answer(writer: Writer, rows: Sequence[Row], batch_size: int) -> list[str]:
    """Each row's last turn, as the model wrote it."""
    vocabulary, answers = writer.encoder.vocabulary, []
    for start in range(0, len(rows), batch_size):
        for episode in writer.answer(rows[start : start + batch_size]):
            assert episode.sample is not None
            body, _ = vocabulary.split_at_stop(episode.sample.last_turn)
            answers.append(vocabulary.text(body, episode.conversational))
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
