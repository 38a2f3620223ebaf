"""Greedy answers to held-out rows, for scoring."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
