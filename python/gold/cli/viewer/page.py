"""Writes spans as one self-contained HTML page, with no script."""

from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment

from gold.cli.viewer import glyphs
from gold.cli.viewer.spans import Span, summary


def write_page(spans: Sequence[Span], names: Sequence[str]) -> str:
    """`names` are the student's and the teacher's."""
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(spans=spans, names=names, summary=summary(spans), glyphs=glyphs)
