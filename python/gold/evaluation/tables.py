"""A comparison as tables and sentences, which the terminal, the page and the model card all show."""

from collections import Counter
from typing import NamedTuple

from gold.evaluation.comparison import Comparison, Pair, is_gain
from gold.evaluation.costs import COSTS
from gold.evaluation.intervals import Estimate, estimate, rows_to_tell
from gold.evaluation.options import DESCRIPTIVE, JUDGE
from gold.evaluation.scorers import FIELD, class_of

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


def all_tables(comparison: Comparison) -> list[Table]:
    """Those that have something to show."""
    tables = [
        score_table(comparison),
        _field_table(comparison),
        _confusion_table(comparison),
        *_group_tables(comparison),
        cost_table(comparison),
        difference_table(comparison),
    ]
    return [table for table in tables if table.lines]


def _headline_scores(comparison: Comparison) -> list[str]:
    return [name for name in comparison.score_names if not name.startswith(FIELD)]


def score_table(comparison: Comparison) -> Table:
    results, students = comparison.results, comparison.students
    gaps = list(map(comparison.clear_gaps_closed, students))
    lines = [
        [Cell(name), *_score_cells(comparison, name), *(Cell(_as_share(gap.get(name))) for gap in gaps)]
        for name in _headline_scores(comparison)
    ]
    for name in DESCRIPTIVE:
        values = [result.metrics.get(name) for result in results]
        if any(values) if name == "truncation_rate" else set(values) != {None}:
            cells = [_number(value, 0 if name == "answer_length" else 3) for value in values]
            lines.append(list(map(Cell, [name, *cells, *[""] * len(gaps)])))
    titles = ["gap closed" + f": {student.name}" * (len(gaps) > 1) for student in students]
    return Table("scores", ["held-out", *(result.name for result in results), *titles], lines)


def _score_cells(comparison: Comparison, name: str) -> list[Cell]:
    return [
        Cell(_number(result.metrics.get(name)), _range(comparison.interval(result, name)))
        for result in comparison.results
    ]


def _field_table(comparison: Comparison) -> Table:
    lines = [
        [Cell(name.removeprefix(FIELD)), *_score_cells(comparison, name)]
        for name in comparison.score_names
        if name.startswith(FIELD)
    ]
    return Table("fields", ["field", *(result.name for result in comparison.results)], lines)


