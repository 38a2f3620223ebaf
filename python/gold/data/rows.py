"""Reads a row of a data set as a prompt and, if it has one, a completion."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from gold.chat import Message


@dataclass(frozen=True)
class Example:
    prompt: str | list[Message]
    completion: str | None
    template_options: dict[str, Any]
    weight: float

    @property
    def conversational(self) -> bool:
        return not isinstance(self.prompt, str)


def read_row(row: Mapping[str, Any], text_field: str) -> Example:
    if not isinstance(row, Mapping):
        raise ValueError(f"a row must be a mapping of columns, got {row!r:.80}")
    options = _from_json(row.get("chat_template_kwargs")) or {}
    if not isinstance(options, Mapping):
        raise ValueError(f"'chat_template_kwargs' must be a mapping, got {options!r:.80}")
    options = {"tools": _from_json(row.get("tools")) or None, **options}
    return Example(
        *_prompt_and_completion(row, text_field),
        template_options={name: value for name, value in options.items() if value is not None},
        weight=_weight(row.get("weight")),
    )


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value else value


def _prompt_and_completion(row: Mapping[str, Any], text_field: str) -> tuple[str | list[Message], str | None]:
    prompt, completion = row.get("prompt"), row.get("completion")
    if row.get("messages") is not None:
        return _split_last_turn(_messages(row["messages"], "messages"))
    if prompt is None:
        if row.get(text_field) is None:
            present = [name for name, value in row.items() if value is not None]
            raise ValueError(f"a row needs 'messages', 'prompt' or {text_field!r}, but has only {present}")
        return "", _text(row[text_field], text_field)
    if isinstance(completion, list):
        opening = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _messages(prompt, "prompt")
        )
        conversation, answer = _split_last_turn(opening + _messages(completion, "completion"))
        if answer is None:
            raise ValueError(f"'completion' must end with an assistant turn, not {completion[-1]['role']!r}")
        return conversation, answer
    return (
        _messages(prompt, "prompt") if isinstance(prompt, list) else _text(prompt, "prompt"),
        None if completion is None else _text(completion, "completion"),
    )


def _split_last_turn(messages: list[Message]) -> tuple[list[Message], str | None]:
    *earlier, last = messages
    if last["role"] != "assistant":
        return messages, None
    if not earlier:
        raise ValueError("a conversation needs a turn before the assistant's")
    for key in ("tool_calls", "reasoning_content", "thinking"):
        if last.get(key):
            raise ValueError(f"the last assistant turn has {key!r}, but only its 'content' can be supervised")
    return earlier, last["content"]


def _messages(value: Any, column: str) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise ValueError(f"{column!r} must be a non-empty list of messages, got {value!r:.80}")
    messages = []
    for index, message in enumerate(value):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"{column}[{index}] must have a 'role' and a 'content', got {message!r:.80}")
        # Arrow fills in None for keys that only some messages have, and templates test for the key.
        present = {key: field for key, field in message.items() if field is not None}
        content = present.get("content", "" if "tool_calls" in present else None)
        text = _text(content, f"{column}[{index}]['content']")
        messages.append({**present, "role": message["role"].lower(), "content": text})
    return messages


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, got {value!r:.80}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds the lone surrogate {value[error.start]!r}") from None
    return value


def _weight(value: Any) -> float:
    if value is None:
        return 1.0
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"'weight' must be a number that is not negative, got {value!r:.80}")
    return float(value)
