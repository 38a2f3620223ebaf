"""Reads the rows of JSON, JSONL and CSV files and of workbooks, each with its line."""

import csv
import datetime
import json
import operator
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import partial
from io import BytesIO
from itertools import chain, islice, tee
from typing import IO, Any, TextIO

import fsspec.compression

from gold.data.images import NAMED_FOR_IMAGES
from gold.data.messages import WEIGHT_COLUMNS, read_text
from gold.data.shapes import MAX_ROW_CHARACTERS, TOO_LARGE

# What the readers of text files share.


Located = tuple[int, Any]
"""The line on which a row starts, and the row. A table's line of totals has None for a row."""

# JSON may spend six characters on one.
MAX_WRITTEN = 6 * MAX_ROW_CHARACTERS


class LineError(Exception):
    """The line and the cause."""


# Refuses a small file that unpacks to a vast one, before any of it is read as rows.


MAX_RATIO, ALWAYS_ALLOWED_BYTES = 500, 64_000_000
# A stream does not say how large it is, so it is judged by this much of its start.
_PROBED_BYTES = 1 << 20


def check_unpacked_size(packed: int, unpacked: int) -> None:
    if unpacked > max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed):
        raise OSError(
            f"it unpacks to more than {ALWAYS_ALLOWED_BYTES // 10**6} MB, and to more than the limit of "
            f"{MAX_RATIO} times its size. If that is right, save it without compression"
        )


def check_zip(file: IO[bytes]) -> None:
    """Checks a zip archive or a workbook by the sizes that it declares, past which Python does not read."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    check_unpacked_size(sum(each.compress_size for each in members), sum(each.file_size for each in members))


def check_stream(file: IO[bytes], compression: str) -> None:
    """Checks a file under one of fsspec's compressions, such as gzip, by unpacking its start."""
    unpacked = 0
    with fsspec.compression.compr[compression](file, mode="rb") as stream:
        while file.tell() < _PROBED_BYTES and (chunk := stream.read(1 << 20)):
            unpacked += len(chunk)
            check_unpacked_size(file.tell(), unpacked)


# Reads JSON and JSONL row by row, with the line of each.


_SPACE = re.compile(r"[ \t\n\r\ufeff]*")
# Such as -Infinity, or the two escapes of an emoji.
_LONGEST_LITERAL = 16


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
                mark = self._peek()
                if mark not in (",", "]"):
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
        mark = self._peek()
        if mark != "{":
            found = self._text[self._at :][:30].partition("\n")[0] if mark else "the end"
            raise LineError(self._line, f"a row must be a JSON object, found {found!r}")
        while True:
            try:
                row, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise LineError(self._line, "this row is nested too deeply") from None
            except json.JSONDecodeError as error:
                is_near_end = len(self._text) - error.pos < _LONGEST_LITERAL
                may_be_cut = is_near_end or error.msg.startswith("Unterminated string")
                if may_be_cut and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                where = "" if line == self._line else f" on line {line}"
                raise LineError(
                    self._line, f"this row is not valid JSON: {error.msg.removesuffix(' at')}{where}"
                ) from None
            line = self._line
            self._skip_to(end)
            return line, _as_typed(row, lambda name: name not in WEIGHT_COLUMNS)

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
        more = self._file.read(max(len(rest), 1 << 16))
        if more:
            self._text, self._at = rest + more, 0
        return bool(more)


# Reads CSV files and the sheets of a workbook, whose first row names the columns.


_DELIMITERS = ",;\t|"
_QUOTED, _OPEN_CELL = re.compile(r'"[^"]*"'), re.compile(rf'(^|[{_DELIMITERS}]) ?"')
_HEADER_FIRST = "The header must come first, with no title above it"
# Three decimals could as well be thousands.
_DECIMAL_COMMA = re.compile(r"\s*(0,\d+|\d+,(\d{1,2}|\d{4,}))\s*")
_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|sum|summe|gesamt|totaal|totale|итого|合计|总计|合計)"
    r"( rows)?[\s:=]*(\d+( \w+)?)?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(average|avg|mean|median|count|min(imum)?|max(imum)?)[\s:=]*", re.IGNORECASE)
