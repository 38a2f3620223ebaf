"""Several models' answers and scores on the same rows."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from gold.data.example import Example
from gold.data.holdout import stock_questions
from gold.data.images import fingerprint
from gold.data.stored import REWARD_COLUMN
from gold.data.variation import plain
from gold.evaluation.answers import Answer, Place
from gold.evaluation.options import BITS, DESCRIPTIVE, JUDGE, REWARD, JudgingOptions
from gold.evaluation.scorers import LABEL_IN_TEXT, Scores, means, repetition
from gold.generate.tasks import checksum
from gold.rollout.answers import Row
from gold.rollout.functions import unused_name
from gold.tokens.chat import IMAGE, with_parts

_LONGEST_ADDRESS = 500
FORMAT_VERSION = 1
TRAINED_ON = "These rows were trained on too, so their scores say nothing about new prompts."
_FILTERED = "The store kept only rows whose answers were rewarded, so these are easier than most."
_OTHER_TASKS = (
    "The environment gave the models different tasks for some rows, where the teacher's answer is no "
    "reference. For the same tasks, have its reset draw from the global random, NumPy or torch."
)
_LEAST_GAIN, _MOST_IN_SENTENCES = 0.02, 0.25


@dataclass
class ModelResult:
    name: str
    answers: Sequence[Answer] = ()
    metrics: dict[str, float] = field(default_factory=dict)
    bits: Sequence[Sequence[float]] = ()
    """The bits and the bytes of the completion of each of all the held-out rows."""
    costs: dict[str, float] = field(default_factory=dict)
    scores: Scores = field(default_factory=dict)
    is_baseline: bool = False
    """Whether it is only there for the student to be compared with."""


class Pair(NamedTuple):
    model: ModelResult
    other: ModelResult

    @property
    def names(self) -> tuple[str, str]:
        return self.model.name, self.other.name


@dataclass
class Comparison:
    """The first model is the one to measure from, and the last is the teacher if there is one."""

    rows: Sequence[Row]
    examples: Sequence[Example]
    references: list[str | None]
    options: JudgingOptions
    numbers: Sequence[int] = ()
    """Where each row stands among all the held-out rows."""
    prompts: Sequence[int] = ()
    """For each of those, a number that it shares with the rows that have its prompt."""
    group_values: Sequence[str] = ()
    """For each of those, its value in the column `group_by`, if that is named."""
    results: list[ModelResult] = field(default_factory=list)
    has_teacher: bool = False
    is_agreement: bool = False
    """Whether the references are the teacher's own answers."""
    preferences: dict[tuple[str, str], list[float]] = field(default_factory=dict)
    """By the names of a pair: how often the judge preferred the first's answer to each row, or NaN."""
    places: Sequence[Sequence[Place]] = ()
    """For the first rows: where the last student and the teacher disagree."""
    marked: str = ""
    """The model in whose answers they lie."""
    advice: str = ""
    """For a run that did not improve, a sentence that says so and gives the likely cause."""
    caveats: list[str] = field(default_factory=list)
    """Sentences for the note under the table."""

    def score(self) -> None:
        """Scores the answers of each model that has no scores yet."""
        teacher = self.results[-1].answers if self.has_teacher else ()
        if teacher and all(reference is None for reference in self.references):
            self.is_agreement = True
            # A student that has learnt to say nothing would be right on every row.
            if any(answer.text.strip() for answer in teacher):
                self.references = [answer.as_reference for answer in teacher]
        if teacher and self.is_agreement:
            self._drop_references_to_other_tasks(teacher)
        for result in (result for result in self.results if result.answers and not result.scores):
            texts = [answer.text for answer in result.answers]
            whole = [f"{answer.reasoning} {answer.text}".strip() for answer in result.answers]
            result.scores = self.options.score(texts, self.rows, self.references)
            rewards = [math.nan if answer.reward is None else answer.reward for answer in result.answers]
            if not all(map(math.isnan, rewards)):
                result.scores[unused_name(REWARD, result.scores)] = rewards
            habits: Scores = {
                "stop_rate": [float(answer.has_stopped) for answer in result.answers],
                "answer_length": [float(len(text)) for text in whole],
                "repetition": list(map(repetition, whole)),
            }
            result.metrics = means(result.scores) | means(habits) | result.metrics

    def _drop_references_to_other_tasks(self, teacher: Sequence[Answer]) -> None:
        """An environment with a generator of its own may have asked each model something else."""
        for result in self.results:
            for row, answer in enumerate(result.answers):
                if answer.question and answer.question != teacher[row].question:
                    self.references[row] = None
                    if _OTHER_TASKS not in self.caveats:
                        self.caveats.append(_OTHER_TASKS)

    def did_answers_improve(self) -> bool | None:
        """Whether some scorer puts the last student above the first model. None if no scorer tells."""
        before, after = (means(result.scores) for result in (self.results[0], self.last_student))
        names = before.keys() & after.keys()
        return any(after[name] > before[name] + _LEAST_GAIN for name in names) if names else None

    @property
    def contenders(self) -> list[ModelResult]:
        """All but the teacher."""
        return self.results[:-1] if self.has_teacher else self.results

    @property
    def students(self) -> list[ModelResult]:
        """Those that have a gap to close: between the first model and the teacher."""
        return [each for each in self.results[1:-1] if self.has_teacher and not each.is_baseline]

    @property
    def last_student(self) -> ModelResult:
        return self.contenders[-1]

    @property
    def pairs(self) -> list[Pair]:
        """The last student against every other model, and then the other students against the first."""
        last, first = self.last_student, self.results[0]
        pairs = [Pair(last, other) for other in self.results if other is not last]
        return pairs + [Pair(each, first) for each in self.contenders[1:-1] if not each.is_baseline]

    @property
    def score_names(self) -> list[str]:
        """Those of the metrics that say how good a model is."""
        names = dict.fromkeys(name for result in self.results[::-1] for name in result.metrics)
        is_needless = not (self.options.scorers or self._are_labels_in_sentences)
        hidden = [*DESCRIPTIVE, *[LABEL_IN_TEXT] * is_needless]
        return [name for name in names if name not in hidden]

    @property
    def _are_labels_in_sentences(self) -> bool:
        """Whether `accuracy` would mostly measure the form of the student's or the teacher's answers."""
        metrics = self.last_student.metrics, self.results[-1].metrics
        return any(
            each.get(LABEL_IN_TEXT, 0) - each.get("accuracy", 0) > _MOST_IN_SENTENCES for each in metrics
        )

    @property
    def main_score(self) -> str | None:
        """The score that the verdict is about."""
        shown = self.score_names
        known = [name for name in self.last_student.metrics if name in shown]
        return JUDGE if self.preferences else self.options.main_score(known)

    def gaps_closed(self, student: ModelResult) -> dict[str, float]:
        """How far it has come from the first model to the teacher, where the teacher is ahead."""
        first, teacher, gaps = self.results[0].metrics, self.results[-1].metrics, {}
        for name in self.score_names:
            gap = teacher.get(name, math.nan) - first.get(name, math.nan)
            if name in student.metrics and math.isfinite(gap) and is_gain(name, gap):
                gaps[name] = (student.metrics[name] - first[name]) / gap
        return gaps

    def losses(self) -> list[tuple[int, str]]:
        """Returns the rows on which the last student is below another, with that one's name. Worst first."""
        name, student = self.main_score, self.last_student
        found: dict[int, tuple[float, str]] = {}
        for other in self.contenders[:-1]:
            if name == JUDGE:
                wins = self.preferences.get((student.name, other.name), [])
                leads = [2 * share - 1 for share in wins]
            else:
                own, theirs = (self._row_scores(each, name) for each in (student, other))
                leads = [first - second for first, second in zip(own, theirs, strict=False)]
            for row, lead in enumerate(leads):
                if lead < found.get(row, (0, ""))[0]:
                    found[row] = lead, other.name
        return [(row, found[row][1]) for row in sorted(found, key=found.__getitem__)]

    @staticmethod
    def _row_scores(result: ModelResult, name: str | None) -> list[float]:
        """Of that score, or of the first that has a value for each row."""
        by_row = {own: values for own, values in result.scores.items() if isinstance(values, list)}
        return by_row.get(name or "") or next(iter(by_row.values()), [])

    def worst_row(self) -> int:
        """The row on which the last student scored lowest, over all scorers."""
        by_row = [each for each in self.last_student.scores.values() if isinstance(each, list)]
        totals = [sum(filter(math.isfinite, scores)) for scores in zip(*by_row, strict=True)]
        known = [row for row in range(len(totals)) if any(math.isfinite(each[row]) for each in by_row)]
        return min(known, key=totals.__getitem__, default=0)

    def answer_lines(self) -> Iterator[str]:
        """Yields each row with all its answers, as a line of JSON."""

        def described(result: ModelResult, row: int) -> dict[str, Any]:
            answer = result.answers[row]
            scores = {name: each[row] for name, each in result.scores.items() if isinstance(each, list)}
            scores |= {
                f"{JUDGE} against {other}": wins[row]
                for (name, other), wins in self.preferences.items()
                if name == result.name
            }
            return {
                **({"question": answer.question} if answer.question else {}),
                "answer": answer.text,
                "reasoning": answer.reasoning or None,
                "stopped": answer.has_stopped,
                **({"prompt_was_cut": True} if answer.was_prompt_cut else {}),
                "scores": {name: value for name, value in scores.items() if math.isfinite(value)},
            }

        for row, (example, reference) in enumerate(zip(self.examples, self.references, strict=True)):
            line = {
                "format_version": FORMAT_VERSION,
                "prompt": _shown_prompt(example),
                "reference": reference,
                "answers": {each.name: described(each, row) for each in self.results if each.answers},
            }
            yield json.dumps(line, ensure_ascii=False, default=str) + "\n"


