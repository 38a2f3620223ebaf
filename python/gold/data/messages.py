"""Reads the values of a row as text and as chat messages."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from difflib import get_close_matches
from numbers import Real
from typing import Any

import numpy as np

from gold.tokens.chat import IMAGE, Message
from gold.tokens.turn import FIELDS
from gold.types import RowSource

# Values of an Arrow table that say more than a plain number or dict does.
#
# To a reward function or a collator they are the number and the dict that `datasets` gives. gold reads them
# through `as_written`.


class Label(int):
    """The number of a class, from a column of `ClassLabel`s."""

    name: str | None
    """None for a row that has no label, which `datasets` numbers -1."""


class ShortFloat(float):
    """A number from a column of float32 or float16, which Python gives with more digits than it had."""

    written: float


class Struct(dict[str, Any]):
    """An object from a column in which every object has the keys of all, with None for those it lacked."""


def as_written(value: object) -> Any:
    """Returns `value` as JSON would have held it: labels by name, dates as text, and no filler in structs."""
    if isinstance(value, Label):
        return value.name
    if isinstance(value, ShortFloat):
        return value.written
    if isinstance(value, Struct):
        return {key: as_written(item) for key, item in value.items() if item is not None}
    if type(value) is dict:
        return {key: as_written(item) for key, item in value.items()}
    # pandas gives Parquet's lists as arrays. One with more dimensions may be an image.
    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = value.tolist()
    if isinstance(value, list):
        return [as_written(item) for item in value]
    if isinstance(value, date | time):
        return date_text(value)
    return value


def date_text(value: date | time) -> str:
    """Returns ISO 8601. Spreadsheets and pandas keep a date as its midnight, which is left out."""
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value)


def typed_rows(rows: RowSource) -> Any:
    """Returns `rows`, or for a data set of `datasets`, a view of it with its `Label`s and `Struct`s."""
    if not hasattr(rows, "features"):
        return rows
    # Training on a list must work without `datasets`, as on a machine that only checks its GPU.
    from gold.data.arrow import typed_view

    return typed_view(rows)


_ROLES = {
    **dict.fromkeys(["human", "customer", "user"], "user"),
    **dict.fromkeys(["ai", "gpt", "chatgpt", "bard", "bing", "bot", "model", "assistant"], "assistant"),
    **dict.fromkeys(["chatbot", "agent", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "tool"], "tool"),
    **dict.fromkeys(["developer", "system"], "system"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text")
_KEYS_OF_A_TEXT_PART = {"type", "text", "value", "content", *_TEXT_PARTS, "index", "id", "extras", "_meta"}
_KEYS_OF_A_TEXT_PART |= {"annotations", "citations", "cache_control", "logprobs", "parsed"}
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text")
# As JSON, or as pandas writes a list of dicts.
_WRITTEN_CONVERSATION = re.compile(
    r"""\s*\[\s*\{(\s*(['"])(role|from|content|value)\2\s*:|'.*'role': '(system|user|assistant)')""",
    re.IGNORECASE,
)
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_IMAGE_PARTS = ("image", "image_url", "input_image", "image_path", "image_binary")
_IMAGE_KEYS = ("image", "image_url", "image_path", "url", "path", "source", "binary", "content", "index")
IMAGE_COLUMNS = ("image", "images")
WEIGHT_COLUMNS = ("weight", "loss_weight", "loss weight", "loss-weight", "lossweight")
MEDIA = ("audio", "audios", "video", "videos")


class RefusedRowError(ValueError):
    """A row that stops the run, where any other faulty row is left out."""


class RejectedAnswerError(ValueError):
    """A sound row whose answer the data marks as bad."""


def refuse_media(name: str, kind: str) -> RefusedRowError:
    return RefusedRowError(f"{name} holds {kind}, but gold reads only text and images, not audio or video")


def is_missing(value: object) -> bool:
    """pandas writes a missing value as NaN, and `datasets` a missing label as -1."""
    if isinstance(value, Label):
        return value.name is None
    return value is None or (isinstance(value, float) and math.isnan(value))


def by_plain_name(values: Mapping[Any, Any]) -> dict[str, Any]:
    """The values that are there, under their keys in lower case."""
    plain: dict[str, Any] = {}
    for key, value in values.items():
        # Where two keys differ only in case, the one that is written as gold names it wins.
        name = str(key).strip().lower()
        if not is_missing(value) and (name not in plain or key == name):
            plain[name] = value
    return plain


def from_json(value: object, name: str) -> Any:
    """A table's cell holds a list or a mapping as JSON, or as Python prints it."""
    if isinstance(value, str) and value:
        refuse_printed_array(value, name)
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            if value.startswith(("[", "{")):
                with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                    return _without_nulls(ast.literal_eval(value))
            raise ValueError(f"{name} is text, and neither JSON nor a Python list: {error}") from None
    return _without_nulls(value)


_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_IN_AN_OBJECT = rf"\{{(?=')(?:{_QUOTED}|[^'\"])*?"
# The first items of a list have no comma between them, or a value is `array([…])`.
_PRINTED_ARRAY = re.compile(rf"\[{_QUOTED}\s+['\"]|\[{_IN_AN_OBJECT}\}}\s+\{{'|\[?{_IN_AN_OBJECT}array\(\[")


def is_printed_array(text: str) -> bool:
    """Whether `text` holds a list as NumPy prints it. Python would read its items as one."""
    return bool(_PRINTED_ARRAY.match(text))


def refuse_printed_array(text: str, name: str) -> None:
    if is_printed_array(text):
        raise ValueError(f"{name} was written as a NumPy array, with no commas. Save the data as JSONL")


def _without_nulls(value: object) -> Any:
    """Arrow fills in None for keys that other rows have. A null argument or default is meant."""
    if isinstance(value, Mapping):
        kept = {key: item for key, item in value.items() if item is not None or key == "default"}
        return {
            key: item if _is_arguments(key, value) else _without_nulls(item) for key, item in kept.items()
        }
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_arguments(key: str, parent: Mapping[str, Any]) -> bool:
    """A tool's description has `parameters` too, which are a schema."""
    is_schema = isinstance(parent[key], Mapping) and "properties" in parent[key]
    return key == "arguments" or (key in _ARGUMENTS and "name" in parent and not is_schema)


def read_text(value: object, name: str) -> str:
    """Returns the text of a string, a number, a boolean, a date, or a list of a message's parts."""
    value = as_written(value)
    if isinstance(value, list):
        return "".join(_read_part(part, f"{name}[{index}]") for index, part in enumerate(value))
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, Real):
        # One decimal in a column makes floats of its whole numbers, so these lose their point.
        return np.format_float_positional(value, trim="-") if isinstance(value, float) else str(value)
    if not isinstance(value, str):
        is_column = isinstance(value, Mapping) and "0" in value
        remedy = '. From pandas, save it with orient="records"' * is_column
        raise ValueError(f"{name} must be text, got {value!r:.80}{remedy}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds the lone surrogate {value[error.start]!r}") from None
    return value.replace(IMAGE, "\ufffd")


def read_answer(value: object, name: str) -> str:
    """An answer as the text to teach. An object, a list or a boolean is written as JSON."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    value = as_written(value)
    if isinstance(value, Mapping | list | tuple) and not _is_content(value):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return read_text(value, name)


def _is_content(value: object) -> bool:
    """Whether `value` is the parts of a message, and not data such as [{"type": "CITY", "text": "Oslo"}]."""

    if not (isinstance(value, list) and value):
        return False

    def is_part(part: object) -> bool:
        if not isinstance(part, Mapping):
            return False
        fields = by_plain_name(part)
        if "type" not in fields:
            return list(fields) == ["text"] and len(value) == 1
        if _part_kind(part) in _TEXT_PARTS:
            return fields.keys() <= _KEYS_OF_A_TEXT_PART
        return _part_kind(part) in (*_IMAGE_PARTS, *MEDIA)

    return all(map(is_part, value))


def _read_part(part: object, name: str) -> str:
    fields, kind = by_plain_name(part) if isinstance(part, Mapping) else {}, _part_kind(part)
    is_record = kind == "text" and len(fields) != 1 and fields.keys().isdisjoint(["type", "text"])
    if is_record:
        raise ValueError(f"{name} must be a part with a 'type' and a 'text', got {part!r:.80}")
    if kind in _IMAGE_PARTS:
        return IMAGE
    if kind not in _TEXT_PARTS:
        if kind.startswith("tool"):
            raise RefusedRowError(f"{name} is a {kind!r} part. Give it as 'tool_calls', or as a 'tool' turn")
        raise refuse_media(name, f"a part of type {kind!r}")
    return read_text(_part_value(part), f"{name}['text']")


def _part_kind(part: object) -> str:
    fields = by_plain_name(part) if isinstance(part, Mapping) else {}
    return str(
        fields.get("type") or next((key for key in (*MEDIA, *_IMAGE_PARTS) if key in fields), "text")
    ).lower()


def _part_value(part: Any) -> Any:
    fields = by_plain_name(part)
    return next(
        (fields[key] for key in ("text", "value", "content", "summary", _part_kind(part)) if key in fields),
        None,
    )


def is_conversation(value: object) -> bool:
    """As opposed to text, or to a list of its parts."""
    if isinstance(value, str) and _WRITTEN_CONVERSATION.match(value) and re.search("role|from", value, re.I):
        return True
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(ValueError):
            value = json.loads(value)
    first = value[0] if isinstance(value, list) and value else None
    return value == [] or (
        isinstance(first, Mapping) and bool({"role", "from"} & by_plain_name(first).keys())
    )


def is_dialogue(answer: Any) -> bool:
    """Whether an answer is a list of turns, and not data such as [{"from": "Oslo", "to": "Rome"}]."""
    if not is_conversation(answer):
        return False
    try:
        turns = from_json(answer.strip(), "the answer") if isinstance(answer, str) else answer
    except ValueError:
        # Reading it as turns gives the cause.
        return True
    first = by_plain_name(turns[0]) if turns else {}
    has_words = bool(first.keys() & {"content", "tool_calls", *FIELDS})
    if "role" in first:
        return has_words
    return "from" in first and (has_words or isinstance(first.get("value"), str | list))


def read_messages(value: object, column: str) -> list[Message]:
    value = from_json(value, repr(column)) if isinstance(value, str) else value
    if not isinstance(value, list) or not value:
        raise ValueError(f"{column!r} must be a non-empty list of messages, got {value!r:.80}")
    is_filled = _has_been_in_arrow(value)
    return [_read_message(message, f"{column}[{index}]", is_filled) for index, message in enumerate(value)]


def _has_been_in_arrow(messages: list[Any]) -> bool:
    """Whether messages were copied out of an Arrow table, as by `list(dataset)` or `dataset.to_json`.

    Arrow gives every message the keys of all, so that even a user's or a tool's turn has `tool_calls` of
    None. It has then also given every call the arguments of all.
    """
    if not all(isinstance(turn, Mapping) and turn.keys() == messages[0].keys() for turn in messages):
        return False
    return any(turn.get("tool_calls", ()) is None and turn.get("role") != "assistant" for turn in messages)


def _read_message(message: object, name: str, is_filled: bool) -> Message:
    fields = by_plain_name(message) if isinstance(message, Mapping) else {}
    if str(fields.get("extra")).startswith('{"'):
        # A store keeps a message's calls there, and people copy its `messages` to other files.
        with suppress(ValueError):
            fields |= json.loads(fields.pop("extra"))
    is_sharegpt = "role" not in fields
    role = fields.pop("from" if is_sharegpt else "role", None)
    if not isinstance(role, str):
        raise ValueError(f"{name} must have a 'role' and a 'content', got {message!r:.80}")
    role = unicodedata.normalize("NFKC", role).strip().lower()
    if is_sharegpt and role not in _ROLES:
        raise ValueError(f"{name} is from {role!r}, which is none of {list(_ROLES)}")
    # Some templates have roles of their own, so only a slip of the pen is an error.
    if role not in _ROLES and get_close_matches(role, ["assistant"], cutoff=0.8):
        raise ValueError(f"{name} is from {role!r}, whose turns are not taught. Did you mean 'assistant'?")
    if role not in _ROLES and role.rstrip(".:") in _ROLES:
        raise ValueError(f"{name} is from {role!r}. Did you mean {role.rstrip('.:')!r}?")
    for kind in MEDIA:
        if fields.get(kind):
            raise refuse_media(name, repr(kind))
    key = "value" if is_sharegpt and "content" not in fields else "content"
    if _ROLES.get(role) != "tool" and isinstance(fields.get(key), Mapping) and _is_content([fields[key]]):
        fields[key] = [fields[key]]
    calls = from_json(fields.pop("tool_calls", None), f"{name}['tool_calls']")
    # OpenAI's older form.
    calls = calls or fields.pop("function_call", None)
    if role in ("function_call", "tool_call"):
        fields[key], calls = _written_calls(fields.get(key), name)
    elif _ROLES.get(role) == "assistant" and isinstance(parts := fields.get(key), list):
        thoughts = [_part_value(part) for part in parts if _part_kind(part) in _REASONING_PARTS]
        if thoughts:
            fields["reasoning_content"] = "".join(read_text(thought, name) for thought in thoughts)
        calls = calls or [
            from_json(_part_value(part), name) for part in parts if _part_kind(part) == "tool_call"
        ]
        fields[key] = [part for part in parts if _part_kind(part) not in (*_REASONING_PARTS, "tool_call")]
    if "reasoning_details" in fields and not any(map(fields.get, FIELDS)):
        fields["reasoning_content"] = fields.pop("reasoning_details")
    fields |= {field: _reasoning(fields[field]) for field in FIELDS if field in fields}
    if calls:
        fields["tool_calls"] = _read_calls(calls, f"{name}['tool_calls']", is_filled)
    if _ROLES.get(role) == "tool" and is_data(fields.get(key)):
        fields[key] = json.dumps(fields[key], ensure_ascii=False, default=str)
    has_more = calls or any(map(fields.get, FIELDS))
    parts = fields.pop(key, "" if has_more else None)
    # Ollama lists a turn's images beside its text.
    beside = [image for column in IMAGE_COLUMNS for image in listed_images(fields.pop(column, None))]
    content = IMAGE * len(beside) + read_text(parts, f"{name}[{key!r}]")
    if IMAGE in content:
        inside = parts if isinstance(parts, list) else []
        fields["images"] = beside + [_image_of(part) for part in inside if _part_kind(part) in _IMAGE_PARTS]
    return {**fields, "role": _ROLES.get(role, role), "content": content}


def is_data(value: object) -> bool:
    """Whether `value` is an object or a list of records, and not text or the parts of a message."""
    if not isinstance(value, list):
        return isinstance(value, Mapping)
    has_unread_parts = any(_part_kind(part).startswith(("tool", "input_", *MEDIA)) for part in value)
    return not (_is_content(value) or has_unread_parts)


def _image_of(part: Any) -> Any:
    fields = by_plain_name(part)
    if isinstance(fields.get("binary"), str):
        # Oumi writes an image's bytes so in JSON.
        return f"data:;base64,{fields['binary']}"
    return next((fields[key] for key in _IMAGE_KEYS if key in fields), None)


def listed_images(value: object) -> list[Any]:
    """From one, from a list, or from a table's cell with a list."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[]")):
        value = from_json(value.strip(), "the list of images")
    images = value if isinstance(value, list | tuple) else [value]
    return [
        image for image in images if not (is_missing(image) or (isinstance(image, str) and not image.strip()))
    ]


def _reasoning(value: object) -> Any:
    """Hosted APIs give it as parts, some of them encrypted."""
    if isinstance(value, list):
        return "\n\n".join(text for text in map(_reasoning, value) if text and isinstance(text, str))
    if isinstance(value, Mapping):
        return _reasoning(next(filter(None, map(value.get, ("text", "content", *FIELDS, "summary"))), ""))
    return value


def _written_calls(value: object, name: str) -> tuple[str, Any]:
    """LLaMA-Factory's turn: JSON with one call or several, perhaps in tags and after a think block."""
    if not isinstance(value, str):
        return "", value
    tagged = _TAGGED_CALL.findall(value)
    if tagged:
        return _TAGGED_CALL.sub("", value).rstrip(), [from_json(call.strip(), name) for call in tagged]
    thought, closing, calls = value.rpartition("</think>")
    return thought + closing, from_json(calls.strip(), name)


def _read_calls(calls: Any, name: str, is_filled: bool) -> list[dict[str, Any]]:
    """Templates take the arguments as a mapping, but OpenAI's format has them as JSON."""
    read = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or "name" not in function:
            raise ValueError(f"each of {name} needs a function with a 'name', got {call!r:.80}")
        key = next((key for key in _ARGUMENTS if function.get(key) is not None), "arguments")
        arguments = function.get(key)
        if not isinstance(arguments, Mapping) or is_filled:
            arguments = from_json(arguments, f"the arguments in {name}") or {}
        function = {
            **{other: item for other, item in function.items() if other != key},
            "arguments": arguments,
        }
        read.append(
            {**call, "function": function} if "function" in call else {**function, "function": function}
        )
    return read