_AMOUNT = re.compile(r"[-+$€£]?\s*\d[\d.,'\s]*[%$€£]?")
_TEXT_COLUMNS = {"messages", "conversations", "conversation", "prompt", "instruction", "question", "text"}
_MOST_TOTALS = 8
_TOP_LINES, _TOP_COLUMNS = 100, 256
# Excel's own limits.
MAX_COLUMNS, MAX_SHEET_ROWS = 16_384, 1_048_576


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_WRITTEN), ""), 1):
        if len(line) == MAX_WRITTEN:
            raise LineError(number, f"this line {TOO_LARGE}")
        # Files that are joined with `cat` keep their byte order marks.
        yield line.removeprefix("\ufeff")


def csv_rows(file: TextIO, usual_delimiter: str) -> Iterator[Located]:
    """Cells are text as written: "007" and "None" are answers, and only an empty cell is missing."""
    lines, skipped = _lines(file), 0
    while (first := next(lines, "")) and not first.strip(f'{_DELIMITERS}" \n'):
        skipped += 1
    declared = re.fullmatch(r"sep=(.)\s*", first)
    if declared:
        first, skipped = next(lines, ""), skipped + 1
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = _header_lines(first, lines)
    unquoted = _QUOTED.sub("x", "".join(top)).partition("\n")[0]
    delimiter = declared[1] if declared else _delimiter(unquoted, skipped + 1, usual_delimiter)
    spaced = f"{delimiter} " in unquoted and delimiter != "\t"
    written, kept = tee(chain(top, lines))
    reader = csv.reader(written, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    line = skipped + 1

    def records() -> Iterator[tuple[int, list[str]]]:
        nonlocal line
        for cells in reader:
            spanned = list(islice(kept, skipped + reader.line_num + 1 - line))
            tabs = [text.count("\t") for text in spanned if text.strip()]
            # Many programs write tab-separated text with no quoting at all.
            if delimiter == "\t" and len(tabs) > 1 and len(cells) > 1 and set(tabs) == {len(cells) - 1}:
                raise LineError(
                    line,
                    "a quote here joins several lines that each look like a row. "
                    "Put the cell in quotes, and double the quotes inside it",
                )
            # Files that are joined with `cat` repeat that line.
            if not (declared and spanned[0].strip() == declared[0].strip()):
                yield line, cells
            line += len(spanned)

    try:
        yield from _rows(records(), has_decimal_comma=delimiter != ",")
    except csv.Error as error:
        cause = f"a cell {TOO_LARGE}" if "limit" in str(error) else f"a cell's quotes are malformed: {error}"
        raise LineError(line, cause) from None


def _header_lines(first: str, lines: Iterator[str]) -> list[str]:
    """Returns the `first` line, with as many more as a name in quotes runs on to."""
    top = [first]
    for _ in range(_TOP_LINES):
        is_open = _OPEN_CELL.search(_QUOTED.sub("x", "".join(top)))
        more = next(lines, "") if is_open else ""
        if not more:
            break
        top.append(more)
    return top


def _delimiter(header: str, line: int, usual: str) -> str:
    """`usual` is the one that the file's name stands for."""
    if usual == "\t" and usual in header:
        return usual
    found = [delimiter for delimiter in _DELIMITERS if delimiter in header]
    if len(found) > 1:
        raise LineError(
            line, f"the header has both {found[0]!r} and {found[1]!r}. Put names with one in quotes"
        )
    return found[0] if found else usual


def _header(cells: list[str], line: int) -> list[str]:
    if len(cells) > MAX_COLUMNS:
        raise LineError(line, f"the header has more than the limit of {MAX_COLUMNS:,} columns")
    names = [cell.strip() for cell in cells]
    counts = Counter(name.lower() for name in names if name)
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise LineError(line, f"the header has {repeated[0]!r} twice")
    return names


def _sums_up(cells: list[str], words: re.Pattern[str], has_index: bool) -> bool:
    """Whether `cells` have one of the `words`, and after it nothing but numbers."""
    word, *others = filter(None, map(str.strip, cells))
    if has_index and word.isdecimal() and others:
        word, *others = others
    return bool(words.fullmatch(word)) and all(map(_AMOUNT.fullmatch, others))


def _without_totals(records: Iterable[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str] | None]]:
    """Yields the records that have any text, with None for the lines of totals that end the table."""
    tail: list[tuple[int, list[str]]] = []
    has_index = False
    for place, (line, cells) in enumerate(record for record in records if any(map(str.strip, record[1]))):
        if place == 0:
            # pandas writes its index under a header with no first name.
            has_index = not cells[0].strip()
        tail.append((line, cells))
        is_summary = _sums_up(cells, _TOTAL, has_index) or _sums_up(cells, _STATISTIC, has_index)
        if len(tail) > _MOST_TOTALS or not is_summary:
            yield from tail
            tail = []
    has_total = any(_sums_up(cells, _TOTAL, has_index) for _, cells in tail)
    yield from ((line, None if has_total else cells) for line, cells in tail)


