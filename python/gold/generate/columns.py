"""The columns of a store. Every shard has the same, so they are chosen before any is written."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pyarrow

from gold.data.episode import Episode
from gold.data.messages import is_missing
from gold.data.stored import MESSAGE_FIELDS, OWN_COLUMNS, SCORE_COLUMNS, TEACHER_COLUMN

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
    "text_checksum": _TEXT,
    TEACHER_COLUMN: _TEXT,
}
_FOR_SCORES = dict(zip(SCORE_COLUMNS, map(_list, [_ID, _list(_ID), _list(_LOG), _LOG]), strict=True))
_PLAIN_TYPES = {
    frozenset([bool]): pyarrow.bool_(),
    frozenset([int]): pyarrow.int64(),
    frozenset([float]): pyarrow.float64(),
    frozenset([int, float]): pyarrow.float64(),
}
_FOLDED = ("weight", "loss_weight")
_TAKEN = (*_FOR_TEXT, "tools", "system", *OWN_COLUMNS)


class Columns:
    """Those that the rows need, with the data's other columns, which a person may want to filter by."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._kinds: dict[str, set[type]] = defaultdict(set)

    def see(self, episode: Episode, others: Mapping[str, Any]) -> None:
        self._used.update(
            ["messages", "prompt_turns"] if episode.conversational else ["prompt", "completion"]
        )
        self._used.update(
            ["weight"] * (episode.weight != 1), ["chat_template_kwargs"] * bool(episode.template_options)
        )
        for name, value in others.items():
            is_vast = type(value) is int and abs(value) >= 2**63
            self._kinds[name].add(str if is_vast else float if isinstance(value, float) else type(value))

    def schema(self, has_scores: bool) -> pyarrow.Schema:
        text = {name: kind for name, kind in _FOR_TEXT.items() if name in self._used}
        others = {name: _PLAIN_TYPES.get(frozenset(kinds), _TEXT) for name, kinds in self._kinds.items()}
        return pyarrow.schema(text | others | _ALWAYS | (_FOR_SCORES if has_scores else {}))

    def typed(self, others: Mapping[str, Any]) -> dict[str, Any]:
        """A column of lists, or of mixed types, is JSON."""
        return {
            name: (float(value) if float in self._kinds[name] else value)
            if frozenset(self._kinds[name]) in _PLAIN_TYPES
            else (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
            for name, value in others.items()
        }


def other_columns(row: Mapping[str, Any], episode: Episode) -> dict[str, Any]:
    """Those that gold did not read. One whose name would be read from the store gets another."""
    plain = {name: str(name).strip().lower() for name, value in row.items() if not is_missing(value)}
    return {
        f"source_{lower}" if lower in _TAKEN else str(name): row[name]
        for name, lower in plain.items()
        if lower not in episode.columns and lower not in _FOLDED
    }
