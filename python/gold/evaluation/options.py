"""The flags that `gold eval` and `gold train` share for judging."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from gold.data.example import Example, read_parts
from gold.data.messages import (
    Label,
    by_plain_name,
    is_dialogue,
    read_answer,
    read_messages,
    refuse_printed_array,
)
from gold.data.rows import read_row
from gold.data.shapes import unwrapped
from gold.data.stored import with_source_answer
from gold.evaluation import scorers
from gold.evaluation.scorers import BUILT_IN, LABEL_IN_TEXT, OF_ALL_ROWS, Scorer, Scores
from gold.options.data import ColumnOptions
from gold.options.fields import NonNegativeInt, check_bounds, option
from gold.rollout.answers import Row
from gold.rollout.functions import Function, code_fingerprint, name_of, unused_name

DESCRIPTIVE = (
    *("stop_rate", "answer_length", "repetition", "truncation_rate"),
    *("loss", "cross_entropy", "top1_agreement"),
)
"""The table's rows that say what a model is like, and not how good it is."""
BITS, JUDGE, REWARD, ACCEPTANCE = "bits_per_byte", "judge", "reward", "acceptance_rate"
_OWN_NAMES = (
    *DESCRIPTIVE,
    BITS,
    JUDGE,
    ACCEPTANCE,
    "name",
    "rows",
    "gap_closed",
    "clear_gaps",
    "intervals",
    "costs",
    "format_version",
    "models",
    "differences",
    "groups",
)
_ROWS_THAT_SHOW_LABELS = 256
# The first of these that a run has says most about it.
_MOST_TELLING = (REWARD, LABEL_IN_TEXT, "accuracy", "json_fields", "token_f1", BITS)


