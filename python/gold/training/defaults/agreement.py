"""Finds out whether the teacher answers as the data does. Only then may its answers join the data's own."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

import torch
from transformers import TrainingArguments

from gold.data.example import Example, read_parts
from gold.data.rows import read_row
from gold.data.tokenize import ExampleTokenizer, TokenizedExample
from gold.data.variation import can_vary
from gold.generation.base import as_greedy, sampling_config
from gold.models.collectives import as_on_main_process
from gold.models.cpu_matmul import torch_optimizations
from gold.models.precision.dtypes import compute_dtype
from gold.rollout.rollout import Writer, draw_teacher
from gold.training.defaults.recipe import MOST_ROWS_TO_VARY
from gold.training.distiller import Pairing
from gold.training.splitting import splitting_by_itself

_MOST_PROMPTS, _ROWS_AT_A_TIME = 1024, 16
# No teacher writes a longer answer word for word, and it would take long to see that.
_LONGEST_ANSWER = 1000
_LEAST_SHARE = 0.5


class Agreement(NamedTuple):
    """Of a teacher that gives most of the data's answers itself."""

    rows: int
    """How many answers it gave."""
    exchanges: frozenset[tuple[str, str | None]]
    """Those answers, each after its question."""


def variable_examples(
    rows: Any, usable: Sequence[int], tokenizer: ExampleTokenizer, most: int = _MOST_PROMPTS
) -> Iterator[Example]:
    """Yields the examples of those of the `usable` rows that can be varied, or of a sample of `most` rows."""
    # At even distances, rows that come round in a cycle could all be alike.
    for number in usable if len(usable) <= most else sorted(Random(0).sample(list(usable), most)):
        # A user's collator may read rows that gold cannot.
        with suppress(ValueError):
            example = replace(read_row(rows[number], tokenizer.options), number=number)
            if can_vary(example, tokenizer.options.prompt_rules, tokenizer.router):
                yield example


def answered_examples(rows: Any, usable: Sequence[int], tokenizer: ExampleTokenizer) -> list[Example]:
    """Returns the variable examples whose answers are compared with the teacher's."""
    examples = variable_examples(rows, usable, tokenizer, MOST_ROWS_TO_VARY)
    answered = [example for example in examples if example.completion is not None]
    if len(answered) <= _MOST_PROMPTS:
        return answered
    # In a log of few prompts, a sample of the rows would miss the rare ones.
    distinct = list(
        {repr((each.prompt, each.completion, each.teacher_id)): each for each in answered}.values()
    )
    return distinct[:: math.ceil(len(distinct) / _MOST_PROMPTS)]


def find_agreement(
    examples: Sequence[Example],
    tokenizer: ExampleTokenizer,
    pairings: Sequence[Pairing],
    args: TrainingArguments,
) -> Agreement | None:
    """Has the teachers answer the questions of `examples`. Returns None if too many answers differ.

    All processes call this together.
    """
    agreed: list[tuple[str, str | None]] = []
    for first in range(0, len(examples), _ROWS_AT_A_TIME):
        batch = examples[first : first + _ROWS_AT_A_TIME]
        rows = [
            tokenizer.tokenize_unopened(each)
            for each in batch
            if len(each.completion or "") <= _LONGEST_ANSWER
        ]
        same = []
        for teacher, pairing in enumerate(pairings):
            own = [row for row in rows if draw_teacher(row) == teacher]
            if own:
                same += _answered_alike(own, tokenizer, teacher, pairing, args)
        # Rounding may differ between devices, and all processes must go the same way.
        agreed += as_on_main_process(same)
        # Most teachers never agree, which the first rows already show.
        if len(agreed) < _LEAST_SHARE / 2 * (first + len(batch)):
            return None
    return (
        Agreement(len(agreed), frozenset(agreed)) if len(agreed) >= _LEAST_SHARE * len(examples) > 0 else None
    )


@contextmanager
def as_in_training(args: TrainingArguments) -> Iterator[None]:
    """The precision and the kernels of a run whose trainer does not exist yet."""
    dtype = compute_dtype(args)
    with torch.autocast(args.device.type, dtype, enabled=dtype is not None), torch_optimizations(args):
        yield


def _answered_alike(
    rows: list[TokenizedExample],
    tokenizer: ExampleTokenizer,
    teacher: int,
    pairing: Pairing,
    args: TrainingArguments,
) -> list[tuple[str, str | None]]:
    """Returns the question and the answer of each of `rows` to which that teacher gives the same answer."""
    pairs = filter(None, (row.pairs[teacher] for row in rows))
    room = max(len(pair.teacher.last_turn.completion) for pair in pairs) + 1
    config = as_greedy(sampling_config(pairing.criterion.aligner.teacher, room))
    assert pairing.teacher.generator is not None
    writer = Writer(tokenizer, teacher, splitting_by_itself(pairing.teacher.generator, args), config)
    with as_in_training(args):
        written = writer.submit(rows)()
    return [
        (row.example.question, row.example.completion)
        for row, own in zip(rows, written, strict=True)
        if not own.is_cut_off and _answer(own) == _answer(row.example)
    ]


def _answer(example: Example) -> tuple[object, ...]:
    parts = read_parts(example.last_turn or {"content": example.completion})
    return parts.answer.strip(), parts.reasoning or None, [call["function"] for call in parts.calls]