def _rows(records: Iterable[tuple[int, list[str]]], has_decimal_comma: bool) -> Iterator[Located]:
    header: list[str] = []
    for line, cells in _without_totals(records):
        if cells is None:
            yield line, None
            continue
        stripped = [cell.strip() for cell in cells]
        if stripped == header:
            continue
        if not header:
            header = _header(cells, line)
            named = max(at for at, name in enumerate(header, 1) if name)
            continue
        if any(header[len(cells) :]) or any(cells[len(header) :]):
            raise LineError(
                line,
                f"this row has {len(cells)} cells, but the header {header} has {len(header)}. "
                f"{_HEADER_FIRST}, and a cell with a delimiter or a line break needs quotes",
            )
        if any(stripped[1:]) and not any(header[1:]):
            raise LineError(
                line, f"the header names only {header[0]!r}, but this row has more. {_HEADER_FIRST}"
            )
        if any(stripped[named:]):
            raise LineError(line, "this row has a cell past the header's last name. Name it, or use quotes")
        row: dict[str, Any] = {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
        for name in (name for name in row if name.lower() in WEIGHT_COLUMNS and row[name]):
            with suppress(ValueError):
                has_comma = has_decimal_comma and _DECIMAL_COMMA.fullmatch(row[name])
                row[name] = float(row[name].replace(",", ".") if has_comma else row[name])
        yield line, row


class Workbook:
    """An .xlsx file, whose sheets are unpacked as they are read."""

    def __init__(self, content: bytes) -> None:
        # It takes a moment to import, and few runs need it.
        from openpyxl import load_workbook
        from openpyxl.reader.excel import ExcelReader

        check_zip(BytesIO(content))
        try:
            self.values, self._formulas = (
                load_workbook(BytesIO(content), read_only=True, data_only=only) for only in (True, False)
            )
        except TypeError as error:
            raise OSError(f"{error}. Save the workbook again, or as CSV") from None
        if not self.values.worksheets:
            raise OSError("it has no sheet that gold can read. Save it as an ordinary workbook, or as CSV")
        reader = ExcelReader(BytesIO(content), read_only=True)
        reader.read_manifest()
        reader.read_workbook()
        self._archive = reader.archive
        self._paths = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}

    def rows(self, sheet: str) -> Iterator[Located]:
        records = _sheet_records(self.values[sheet], self._formulas[sheet])
        xml = self._archive.read(self._paths[sheet])
        rows = _rows(_with_merged_cells(records, _merged_cells(xml)), has_decimal_comma=True)
        # A drawing may also be a chart.
        has_pictures = re.search(rb"[<:]drawing ", xml) and any(
            "/media/" in name for name in self._archive.namelist()
        )
        return _without_pasted_pictures(rows) if has_pictures else rows


def _merged_cells(xml: bytes) -> dict[tuple[int, int], int]:
    """Returns the last line of each of a sheet's merged cells, by its first line and column.

    openpyxl tells these only of a sheet that it has loaded whole.
    """
    from openpyxl.utils import range_boundaries

    ranges = re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml)
    corners = (range_boundaries(each.decode()) for each in ranges)
    return {(top, left): bottom for left, top, _, bottom in corners}


def _without_pasted_pictures(rows: Iterable[Located]) -> Iterator[Located]:
    """Yields the `rows` of a sheet that has pictures, unless an empty cell seems to lie under one."""
    for line, row in rows:
        if row and any(cell is None and NAMED_FOR_IMAGES.search(name) for name, cell in row.items()):
            raise LineError(
                line, "pasted pictures cannot be read. Give their files' paths in a column `image`"
            )
        yield line, row


