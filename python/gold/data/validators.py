"""Checks one row at a time, for a scan and for the late rows of a stream."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from gold.data.example import Example
from gold.data.images import (
    open_image,
    without_images,
)
from gold.data.layout import other_columns, split_marks
from gold.data.messages import RefusedRowError, RejectedAnswerError
from gold.data.routing import Router
from gold.data.rows import read_row
from gold.data.stored import EARLIER_TURN_COLUMN
from gold.data.template import Template
from gold.options.data import ColumnOptions, DataOptions

NOTHING_TO_SAMPLE = (
    "has no completion, and with lmbda=0 and seq_kd=False no model may write one. "
    "Add completions or name their column with dataset_completion_field, raise lmbda or leave seq_kd unset"
)
_SHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"}
_REMEMBERED_SHAPES = 4096


class RowValidator:
    """Reads a row as training will, short of tokenizing it."""

    def __init__(
        self,
        options: DataOptions,
        can_sample: bool,
        tokenizers: Sequence[Any],
        check: Callable[[Example], object] | None = None,
        router: Router | None = None,
        with_tools: Callable[[Example], Example] | None = None,
    ) -> None:
        """`check` raises for an example that the teacher cannot score.

        In a run, `tokenizers` are the student's and then those of the `router`'s teachers.
        """
        self._check, self.router, self._with_tools = check, router or Router(), with_tools
        self.can_sample, self._needs_conversations = can_sample, options.assistant_only_loss
        self._skips_earlier_turns = options.completion_only_loss
        self.columns = ColumnOptions.columns_of(options)
        self._templates = list(map(Template, tokenizers))
        self.special_tokens = tuple(
            token.content
            for each in tokenizers
            for token in each.added_tokens_decoder.values()
            if token.special
        )
        self.refusal_of_images = ""
        self.reads_other_columns = False
        """Whether rewards or environments get the columns that give no text."""
        self.has_rewritten_turns = False
        """Whether a row so far had turns that the first tokenizer's template has no place for."""
        self._accepted: set[object] = set()

    def __call__(self, row: Mapping[str, Any]) -> Example:
        example = read_row(row, self.columns)
        if self._skips_earlier_turns and example.stored and example.row.get(EARLIER_TURN_COLUMN):
            raise RejectedAnswerError(
                "it is an earlier turn of a conversation, and completion_only_loss is set"
            )
        if self.columns.prompt_rules.is_strict and not example.stored:
            errors = _SHEET_ERRORS.intersection([example.question, example.completion])
            if errors:
                raise ValueError(f"its prompt or answer is a spreadsheet's error, {min(errors)}")
        if example.images and self.refusal_of_images:
            raise RefusedRowError(self.refusal_of_images)
        for image in example.images:
            open_image(image, self.columns, refresh=True)
        if self._with_tools is not None:
            example = self._with_tools(example)
        if self._check is not None:
            self._check(example)
        readers = [True, *self.router.shares(example)]
        if example.completion is None and not (self.can_sample or example.has_earlier_answers):
            raise RefusedRowError(f"the row {NOTHING_TO_SAMPLE}")
        if isinstance(example.prompt, str):
            if self._needs_conversations:
                raise RefusedRowError(
                    "assistant_only_loss=True needs conversations, and this row is plain text"
                )
            return example
        # A template objects to the order of roles or to an empty field, so one row of a shape stands for all.
        turns: list[Any] = [*without_images(example).prompt, *filter(None, [example.last_turn])]
        shape = (
            tuple((turn["role"], not turn["content"].strip(), *turn) for turn in turns),
            tuple(len(turn.get("tool_calls", ())) for turn in turns),
            tuple((name, type(value)) for name, value in example.template_options.items()),
            tuple(map(bool, readers)),
        )
        if shape not in self._accepted:
            is_prompt = example.last_turn is None
            for template in compress(self._templates, readers):
                template.write(turns, example.template_options, is_prompt)
                if any("tool_calls" in turn for turn in turns):
                    template.check_writes_calls(turns, example.template_options, is_prompt)
            if self._templates and self._templates[0].rewrites(turns, example.template_options):
                self.has_rewritten_turns = True
            if len(self._accepted) < _REMEMBERED_SHAPES:
                self._accepted.add(shape)
        return example


@dataclass(frozen=True)
class StreamValidator:
    """Also refuses a late row of a training stream for what a scan refuses only once it has all the rows."""

    validate: RowValidator
    blind_teachers: Collection[str | None]
    """The ids of those that read no images."""
    refuses_other_splits: bool

    def __call__(self, row: Mapping[str, Any]) -> None:
        example, router = self.validate(row), self.validate.router
        teachers = compress(router.ids, router.shares(example))
        is_uncaptioned = example.images and not example.privileged_context
        if is_uncaptioned and any(id in self.blind_teachers for id in teachers):
            raise RefusedRowError("it has an image and no caption, but its teacher reads only text")
        marks = split_marks(other_columns(example))
        if self.refuses_other_splits and marks != {"train"}:
            raise RefusedRowError(
                f"its column 'split' marks it as {sorted(marks)}. Give each split a file, such as train.csv "
                "and test.csv, or remove the column"
            )
