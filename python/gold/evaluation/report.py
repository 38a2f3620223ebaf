"""A comparison as lines for a terminal, and as one self-contained page."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader
from wcwidth import wcswidth

from gold import disk
from gold.data.example import Example
from gold.evaluation.answers import Place
from gold.evaluation.comparison import Comparison
from gold.tokens.chat import IMAGE

SHOWN_ROWS = 100
_SHOWN_CHARACTERS, _SHOWN_PLACES, _WORST_PLACES, _MOST_POINTS = 2000, 400, 10, 300
_WIDTH, _HEIGHT = 300, 120
_CURVES = ("loss", "bits_per_byte", "top1_agreement", "on_policy_loss")
LEVELS = (0.3, 1.0, 3.0)


def visible(text: str, kept: str = "") -> str:
    """Control characters become escapes. Joiners stay, since scripts and emoji need them."""
    return "".join(c if c.isprintable() or c in kept or c in "\u200c\u200d" else ascii(c)[1:-1] for c in text)


def table_text(comparison: Comparison) -> str:
    lines = [list(map(visible, line)) for line in comparison.table()]
    widths = [max(map(wcswidth, column)) for column in zip(*lines, strict=True)]

    def aligned(line: list[str]) -> str:
        gaps = [" " * (width - wcswidth(cell)) for cell, width in zip(line, widths, strict=True)]
        return "   ".join([line[0] + gaps[0], *map(str.__add__, gaps[1:], line[1:])]).rstrip()

    return "\n".join([*map(aligned, lines), *filter(None, [visible(comparison.note()), comparison.verdict])])


def examples_text(comparison: Comparison, width: int) -> str:
    """The answers to two rows. One is the student's worst, so that good luck cannot hide its faults."""
    worst = comparison.worst_row()
    rows = [0, worst or 1][: len(comparison.examples)]
    lines, label = [], max(wcswidth(visible(result.name)) for result in comparison.results)
    for row in rows:
        lines.append("\n> " + visible(shortened(_prompt(comparison.examples[row], 1), 2 * width)))
        for result in (result for result in comparison.results if result.answers):
            text, room = visible(result.answers[row].text), max(width - label - 5, 20)
            lines.append(f"  {visible(result.name):<{label}}  {text[:room]}" + "…" * (len(text) > room))
    return "\n".join(lines)


def shortened(text: str, size: int = _SHOWN_CHARACTERS) -> str:
    return text if len(text) <= size else f"{text[: size // 2]} … {text[-size // 2 :]}"


def _prompt(example: Example, turns: int = 20) -> str:
    if isinstance(example.prompt, str):
        return example.prompt
    shown = example.prompt[-turns:]
    return "\n".join(f"{turn['role']}: " * (len(shown) > 1) + turn["content"] for turn in shown).replace(
        IMAGE, "[image] "
    )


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


def write_report(
    page: Path,
    answers: Path,
    title: str,
    comparison: Comparison | None,
    history: Sequence[dict[str, Any]] = (),
    variations: Sequence[tuple[str, str]] = (),
) -> None:
    """`history` is a run's log, and `variations` are some of its prompts, each with a varied one."""
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "shown": lambda text: visible(shortened(text), "\n\t"),
        "prompt": _prompt,
        "level": lambda loss: sum((loss or 0) >= level for level in LEVELS),
    }
    text = environment.get_template("report.html").render(
        title=title,
        comparison=comparison,
        charts=list(filter(None, (_chart(history, name) for name in _CURVES))),
        worst=_worst(comparison.places) if comparison else (),
        variations=variations,
        answers_file=answers.name,
        limits={
            "rows": SHOWN_ROWS,
            "places": _SHOWN_PLACES,
            "levels": LEVELS,
            "width": _WIDTH,
            "height": _HEIGHT,
        },
    )
    if comparison and comparison.rows:
        disk.replace(answers, comparison.answers_as_jsonl())
    disk.replace(page, text.encode(errors="replace"))