def is_gain(name: str, difference: float) -> bool:
    return difference < 0 if name == BITS else difference > 0


def _spread_over(numbers: list[int], count: int) -> list[int]:
    """Returns one of `numbers` from each of `count` equal stretches.

    Rows at even distances may all be of one class. Steps of the golden section fall in with no such pattern.
    """
    starts, section = [index * len(numbers) // count for index in range(count)], (3 - 5**0.5) / 2
    return [
        numbers[start + int(index * section % 1 * (end - start))]
        for index, (start, end) in enumerate(pairwise([*starts, len(numbers)]))
    ]


def _number_prompts(examples: Sequence[Example]) -> list[int]:
    """Gives rows that ask the same one number, whatever their case, spacing and system turn.

    A stock question, such as "Summarise this", is told apart by its system turn.
    """
    questions, systems = [], []
    for example in examples:
        turns = example.prompt
        if isinstance(turns, str):
            turns = [{"role": "user", "content": turns or example.completion or ""}]
        said = [turn | {"content": plain(turn["content"])} for turn in turns]
        systems.append(checksum([turn for turn in said if turn["role"] == "system"]))
        questions.append(
            checksum(
                [[turn for turn in said if turn["role"] != "system"], list(map(fingerprint, example.images))]
            )
        )
    asked = [question for question, _ in set(zip(questions, systems, strict=True))]
    stock = set(asked) if len(set(asked)) == 1 else stock_questions(asked)
    keys = [
        (each, system if each in stock else None) for each, system in zip(questions, systems, strict=True)
    ]
    numbers: dict[object, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def prepare_comparison(
    rows: Sequence[Row], examples: Sequence[Example], options: JudgingOptions, limit: int | None
) -> Comparison:
    """Of rows from all over the data. A document has no prompt to answer."""
    asked = [number for number, example in enumerate(examples) if example.prompt]
    if limit is not None and limit < len(asked):
        asked = _spread_over(asked, limit)
    for number in asked:
        try:
            options.reference(rows[number], examples[number])
        except ValueError as error:
            raise ValueError(f"row {number}: {error}") from None
    options.check_rows(rows, [examples[number] for number in asked])
    prompts = _number_prompts(examples)
    values = [] if options.group_by is None else list(map(options.group_of, rows))
    has_more = len(asked) < sum(bool(example.prompt) for example in examples)
    rows, examples = [rows[n] for n in asked], [examples[n] for n in asked]
    comparison = Comparison(
        rows, examples, options.references(rows, examples), options, asked, prompts, values
    )
    if asked and has_more:
        comparison.caveats.append(f"To answer more of the {len(prompts):,} rows, raise --max_answers.")
    options.check_references(rows, comparison.references)
    scored = (each for each, text in zip(examples, comparison.references, strict=True) if text is not None)
    comparison.is_agreement = options.answer_column is None and any(each.is_by_teacher for each in scored)
    if any(row.get(REWARD_COLUMN) is not None for row in comparison.rows):
        comparison.caveats.append(_FILTERED)
    return comparison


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
