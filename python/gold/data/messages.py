"""Reads the values of a row as text and as chat messages."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from gold.tokens.chat import Message

_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["ai", "gpt", "chatgpt", "bard", "bing", "bot", "model", "assistant"], "assistant"),
    **dict.fromkeys(["observation", "function_response", "tool"], "tool"),
    **dict.fromkeys(["developer", "system"], "system"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")


class RefusedRowError(ValueError):
    """A row that stops the run, where any other faulty row is left out."""


def refuse_media(name: str, kind: str) -> RefusedRowError:
    return RefusedRowError(
        f"{name} holds {kind}, but gold trains on text only, not on images, audio or video"
    )


def is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def by_plain_name(values: Mapping[Any, Any]) -> dict[str, Any]:
    """The values that are there, under their keys in lower case."""
    plain: dict[str, Any] = {}
    for key, value in values.items():
        # Where two keys differ only in case, the one that is written as gold names it wins.
        if not is_missing(value) and ((name := str(key).strip().lower()) not in plain or key == name):
            plain[name] = value
    return plain


def from_json(value: Any, name: str) -> Any:
    """A table's cell holds a list or a mapping as JSON. Arrow fills in None for keys that others have."""
    if isinstance(value, str) and value:
        try:
            return json.loads(value)
        except ValueError as error:
            raise ValueError(f"{name} is text, and not JSON either: {error}") from None
    return _without_nulls(value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def read_text(value: Any, name: str) -> str:
    if isinstance(value, list):
        return "".join(_read_part(part, f"{name}[{index}]") for index, part in enumerate(value))
    if isinstance(value, Real):
        # One decimal in a column makes floats of its whole numbers, so these lose their point.
        return np.format_float_positional(value, trim="-") if isinstance(value, float) else str(value)
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, got {value!r:.80}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds the lone surrogate {value[error.start]!r}") from None
    return value


def _read_part(part: Any, name: str) -> str:
    if not isinstance(part, Mapping):
        raise ValueError(f"{name} must be a part with a 'type' and a 'text', got {part!r:.80}")
    fields = by_plain_name(part)
    kind = str(fields.get("type") or next((key for key in MEDIA if key in fields), "text")).lower()
    if kind not in _TEXT_PARTS:
        raise refuse_media(name, f"a part of type {kind!r}")
    return read_text(fields.get("text"), f"{name}['text']")


def is_conversation(value: Any) -> bool:
    """As opposed to text, or to a list of its parts."""
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(ValueError):
            value = json.loads(value)
    first = value[0] if isinstance(value, list) and value else None
    return value == [] or (
        isinstance(first, Mapping) and bool({"role", "from"} & by_plain_name(first).keys())
    )


def read_messages(value: Any, column: str) -> list[Message]:
    value = from_json(value, repr(column)) if isinstance(value, str) else value
    if not isinstance(value, list) or not value:
        raise ValueError(f"{column!r} must be a non-empty list of messages, got {value!r:.80}")
    return [_read_message(message, f"{column}[{index}]") for index, message in enumerate(value)]


def _read_message(message: Any, name: str) -> Message:
    fields = by_plain_name(message) if isinstance(message, Mapping) else {}
    is_sharegpt = "role" not in fields
    role = fields.pop("from" if is_sharegpt else "role", None)
    if not isinstance(role, str):
        raise ValueError(f"{name} must have a 'role' and a 'content', got {message!r:.80}")
    role = role.strip().lower()
    if is_sharegpt and role not in _ROLES:
        raise ValueError(f"{name} is from {role!r}, which is none of {list(_ROLES)}")
    for kind in (kind for kind in MEDIA if fields.get(kind)):
        raise refuse_media(name, repr(kind))
    if calls := from_json(fields.pop("tool_calls", None), f"{name}['tool_calls']"):
        fields["tool_calls"] = _read_calls(calls, f"{name}['tool_calls']")
    key = "value" if is_sharegpt and "content" not in fields else "content"
    if _ROLES.get(role) == "tool" and isinstance(fields.get(key), Mapping):
        fields[key] = json.dumps(fields[key], ensure_ascii=False, default=str)
    content = read_text(fields.pop(key, "" if calls else None), f"{name}[{key!r}]")
    return {**fields, "role": _ROLES.get(role, role), "content": content}


def _read_calls(calls: Any, name: str) -> list[dict[str, Any]]:
    """Templates take the arguments as a mapping, but OpenAI's format has them as JSON."""
    read = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or "name" not in function:
            raise ValueError(f"each of {name} needs a function with a 'name', got {call!r:.80}")
        arguments = from_json(function.get("arguments"), f"the arguments in {name}") or {}
        function = {**function, "arguments": arguments}
        read.append(
            {**call, "function": function} if "function" in call else {**function, "function": function}
        )
    return read
