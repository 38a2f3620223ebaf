"""Greedy answers to held-out rows, for scoring."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import GenerationConfig

from gold.data.batch import IGNORE_INDEX, unpad
from gold.data.collator import GOLDCollator
from gold.models.generation import generate

Row = Mapping[str, Any]
Scorer = Callable[[list[str], list[Row]], Mapping[str, float]]
"""From the student's completions and their rows to metrics."""


def answer(
    model: Any, rows: Sequence[Row], collator: GOLDCollator, sampling: GenerationConfig, batch_size: int
) -> list[str]:
    """The model's likeliest continuation of each row's prompt, with the limits of `sampling`."""
    greedy = copy.deepcopy(sampling)
    greedy.do_sample, greedy.temperature, greedy.top_p, greedy.top_k = False, None, None, None
    vocabulary, answers = collator.aligner.student, []
    for start in range(0, len(rows), batch_size):
        batch = collator(rows[start : start + batch_size])
        labels = generate(model, batch, greedy)[2]
        for ids, conversational in zip(
            unpad(labels, labels != IGNORE_INDEX), batch["conversational"].tolist(), strict=True
        ):
            answers.append(
                vocabulary.text([id for id in ids if id not in (greedy.eos_token_id or ())], conversational)
            )
    return answers


def score_answers(
    scorer: Scorer, answer_rows: Callable[[list[Row]], list[str]], rows: list[Row]
) -> dict[str, float]:
    # Equal shares, since every process must join each call to a sharded model.
    state = PartialState()
    size = -(-len(rows) // state.num_processes)
    share = [rows[(size * state.process_index + index) % len(rows)] for index in range(size)]
    scores = scorer(gather_object(answer_rows(share))[: len(rows)], rows)
    if not isinstance(scores, Mapping):
        raise TypeError(f"score_completions must return a dict of numbers, got {scores!r:.80}")
    return {name: float(value) for name, value in scores.items()}
