"""A comparison as lines for a terminal, as Markdown, and as one self-contained page."""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader
from wcwidth import wcswidth

from gold import disk
from gold.data.example import Example
from gold.evaluation import tables
from gold.evaluation.answers import Place
from gold.evaluation.comparison import Comparison
from gold.evaluation.estimates import Estimates
from gold.evaluation.tables import Table
from gold.tokens.chat import IMAGE, Message
from gold.training.run.folder import EVAL_ANSWERS, EVAL_REPORT

SHOWN_ROWS = 100
"""So many of the first rows are shaded by their loss, and so many make one part of the page."""
_SHOWN_LOSSES, _SHOWN_TURNS, _WIDEST_CELL = 10, 20, 60
_PUBLIC_TABLES = ("scores", "costs", "differences")
# A push to the hub leaves out names that begin with an underscore.
_EARLIER = "_earlier_evals"
_SHOWN_CHARACTERS, _SHOWN_PLACES, _WORST_PLACES, _MOST_POINTS = 2000, 400, 10, 300
_WIDTH, _HEIGHT = 300, 120
_CURVES = ("loss", "bits_per_byte", "top1_agreement", "on_policy_loss")
# With line separators, the marks that reverse the text after them, lone surrogates and noncharacters.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufdd0-\ufdef]")
LEVELS = (0.3, 1.0, 3.0)


def visible(text: str, kept: str = "") -> str:
    """Control characters become escapes, but for those that are `kept`."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text)


def table_text(table: Table) -> str:
    """A line's intervals stand under it, which keeps the table narrow."""
    lines = [table.header]
    for cells in table.lines:
        texts, intervals = zip(*cells, strict=True)
        lines += [list(texts), list(intervals)] if any(intervals) else [list(texts)]
    lines = [[visible(shortened(cell, _WIDEST_CELL)) for cell in line] for line in lines]
    widths = [max(map(wcswidth, column)) for column in zip(*lines, strict=True)]

    def aligned(line: list[str]) -> str:
        gaps = [" " * (width - wcswidth(cell)) for cell, width in zip(line, widths, strict=True)]
        return "   ".join([line[0] + gaps[0], *map(str.__add__, gaps[1:], line[1:])]).rstrip()

    return "\n".join(map(aligned, lines))


def _as_markdown(table: Table) -> str:
    lines = [
        table.header,
        *(
            [f"{text} ({interval})" if interval else text for text, interval in cells]
            for cells in table.lines
        ),
    ]
    header, *rest = ("| " + " | ".join(map(_escaped, line)) + " |" for line in lines)
    return "\n".join([header, "|---" * len(table.header) + "|", *rest])


def _escaped(text: str) -> str:
    """Keeps a name from being read as Markdown or as HTML."""
    return re.sub(r"([\\`*\[\]<>|&]|(?<!\w)_|_(?!\w))", r"\\\1", visible(text, "\n"))


def examples_text(comparison: Comparison, width: int) -> str:
    """The answers to two rows. One is the student's worst, so that good luck cannot hide its faults."""
    worst = comparison.worst_row()
    rows = [0, worst or 1][: len(comparison.examples)]
    lines, label = [], max(wcswidth(visible(result.name)) for result in comparison.results)
    for row in rows:
        lines.append("\n> " + visible(shortened(prompt_text(comparison.examples[row], 1), 2 * width)))
        for result in (result for result in comparison.results if result.answers):
            text, room = visible(result.answers[row].text), max(width - label - 5, 20)
            lines.append(f"  {visible(result.name):<{label}}  {text[:room]}" + "…" * (len(text) > room))
    return "\n".join(lines)


def shortened(text: str, size: int = _SHOWN_CHARACTERS) -> str:
    return text if len(text) <= size else f"{text[: size // 2]} … {text[-size // 2 :]}"


def prompt_text(example: Example, turns: int | None = _SHOWN_TURNS) -> str:
    """Returns the last so many `turns` of a prompt, or with None all of them."""
    if isinstance(example.prompt, str):
        return example.prompt
    shown = example.prompt[-turns:] if turns else example.prompt
    lines = (f"{turn['role']}: " * (len(shown) > 1) + _with_calls(turn) for turn in shown)
    return "\n".join(lines).replace(IMAGE, "[image] ")


def _with_calls(turn: Message) -> str:
    calls = [
        json.dumps(call["function"], ensure_ascii=False, default=str) for call in turn.get("tool_calls", ())
    ]
    return "\n".join(filter(None, [turn["content"], *calls]))


class Chart(NamedTuple):
    name: str
    lines: dict[str, list[tuple[float, float]]]
    """Points in the picture, by the kind of line."""
    low: float
    high: float
    steps: int


