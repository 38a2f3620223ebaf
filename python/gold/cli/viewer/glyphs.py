"""Makes any token visible, harmless, and of a width that terminals agree on."""

import bisect
import unicodedata

from gold.cli.viewer.spans import Opinion, Token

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