def sheets_of_notes(workbook: Any) -> list[str]:
    """Returns the names of the sheets that share no column with those whose columns gold knows."""
    tops = {}
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()
        lines = sheet.iter_rows(max_row=_TOP_LINES, max_col=_TOP_COLUMNS, values_only=True)
        words = ({cell.strip().lower() for cell in line if isinstance(cell, str)} for line in lines)
        # More than the first line, or a table under a title would pass for notes.
        tops[sheet.title] = list(filter(None, words))
    firsts = [top[0] for top in tops.values() if top]
    headers = list(filter(_is_known_header, firsts))
    columns = _TEXT_COLUMNS.union(*headers)
    return [name for name, top in tops.items() if headers and top and all(map(columns.isdisjoint, top))]


def _is_known_header(names: set[str]) -> bool:
    # By itself, `input` could as well head a sheet of notes.
    return bool(names & _TEXT_COLUMNS or (names & {"input", "query"} and len(names) > 1))


def _with_merged_cells(
    records: Iterable[tuple[int, list[str]]], last_lines: dict[tuple[int, int], int]
) -> Iterator[tuple[int, list[str]]]:
    """Gives the text of a merged cell to each row that it spans."""
    above: dict[int, tuple[str, int]] = {}
    header_end = 0
    for line, texts in records:
        if line <= header_end:
            raise LineError(line, "the header's cells are merged over several lines. Give it one line")
        if not header_end:
            header_end = max((end for (top, _), end in last_lines.items() if top == line), default=line)
        is_total = above and _sums_up(texts, _TOTAL, has_index=False)
        for index, (text, last_line) in above.items():
            if line <= last_line and not is_total:
                texts[index] = text
        for index, text in enumerate(texts):
            if (line, index + 1) in last_lines:
                above[index] = text, last_lines[line, index + 1]
        yield line, texts


def _sheet_records(values: Any, formulas: Any) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the texts of each row that has any. A cell with only a format costs nothing."""
    width, weight_columns = 0, set[int]()
    for sheet in (values, formulas):
        # Some programs write a wrong size, which would cut rows off.
        sheet.reset_dimensions()
    for line, (cells, sources) in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        if line > MAX_SHEET_ROWS:
            raise LineError(line, f"the sheet has more than the limit of {MAX_SHEET_ROWS:,} rows")
        if not cells:
            continue
        texts = {
            cell.column: _shown(cell, is_exact=cell.column in weight_columns)
            for cell in _filled_cells(cells, sources, line)
        }
        if not any(map(str.strip, texts.values())):
            continue
        if not width:
            weight_columns = {
                column for column, text in texts.items() if text.strip().lower() in WEIGHT_COLUMNS
            }
        width = max(width, *texts)
        yield line, [texts.get(column, "") for column in range(1, width + 1)]


def _filled_cells(cells: tuple[Any, ...], sources: tuple[Any, ...], line: int) -> Iterator[Any]:
    """Yields those of a row's cells that have a value. `sources` are the same cells with their formulas."""
    from openpyxl.cell.read_only import EMPTY_CELL

    # One format in the last column gives a row 16,383 of these.
    for cell in filter(partial(operator.is_not, EMPTY_CELL), cells):
        if cell.data_type == "e":
            raise LineError(line, f"cell {cell.coordinate} holds the error {cell.value}")
        if cell.value is not None:
            yield cell
        elif cell.data_type == "n" and sources[cell.column - 1].data_type == "f":
            raise LineError(
                line,
                f"the formula in {cell.coordinate} has no value. Save the file from a spreadsheet program",
            )


def _shown(cell: Any, is_exact: bool) -> str:
    """A number keeps the digits of a plain format such as 0.00, 000 or 0%. A date is as in ISO 8601."""
    value = cell.value
    if isinstance(value, str):
        # A workbook escapes the carriage return of a Windows line break.
        return value.replace("_x000D_\n", "\n").replace("\r\n", "\n")
    if isinstance(value, datetime.timedelta):
        return str(value)
    # A format may go on for negative numbers, and "_)" only leaves room for their bracket.
    plain = re.sub(r"_.|;.*", "", cell.number_format or "")
    form = re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", plain)
    if type(value) in (int, float) and form and not is_exact:
        commas, decimals = "," if form[1] else "", len(form[3] or "")
        width = len(form[2]) + decimals + bool(decimals) + len(form[4])
        with localcontext() as context:
            context.rounding = ROUND_HALF_UP
            return format(Decimal(f"{value:.15g}"), f"0{width}{commas}.{decimals}{form[4] or 'f'}")
    if isinstance(value, float):
        # A spreadsheet shows 15 digits, so that 0.1 + 0.2 is 0.3.
        value = float(f"{value:.15g}")
    return read_text(value, "the cell")
