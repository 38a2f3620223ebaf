"""Writes spans as one self-contained HTML page, with no script."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

from jinja2 import Environment

from gold.cli.viewer import glyphs
from gold.cli.viewer.spans import Span, summary

_MOST_TOKENS, _MOST_CONTEXT = 6000, 500


def write_page(spans: Sequence[Span], names: Sequence[str]) -> str:
    """`names` are the student's and the teacher's."""
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    shown, room = [], _MOST_TOKENS
    for span in spans:
        if span.kind == "context":
            span = replace(span, student=span.student[-_MOST_CONTEXT:], teacher=span.teacher[-_MOST_CONTEXT:])
        if (room := room - len(span.student) - len(span.teacher)) < 0:
            break
        shown.append(span)
    return template.render(
        spans=shown, is_cut=shown != list(spans), names=names, summary=summary(spans), glyphs=glyphs
    )
