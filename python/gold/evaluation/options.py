"""The flags that `gold eval` and `gold train` share for judging."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gold.data.example import Example, read_parts
from gold.data.messages import by_plain_name, read_answer
from gold.evaluation import scorers
from gold.evaluation.scorers import BUILT_IN, Scorer, Scores
from gold.options.bounds import NonNegativeInt, check_bounds
from gold.options.fields import option
from gold.rollout.answers import Row
from gold.rollout.functions import code_fingerprint, unused_name

DESCRIPTIVE = (
    *("stop_rate", "answer_length", "repetition", "truncation_rate"),
    *("loss", "cross_entropy", "top1_agreement"),
)
"""The table's rows that say what a model is like, and not how good it is."""
_OWN_NAMES = (*DESCRIPTIVE, "bits_per_byte", "name", "rows", "gap_closed")


@dataclass
class JudgingOptions:
    scorers: list[str] | None = option(None, f"Any of {', '.join(BUILT_IN)} and file.py:function.")
    answer_column: str | None = option(None, "The right answers. Unset: the completions, or the teacher's.")
    answer_pattern: str | None = option(
        None, "exact_match compares the last match of this regular expression."
    )
    max_answers: NonNegativeInt | None = option(
        None, "How many held-out rows to answer. Unset: all, but 128 in training."
    )

    def __post_init__(self) -> None:
        check_bounds(self)
        if self.answer_pattern is not None and self.answer_column is None:
            raise ValueError("--answer_pattern needs --answer_column")
        if self.max_answers == 0 and (self.scorers or self.answer_column):
            raise ValueError("--max_answers 0 leaves no answer to score")
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise ValueError(f"--answer_pattern {self.answer_pattern!r} is malformed: {error}") from None

        self._chosen = self._load_scorers()

    def _load_scorers(self) -> list[Scorer]:
        listed = [name for names in self.scorers or scorers.USUAL for name in names.split(",")]
        names = list(dict.fromkeys(listed))
        if self.answer_column is None:
            return list(map(scorers.load_scorer, names))
        exact_match = partial(scorers.exact_match, self.answer_pattern)
        return [
            scorers.against_references("exact_match", exact_match, has_choices=True),
            *(
                scorers.load_scorer(name, has_choices=True)
                for name in names
                if self.scorers or name != "exact"
            ),
        ]

    def describe(self) -> dict[str, object]:
        """All that decides the scores, for a run's record."""
        # A user's function is the last argument of the scorer that calls it.
        own = [scorer.args[-1] for scorer in self._chosen if isinstance(scorer, partial)]
        named = {name: getattr(self, name) for name in ("scorers", "answer_column", "answer_pattern")}
        return named | {"the code of scorers": code_fingerprint(own)}

    def score(self, answers: list[str], rows: Sequence[Row], references: Sequence[str | None]) -> Scores:
        """Every scorer's scores. A name that an earlier scorer or gold itself uses gets a number."""
        known: list[Row] = [{**row, "reference": text} for row, text in zip(rows, references, strict=True)]
        scores: Scores = {}
        for scorer in self._chosen:
            for name, values in scorer(answers, known).items():
                scores[unused_name(name, [*_OWN_NAMES, *scores])] = values
        return scores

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
        return read_answer(row.get(self.answer_column, value), self.answer_column)


def final_answer(example: Example) -> str:
    """Without the reasoning. A tool call is a line of JSON."""
    if not example.conversational:
        return example.completion or ""
    parts = read_parts(example.last_turn or {"content": example.completion or ""})
    calls = ({key: call["function"][key] for key in ("name", "arguments")} for call in parts.calls)
    return "\n".join(filter(None, [parts.answer, *(read_answer(call, "a call") for call in calls)]))
