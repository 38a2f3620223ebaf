"""Three tasks, each with its rows and its score. Two are generated from model-written templates."""

import ast
import calendar
import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Row = dict[str, str]
"""A `prompt` and its right `completion`."""

TASKS = ("json", "numbers", "code")
# No two splits share a prompt. `teacher` is what teachers are tuned on, and `train` what students are asked.
SIZES = {"train": 384, "validation": 96, "teacher": 3200, "test": 160}


class Task(NamedTuple):
    name: str
    splits: dict[str, list[Row]]
    score: Callable[[str, str], float]
    """From an answer and the right one to a number between 0 and 1."""
    max_tokens: int


def load_task(name: str, e2e_folder: Path) -> Task:
    if name == "json":
        train, test = (_restaurants(e2e_folder / f"e2e-{part}.jsonl") for part in ("train", "test"))
        rows = _distinct(train[::-1].pop, sum(SIZES.values()) - SIZES["test"]) + test
        return Task(name, _split(rows), field_f1, 80)
    if name == "numbers":
        return generated_task(name, _payment, number_share, 28)
    return generated_task(name, _function, same_code, 48)


def generated_task(
    name: str, make: Callable[[random.Random], Row], score: Callable[[str, str], float], max_tokens: int
) -> Task:
    generator = random.Random(0)
    return Task(name, _split(_distinct(lambda: make(generator), sum(SIZES.values()))), score, max_tokens)


def _distinct(draw: Callable[[], Row], count: int) -> list[Row]:
    rows: dict[str, Row] = {}
    while len(rows) < count:
        row = draw()
        rows.setdefault(row["prompt"], row)
    return list(rows.values())


def _split(rows: list[Row]) -> dict[str, list[Row]]:
    remaining = iter(rows)
    return {name: [next(remaining) for _ in range(size)] for name, size in SIZES.items()}


def _restaurants(path: Path) -> list[Row]:
    records = map(json.loads, path.read_text("utf-8").splitlines())
    return [
        {"prompt": f"{record['text']}\n", "completion": json.dumps(record["facts"], ensure_ascii=False)}
        for record in records
    ]


def field_f1(answer: str, right: str) -> float:
    """An answer that is no JSON object scores 0."""
    try:
        fields = json.loads(answer).items()
    except (ValueError, AttributeError):
        return 0.0
    wanted = json.loads(right).items()
    return 2 * sum(field in wanted for field in fields) / (len(fields) + len(wanted))


_UNITS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


def _in_words(number: int) -> str:
    if number < 20:
        return _UNITS[number]
    return _TENS[number // 10 - 2] + (f"-{_UNITS[number % 10]}" if number % 10 else "")


def _payment(generator: random.Random) -> Row:
    pick, between = generator.choice, generator.randint
    amount, year, month, day = between(2, 99), between(1950, 2029), between(1, 12), between(1, 28)
    hour, minute = between(1, 23), 5 * between(0, 11)
    name = pick([calendar.month_name, calendar.month_abbr])[month]
    date = pick([f"{name} {day}, {year}", f"{day} {name} {year}", f"{month}/{day}/{year}"])
    clock, half = (hour - 1) % 12 + 1, "am" if hour < 12 else "pm"
    spoken = {0: f"{_in_words(clock)} o'clock", 15: f"quarter past {clock}", 30: f"half past {clock}"}
    time = pick([f"{clock}:{minute:02}", spoken.get(minute, f"{minute} past {_in_words(clock)}")])
    parts = [f"{_in_words(amount)} dollars", f"on {date}", f"at {time} {half}"]
    generator.shuffle(parts)
    return {
        "prompt": f"Pay {' '.join(parts)}\n",
        "completion": f"{year}-{month:02}-{day:02} {hour:02}:{minute:02} ${amount}",
    }


def number_share(answer: str, right: str) -> float:
    """The share of the numbers that are right and in their place."""
    found, wanted = (re.findall(r"\d+", text) for text in (answer, right))
    return sum(given == right for given, right in zip(found, wanted, strict=False)) / max(
        len(found), len(wanted)
    )


_THINGS = """orders users books parcels invoices planets rivers sensors patients vehicles tickets recipes
shipments employees songs trees bridges servers flights hotels""".split()  # noqa: SIM905
_FIELDS = """price weight age height rating length depth speed volume salary score width mileage altitude
duration capacity humidity latency discount radius voltage priority""".split()  # noqa: SIM905
_QUERIES = {
    "sum({value} {loop})": ["Total {field} of {things}", "Add up the {field} of {things}"],
    "max({value} {loop})": ["Highest {field} among {things}", "Largest {field} of {things}"],
    "min({value} {loop})": ["Lowest {field} among {things}", "Smallest {field} of {things}"],
    "sorted({value} {loop})": ["Sort the {field} of {things}", "In order, the {field} of {things}"],
    "[{value} {loop}]": ["List the {field} of {things}", "Collect each {field} of {things}"],
    "{{{value} {loop}}}": ["Distinct {field} of {things}", "Unique {field} among {things}"],
    "sum(1 {loop})": ["Count {things}", "Number of {things}"],
}
_TESTS = {
    "{value} > {low}": ["over {low}", "above {low}"],
    "{value} < {low}": ["under {low}", "below {low}"],
    "{value} >= {low}": ["at least {low}", "{low} or more"],
    "{value} <= {low}": ["at most {low}", "{low} or less"],
    "{value} == {low}": ["exactly {low}", "equal to {low}"],
    "{value} != {low}": ["other than {low}", "not {low}"],
    "{value} is None": ["missing", "unknown"],
    "{low} <= {value} <= {high}": ["from {low} to {high}", "between {low} and {high}"],
}


def _function(generator: random.Random) -> Row:
    pick = generator.choice
    things, (field, tested) = pick(_THINGS), generator.sample(_FIELDS, 2)
    (query, asks), (test, says) = pick(list(_QUERIES.items())), pick(list(_TESTS.items()))
    low, high = sorted(generator.sample(range(2, 200), 2))
    loop = f"for x in {things} if {test.format(value=f'x.{tested}', low=low, high=high)}"
    asked, said = pick(asks).format(field=field, things=things), pick(says).format(low=low, high=high)
    return {
        "prompt": f"# {asked} whose {tested} is {said}\n",
        "completion": f"def f({things}):\n    return {query.format(value=f'x.{field}', loop=loop)}",
    }


def same_code(answer: str, right: str) -> float:
    """Whether both parse to the same tree. Nothing is run."""
    try:
        return float(ast.dump(ast.parse(answer)) == ast.dump(ast.parse(right)))
    except (SyntaxError, ValueError):
        return 0.0
