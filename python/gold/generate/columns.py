"""The columns of a store. Every shard has the same, so they are chosen before any is written."""

import json
import re
from collections.abc import Mapping
from datetime import date, time, timedelta
from functools import reduce
from typing import Any

import pyarrow

from gold.data.example import Example
from gold.data.messages import WEIGHT_COLUMNS, as_written, is_missing
from gold.data.rows import TEACHER_ID
from gold.data.stored import (
    CONVERTED_COLUMN,
    KEY_COLUMN,
    MESSAGE_FIELDS,
    OWN_COLUMNS,
    SAMPLE_COLUMN,
    SCORE_COLUMNS,
    TEACHER_COLUMN,
)

_TEXT, _ID, _LOG, _list = pyarrow.string(), pyarrow.int32(), pyarrow.float32(), pyarrow.list_
_FOR_TEXT = {
    "messages": _list(pyarrow.struct(dict.fromkeys([*MESSAGE_FIELDS, "extra"], _TEXT))),
    **dict.fromkeys(["prompt", "completion", "chat_template_kwargs"], _TEXT),
    "weight": pyarrow.float64(),
    "prompt_turns": _ID,
}
_ALWAYS = {
    "is_cut_off": pyarrow.bool_(),
    "is_by_teacher": pyarrow.bool_(),
    "source_row": pyarrow.int64(),
    KEY_COLUMN: _TEXT,
    "text_checksum": _TEXT,
    TEACHER_COLUMN: _TEXT,
}
_FOR_SCORES = dict(zip(SCORE_COLUMNS, map(_list, [_ID, _list(_ID), _list(_LOG), _LOG]), strict=True))
OF_THE_TEACHER = (
    *("messages", "prompt", "completion", "chat_template_kwargs", "prompt_turns", SAMPLE_COLUMN),
    *(*_ALWAYS, *_FOR_SCORES),
)
_NULL, _INTEGER, _FLOAT = pyarrow.null(), pyarrow.int64(), pyarrow.float64()
_PLAIN_TYPES = {type(None): _NULL, bool: pyarrow.bool_(), str: _TEXT, bytes: pyarrow.binary()}
# A float holds whole numbers exactly up to here.
_MOST_EXACT = 2**53
_MOST_DEPTH = 8
# JSON can hold half of a surrogate pair, and Arrow cannot.
_SURROGATE = re.compile("[\ud800-\udfff]")
_TAKEN = (*_FOR_TEXT, "tools", "system", *OWN_COLUMNS)


class Columns:
    """The columns that the rows need, and the data's other columns, for filters and reward functions."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._types: dict[str, pyarrow.DataType | None] = {}
        """Of the other columns. None where no one type holds every value."""
        self._has_integers: set[str] = set()
        self._has_vast_integers: set[str] = set()

    def see(self, example: Example, others: Mapping[str, Any]) -> None:
        self._used.update(
            ["messages", "prompt_turns"] if example.conversational else ["prompt", "completion"]
        )
        self._used.update(
            ["weight"] if example.weight != 1 else [],
            ["chat_template_kwargs"] if example.template_options else [],
        )
        for name, value in others.items():
            old, new = self._types.get(name, _NULL), _type_of(value)
            if new == _INTEGER:
                self._has_integers.add(name)
                if abs(value) > _MOST_EXACT:
                    self._has_vast_integers.add(name)
            if {old, new} <= {_INTEGER, _FLOAT} and _FLOAT in (old, new):
                self._types[name] = None if name in self._has_vast_integers else _FLOAT
            else:
                self._types[name] = _common_type(old, new)

    def schema(self, has_scores: bool) -> pyarrow.Schema:
        columns = {name: kind for name, kind in _FOR_TEXT.items() if name in self._used}
        columns |= {name: _TEXT if kind is None else kind for name, kind in self._types.items()}
        if None in self._types.values() or any(self._types[name] == _FLOAT for name in self._has_integers):
            columns[CONVERTED_COLUMN] = _list(_TEXT)
        return pyarrow.schema(columns | _ALWAYS | (_FOR_SCORES if has_scores else {}))

    def typed(self, others: Mapping[str, Any]) -> dict[str, Any]:
        """The cells that hold `others`, with the names of those that `with_source_values` turns back."""
        converted: dict[str, Any] = {}
        for name, value in others.items():
            if self._types[name] is None and _type_of(value) != _TEXT:
                text = json.dumps(value, ensure_ascii=False, default=str)
                converted[name] = json.dumps(value, default=str) if _SURROGATE.search(text) else text
            elif self._types[name] == _FLOAT and isinstance(value, int):
                converted[name] = float(value)
        return {**others, **converted, CONVERTED_COLUMN: list(converted)}


def teachers_part(row: Mapping[str, Any]) -> dict[str, Any]:
    """The cells of a stored row that the teacher's work went into, without those of the source data."""
    return {name: row[name] for name in OF_THE_TEACHER if row.get(name) is not None}


def _type_of(value: object, depth: int = 0) -> pyarrow.DataType | None:
    """The Arrow type that gives `value` back as it is, or None if there is none."""
    if depth > _MOST_DEPTH:
        return None
    if isinstance(value, list):
        item = reduce(_common_type, (_type_of(each, depth + 1) for each in value), _NULL)
        return None if item is None else _list(item)
    if isinstance(value, dict):
        fields = {key: _type_of(item, depth + 1) for key, item in value.items()}
        is_struct = fields and None not in fields.values() and all(isinstance(key, str) for key in fields)
        return pyarrow.struct(fields) if is_struct else None
    if isinstance(value, str) and _SURROGATE.search(value):
        return None
    if isinstance(value, int) and not isinstance(value, bool):
        return _INTEGER if abs(value) < 2**63 else None
    if isinstance(value, float):
        return _FLOAT
    if isinstance(value, date | time | timedelta):
        return pyarrow.scalar(value).type
    return _PLAIN_TYPES.get(type(value))


def _common_type(one: pyarrow.DataType | None, other: pyarrow.DataType | None) -> pyarrow.DataType | None:
    """The type that holds values of both. Unlike Arrow's own promotion, it adds no key to a mapping."""
    if one is None or other is None:
        return None
    if one == other or _NULL in (one, other):
        return other if one == _NULL else one
    if pyarrow.types.is_list(one) and pyarrow.types.is_list(other):
        item = _common_type(one.value_type, other.value_type)
        return None if item is None else _list(item)
    if pyarrow.types.is_struct(one) and pyarrow.types.is_struct(other):
        ours, theirs = ({field.name: field.type for field in struct} for struct in (one, other))
        if ours.keys() == theirs.keys():
            fields = {name: _common_type(ours[name], theirs[name]) for name in ours}
            return None if None in fields.values() else pyarrow.struct(fields)
    return None


def other_columns(row: Mapping[str, Any], example: Example) -> dict[str, Any]:
    """Those that gold did not read. One whose name would be read from the store gets another."""
    plain = {name: str(name).strip().lower() for name, value in row.items() if not is_missing(value)}
    return {
        # A store keeps no names of classes, and a teacher is known by its name.
        f"source_{lower}" if lower in _TAKEN else str(name): (
            as_written(row[name]) if lower == TEACHER_ID else row[name]
        )
        for name, lower in plain.items()
        if lower not in example.columns and lower not in WEIGHT_COLUMNS
    }
