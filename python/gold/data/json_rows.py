"""Reads JSON and JSONL row by row, with the line of each."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from gold.data.lines import MAX_WRITTEN, LineError, Located, check_decoded
from gold.data.rows import TOO_LARGE

_SPACE = re.compile(r"[ \t\n\r\ufeff]*")


class _Number(float):
    """Remembers how it was typed."""

    def __init__(self, text: str) -> None:
        self.text = text


def _as_typed(row: dict[str, Any], is_text: Callable[[str], bool]) -> dict[str, Any]:
    """A column or a message's content of 3.10 is that text. Numbers further in are a tool's, and stay."""
    for key, value in row.items():
        is_lost = isinstance(value, _Number) and (repr(value) != value.text or value.is_integer())
        if is_lost and is_text(key.strip().lower()):
            row[key] = value.text
    return row


class JSONReader:
    """One array of rows, or rows one after another. Holds little more than a row at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._line = file, "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=self._mapping, parse_float=_Number)

    def rows(self) -> Iterator[Located]:
        if self._peek() == "[":
            self._skip_to(self._at + 1)
            while self._peek() != "]":
                yield self._row()
                if (mark := self._peek()) not in (",", "]"):
                    raise LineError(
                        self._line, f"expected ',' or ']' after a row, found {mark or 'the end'!r}"
                    )
                self._skip_to(self._at + (mark == ","))
            self._skip_to(self._at + 1)
            if self._peek():
                raise LineError(self._line, "there is more after the list of rows")
        while self._peek():
            yield self._row()

    def _row(self) -> Located:
        if (mark := self._peek()) != "{":
            found = self._text[self._at :][:30].partition("\n")[0] if mark else "the end"
            raise LineError(self._line, f"a row must be a JSON object, found {found!r}")
        while True:
            try:
                row, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise LineError(self._line, "this row is nested too deeply") from None
            except json.JSONDecodeError as error:
                # No token spans lines, so only a fault on the last line read can come from a cut.
                if "\n" not in self._text[error.pos :] and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                where = "" if line == self._line else f" on line {line}"
                raise LineError(
                    self._line, f"this row is not valid JSON: {error.msg.removesuffix(' at')}{where}"
                ) from None
            line = self._line
            self._skip_to(end)
            return line, _as_typed(row, "weight".__ne__)

    def _mapping(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        for key, value in pairs if len(mapping) < len(pairs) else ():
            if mapping[key] != value:
                raise LineError(self._line, f"this row gives {key!r} two values")
        is_message = "role" in mapping or "from" in mapping
        return _as_typed(mapping, ("content", "value").__contains__) if is_message else mapping

    def _peek(self) -> str:
        """The next character that is not white space, or none at the end."""
        while True:
            self._skip_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _skip_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > MAX_WRITTEN:
            raise LineError(self._line, f"this row {TOO_LARGE}")
        if more := self._file.read(max(len(rest), 1 << 16)):
            self._text, self._at = rest + more, 0
            check_decoded(self._text, self._line)
        return bool(more)
