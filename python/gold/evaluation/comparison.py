"""Several models' scores on the same rows."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gold.data.example import Example
from gold.data.stored import REWARD_COLUMN
from gold.evaluation.answers import Answer, Place
from gold.evaluation.options import DESCRIPTIVE, JudgingOptions
from gold.evaluation.scorers import Scores, means, repetition
from gold.rollout.answers import Row
from gold.tokens.chat import IMAGE, with_parts

_LONGEST_ADDRESS = 500
FORMAT_VERSION = 1
TRAINED_ON = "These rows were trained on too, so their scores say nothing about new prompts."
_FILTERED = "The store kept only rows whose answers were rewarded, so these are easier than most."
_LEAST_GAIN = 0.02
_LOWER_IS_BETTER = ("bits_per_byte",)


@dataclass
class ModelResult:
    name: str
    answers: Sequence[Answer] = ()
    metrics: dict[str, float] = field(default_factory=dict)
    scores: Scores = field(default_factory=dict)


@dataclass
class Comparison:
    """The first entrant is the baseline, and the last the teacher if there is one."""

    rows: Sequence[Row]
    examples: Sequence[Example]
    references: list[str | None]
    numbers: Sequence[int] = ()
    """Where each row stands among all the held-out rows."""
    results: list[ModelResult] = field(default_factory=list)
    has_teacher: bool = False
    is_agreement: bool = False
    """Whether the references are the teacher's own answers."""
    places: Sequence[Sequence[Place]] = ()
    """For the first rows: where the last student and the teacher disagree."""
    marked: str = ""
    """The entrant in whose answers they lie."""
    verdict: str = ""
    """For a run that did not improve, a sentence that says so and gives the likely cause."""
    caveats: list[str] = field(default_factory=list)
    """Sentences for the note under the table."""

    def score(self, options: JudgingOptions) -> None:
        """Scores the answers of each entrant that has no scores yet."""
        teacher = self.results[-1].answers if self.has_teacher else ()
        if teacher and all(reference is None for reference in self.references):
            self.references, self.is_agreement = [answer.as_reference for answer in teacher], True
        for result in (result for result in self.results if result.answers and not result.scores):
            texts = [answer.text for answer in result.answers]
            whole = [f"{answer.reasoning} {answer.text}".strip() for answer in result.answers]
            result.scores = options.score(texts, self.rows, self.references)
            habits: Scores = {
                "stop_rate": [float(answer.has_stopped) for answer in result.answers],
                "answer_length": [float(len(text)) for text in whole],
                "repetition": list(map(repetition, whole)),
            }
            result.metrics = means(result.scores) | means(habits) | result.metrics

    def did_answers_improve(self) -> bool | None:
        """Whether some scorer puts the second entrant above the first. None if no scorer tells."""
        before, after = (means(result.scores) for result in self.results[:2])
        names = before.keys() & after.keys()
        return any(after[name] > before[name] + _LEAST_GAIN for name in names) if names else None

    def gaps_closed(self, student: ModelResult) -> dict[str, float]:
        """How far it has come from the first entrant to the teacher, where the teacher is ahead."""
        first, teacher, gaps = self.results[0].metrics, self.results[-1].metrics, {}
        for name in student.metrics.keys() & first.keys() & teacher.keys() - set(DESCRIPTIVE):
            gap = teacher[name] - first[name]
            if math.isfinite(gap) and (gap < 0 if name in _LOWER_IS_BETTER else gap > 0):
                gaps[name] = (student.metrics[name] - first[name]) / gap
        return gaps

    @property
    def students(self) -> list[ModelResult]:
        """Those between the baseline and the teacher."""
        return self.results[1:-1] if self.has_teacher else []

    @property
    def last_student(self) -> ModelResult:
        return self.results[-2 if self.has_teacher else -1]

    def table(self) -> list[list[str]]:
        names = list(dict.fromkeys(name for result in self.results[::-1] for name in result.metrics))
        names.sort(key=lambda name: DESCRIPTIVE.index(name) if name in DESCRIPTIVE else -1)
        gaps = list(map(self.gaps_closed, self.students))
        titles = ["gap closed" + f": {student.name}" * (len(gaps) > 1) for student in self.students]
        lines = [["held-out", *(result.name for result in self.results), *titles]]
        for name in names:
            values, digits = (
                [each.metrics.get(name) for each in self.results],
                0 if name == "answer_length" else 3,
            )
            if name != "truncation_rate" or any(values):
                cells = ["" if value is None else f"{value:,.{digits}f}" for value in values]
                lines.append([name, *cells, *(_as_share(gap.get(name)) for gap in gaps)])
        return lines

    def note(self) -> str:
        """The text under the table: what was scored, and any caveats."""
        if not any(result.answers for result in self.results):
            return " ".join(self.caveats)
        count, scored = len(self.rows), sum(reference is not None for reference in self.references)
        part = "" if scored == count else f", which {scored:,} of them have"
        source = "teacher" if self.is_agreement else "data"
        against = f"scored against the {source}'s{part}"
        if not scored:
            against = "which have no right answers to score them against"
        endless = sum(not answer.has_stopped for answer in self.last_student.answers)
        sentences = [f"Greedy answers to {count:,} rows, {against}.", *self.caveats]
        if endless:
            sentences.append(f'The answers of "{self.last_student.name}" did not end in {endless:,} of them.')
        return " ".join(sentences)

    def worst_row(self) -> int:
        """The row on which the last student scored lowest, over all scorers."""
        by_row = [each for each in self.last_student.scores.values() if isinstance(each, list)]
        totals = [sum(filter(math.isfinite, scores)) for scores in zip(*by_row, strict=True)]
        known = [row for row in range(len(totals)) if any(math.isfinite(each[row]) for each in by_row)]
        return min(known, key=totals.__getitem__, default=0)

    def as_json(self) -> dict[str, Any]:
        models = [{"name": result.name, **result.metrics} for result in self.results]
        for model, student in zip(models[1:], self.students, strict=False):
            model["gap_closed"] = self.gaps_closed(student)
        return {"format_version": FORMAT_VERSION, "models": models}

    def answers_as_jsonl(self) -> bytes:
        def described(result: ModelResult, row: int) -> dict[str, Any]:
            answer = result.answers[row]
            scores = {name: each[row] for name, each in result.scores.items() if isinstance(each, list)}
            return {
                "answer": answer.text,
                "reasoning": answer.reasoning or None,
                "stopped": answer.has_stopped,
                "scores": {name: value for name, value in scores.items() if math.isfinite(value)},
            }

        lines = (
            {
                "format_version": FORMAT_VERSION,
                "prompt": _shown_prompt(example),
                "reference": reference,
                "answers": {each.name: described(each, row) for each in self.results if each.answers},
            }
            for row, (example, reference) in enumerate(zip(self.examples, self.references, strict=True))
        )
        return "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines).encode(
            errors="replace"
        )


