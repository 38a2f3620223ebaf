"""Draws spans in a terminal, or as one self-contained page, with every token visible and harmless."""

import bisect
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import cycle, zip_longest

from jinja2 import Environment
from wcwidth import iter_graphemes, wcswidth

from gold.cli.viewer.spans import Opinion, Span, Token, summary

# Makes any token visible, harmless, and of a width that terminals agree on.


_WHITESPACE = {" ": "·", "\n": "↵", "\t": "→"}
_DOTTED_CIRCLE = "◌"
_LEFT_TO_RIGHT_MARK = "\u200e"
HEAT_LEVELS = (0.1, 0.3, 1.0, 3.0)
"""The losses at which the heat map gets a shade darker."""


def show(token: Token) -> str:
    return show_text(token.name or token.spelling.decode(errors="backslashreplace")) or "∅"


def show_text(text: str) -> str:
    shown = "".join(map(_glyph, text))
    # A mark at the start would sit on whatever is drawn before it.
    return _DOTTED_CIRCLE + shown if shown and unicodedata.category(shown[0])[0] == "M" else shown


def _glyph(character: str) -> str:
    # Terminals disagree on what a variation selector does to a width.
    if character.isprintable() and "VARIATION SELECTOR" not in unicodedata.name(character, ""):
        return _WHITESPACE.get(character, character)
    return _WHITESPACE.get(character) or ascii(character)[1:-1]


def in_order(text: str) -> str:
    """Keeps a terminal that lays out right-to-left text from moving it past its neighbours."""
    is_right_to_left = any(unicodedata.bidirectional(character) in ("R", "AL", "AN") for character in text)
    return text + _LEFT_TO_RIGHT_MARK if is_right_to_left else text


def heat_level(loss: float) -> int:
    return bisect.bisect(HEAT_LEVELS, loss)


def show_alternatives(opinion: Opinion) -> list[str]:
    return [f"{show(token)} {share:.2f}" for token, share in opinion.alternatives]


# Draws spans in a terminal, student above teacher.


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
        size = wcswidth(grapheme)
        if used + size > width:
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
        heat = span.heat
        if heat:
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


# Writes spans as one self-contained HTML page, with no script.


_MOST_TOKENS, _MOST_CONTEXT = 6000, 500


def write_page(spans: Sequence[Span], names: Sequence[str]) -> str:
    """`names` are the student's and the teacher's."""
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    shown, room = [], _MOST_TOKENS
    for span in spans:
        if span.kind == "context":
            span = replace(span, student=span.student[-_MOST_CONTEXT:], teacher=span.teacher[-_MOST_CONTEXT:])
        room = room - len(span.student) - len(span.teacher)
        if room < 0:
            break
        shown.append(span)
    return template.render(
        spans=shown,
        is_cut=shown != list(spans),
        names=names,
        summary=summary(spans),
        show=show,
        show_text=show_text,
        show_alternatives=show_alternatives,
        heat_level=heat_level,
        HEAT_LEVELS=HEAT_LEVELS,
    )
