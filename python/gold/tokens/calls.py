"""How a chat template writes tool calls and their arguments, and how to read them back from a sample."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from gold.tokens.chat import TAG, Message, after_question, common_prefix

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Reads a call's arguments where a template writes them one by one, and not as a JSON object.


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
    def of(cls, one: str, with_number: str, two: str, with_newline: str) -> Delimiters:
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

    def _value(self, text: str, at: int, schema: object) -> tuple[Any, int]:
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
        found = token.match(text, at)
        if found is None:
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


def _typed(text: str, schema: object) -> Any:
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


def _kinds(schema: object) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    named = schema.get("type", [])
    own = {named} if isinstance(named, str) else set(named)
    return own.union(["null"] if schema.get("nullable") else [], *map(_kinds, schema.get("anyOf", ())))


def expect(markup: str, text: str, at: int) -> int:
    """Where `markup` ends, if it is next."""
    found = re.compile(rf"\s*{loosely(markup)}" if markup else "").match(text, at)
    if found is None:
        raise ValueError(f"expected {markup!r} at {at}")
    return found.end()


def loosely(markup: str) -> str:
    """A pattern that takes any spacing."""
    return r"\s*".join(map(re.escape, markup.split())) + (r"\s*" if markup[-1:].isspace() else "")


def through_tag(markup: str) -> str:
    """Beyond their first tag, two probes may agree by chance."""
    tag = TAG.search(markup)
    return markup[: tag.end()] if tag else markup


# How a chat template writes tool calls, and how to read them back from a sample.


NAME = "ProbeName"
RESULT = {"role": "tool", "content": "ProbeResult", "name": NAME, "tool_call_id": "call00000"}
_OBJECT = '{"name": "'
_ANOTHER_OBJECT = re.compile(r"\s*(?:[,;]\s*|(?=\{))")
Tools = Sequence[Mapping[str, Any]]
"""Their schemas, as chat templates take them."""


def tool_call(name: str, arguments: object, number: int = 0) -> dict[str, Any]:
    # Mistral's template insists on an id of nine characters.
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def probe_call(first: Any = VALUES[0], count: int = 1) -> Message:
    arguments = dict(zip(KEYS, (first, VALUES[1]), strict=True))
    calls = [tool_call(NAME, arguments, number) for number in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def with_arguments_as(kind: type | None, message: Message) -> Message:
    """Most templates take a call's arguments as a dict, and some as JSON in a str."""
    if kind is not str or "tool_calls" not in message:
        return message

    def written(call: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return {**call, "function": {**call["function"], "arguments": text}}

    return {**message, "tool_calls": list(map(written, message["tool_calls"]))}


def probe_arguments(tokenizer: PreTrainedTokenizerBase) -> type | None:
    """The type in which the template takes arguments, if it writes calls."""
    kinds = dict, str
    return next(
        (k for k in kinds if NAME in after_question(tokenizer, with_arguments_as(k, probe_call()))), None
    )


@dataclass(frozen=True)
class CallForm:
    """A call is `opening`, or after the first `next_opening`, then a name, `before_arguments` and those."""

    opening: str = _OBJECT
    next_opening: str = _OBJECT
    before_arguments: str = '", "arguments": '
    delimiters: Delimiters | None = None
    """None if the arguments are JSON."""
    without_arguments: str = ""
    """With `delimiters`, all that follows the name of a call that has none."""

    @classmethod
    def of(cls, one: str, with_number: str, two: str, with_newline: str, bare: str) -> CallForm:
        """From the texts of `PROBES`."""
        opening, _, rest = one.partition(NAME)
        between, has_second, _ = two.partition(VALUES[1])[2].partition(NAME)
        next_opening = _common_suffix(opening, between) if has_second else ""
        if has_second and not next_opening.strip():
            next_opening = between.removeprefix(common_prefix(between, one.rpartition(VALUES[1])[2]))
        before = rest.partition(KEYS[0])[0]
        if before.endswith('{"'):
            return cls(opening, next_opening, before.removesuffix('{"'))
        probes = one, with_number, two or one, with_newline
        delimiters = Delimiters.of(*(text.partition(KEYS[0])[2] for text in probes))
        empty = bare.partition(NAME)[2].partition(delimiters.closing or NAME)[0] if NAME in bare else before
        return cls(opening, next_opening, before, delimiters, empty + delimiters.closing)

    def parse(self, text: str, tools: Tools = ()) -> tuple[str, list[dict[str, Any]]] | None:
        """The text before the first call, and the calls. None if it has none. ValueError if one is broken."""
        first = self._start(self.opening).search(text)
        if first is None:
            return None
        found: re.Match[str] | None = first
        calls: list[dict[str, Any]] = []
        around = text[: first.start()]
        while found:
            name, arguments, end = self._read(text, found, tools)
            calls.append(checked_call(name, arguments, len(calls)))
            found = self._next(text, end)
            around += text[end : found.start() if found else None]
        tag = TAG.search(self.next_opening)
        if tag and tag[0] in around:
            raise ValueError(f"a {tag[0]} opens no call")
        return text[: first.start()], calls

    @property
    def is_one_object(self) -> bool:
        """Whether the name and the arguments are in JSON together."""
        return self.delimiters is None and self.opening.endswith(_OBJECT)

    def _next(self, text: str, end: int) -> re.Match[str] | None:
        """The start of the call after one that ends at `end`."""
        if self.is_one_object and (beside := _ANOTHER_OBJECT.match(text, end)):
            if not self.next_opening:
                raise ValueError("the template takes one call in a turn")
            return beside
        found = self._start(self.next_opening).search(text, end)
        # A comma or a line break opens a call only before the tag that closes them all.
        is_outside = found and self.next_opening.strip() in ("", ",") and TAG.search(text, end, found.start())
        return None if is_outside else found

    def _start(self, opening: str) -> re.Pattern[str]:
        """Without a tag of its own, an opening could be any text, so what follows the name must fit too."""
        is_sure = TAG.search(opening) or "functions." in opening
        if self.is_one_object and opening.endswith(_OBJECT):
            if is_sure:
                return re.compile(rf"{loosely(opening.removesuffix(_OBJECT))}(?=\{{)")
            name = loosely(_OBJECT[1:]) + WORD + loosely(self.before_arguments)
            # In the middle of a line, it is only spoken of.
            return re.compile(rf'(?:^|(?<=[>\n])) *(?=\{{\s*(?:"type":\s*"function",\s*)?{name})')
        follows = "" if is_sure else loosely(self._after_name).replace(NAME, WORD)
        return re.compile(f"{loosely(opening)}{WORD}(?={follows})" if opening else "(?!)")

    @property
    def _after_name(self) -> str:
        """What every call has there."""
        if self.delimiters is None:
            return through_tag(self.before_arguments)
        return common_prefix(self.before_arguments, self.without_arguments)

    def _read(self, text: str, start: re.Match[str], tools: Tools) -> tuple[Any, Any, int]:
        """The name and the arguments of a call, and where they end."""
        at, decode = start.end(), json.JSONDecoder().raw_decode
        if self.is_one_object:
            whole, end = decode(text, at)
            whole, key = whole if isinstance(whole, dict) else {}, self.before_arguments.split('"')[-2]
            return whole.get("name"), whole.get(key, {} if len(whole) == 1 else None), end
        name = start[1]
        if self.delimiters is None:
            # Models differ from their templates in the rest of this markup, as gpt-oss does.
            start_of_json = text.index("{", at)
            between = text[at:start_of_json]
            first = re.match(r"\s*(\w+|.?)", between)
            if not first or first[1] not in ("", *re.findall(r"\w+|.", self.before_arguments)):
                raise ValueError(f"{between!r} follows the name")
            if self.next_opening and self.next_opening in between:
                raise ValueError("a call has no arguments")
            return name, *decode(text, start_of_json)
        empty, lead = (each.replace(NAME, name) for each in (self.without_arguments, self.before_arguments))
        if re.compile(rf"\s*{loosely(empty)}").match(text, at):
            return name, {}, at
        functions = (tool.get("function", tool) for tool in tools)
        parameters: Any = next((each.get("parameters", {}) for each in functions if each["name"] == name), {})
        return name, *self.delimiters.read(text, at, lead, parameters.get("properties", {}))


PROBES = (
    probe_call(),
    probe_call(NUMBER),
    probe_call(count=2),
    probe_call(VALUES[0] + "\n."),
    {**probe_call(), "tool_calls": [tool_call(NAME, {})]},
)


def checked_call(name: Any, arguments: object, number: int) -> dict[str, Any]:
    """Of what a model wrote."""
    if not (isinstance(name, str) and re.fullmatch(WORD, name) and isinstance(arguments, dict)):
        raise ValueError("a call has a name, and arguments by name")
    # An escape can spell half a character, which no tokenizer takes.
    json.dumps(arguments, ensure_ascii=False, default=str).encode()
    return tool_call(name, arguments, number)


def _common_suffix(left: str, right: str) -> str:
    return common_prefix(left[::-1], right[::-1])[::-1]