def prepare_comparison(
    rows: Sequence[Row], examples: Sequence[Example], options: JudgingOptions, limit: int | None
) -> Comparison:
    """Of rows from all over the data. A document has no prompt to answer."""
    asked = [number for number, example in enumerate(examples) if example.prompt]
    if limit is not None and limit < len(asked):
        asked = [asked[index * len(asked) // limit] for index in range(limit)]
    for number in asked:
        try:
            options.reference(rows[number], examples[number])
        except ValueError as error:
            raise ValueError(f"row {number}: {error}") from None
    rows, examples = [rows[n] for n in asked], [examples[n] for n in asked]
    comparison = Comparison(rows, examples, options.references(rows, examples), asked)
    scored = (each for each, text in zip(examples, comparison.references, strict=True) if text is not None)
    comparison.is_agreement = options.answer_column is None and any(each.is_by_teacher for each in scored)
    if any(row.get(REWARD_COLUMN) is not None for row in comparison.rows):
        comparison.caveats.append(_FILTERED)
    return comparison


def _as_share(gap: float | None) -> str:
    """Beyond the teacher, the figure would mostly tell how small the teacher's own lead was."""
    if gap is None:
        return ""
    return ">100%" if round(gap, 2) > 1 else f"{gap:.0%}"


def _shown_prompt(example: Example) -> Any:
    """An image is a part, with its path or address if it has one."""
    if isinstance(example.prompt, str) or not example.images:
        return example.prompt
    turns, images = (
        [with_parts(turn) if IMAGE in turn["content"] else turn for turn in example.prompt],
        iter(example.images),
    )
    for part in (part for turn in turns if isinstance(turn["content"], list) for part in turn["content"]):
        if part["type"] == "image" and isinstance(image := next(images), str):
            part["image"] = image[:_LONGEST_ADDRESS]
    return turns
