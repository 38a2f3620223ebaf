"""A comparison as tables and sentences, which the terminal, the page and the model card all show."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gold.evaluation.comparison import Comparison, Pair, is_gain
from gold.evaluation.costs import COSTS
from gold.evaluation.estimates import Estimates
from gold.evaluation.intervals import Estimate, rows_to_tell
from gold.evaluation.options import BITS, DESCRIPTIVE, JUDGE
from gold.evaluation.scorers import FIELD, class_of, right_class

_MOST_CLASSES_SHOWN = 16
_ABOUT_INTERVALS = (
    "Under each score is its 95% interval. It allows for the choice of rows, and leaves out how far two "
    "training runs differ by their seed alone."
)


class Cell(NamedTuple):
    text: str
    interval: str = ""


class Table(NamedTuple):
    kind: str
    header: list[str]
    lines: list[list[Cell]]


def all_tables(estimates: Estimates) -> list[Table]:
    """Those that have something to show."""
    tables = [
        _score_table(estimates),
        _field_table(estimates),
        _confusion_table(estimates.comparison),
        *_group_tables(estimates),
        _cost_table(estimates.comparison),
        _difference_table(estimates),
    ]
    return [table for table in tables if table.lines]


def _headline_scores(comparison: Comparison) -> list[str]:
    return [name for name in comparison.score_names if not name.startswith(FIELD)]


def _score_table(estimates: Estimates) -> Table:
    comparison = estimates.comparison
    results, students = comparison.results, comparison.students
    gaps = list(map(estimates.clear_gaps_closed, students))
    lines = [
        [Cell(name), *_score_cells(estimates, name), *(Cell(_as_share(gap.get(name))) for gap in gaps)]
        for name in _headline_scores(comparison)
    ]
    for name in DESCRIPTIVE:
        values = [result.metrics.get(name) for result in results]
        if any(values) if name == "truncation_rate" else set(values) != {None}:
            cells = [_number(value, 0 if name == "answer_length" else 3) for value in values]
            lines.append(list(map(Cell, [name, *cells, *[""] * len(gaps)])))
    titles = ["gap closed" + f": {student.name}" * (len(gaps) > 1) for student in students]
    return Table("scores", ["held-out", *(result.name for result in results), *titles], lines)


def _score_cells(estimates: Estimates, name: str) -> list[Cell]:
    return [
        Cell(_number(result.metrics.get(name)), _range(estimates.score(result, name)))
        for result in estimates.comparison.results
    ]


def _field_table(estimates: Estimates) -> Table:
    lines = [
        [Cell(name.removeprefix(FIELD)), *_score_cells(estimates, name)]
        for name in estimates.comparison.score_names
        if name.startswith(FIELD)
    ]
    return Table("fields", ["field", *(result.name for result in estimates.comparison.results)], lines)


def _confusion_table(comparison: Comparison) -> Table:
    student = comparison.last_student
    answers = student.answers if "macro_f1" in student.scores else ()
    counts = Counter(
        (right_class(reference), class_of(answer.text))
        for reference, answer in zip(comparison.references, answers, strict=False)
        if reference is not None
    )
    sizes = Counter(right for right, _ in counts.elements())
    classes = sorted(name for name, _ in sizes.most_common(_MOST_CLASSES_SHOWN))
    lines = []
    for right in classes:
        given = [counts[right, name] for name in classes]
        lines.append([Cell(str(each)) for each in (right, *given, sizes[right] - sum(given))])
    return Table("confusion", [f'right ↓, "{student.name}" →', *classes, "(other)"], lines)


def _group_tables(estimates: Estimates) -> list[Table]:
    comparison, tables = estimates.comparison, []

    def table(name: str, titles: list[str], cells_by_group: dict[str, list[Cell]]) -> Table:
        # Only some of the rows may have been answered.
        scored = slice(None) if name == BITS else comparison.numbers
        lines = [
            [Cell(group), Cell(f"{estimates.groups[group][scored].sum():,}"), *cells]
            for group, cells in cells_by_group.items()
            if any(cell.text for cell in cells)
        ]
        return Table("groups", [f"{name} by {comparison.options.group_by}", "rows", *titles], lines)

    for name in _headline_scores(comparison):
        scores = {
            group: [estimates.score(result, name, group) for result in comparison.results]
            for group in estimates.groups
        }
        cells = {
            group: [Cell(_number(each and each.value), _range(each)) for each in found]
            for group, found in scores.items()
        }
        tables.append(table(name, [result.name for result in comparison.results], cells))
    pairs = [pair for pair in comparison.pairs if pair.names in comparison.preferences]
    cells = {
        group: [_difference_cell(JUDGE, estimates.difference(pair, JUDGE, group)) for pair in pairs]
        for group in estimates.groups
    }
    return [*tables, table(JUDGE, [" − ".join(pair.names) for pair in pairs], cells)]


def _cost_table(comparison: Comparison) -> Table:
    results = [result for result in comparison.results if result.costs]
    lines = [
        [Cell(title), *(Cell(_number(result.costs.get(name), digits)) for result in results)]
        for name, (title, digits) in COSTS.items()
        if any(name in result.costs for result in results)
    ]
    return Table("costs", ["cost", *(result.name for result in results)], lines)


def _difference_table(estimates: Estimates) -> Table:
    names = [*_headline_scores(estimates.comparison), JUDGE]
    columns = {
        " − ".join(pair.names): [
            _difference_cell(name, estimates.shown_difference(pair, name)) for name in names
        ]
        for pair in estimates.comparison.pairs
    }
    columns = {title: cells for title, cells in columns.items() if any(cell.text for cell in cells)}
    lines = [[Cell(name), *cells] for name, *cells in zip(names, *columns.values(), strict=True)]
    return Table("differences", ["difference", *columns], [line for line in lines if any(map(any, line[1:]))])


def _difference_cell(name: str, found: Estimate | None) -> Cell:
    if found is None:
        return Cell("")
    words = f"clearly {_better_or_worse(name, found)}" if found.is_clear else "could be chance"
    if found.is_clear and round(found.value, 3) == 0:
        words = "next to nothing"
    return Cell(f"{found.value:+.3f} {words}", f"{found.low:+.2f} to {found.high:+.2f}")


def _better_or_worse(name: str, found: Estimate) -> str:
    return "better" if is_gain(name, found.value) else "worse"


class Verdict(NamedTuple):
    opening: str
    findings: list[str]
    """Each goes on from the opening, and is about one other model."""
    advice: str

    def __str__(self) -> str:
        lines = [self.opening, *(f"- {each}" for each in self.findings)] if self.findings else []
        return "\n".join([*lines, *filter(None, [self.advice])])


def verdict(estimates: Estimates) -> Verdict:
    """Says in words how the last student compares with each other model, by the main score."""
    comparison = estimates.comparison
    name, student = comparison.main_score, comparison.last_student
    pairs = [pair for pair in comparison.pairs if pair.model is student]
    findings = [text for pair in pairs if name and (text := _about(estimates, pair, name))]
    opening = f'By {"the judge" if name == JUDGE else name}, "{student.name}":'
    return Verdict(opening, findings, comparison.advice)


def _about(estimates: Estimates, pair: Pair, name: str) -> str | None:
    found, tallies = estimates.shown_difference(pair, name), estimates.paired(pair, name)
    other, values = f'"{pair.other.name}"', [result.metrics.get(name) for result in pair]
    if found is None or tallies is None:
        if None in values or estimates.is_reference(pair.other, name):
            return None
        return f"has {values[0]:.3f}, and {other} {values[1]:.3f}. With no interval, that could be chance."
    if round(found.value, 3) == 0:
        room = f", but the rows leave room for {found.low:+.2f} to {found.high:+.2f}"
        return f"is level with {other}{'' if found.is_clear else room}."
    if found.is_clear:
        return f"is clearly {_better_or_worse(name, found)} than {other}, by {abs(found.value):.3f}."
    rows = rows_to_tell(*tallies)
    enough = f"About {rows:,} rows in all would tell" if rows else "Even 100 times the rows might not tell"
    side = "ahead of" if is_gain(name, found.value) else "behind"
    return f"is {abs(found.value):.3f} {side} {other}, which could be chance. {enough}."


def note(estimates: Estimates) -> str:
    """The text under the tables: what was scored, and any caveats."""
    comparison, sentences = estimates.comparison, []
    student = comparison.last_student
    if any(result.answers for result in comparison.results):
        count, scored = len(comparison.rows), sum(each is not None for each in comparison.references)
        part = "" if scored == count else f", which {scored:,} of them have"
        against = f"scored against the {'teacher' if comparison.is_agreement else 'data'}'s{part}"
        if not scored:
            against = "which have no right answers to score them against"
        sentences.append(f"Greedy answers to {count:,} row{'s' * (count > 1)}, {against}.")
    sentences += [*comparison.caveats, *_about_cut_prompts(comparison)]
    endless = sum(not answer.has_stopped for answer in student.answers)
    if endless:
        sentences.append(f'The answers of "{student.name}" did not end in {endless:,} of them.')
    references = comparison.results[-1].answers if comparison.has_teacher and comparison.is_agreement else ()
    if cut := sum(not answer.has_stopped for answer in references):
        sentences.append(f"The teacher's own answers are unfinished in {cut:,}, which spoils the scores.")
    scores = [estimates.score(student, name) for name in comparison.score_names]
    if any(each and each.has_interval for each in scores):
        sentences.append(_ABOUT_INTERVALS)
    return " ".join([*sentences, *_about_scorers(comparison)])


def _about_cut_prompts(comparison: Comparison) -> Iterator[str]:
    names_by_count = defaultdict(list)
    for result in comparison.results:
        if count := sum(answer.was_prompt_cut for answer in result.answers):
            names_by_count[count].append(f'"{result.name}"')
    for count, names in names_by_count.items():
        yield f"For {' and '.join(names)}, {count:,} of these prompts were too long, and lost their start."


def _about_scorers(comparison: Comparison) -> Iterator[str]:
    student = comparison.last_student
    for name, scores in student.scores.items():
        if isinstance(scores, float):
            yield f"{name} is one number for all rows, and so has no interval."
        by_model = [each.scores.get(name) for each in comparison.results]
        skipped = [tuple(map(math.isnan, each)) for each in by_model if isinstance(each, list)]
        if len(set(skipped)) > 1 and not name.startswith(FIELD):
            yield (
                f"{name} leaves other rows out for each model, up to {max(map(sum, skipped)):,}. "
                "A difference is over the rows that both have."
            )
    has_fields = any(name.startswith(FIELD) for name in student.scores)
    if "json_by_field" in ",".join(comparison.options.scorers or ()).split(",") and not has_fields:
        yield "json_by_field finds no field in the references."


def _number(value: float | None, digits: int = 3) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def _range(found: Estimate | None) -> str:
    if found is None or not found.has_interval:
        return ""
    return f"{found.low:,.2f}{' to ' if found.low < 0 else '–'}{found.high:,.2f}"


def _as_share(gap: float | None) -> str:
    """Beyond the teacher, the figure would mostly tell how small the teacher's own lead was."""
    if gap is None:
        return ""
    return ">100%" if round(gap, 2) > 1 else f"{gap:.0%}"