def _confusion_table(comparison: Comparison) -> Table:
    student = comparison.last_student
    answers = student.answers if "macro_f1" in student.scores else ()
    counts = Counter(
        (class_of(reference), class_of(answer.text))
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


def _group_tables(comparison: Comparison) -> list[Table]:
    groups, tables = comparison.groups(), []
    for name in _headline_scores(comparison) if groups else ():
        lines = []
        for group, rows in groups.items():
            cells = []
            for result in comparison.results:
                tally = comparison.tally(result, name, rows)
                found = None if tally is None or comparison.is_reference(result, name) else estimate(tally)
                cells.append(Cell(_number(tally and tally.value), _range(found)))
            if any(cell.text for cell in cells):
                lines.append([Cell(group), Cell(f"{len(rows):,}"), *cells])
        title = f"{name} by {comparison.options.group_by}"
        tables.append(Table("groups", [title, "rows", *(each.name for each in comparison.results)], lines))
    return tables


def cost_table(comparison: Comparison) -> Table:
    results = [result for result in comparison.results if result.costs]
    lines = [
        [Cell(title), *(Cell(_number(result.costs.get(name), digits)) for result in results)]
        for name, (title, digits) in COSTS.items()
        if any(name in result.costs for result in results)
    ]
    return Table("costs", ["cost", *(result.name for result in results)], lines)


def _shown_difference(comparison: Comparison, pair: Pair, name: str) -> Estimate | None:
    return None if comparison.is_reference(pair.other, name) else comparison.difference(pair, name)


def difference_table(comparison: Comparison) -> Table:
    names = [*_headline_scores(comparison), JUDGE]
    columns = {
        " − ".join(pair.names): [
            _difference_cell(name, _shown_difference(comparison, pair, name)) for name in names
        ]
        for pair in comparison.pairs
    }
    columns = {title: cells for title, cells in columns.items() if any(cell.text for cell in cells)}
    lines = [[Cell(name), *cells] for name, *cells in zip(names, *columns.values(), strict=True)]
    return Table("differences", ["difference", *columns], [line for line in lines if any(map(any, line[1:]))])


def _difference_cell(name: str, found: Estimate | None) -> Cell:
    if found is None:
        return Cell("")
    words = f"clearly {_better_or_worse(name, found)}" if found.is_clear else "could be chance"
    return Cell(f"{found.value:+.3f} {words}", f"{found.low:+.2f} to {found.high:+.2f}")


def _better_or_worse(name: str, found: Estimate) -> str:
    return "better" if is_gain(name, found.value) else "worse"


def verdict(comparison: Comparison) -> str:
    """Says in words how the last student compares with each other model, by the main score."""
    name, student = comparison.main_score, comparison.last_student
    pairs = [pair for pair in comparison.pairs if pair.model is student]
    sentences = [text for pair in pairs if name and (text := _about(comparison, pair, name))]
    opening = [f'By {"the judge" if name == JUDGE else name}, "{student.name}":'] * bool(sentences)
    return "\n".join([*opening, *(f"- {each}" for each in sentences), *filter(None, [comparison.advice])])


def _about(comparison: Comparison, pair: Pair, name: str) -> str | None:
    found, tallies = _shown_difference(comparison, pair, name), comparison.tallies(pair, name)
    if found is None or tallies is None:
        return None
    other = f'"{pair.other.name}"'
    if found.is_clear:
        return f"is clearly {_better_or_worse(name, found)} than {other}, by {abs(found.value):.3f}."
    if round(found.value, 3) == 0:
        return f"is level with {other}, but the rows leave room for {found.low:+.2f} to {found.high:+.2f}."
    rows = rows_to_tell(*tallies)
    enough = f"About {rows:,} rows would tell" if rows else "Even a hundred times the rows might not tell"
    side = "ahead of" if is_gain(name, found.value) else "behind"
    return f"is {abs(found.value):.3f} {side} {other}, which could be chance. {enough}."


def note(comparison: Comparison) -> str:
    """The text under the tables: what was scored, and any caveats."""
    sentences, student = [], comparison.last_student
    if any(result.answers for result in comparison.results):
        count, scored = len(comparison.rows), sum(each is not None for each in comparison.references)
        part = "" if scored == count else f", which {scored:,} of them have"
        against = f"scored against the {'teacher' if comparison.is_agreement else 'data'}'s{part}"
        if not scored:
            against = "which have no right answers to score them against"
        sentences.append(f"Greedy answers to {count:,} rows, {against}.")
    sentences += comparison.caveats
    endless = sum(not answer.has_stopped for answer in student.answers)
    if endless:
        sentences.append(f'The answers of "{student.name}" did not end in {endless:,} of them.')
    if any(comparison.interval(student, name) for name in comparison.score_names):
        sentences.append(_ABOUT_INTERVALS)
    whole = [name for name, scores in student.scores.items() if isinstance(scores, float)]
    if whole:
        sentences.append(f"{', '.join(whole)}: a scorer that gives one number for all rows has no interval.")
    return " ".join(sentences)


def _number(value: float | None, digits: int = 3) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def _range(found: Estimate | None) -> str:
    if found is None:
        return ""
    return f"{found.low:,.2f}{' to ' if found.low < 0 else '–'}{found.high:,.2f}"


def _as_share(gap: float | None) -> str:
    """Beyond the teacher, the figure would mostly tell how small the teacher's own lead was."""
    if gap is None:
        return ""
    return ">100%" if round(gap, 2) > 1 else f"{gap:.0%}"
