"""A batch on its way through a step: examples with their ids, which are padded only to be aligned."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gold.data.collator import FLAGS, Padding, example_fields
from gold.data.example import EncodedTurn, Example
from gold.data.tensors import (
    ADVANTAGE,
    IGNORE_INDEX,
    SAMPLER_SCORES,
    SHARE,
    RowImages,
    Tensors,
    teacher_prefix,
)
from gold.data.tokenize import ExampleTokenizer, Tokenized, TokenizedExample, TokenizedPair
from gold.loss.plan import Plan
from gold.loss.projections import Distributions

_NO_IDS = Tokenized([], [])


class StepBatch(Mapping[str, Any]):
    """The rows of one forward pass. To transformers, and to users, it reads as a mapping of tensors."""

    plans: Sequence[Plan] | None = None
    """For each teacher, the groups of tokens that the loss compares. None until the batch is aligned."""
    pending_scores: Sequence[AbstractContextManager[Distributions] | None] | None = None
    """For each teacher, its scores, which may be on their way still. None until the teachers are asked."""

    def __init__(
        self, rows: Sequence[TokenizedExample], paddings: Sequence[Padding], extra: Tensors | None = None
    ) -> None:
        """`paddings` has one for each teacher. `extra` holds the fields that a user's collator has added."""
        self._rows, self._paddings, self._extra = rows, paddings, extra or {}

    @classmethod
    def of_rows(cls, tokenizer: ExampleTokenizer, rows: Sequence[Mapping[str, Any]]) -> "StepBatch":
        """Reads and tokenizes rows of the data."""
        return cls(tokenizer.tokenize_rows(rows), list(map(Padding, tokenizer.pairs)))

    @property
    def rows(self) -> Sequence[TokenizedExample]:
        return self._rows

    @property
    def examples(self) -> Sequence[Example]:
        return [row.example for row in self._rows]

    def with_examples(self, examples: Sequence[Example], tokenizer: ExampleTokenizer) -> "StepBatch":
        """Returns the batch of `examples`, which are its own with what a step has added to them.

        Only new samples are tokenized. If nothing has changed it is this batch, with any work done ahead.
        """
        if all(new is old for new, old in zip(examples, self.examples, strict=True)):
            return self
        rows = [
            row._replace(example=example)
            if example.sample is row.example.sample
            else tokenizer.tokenize_sample(row, example)
            for row, example in zip(self.rows, examples, strict=True)
        ]
        return StepBatch(rows, self._paddings, self._extra)

    def with_prompts(self, examples: Sequence[Example], tokenizer: ExampleTokenizer) -> "StepBatch":
        """Returns the batch of `examples`, which are its own but for those that got another prompt."""
        if all(new is old for new, old in zip(examples, self.examples, strict=True)):
            return self
        rows = [
            row if example is row.example else tokenizer.tokenize(example)
            for row, example in zip(self.rows, examples, strict=True)
        ]
        return StepBatch(rows, self._paddings, self._extra)

    def part(self, rows: slice) -> "StepBatch":
        return StepBatch(self.rows[rows], self._paddings, slice_rows(self._extra, rows, len(self.rows)))

    def split(self, size: int) -> list["StepBatch"]:
        return [self.part(slice(start, start + size)) for start in range(0, len(self.rows), size)]

    @cached_property
    def views(self) -> Sequence[Tensors]:
        """For each teacher, the padded batch as if it were the only one. Others' rows have no labels."""
        examples, students = self.examples, [row.student for row in self.rows]
        shared = example_fields(examples)
        if all(example.number is not None for example in examples):
            shared["row_number"] = torch.tensor([example.number for example in examples])
        views = []
        for index, padding in enumerate(self._paddings):
            pairs = [
                _with_student(row.pairs[index], own) for row, own in zip(self.rows, students, strict=True)
            ]
            view = padding.pad(pairs) | shared
            if len(self._paddings) > 1:
                view[SHARE] = torch.tensor([row.shares[index] for row in self.rows], dtype=torch.float64)
            views.append(view)
        return with_step_fields(views, examples)

    @cached_property
    def tensors(self) -> Tensors:
        """All of the views in one mapping, as a user's code gets them."""
        return {**self._extra, **join_views(self.views)}

    def __getitem__(self, key: str) -> Any:
        return self.tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def _with_student(pair: TokenizedPair | None, student: Tokenized) -> TokenizedPair:
    """Returns `pair` with the `student` ids that all of the row's teachers share.

    Each teacher may cut a row elsewhere, but the student runs only once. The pair keeps its labels if its own
    ids are the start of those.
    """
    if pair is None:
        return TokenizedPair(student.unsupervised(), _NO_IDS)
    if pair.student is student:
        return pair
    own, ids = pair.student.ids, student.ids
    if own != ids[: len(own)]:
        return pair._replace(student=student.unsupervised())
    turns = [*pair.student.turns, EncodedTurn(ids[len(own) :], [])]
    return pair._replace(student=Tokenized(student.prompt, turns))


