"""Reads a call's arguments where a template writes them one by one, and not as a JSON object."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from gold.tokens.chat import TAG, common_prefix

WORD = r"([\w.\-]+)"
KEYS, VALUES, NUMBER = ("ProbeKeyA", "ProbeKeyB"), ("ProbeValueA", "ProbeValueB"), 7654321
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_KINDS = {
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_TOKEN = (
    r"""(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
    r"|(?P<key>[\w.\-][\w.\- ]*?)(?=\s*:)|(?P<word>[\w.+\-]+)|(?P<mark>[][{},:])"
)


class Delimiters(NamedTuple):
    before_text: str
    after_text: str
    before_other: str
    after_other: str
    """Around a value that is not text."""
    separator: str
    closing: str
    escapes: bool
    """Whether text is written as a string literal."""

    @classmethod
    def of(cls, one: str, with_number: str, two: str, with_newline: str) -> "Delimiters":
        """From what each probe has after its first key."""
        before_text, _, rest = one.partition(VALUES[0])
        ending = rest.partition(VALUES[1])[2]
        after_text = through_tag(common_prefix(rest, ending))
        separator = rest.partition(KEYS[1])[0].removeprefix(after_text)
        before_other, _, rest = with_number.partition(str(NUMBER))
        after_other = rest.partition(KEYS[1])[0].removesuffix(separator)
        closing = common_prefix(ending, two.partition(VALUES[1])[2]).removeprefix(after_text).strip()
        closing = closing[0] if closing.startswith((")", "}")) else through_tag(closing)
        escapes = rf"{VALUES[0]}\n" in with_newline
        return cls(before_text, after_text, before_other, after_other, separator, closing, escapes)

    def read(self, text: str, at: int, lead: str, schemas: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """The arguments from `lead` at `at` on, and where they end. `schemas` are the parameters'."""
        arguments = {}
        while key := re.compile(rf"\s*{loosely(lead)}\s*{WORD}").match(text, at):
            arguments[key[1]], at = self._value(text, key.end(), schemas.get(key[1]))
            lead = self.separator
        expect(self.closing, text, at)
        return arguments, at

    def _value(self, text: str, at: int, schema: Any) -> tuple[Any, int]:
        found = None if self.escapes else self._text().match(text, at)
        # A model may escape its quotes, though its template does not.
        if found and not (len(self.after_text) == 1 and "\\" + self.after_text in found[0]):
            has_no_quotes = self.before_text == self.before_other
            return _typed(found[1], schema) if has_no_quotes else found[1], found.end()
        value, at = _literal(text, expect(self.before_other, text, at), self.after_text)
        return value, expect(self.after_other, text, at)

    def _text(self) -> re.Pattern[str]:
        before, after = (re.escape(each).replace("\n", "n?") for each in (self.before_text, self.after_text))
        # A bare quote may be part of the text, so it ends that only before the next key or the closing.
        key = loosely(self.separator) + WORD + re.escape(self.before_other)
        follows = rf"(?=\s*(?:{key}|{loosely(self.closing)}(?!{after})))" if len(self.after_text) == 1 else ""
        # Where the next key has a tag, text that runs into one has lost its end.
        tagged = re.escape(self.separator.strip()) if "<" in self.separator else "(?!)"
        return re.compile(f"{before}((?:(?!{tagged}).)*?){after}{follows}", re.DOTALL)


def _literal(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """A value as JSON or Python writes it, or with bare keys and with its text between `quote` tags."""
    tag = re.escape(quote) if TAG.fullmatch(quote) else "(?!)"
    token = re.compile(rf"\s*(?:{tag}(?P<raw>.*?){tag}|{_TOKEN})", re.DOTALL)
    pieces: list[str] = []
    depth = 0
    while depth or not pieces:
        if (found := token.match(text, at)) is None:
            raise ValueError(f"no value at {at}")
        kind, at = str(found.lastgroup), found.end()
        if kind in ("raw", "key"):
            pieces.append(json.dumps(found[kind]))
        elif found[kind].startswith("'"):
            pieces.append(json.dumps(_python_string(found[kind])))
        else:
            pieces.append(_CONSTANTS.get(found[kind], found[kind]))
            depth += (found[kind] in ("[", "{")) - (found[kind] in ("]", "}"))
    return json.loads(" ".join(pieces), strict=False), at


def _python_string(literal: str) -> str:
    try:
        return ast.literal_eval(literal)
    except SyntaxError as error:
        raise ValueError(error) from None


def _typed(text: str, schema: Any) -> Any:
    """Where text has no quotes, the schema tells. Without one, data is what is written back alike."""
    kinds = _kinds(schema)
    with suppress(ValueError):
        value, end = _literal(text, 0)
        is_whole = not text[end:].strip() and not isinstance(value, str)
        is_allowed = "string" not in kinds or _KINDS.get(type(value), set()) & kinds
        if (
            is_whole
            and is_allowed
            and (kinds or json.dumps(value, ensure_ascii=False) == _CONSTANTS.get(text, text))
        ):
            return value
    return text


def _kinds(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    named = schema.get("type", [])
    own = {named} if isinstance(named, str) else set(named)
    return own.union(["null"] if schema.get("nullable") else [], *map(_kinds, schema.get("anyOf", ())))


def expect(markup: str, text: str, at: int) -> int:
    """Where `markup` ends, if it is next."""
    if (found := re.compile(rf"\s*{loosely(markup)}" if markup else "").match(text, at)) is None:
        raise ValueError(f"expected {markup!r} at {at}")
    return found.end()


def loosely(markup: str) -> str:
    """A pattern that takes any spacing."""
    return r"\s*".join(map(re.escape, markup.split())) + (r"\s*" if markup[-1:].isspace() else "")


def through_tag(markup: str) -> str:
    """Beyond their first tag, two probes may agree by chance."""
    return markup[: tag.end()] if (tag := TAG.search(markup)) else markup