def _chart(history: Sequence[dict[str, Any]], name: str) -> Chart | None:
    series = {}
    for kind, key in (("training", name), ("held-out", f"eval_{name}"), ("teacher", f"eval_teacher_{name}")):
        points = np.array(
            [(log["step"], log[key]) for log in history if math.isfinite(log.get(key, math.nan))]
        )
        if len(points):
            series[kind] = np.array(
                [part.mean(axis=0) for part in np.array_split(points, min(len(points), _MOST_POINTS))]
            )
    if not series:
        return None
    every = np.concatenate(list(series.values()))
    steps, low, high = every[:, 0].max(), every[:, 1].min(), every[:, 1].max()

    def placed(step: float, value: float) -> tuple[float, float]:
        share = (high - value) / (high - low) if high > low else 0.5
        return round(_WIDTH * step / max(steps, 1), 1), round(_HEIGHT * share, 1)

    return Chart(
        name,
        {kind: [placed(*point) for point in points.tolist()] for kind, points in series.items()},
        low,
        high,
        round(steps),
    )


def _worst(places: Sequence[Sequence[Place]]) -> list[tuple[int, str, Place]]:
    """Each row's worst place with the text before it, for the rows where that is worst."""
    found = []
    for row, own in enumerate(places):
        known = [at for at, place in enumerate(own) if math.isfinite(place.loss or math.nan)]
        if known:
            at = max(known, key=lambda at: own[at].loss or 0)
            found.append((row, "".join(place.text for place in own[:at])[-60:], own[at]))
    return sorted(found, key=lambda entry: -(entry[2].loss or 0))[:_WORST_PLACES]


@dataclass(repr=False)
class Report:
    """The result of an evaluation. It prints as its tables, and a notebook shows its page."""

    title: str
    comparison: Comparison | None
    """None for a run that held no rows out."""
    history: Sequence[dict[str, Any]] = ()
    """A run's log."""
    variations: Sequence[tuple[str, str]] = ()
    """Some of a run's prompts, each with a varied one."""

    def __repr__(self) -> str:
        if self.comparison is None:
            return "No rows were held out, so there are no scores."
        estimates = Estimates(self.comparison)
        sentences = [visible(str(each(estimates)), "\n") for each in (tables.note, tables.verdict)]
        return "\n\n".join([*map(table_text, tables.all_tables(estimates)), *filter(None, sentences)])

    def _repr_html_(self) -> str:
        # In a frame, the page's styles stay out of the notebook.
        page = escape("".join(self._page(None, most_rows=SHOWN_ROWS)))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40rem; border: 0"></iframe>'

    def as_json(self) -> dict[str, Any]:
        """Returns what `gold eval --json` prints."""
        return {} if self.comparison is None else Estimates(self.comparison).as_json()

    def as_markdown(self) -> str:
        """Returns the verdict and those of the tables that quote no data."""
        assert self.comparison is not None
        estimates = Estimates(self.comparison)
        shown = [_as_markdown(each) for each in tables.all_tables(estimates) if each.kind in _PUBLIC_TABLES]
        opening, closing = (_escaped(str(each(estimates))) for each in (tables.verdict, tables.note))
        return "\n\n".join(filter(None, [opening, *shown, closing]))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the page and the answers as `gold eval` does, and returns the page's path."""
        folder = Path(folder).expanduser()
        page, answers = folder / EVAL_REPORT, folder / EVAL_ANSWERS
        set_aside(page, answers)
        self.write(page, answers)
        return page

    def write(self, page: Path, answers: Path) -> None:
        if self.comparison and self.comparison.rows:
            _write_pieces(answers, self.comparison.answer_lines())
        _write_pieces(page, self._page(answers.name, most_rows=None))

    def _page(self, answers_file: str | None, most_rows: int | None) -> Iterator[str]:
        comparison = self.comparison
        environment = Environment(
            loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters |= {
            "shown": lambda text: visible(shortened(text), "\n\t"),
            "prompt": prompt_text,
            "level": lambda loss: sum((loss or 0) >= level for level in LEVELS),
        }
        return environment.get_template("report.html").generate(
            title=self.title,
            comparison=comparison,
            estimates=comparison and Estimates(comparison),
            tables=tables,
            charts=list(filter(None, (_chart(self.history, name) for name in _CURVES))),
            worst=_worst(comparison.places) if comparison else (),
            variations=self.variations,
            answers_file=answers_file,
            rows=range(len(comparison.rows) if comparison else 0)[:most_rows],
            limits={
                "rows": SHOWN_ROWS,
                "losses": _SHOWN_LOSSES,
                "places": _SHOWN_PLACES,
                "levels": LEVELS,
                "width": _WIDTH,
                "height": _HEIGHT,
            },
        )


def set_aside(page: Path, answers: Path) -> None:
    """Moves any such files of an earlier report into a new folder beside them."""
    earlier = [path for path in (page, answers) if path.exists()]
    if earlier:
        place = new_folder(page.parent / _EARLIER)
        for path in earlier:
            path.rename(place / path.name)
        print(f"Moved the earlier results in {page.parent} to {place}", file=sys.stderr)


def _write_pieces(path: Path, pieces: Iterable[str]) -> None:
    with disk.staged(path) as place, place.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.writelines(pieces)


def new_folder(parent: Path) -> Path:
    """Makes the first of `parent`/1, `parent`/2 and so on that no other command has made."""
    number = 1
    while True:
        try:
            (parent / str(number)).mkdir(parents=True)
            return parent / str(number)
        except FileExistsError:
            number += 1
