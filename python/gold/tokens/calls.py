"""How a chat template writes tool calls, and how to read them back from a sample."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gold.tokens.chat import TAG, Message, after_question, common_prefix

NAME = "ProbeName"
_WORD = r"([\w.\-]+)"
_KEYS, _VALUES, _NUMBER = ("ProbeKeyA", "ProbeKeyB"), ("ProbeValueA", "ProbeValueB"), 7654321


def tool_call(name: str, arguments: Any, number: int = 0) -> dict[str, Any]:
    # Mistral's template insists on an id of nine characters.
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def probe_call(first: Any = _VALUES[0], count: int = 1) -> Message:
    arguments = dict(zip(_KEYS, (first, _VALUES[1]), strict=True))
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


def probe_arguments(tokenizer: Any) -> type | None:
    """The type in which the template takes arguments, if it writes calls."""
    kinds = dict, str
    return next(
        (k for k in kinds if NAME in after_question(tokenizer, with_arguments_as(k, probe_call()))), None
    )


class Delimiters(NamedTuple):
    before_key: str
    before_text: str
    after_text: str
    before_other: str
    """What follows the key of a value that is not text."""


@dataclass(frozen=True)
class CallForm:
    """A call is `opening`, or after the first `next_opening`, then a name, `before_arguments` and those."""

    opening: str = '{"name": "'
    next_opening: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    delimiters: Delimiters | None = None
    """None if the arguments are JSON."""

    @classmethod
    def of(cls, one: str, with_number: str, two: str) -> "CallForm":
        """From the texts of `PROBES`."""
        opening, _, rest = one.partition(NAME)
        between, has_second, _ = two.partition(_VALUES[1])[2].partition(NAME)
        next_opening = _common_suffix(opening, between) if has_second else ""
        if has_second and not next_opening.strip():
            next_opening = between.removeprefix(common_prefix(between, one.rpartition(_VALUES[1])[2]))
        before, _, arguments = rest.partition(_KEYS[0])
        if before.endswith('{"'):
            return cls(opening, next_opening, before.removesuffix('{"'))
        before_text, _, rest = arguments.partition(_VALUES[0])
        after_text = common_prefix(rest, rest.partition(_VALUES[1])[2])
        # Beyond their first tag, the two may agree by chance.
        after_text = after_text[: tag.end()] if (tag := TAG.search(after_text)) else after_text
        before_key = _common_suffix(before, rest.removeprefix(after_text).partition(_KEYS[1])[0])
        before_other = with_number.partition(_KEYS[0])[2].partition(str(_NUMBER))[0]
        return cls(
            opening, next_opening, before, Delimiters(before_key, before_text, after_text, before_other)
        )

    def parse(self, text: str) -> tuple[str, list[dict[str, Any]]] | None:
        """The text before the first call, and the calls. None if it has none. ValueError if one is broken."""
        if (first := self._start(self.opening).search(text)) is None:
            return None
        found: re.Match[str] | None = first
        calls: list[dict[str, Any]] = []
        while found:
            read = self._json if self.delimiters is None else self._delimited
            arguments, end = read(text, found.end())
            calls.append(tool_call(found[1], arguments, len(calls)))
            found = self._next.search(text, end)
        return text[: first.start()], calls

    @cached_property
    def _next(self) -> re.Pattern[str]:
        return self._start(self.next_opening)

    def _start(self, opening: str) -> re.Pattern[str]:
        """Without a tag of its own, an opening could be any text, so what follows the name must fit too."""
        follows = self.before_arguments
        follows = follows[: tag.end()] if (tag := TAG.search(follows)) else follows
        is_sure = TAG.search(opening) or "functions." in opening
        check = "" if is_sure else f"(?={_loosely(follows)})"
        return re.compile(_loosely(opening) + _WORD + check if opening else "(?!)")

    def _json(self, text: str, at: int) -> tuple[Any, int]:
        return json.JSONDecoder().raw_decode(text, text.index("{", at))

    def _delimited(self, text: str, at: int) -> tuple[Any, int]:
        assert self.delimiters is not None
        before_key, before_text, after_text, before_other = map(re.escape, self.delimiters)
        pattern = rf"{before_key}{_WORD}(?:{before_text}(.*?){after_text}|{before_other})"
        arguments = {}
        while found := re.compile(pattern, re.DOTALL).search(text, at):
            if (later := self._next.search(text, at)) and later.start() <= found.start():
                break
            arguments[found[1]], at = found[2], found.end()
            if found[2] is None:
                arguments[found[1]], at = json.JSONDecoder().raw_decode(text, at)
            elif before_text == before_other:
                arguments[found[1]] = _typed(found[2])
        return arguments, at


PROBES = probe_call(), probe_call(_NUMBER), probe_call(count=2)


def _typed(text: str) -> Any:
    """Where text has no quotes, what reads as JSON is taken for it."""
    if text in ("True", "False"):
        return text == "True"
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if json.dumps(value, ensure_ascii=False) == text and not isinstance(value, str) else text


def _loosely(markup: str) -> str:
    return r"\s*".join(map(re.escape, markup.split())) + (r"\s*" if markup[-1:].isspace() else "")


def _common_suffix(left: str, right: str) -> str:
    return common_prefix(left[::-1], right[::-1])[::-1]
