"""A row's tokens as spans of context, groups and gaps, drawn in a terminal or as one self-contained page.

Every token is visible and harmless.
"""

import bisect
import codecs
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import cycle, zip_longest
from typing import Literal, NamedTuple

from jinja2 import Environment
from wcwidth import iter_graphemes, wcswidth

from gold.data.example import Turns
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary


class Token(NamedTuple):
    id: int
    spelling: bytes
    name: str | None
    """Only for a token that spells nothing, such as a special one."""

    @classmethod
    def of(cls, vocabulary: Vocabulary, id: int) -> "Token":
        spelling = vocabulary.core.token_bytes(id)
        is_named = not spelling and id < len(vocabulary.core)
        return cls(id, spelling, vocabulary.tokenizer.convert_ids_to_tokens(id) if is_named else None)


class Opinion(NamedTuple):
    """One model on one group."""

    probability: float
    alternatives: list[tuple[Token, float]]
    """Its likeliest tokens at the start of the group."""


class Heat(NamedTuple):
    loss: float
    student: Opinion
    teacher: Opinion


@dataclass
class Span:
    kind: Literal["context", "group", "left out"]
    student: list[Token]
    teacher: list[Token]
    start: int = 0
    """The index of its first student token among those of all the row's completions."""
    heat: Heat | None = None
    caption: str = ""
    """The characters that begin in it, if a token holds only part of one."""

    @property
    def sides(self) -> tuple[list[Token], list[Token]]:
        return self.student, self.teacher

    @property
    def spelling(self) -> bytes:
        student, teacher = (b"".join(token.spelling for token in side) for side in self.sides)
        # The sides of a group differ by at most a leading space, which is not the text's.
        return min(student, teacher, key=len) if self.kind == "group" else student or teacher


def find_spans(aligner: Aligner, turns: Turns) -> Iterator[Span]:
    def tokens(student: Sequence[int], teacher: Sequence[int]) -> tuple[list[Token], list[Token]]:
        return [Token.of(aligner.student, id) for id in student], [
            Token.of(aligner.teacher, id) for id in teacher
        ]

    offset = 0
    for (student_context, student), (teacher_context, teacher) in turns:
        if student_context or teacher_context:
            yield Span("context", *tokens(student_context, teacher_context))
        done, end = (0, 0), (len(student), len(student), len(teacher), len(teacher))
        for s_start, s_end, t_start, t_end in [*aligner.align([student], [teacher]).groups(0), end]:
            if done != (s_start, t_start):
                yield Span(
                    "left out",
                    *tokens(student[done[0] : s_start], teacher[done[1] : t_start]),
                    offset + done[0],
                )
            if s_start < s_end:
                yield Span("group", *tokens(student[s_start:s_end], teacher[t_start:t_end]), offset + s_start)
            done = s_end, t_end
        offset += len(student)


def add_captions(spans: Sequence[Span]) -> None:
    decoder, waiting = codecs.getincrementaldecoder("utf-8")(errors="ignore"), None
    for span in (span for span in spans if span.kind == "group"):
        text = decoder.decode(span.spelling)
        if waiting is not None and text:
            waiting.caption, text, waiting = waiting.caption + text[0], text[1:], None
        if any(
            token.spelling.decode(errors="ignore").encode() != token.spelling
            for side in span.sides
            for token in side
        ):
            span.caption = text
        waiting = waiting or (span if decoder.getstate()[0] else None)


def summary(spans: Sequence[Span]) -> str:
    shown = [span for span in spans if span.kind != "context"]
    groups = [span for span in shown if span.kind == "group"]
    one_to_one = sum(len(group.student) == len(group.teacher) == 1 for group in groups)
    losses = [span.heat.loss for span in groups if span.heat]
    text = (
        f"student tokens: {sum(len(span.student) for span in shown)}, "
        f"teacher tokens: {sum(len(span.teacher) for span in shown)}, "
        f"groups: {len(groups)} ({one_to_one} one-to-one), left out: {len(shown) - len(groups)}"
    )
    if not losses:
        return text
    untaught = f", not taught: {len(groups) - len(losses)}" if len(losses) < len(groups) else ""
    return f"{text}{untaught}, mean loss: {sum(losses) / len(losses):.3f}"


def records(spans: Sequence[Span]) -> Iterator[dict[str, object]]:
    """The groups and the spans left out, for JSON."""
    # A character that is split over several groups goes to the one that completes it.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    for span in (span for span in spans if span.kind != "context"):
        record: dict[str, object] = {
            "text": decoder.decode(span.spelling),
            "student": [token.id for token in span.student],
            "teacher": [token.id for token in span.teacher],
            "matched": span.kind == "group",
        }
        if span.heat:
            record["loss"] = span.heat.loss
            for role, opinion in (("student", span.heat.student), ("teacher", span.heat.teacher)):
                record[f"{role}_probability"] = opinion.probability
                record[f"{role}_alternatives"] = [[token.id, share] for token, share in opinion.alternatives]
        yield record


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
