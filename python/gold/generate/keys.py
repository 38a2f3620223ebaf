"""Knows a row by its content, so that its answer is found again after the data has been edited."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gold.data.example import Example
from gold.data.stored import write_text
from gold.models.identity import digest


def checksum(value: Any) -> str:
    """Of nested lists and mappings. It is the same in every process."""
    return digest([json.dumps(value, sort_keys=True, default=_as_text).encode()])


def _as_text(value: Any) -> str:
    # Many objects print their address in memory.
    return re.sub(r" at 0x\w+", "", str(value))


class RowKeys:
    """Gives each row a key. Equal rows are counted, so that each has its own key and its own answer."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def of_example(self, example: Example) -> str:
        return self.of_text(write_text(example), example.completion is None, example.privileged_context)

    def of_text(self, row: Mapping[str, Any], is_question: bool, context: str | None) -> str:
        """From a store's columns of text. If `is_question`, the answer is the teacher's, and does not count.

        Stores hold the result, so what it covers is fixed.
        """
        *prompt, answer = row.get("messages") or [row["prompt"], row["completion"]]
        given = None if is_question else [answer, row["is_cut_off"]]
        content = checksum([prompt, given, row.get("chat_template_kwargs"), row.get("prompt_turns"), context])
        self._seen[content] += 1
        return checksum([content, self._seen[content]])
