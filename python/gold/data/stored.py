"""What a store from `gold generate` holds: its manifest, and rows with a teacher's scores.

Needs no pyarrow.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gold.data.example import Example
from gold.data.messages import RefusedRowError
from gold.tokens.chat import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The rows of a store, which `gold generate` writes: an example, its teacher, and that teacher's scores.


FORMAT_VERSION = 1
TEACHER_COLUMN, REWARD_COLUMN = "teacher_info", "teacher_reward"
KEY_COLUMN, CONVERTED_COLUMN = "row_key", "converted_columns"
SAMPLE_COLUMN = "teacher_sample"
"""Only in a store with rewards, which read it: the answer as the teacher wrote it, in JSON."""
EARLIER_TURN_COLUMN = "is_earlier_turn"
"""Of a conversation that is stored a turn at a time: whether the row's answer was part of its prompt."""
SOURCE_COLUMN = "prompt_source"
"""Only in a store with added prompts: `written`, `varied`, or None for one of the data's."""
ORIGIN_OF_PROMPTS = "origin_of_prompts"
"""In the manifest of such a store: a checksum of what the added prompts were made from."""
SCORE_COLUMNS = ("teacher_input_ids", "top_ids", "top_logprobs", "tail_logprobs")
OWN_COLUMNS = (
    TEACHER_COLUMN,
    *SCORE_COLUMNS,
    "is_cut_off",
    "is_by_teacher",
    "prompt_turns",
    "source_row",
    "text_checksum",
    REWARD_COLUMN,
    SAMPLE_COLUMN,
    KEY_COLUMN,
    CONVERTED_COLUMN,
)
MESSAGE_FIELDS = ("role", "content", "reasoning_content")
"""Any others are JSON in `extra`, so that every shard has the same types."""


class TeacherInfo(NamedTuple):
    name: str
    revision: str | None
    commit: str | None
    fingerprint: str
    tokenizer_name: str | None = None
    vocabulary: str | None = None
    """The tokenizer's fingerprint."""
    head_width: int = 0
    stop_ids: tuple[int, ...] = ()
    top_k: int | None = None
    """None if the store holds only text."""
    temperature: float = 1.0
    """Of the scores, and not of the samples."""
    context: dict[str, Any] | None = None
    """The options that gave the teacher a text of its own to read. Older stores do not say, and have None."""
    columns: dict[str, str] | None = None
    """The options that named the source's columns, such as `dataset_prompt_field`, if any were set."""

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **self._asdict()})


class Stored(NamedTuple):
    teacher: TeacherInfo
    is_edited: bool
    is_by_teacher: bool
    """Whether the teacher wrote the completion, and did not only score it."""
    scores: list[Any]
    """The values of `SCORE_COLUMNS`. The last three have None for each token that is only context."""


def check_version(version: Any, name: Any) -> None:
    if version > FORMAT_VERSION:
        raise RefusedRowError(f"{name} has format {version}, which needs a newer gold")


@lru_cache(maxsize=64)
def read_teacher(text: str) -> TeacherInfo:
    try:
        fields = json.loads(text)
        check_version(fields["format_version"], "the store")
        fields = {"context": None, "columns": None} | fields
        return TeacherInfo(*map(fields.__getitem__, TeacherInfo._fields))
    except (json.JSONDecodeError, AttributeError, LookupError, TypeError) as error:
        raise RefusedRowError(f"the store's {TEACHER_COLUMN!r} is damaged: {error!r}") from None


def is_stored(row: object) -> bool:
    return isinstance(row, Mapping) and "format_version" in str(row.get(TEACHER_COLUMN))[:64]


def has_added_prompt(row: Mapping[str, Any]) -> bool:
    """Whether it is a store's row whose prompt was written or varied, and so is of no row of the data."""
    return (
        is_stored(row) and row.get(SOURCE_COLUMN) in ("written", "varied") and row.get("source_row") is None
    )


def with_source_values(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A store's row, with the source data's own value in each cell that Parquet could not hold as it was.

    Such a cell is JSON, or a whole number in a column of floats.
    """
    converted = row.get(CONVERTED_COLUMN)
    if not isinstance(converted, list) or not converted:
        return row
    restored = dict(row)
    for name in converted:
        value = row.get(name)
        if isinstance(value, float) and value.is_integer():
            restored[name] = int(value)
        elif isinstance(value, str):
            # A cell that the user has since replaced stays as it is.
            with suppress(ValueError):
                restored[name] = json.loads(value)
    return restored


def with_source_answer(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A row for the user's functions. A store's `messages` end with the source's answer, if that had one.

    The teacher's would pass for the right one there.
    """
    own = row.get("source_completion")
    if own is None or not (is_stored(row) and row.get("messages")):
        return row
    last = own if isinstance(own, Mapping) else {"role": "assistant", "content": own}
    return {**row, "messages": [*row["messages"][:-1], last]}


def vocabulary_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    return _digest(sorted(tokenizer.get_vocab().items()))


def text_checksum(example: Example) -> str:
    """Stores hold it, so what it covers is fixed."""
    text = example.prompt, example.completion, example.last_turn, example.template_options
    return _digest([*text, example.is_cut_off])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def write_text(example: Example) -> dict[str, Any]:
    """The columns that hold a finished example."""
    row = {"is_cut_off": example.is_cut_off, "weight": example.weight}
    if isinstance(example.prompt, str):
        return {"prompt": example.prompt, "completion": example.completion, **row}
    turns = [*example.prompt, example.last_turn or {"role": "assistant", "content": example.completion}]
    options = example.template_options
    return {
        "messages": list(map(_write_message, turns)),
        "chat_template_kwargs": _as_json(options),
        "prompt_turns": example.prompt_turns,
        **row,
    }


def _write_message(message: Message) -> dict[str, Any]:
    # Any weight but 0 has become the row's.
    extra = {
        key: value
        for key, value in message.items()
        if key not in MESSAGE_FIELDS and key != "loss_weight" and (key != "weight" or value == 0)
    }
    return {**{key: message.get(key) for key in MESSAGE_FIELDS}, "extra": _as_json(extra)}


def _as_json(mapping: Mapping[str, Any]) -> str | None:
    return json.dumps(mapping, ensure_ascii=False, default=str) if mapping else None


def read_message(message: object) -> Message:
    if not isinstance(message, Mapping) or "role" not in message:
        raise RefusedRowError("a store's 'messages' must stay a list of messages. Save it as Parquet or JSON")
    fields = {key: value for key, value in message.items() if value is not None}
    extra = json.loads(fields.pop("extra", "{}"))
    return {"content": "", **fields, **extra}


# What a store's folder says of itself. Reading it needs no pyarrow, so the trainer does not either.


MANIFEST, TOKENIZER = "gold_store.json", "tokenizer"
UNANSWERED = "unanswered"
"""In the manifest of a finished store: how many rows are left out because they got no answer."""


def count_rows(manifest: Mapping[str, Any]) -> int:
    return sum(split["rows"] for split in manifest["splits"].values())


def read_manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
        manifest = json.loads(path.read_bytes())
        check_version(manifest["format_version"], path)
        return {**manifest, "splits": dict(manifest["splits"])}
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