def with_step_fields(views: Sequence[Tensors], examples: Sequence[Example]) -> list[Tensors]:
    """Adds what a step has put on the examples: advantages, and the generator's own log-probabilities.

    It also takes the labels from rows that are repeated only to fill an epoch's last batch.
    """
    added = {}
    if any(example.advantage is not None for example in examples):
        added[ADVANTAGE] = torch.tensor([example.advantage or 0.0 for example in examples])
    scores = [example.sample.log_probabilities if example.sample else None for example in examples]
    if any(scores):
        added[SAMPLER_SCORES] = _beside_labels(scores, _all_labels(views))
    finished = [{**added, **view} for view in views]
    filler = [row for row, example in enumerate(examples) if example.is_filler]
    if filler:
        for view in finished:
            for key in ("labels", "teacher_labels"):
                view[key] = view[key].index_fill(0, torch.tensor(filler), IGNORE_INDEX)
    return list(finished)


def _beside_labels(rows: Sequence[Sequence[float] | None], labels: Tensor) -> Tensor:
    """Returns each row's values at its supervised positions, and NaN elsewhere."""
    values = torch.full(labels.shape, torch.nan)
    for row, (scores, supervised) in enumerate(zip(rows, labels != IGNORE_INDEX, strict=True)):
        if scores:
            values[row, supervised] = torch.tensor(scores[: supervised.sum()])
    return values


def _all_labels(views: Sequence[Tensors]) -> Tensor:
    return torch.stack([view["labels"] for view in views]).amax(dim=0)


def join_views(views: Sequence[Tensors]) -> Tensors:
    """Returns one mapping with the student's keys. Of several teachers, each one's own keys get a prefix."""
    if len(views) == 1:
        return views[0]
    joined = {key: values for key, values in views[0].items() if not key.startswith("teacher_")}
    for key in ("labels", *FLAGS):
        joined[key] = torch.stack([view[key] for view in views]).amax(dim=0)
    for index, view in enumerate(views):
        for key, values in view.items():
            if key.startswith("teacher_") or key in ("labels", *FLAGS):
                joined[teacher_prefix(index) + key] = values
    return joined


def split_views(tensors: Tensors) -> list[Tensors]:
    """The reverse of `join_views`. Labels that a user's code has taken away are gone for every teacher."""
    views: list[Tensors] = []
    while teacher_prefix(len(views)) + SHARE in tensors:
        prefix = teacher_prefix(len(views))
        own = {key.removeprefix(prefix): values for key, values in tensors.items() if key.startswith(prefix)}
        own["labels"] = own["labels"].where(tensors["labels"] != IGNORE_INDEX, IGNORE_INDEX)
        views.append({**tensors, **own})
    return views or [tensors]


def slice_rows(tensors: Tensors, rows: slice, count: int) -> dict[str, Any]:
    """Returns those `rows` of each field that has all `count` rows, and the other fields whole."""
    sliced = {}
    for key, values in tensors.items():
        if isinstance(values, RowImages):
            values = RowImages(values.rows[rows])
        elif isinstance(values, Tensor) and values.shape[:1] == (count,):
            values = values[rows]
        sliced[key] = values
    return sliced
