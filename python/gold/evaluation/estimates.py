"""A comparison's scores with their intervals: for each model, between two, and within a group of rows."""

import math
from collections import Counter
from typing import Any

import numpy as np

from gold.evaluation.comparison import FORMAT_VERSION, Comparison, ModelResult, Pair, is_gain
from gold.evaluation.intervals import Estimate, Tally, estimate
from gold.evaluation.options import BITS, JUDGE
from gold.evaluation.scorers import FIELD, is_built_in, macro_f1

_MOST_GROUPS = 20


class Estimates:
    """Works each out once. A `group` is a key of `groups`, or None for all rows."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self._known: dict[tuple[str | None, ...], Estimate | None] = {}
        values = np.array(comparison.group_values, object)
        commonest = [value for value, _ in Counter(values).most_common()]
        self.groups = {value: values == value for value in sorted(commonest[:_MOST_GROUPS])}
        """For each value in the column `group_by`, which of all the held-out rows have it."""
        if commonest[_MOST_GROUPS:]:
            self.groups[f"({len(commonest) - _MOST_GROUPS:,} others)"] = ~np.any(
                [*self.groups.values()], axis=0
            )

    def is_reference(self, result: ModelResult, name: str) -> bool:
        """Whether that score holds the model's answers against themselves, and so tells nothing."""
        comparison = self.comparison
        is_teacher = comparison.has_teacher and result is comparison.results[-1]
        return is_teacher and comparison.is_agreement and is_built_in(name)

    def score(self, result: ModelResult, name: str, group: str | None = None) -> Estimate | None:
        """Returns None if the score is not known for each row."""
        key = name, group, result.name
        if key not in self._known:
            tally = self._by_row(result, name, group)
            if tally is None or tally.value is None:
                self._known[key] = None
            else:
                found = None if self.is_reference(result, name) else estimate(self._by_prompt(tally))
                self._known[key] = found or Estimate(tally.value, math.nan, math.nan)
        return self._known[key]

    def difference(self, pair: Pair, name: str, group: str | None = None) -> Estimate | None:
        key = name, group, *pair.names
        if key not in self._known:
            tallies = self.paired(pair, name, group)
            self._known[key] = None if tallies is None else estimate(*tallies)
        return self._known[key]

    def shown_difference(self, pair: Pair, name: str) -> Estimate | None:
        return None if self.is_reference(pair.other, name) else self.difference(pair, name)

    def paired(self, pair: Pair, name: str, group: str | None = None) -> tuple[Tally, Tally] | None:
        """Returns both models' scores by prompt. Of the judge, they are how often each was preferred."""
        if name == JUDGE and pair.names in self.comparison.preferences:
            wins = np.array(self.comparison.preferences[pair.names])
            own, other = (self._of_answers(Tally.of_rows(each.tolist()), group) for each in (wins, 1 - wins))
            return self._by_prompt(own), self._by_prompt(other)
        first, second = (self._by_row(result, name, group) for result in pair)
        if first is None or second is None:
            return None
        # A field that only one model has written is a mistake of that one, and not a row to leave out.
        if not name.startswith(FIELD):
            is_shared = first.is_scored & second.is_scored
            first, second = first.within(is_shared), second.within(is_shared)
        return self._by_prompt(first), self._by_prompt(second)

    def _by_row(self, result: ModelResult, name: str, group: str | None) -> Tally | None:
        """Returns a score for each of all the held-out rows. None if it is not known by row."""
        comparison, scores = self.comparison, result.scores.get(name)
        if name == BITS and len(result.bits) == len(comparison.prompts):
            return self._in_group(Tally.of_ratio(result.bits), group)
        if name == "macro_f1" and isinstance(scores, Tally) and group is not None:
            # A group is averaged over its own classes.
            rows = zip(comparison.numbers, comparison.references, strict=True)
            references = [text if self.groups[group][number] else None for number, text in rows]
            texts = [answer.text for answer in result.answers]
            has_choices = comparison.options.answer_column is not None
            scores = macro_f1(texts, [{"reference": each} for each in references], has_choices)["macro_f1"]
        if isinstance(scores, list):
            every = [each.scores.get(name) for each in comparison.results]
            scores = Tally.of_rows(
                scores, [value for each in every if isinstance(each, list) for value in each]
            )
        return self._of_answers(scores, group) if isinstance(scores, Tally) else None

    def _of_answers(self, tally: Tally, group: str | None) -> Tally:
        """`tally` is of the rows that were answered."""
        return self._in_group(tally.merged(self.comparison.numbers, len(self.comparison.prompts)), group)

    def _in_group(self, tally: Tally, group: str | None) -> Tally:
        return tally if group is None else tally.within(self.groups[group])

    def _by_prompt(self, tally: Tally) -> Tally:
        """Rows with one prompt get one answer, so they count as one."""
        return tally.merged(self.comparison.prompts, max(self.comparison.prompts) + 1)

    def clear_gaps_closed(self, student: ModelResult) -> dict[str, float]:
        """Those of the student's `gaps_closed` in which the teacher's lead is more than chance."""
        ends = Pair(self.comparison.results[-1], self.comparison.results[0])
        return {
            name: share
            for name, share in self.comparison.gaps_closed(student).items()
            if (gap := self.difference(ends, name)) and gap.is_clear and is_gain(name, gap.value)
        }

    def as_json(self) -> dict[str, Any]:
        comparison, names = self.comparison, self.comparison.score_names
        differences = [
            {"model": pair.model.name, "against": pair.other.name, "score": name, "is_clear": found.is_clear}
            | found._asdict()
            for pair in comparison.pairs
            for name in [*names, JUDGE]
            if (found := self.shown_difference(pair, name))
        ]
        groups = [
            {"group": group, "rows": int(rows.sum()), "model": result.name, "score": name}
            | {key: value for key, value in found._asdict().items() if not math.isnan(value)}
            for group, rows in self.groups.items()
            for result in comparison.results
            for name in names
            if (found := self.score(result, name, group))
        ]
        return {
            "rows": len(comparison.prompts),
            "format_version": FORMAT_VERSION,
            **comparison.last_student.metrics,
            "models": list(map(self._model_as_json, comparison.results)),
            "differences": differences,
            "groups": groups,
        }

    def _model_as_json(self, result: ModelResult) -> dict[str, Any]:
        scores = {name: self.score(result, name) for name in self.comparison.score_names}
        intervals = {
            name: [each.low, each.high] for name, each in scores.items() if each and each.has_interval
        }
        model = {"name": result.name, **result.metrics, "intervals": intervals, "costs": result.costs}
        if any(result is student for student in self.comparison.students):
            model["gap_closed"] = self.comparison.gaps_closed(result)
            model["clear_gaps"] = list(self.clear_gaps_closed(result))
        return model