@dataclass
class JudgingOptions:
    scorers: list[str] | None = option(
        None,
        f"Any of {', '.join([*BUILT_IN, *OF_ALL_ROWS])} and file.py:function. The verdict is on the first.",
    )
    answer_column: str | None = option(None, "The right answers. Unset: the completions, or the teacher's.")
    answer_pattern: str | None = option(
        None, "exact_match compares the last match of this regular expression."
    )
    max_answers: NonNegativeInt | None = option(
        None, "How many held-out rows to answer. Unset: all, but 128 in training."
    )
    judge: str | None = option(
        None, "A chat model, or its server's address, that says which answer is better."
    )
    group_by: str | None = option(None, "A column by whose values the scores are broken down.")

    def __post_init__(self) -> None:
        # Python's callers may give one scorer, functions, and a path.
        given: Any = (
            [self.scorers] if isinstance(self.scorers, str) or callable(self.scorers) else self.scorers
        )
        if isinstance(given, Mapping):
            raise TypeError("scorers is a list of names and functions. A function's score goes by its name")
        self._asked: list[str | Function] = []
        for each in given or ():
            self._asked += [each] if callable(each) else each.split(",")
        self.scorers = given and [name_of(each) if callable(each) else each for each in given]
        self.judge = self.judge and str(self.judge)
        check_bounds(self)
        if self.answer_pattern is not None and self.answer_column is None:
            raise ValueError("--answer_pattern needs --answer_column")
        if self.max_answers == 0 and (self.scorers or self.answer_column or self.judge or self.group_by):
            raise ValueError("--max_answers 0 leaves no answer to score")
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise ValueError(f"--answer_pattern {self.answer_pattern!r} is malformed: {error}") from None

        self._chosen = self._load_scorers()
        self._of_data: tuple[str, ...] = ()

    def _load_scorers(self) -> list[Scorer]:
        asked = self._asked or scorers.USUAL
        chosen = [each for at, each in enumerate(asked) if each not in asked[:at]]
        if self.answer_column is None:
            return list(map(scorers.load_scorer, chosen))
        exact_match = partial(scorers.exact_match, self.answer_pattern)
        return [
            scorers.against_references("exact_match", exact_match, has_choices=True),
            *(
                scorers.load_scorer(each, has_choices=True)
                for each in chosen
                if self._asked or each != "exact"
            ),
        ]

    @property
    def asks_for_references(self) -> bool:
        """Whether a built-in scorer is named. A user's own may need no right answer."""
        return any(not callable(each) and ":" not in each for each in self._asked)

    @property
    def has_own_scorer(self) -> bool:
        """Whether a scorer is the user's function, which may read any column."""
        return any(callable(each) or ":" in each for each in self._asked)

    @property
    def own_columns(self) -> set[str]:
        """The plain names of the columns that these options name."""
        return {name.strip().lower() for name in (self.answer_column, self.group_by) if name}

    def describe(self) -> dict[str, object]:
        """All that decides the scores, for a run's record."""
        # A user's function is the last argument of the scorer that calls it.
        own = [scorer.args[-1] for scorer in self._chosen if isinstance(scorer, partial)]
        named = {name: getattr(self, name) for name in ("scorers", "answer_column", "answer_pattern")}
        return named | {"the code of scorers": code_fingerprint(own)}

    def suit_scorers_to(self, rows: Iterable[Row], columns: ColumnOptions) -> None:
        """Looks at the first `rows` of all the data. Two or three that are held out may show no labels."""
        references = []
        for row in islice(rows, _ROWS_THAT_SHOW_LABELS):
            with suppress(ValueError):
                references.append(self.reference(row, read_row(row, columns)))
        suited = scorers.suited_to(references)
        self._of_data = suited if "accuracy" in suited else ()

    def score(self, answers: list[str], rows: Sequence[Row], references: Sequence[str | None]) -> Scores:
        """Every scorer's scores. A name that an earlier scorer or gold itself uses gets a number."""
        known: list[Row] = [
            {**with_source_answer(row), "reference": text} for row, text in zip(rows, references, strict=True)
        ]
        scores: Scores = {}
        # A pattern says that the answers hold more than what is compared.
        suited = () if self.scorers or self.answer_pattern else scorers.suited_to(references) or self._of_data
        for scorer in [*self._chosen, *map(scorers.load_scorer, suited)]:
            for name, values in scorer(answers, known).items():
                scores[unused_name(name, [*_OWN_NAMES, *scores])] = values
        return scores

    def main_score(self, names: list[str]) -> str | None:
        """Returns which of the scores with those `names`, in their scorers' order, a verdict is to be on."""
        if not (self.scorers or self.answer_pattern):
            return next((name for name in _MOST_TELLING if name in names), None)
        # `answer_column` adds exact_match, which the user has not asked for.
        is_added = self.answer_column is not None and not self.answer_pattern
        asked = [name for name in names if not (is_added and name == "exact_match")]
        return next(iter(asked), None)

    def check_rows(self, rows: Sequence[Row], examples: Sequence[Example]) -> None:
        """Raises for an option that could not be used on `rows`, of which the `examples` are answered."""
        if (self.scorers or self.answer_column) and not examples:
            raise ValueError(
                f"{'scorers need' if self.scorers else 'answer_column needs'} answers, but the rows are "
                "documents, with no prompt to answer. To ask about their text, set --dataset_prompt_field"
            )
        if self.group_by is not None and not any(self._group_column in by_plain_name(row) for row in rows):
            columns = list(rows[0]) if rows else []
            raise ValueError(f"group_by: the held-out rows have no column {self.group_by!r}, only {columns}")
        if self.judge is not None and (not examples or any(example.images for example in examples)):
            raise ValueError("a judge needs rows with prompts, and reads no images")

    def check_references(self, rows: Sequence[Row], references: Sequence[str | None]) -> None:
        """Raises if a user's scorer would find another `reference` in a row than the data has there."""
        is_replaced = any(
            row.get("reference") not in (None, text) for row, text in zip(rows, references, strict=True)
        )
        if self.has_own_scorer and is_replaced and str(self.answer_column).lower() != "reference":
            raise ValueError(
                "the data has a column 'reference', which is also where a scorer gets the right answer. Set "
                "--answer_column reference if it holds that, or else rename it"
            )

    @property
    def _group_column(self) -> str:
        return str(self.group_by).strip().lower()

    def group_of(self, row: Row) -> str:
        value = by_plain_name(row).get(self._group_column)
        value = value.name if isinstance(value, Label) else value
        return ("" if value is None else str(value).strip()) or "(none)"

    def references(self, rows: Sequence[Row], examples: Sequence[Example]) -> list[str | None]:
        """Each row's right answer. A teacher's stored answers count only if the data has none."""
        found = list(map(self.reference, rows, examples))
        if self.answer_column is not None:
            return found
        own = [None if example.is_by_teacher else text for text, example in zip(found, examples, strict=True)]
        return own if any(text is not None for text in own) else found

    def reference(self, row: Row, example: Example) -> str | None:
        """The right answer, if the data has one."""
        if self.answer_column is None:
            answer = None if example.completion is None else final_answer(example)
            # A store's answer may have been cut off before it began.
            return None if example.is_cut_off and not (answer or "").strip() else answer
        value = by_plain_name(row).get(self.answer_column.strip().lower())
        if value is None or (isinstance(value, str) and not value.strip()):
            raise ValueError(
                f"there is no {self.answer_column!r}, or it is blank. The columns are {list(row)}"
            )
        return _as_reference(row.get(self.answer_column, value), self.answer_column)


def _as_reference(value: Any, column: str) -> str:
    """The answer in a cell, as it would be read for training, and without its reasoning."""
    if isinstance(value, str):
        refuse_printed_array(value, repr(column))
    # All of SQuAD's answers are right, and the scorers know its form.
    if not (isinstance(value, Mapping) and "answer_start" in value):
        value = unwrapped(value)
    text = read_messages(value, column)[-1]["content"] if is_dialogue(value) else read_answer(value, column)
    parts = read_parts({"content": text})
    return parts.answer if parts.reasoning else text


def final_answer(example: Example) -> str:
    """Without the reasoning. A tool call is a line of JSON."""
    if not example.conversational:
        return example.completion or ""
    parts = read_parts(example.last_turn or {"content": example.completion or ""})
    calls = ({key: call["function"][key] for key in ("name", "arguments")} for call in parts.calls)
    return "\n".join(filter(None, [parts.answer, *(read_answer(call, "a call") for call in calls)]))
