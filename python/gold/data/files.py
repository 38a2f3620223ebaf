"""Reads JSON, JSONL and CSV files row by row, as people and spreadsheets save them."""

import csv
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, TextIO
from zipfile import BadZipFile

import fsspec

from gold.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE

Located = tuple[int, Any]
"""The line on which a row starts, and the row."""

_DELIMITERS = ",;\t|"
# What `surrogateescape` makes of bytes that are not text.
_UNDECODED = re.compile("[\udc80-\udcff]")
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")
# JSON may spend six characters on one.
_MAX_WRITTEN = 6 * MAX_ROW_CHARACTERS


class _LineError(Exception):
    """The line and the cause."""


def read_rows(path: str, kind: str) -> Iterator[Located]:
    """`kind` is "json", which covers JSONL, or "csv". The file may be compressed."""
    try:
        with _open(path) as file:
            yield from _JSONReader(file).rows() if kind == "json" else _csv_rows(file)
    except _LineError as error:
        raise ValueError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    except (OSError, EOFError, UnicodeError, BadZipFile, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


@contextmanager
def _open(path: str) -> Iterator[TextIO]:
    def binary() -> Any:
        return fsspec.core.OpenFile(fsspec.filesystem("file"), path, compression="infer")

    with binary() as file:
        encoding = json.detect_encoding(file.read(4))
    with binary() as file:
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape")


def _check_decoded(text: str, first_line: int) -> None:
    if found := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise _LineError(line, f"byte {ord(found[0]) & 0xFF:#x} is not UTF-8. Save the file as UTF-8")


class _JSONReader:
    """One array of rows, or rows one after another. Holds little more than a row at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._line = file, "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=self._mapping)

    def rows(self) -> Iterator[Located]:
        if self._peek() == "[":
            self._skip_to(self._at + 1)
            while self._peek() != "]":
                yield self._row()
                if (mark := self._peek()) not in (",", "]"):
                    raise _LineError(
                        self._line, f"expected ',' or ']' after a row, found {mark or 'the end'!r}"
                    )
                self._skip_to(self._at + (mark == ","))
            self._skip_to(self._at + 1)
            if self._peek():
                raise _LineError(self._line, "there is more after the list of rows")
        while self._peek():
            yield self._row()

    def _row(self) -> Located:
        if (mark := self._peek()) != "{":
            found = self._text[self._at :][:30].partition("\n")[0] if mark else "the end"
            raise _LineError(self._line, f"a row must be a JSON object, found {found!r}")
        while True:
            try:
                row, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise _LineError(self._line, "this row is nested too deeply") from None
            except json.JSONDecodeError as error:
                # No token spans lines, so only a fault on the last line read can come from a cut.
                if "\n" not in self._text[error.pos :] and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                where = "" if line == self._line else f" on line {line}"
                raise _LineError(
                    self._line, f"this row is not valid JSON: {error.msg.removesuffix(' at')}{where}"
                ) from None
            line = self._line
            self._skip_to(end)
            return line, row

    def _mapping(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        for key, value in pairs if len(mapping) < len(pairs) else ():
            if mapping[key] != value:
                raise _LineError(self._line, f"this row gives {key!r} two values")
        return mapping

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
        if len(rest) > _MAX_WRITTEN:
            raise _LineError(self._line, f"this row {TOO_LARGE}")
        if more := self._file.read(max(len(rest), 1 << 16)):
            self._text, self._at = rest + more, 0
            _check_decoded(self._text, self._line)
        return bool(more)


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_WRITTEN), ""), 1):
        if len(line) == _MAX_WRITTEN:
            raise _LineError(number, f"this line {TOO_LARGE}")
        _check_decoded(line, number)
        yield line


def _csv_rows(file: TextIO) -> Iterator[Located]:
    """Cells are text as written: "007" and "None" are answers, and only an empty cell is missing."""
    lines, skipped = _lines(file), 0
    while (first := next(lines, "")) and not first.strip(f'{_DELIMITERS}" \n'):
        skipped += 1
    if declared := re.fullmatch(r"sep=(.)\s*", first):
        first, skipped = next(lines, ""), skipped + 1
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    delimiter = declared[1] if declared else _delimiter(first, skipped + 1)
    spaced = f"{delimiter} " in first and delimiter != "\t"
    reader = csv.reader(chain([first], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            if not header:
                header = _header(cells, line)
            elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                yield line, _csv_row(header, cells, line)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        cause = f"a cell {TOO_LARGE}" if "limit" in str(error) else f"a cell's quotes are malformed: {error}"
        raise _LineError(line, cause) from None


def _delimiter(header: str, line: int) -> str:
    unquoted = re.sub(r'"[^"]*"', "", header)
    found = [delimiter for delimiter in _DELIMITERS if delimiter in unquoted]
    if len(found) > 1:
        raise _LineError(
            line, f"the header has both {found[0]!r} and {found[1]!r}. Put names with one in quotes"
        )
    return found[0] if found else ","


def _header(cells: list[str], line: int) -> list[str]:
    names = [cell.strip() for cell in cells]
    plain = [name.lower() for name in names if name]
    if repeated := [name for name in plain if plain.count(name) > 1]:
        raise _LineError(line, f"the header has {repeated[0]!r} twice")
    return names


def _csv_row(header: list[str], cells: list[str], line: int) -> dict[str, Any]:
    if any(header[len(cells) :]) or any(cells[len(header) :]):
        raise _LineError(
            line,
            f"this row has {len(cells)} cells, but the header {header} has {len(header)}. The header must "
            "come first, and a cell with a delimiter or a line break needs quotes",
        )
    row: dict[str, Any] = {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
    with suppress(KeyError, TypeError, ValueError):
        row["weight"] = float(row["weight"])
    return row
