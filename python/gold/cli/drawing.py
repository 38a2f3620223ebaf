"""Draws groups in a terminal, student above teacher."""

import unicodedata
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

Token = tuple[int, bytes]

_LABELS = ("student  ", "teacher  ")
_GROUP_STYLES = ("30;48;5;153", "30;48;5;157", "30;48;5;223", "30;48;5;183")
_LEFT_OUT_STYLE = "97;41"
_WHITESPACE = {" ": "·", "\n": "↵", "\t": "→"}


class Span(NamedTuple):
    student: list[Token]
    teacher: list[Token]
    matched: bool


def draw(spans: Sequence[Span], columns: int, colour: bool) -> str:
    blocks: list[list[str]] = []
    room = 0
    for span, style in zip(spans, cycle(_GROUP_STYLES), strict=False):
        cells = ["|".join(_show(spelling) for _, spelling in side) for side in (span.student, span.teacher)]
        if not span.matched:
            cells = [f"«{cell}»" for cell in cells]
        width = max(map(_width, cells))
        if not blocks or width > room:
            blocks.append(list(_LABELS))
            room = columns - len(_LABELS[0])
        for line, cell in enumerate(cells):
            cell += " " * (width - _width(cell))
            blocks[-1][line] += (
                f"\x1b[{style if span.matched else _LEFT_OUT_STYLE}m{cell}\x1b[0m " if colour else f"{cell} "
            )
        room -= width + 1
    drawn = ["\n".join(line.rstrip() for line in block) for block in blocks]
    return "\n\n".join([*drawn, _summary(spans)])


def _summary(spans: Sequence[Span]) -> str:
    groups = [span for span in spans if span.matched]
    one_to_one = sum(len(group.student) == len(group.teacher) == 1 for group in groups)
    return (
        f"student tokens: {sum(len(span.student) for span in spans)}, "
        f"teacher tokens: {sum(len(span.teacher) for span in spans)}, "
        f"groups: {len(groups)} ({one_to_one} one-to-one), left out: {len(spans) - len(groups)}"
    )


def _show(spelling: bytes) -> str:
    """Whitespace, control characters and parts of characters all become visible."""
    text = spelling.decode(errors="backslashreplace")
    return (
        "".join(_WHITESPACE.get(char) or (char if char.isprintable() else ascii(char)[1:-1]) for char in text)
        or "∅"
    )


def _width(text: str) -> int:
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)
