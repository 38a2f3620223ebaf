"""Draws spans in a terminal, student above teacher."""

from collections.abc import Iterator, Sequence
from itertools import cycle, zip_longest

from wcwidth import iter_graphemes, wcswidth

from gold.cli.viewer.glyphs import heat_level, in_order, show, show_alternatives, show_text
from gold.cli.viewer.spans import Span, summary

_LABELS = ("         ", "student  ", "teacher  ")
_GROUP_STYLES = tuple(f"30;48;5;{colour}" for colour in (153, 157, 223, 183))
_HEAT_STYLES = tuple(f"30;48;5;{colour}" for colour in (255, 230, 222, 215, 209))
_STYLES = {"left out": "97;41", "context": "2"}
_NARROWEST = 4


def draw(spans: Sequence[Span], columns: int, colour: bool) -> str:
    """Blocks of lines that fit `columns`, a table if the spans have heat, and a summary."""
    full, room = max(columns - len(_LABELS[0]) - 1, _NARROWEST), 0
    blocks: list[list[str]] = []
    for span, shade in zip(spans, cycle(_GROUP_STYLES), strict=False):
        style = _HEAT_STYLES[heat_level(span.heat.loss)] if span.heat else _STYLES.get(span.kind, shade)
        caption = in_order(show_text(span.caption))
        for cells in zip_longest(*(_wrap(cell, full) for cell in [caption, *_cells(span)]), fillvalue=""):
            width = max(map(wcswidth, cells))
            if width > room:
                blocks.append(list(_LABELS))
                room = full
            for line, cell in enumerate(cells):
                blocks[-1][line] += _paint(_pad(cell, width), style, colour and line > 0) + " "
            room -= width + 1
    parts = ["\n".join(line.rstrip(" ") for line in block if line.strip()) for block in blocks]
    if any(span.heat for span in spans):
        parts.append("\n".join(_heat_table(spans, colour)))
    return "\n\n".join([*parts, summary(spans)])


def _cells(span: Span) -> list[str]:
    if span.kind == "context":
        return [f"[{''.join(in_order(show(token)) for token in side)}]" for side in span.sides]
    cells = ["|".join(in_order(show(token)) for token in side) for side in span.sides]
    return cells if span.kind == "group" else [f"«{cell}»" for cell in cells]


def _wrap(cell: str, width: int) -> Iterator[str]:
    piece, used = "", 0
    for grapheme in iter_graphemes(cell):
        if used + (size := wcswidth(grapheme)) > width:
            yield in_order(piece)
            piece, used = "", 0
        piece, used = piece + grapheme, used + size
    yield piece


def _pad(text: str, width: int) -> str:
    return text + " " * (width - wcswidth(text))


def _paint(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if colour else text


def _heat_table(spans: Sequence[Span], colour: bool) -> Iterator[str]:
    rows, styles = (
        [["group", "loss", "student", "teacher", "the student expects", "the teacher expects"]],
        ["1"],
    )
    for span in spans:
        if heat := span.heat:
            opinions = heat.student, heat.teacher
            text = next(_wrap(_cells(span)[0], 24))
            expected = ("  ".join(map(in_order, show_alternatives(side))) for side in opinions)
            rows.append(
                [text, f"{heat.loss:.2f}", *(f"{side.probability:.2g}" for side in opinions), *expected]
            )
            styles.append(_HEAT_STYLES[heat_level(heat.loss)])
    widths = [max(map(wcswidth, column)) for column in zip(*rows, strict=True)]
    for row, style in zip(rows, styles, strict=True):
        cells = list(map(_pad, row, widths))
        yield "  ".join([_paint("  ".join(cells[:2]), style, colour), *cells[2:]]).rstrip(" ")
