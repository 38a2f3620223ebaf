"""Finds the files of rows in a file, a folder or an archive, and reads each by its kind."""

import io
import json
import lzma
import os
import re
import tarfile
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile

import fsspec
import pyarrow.parquet

from gold.data.images import IMAGE_NAME
from gold.data.json_rows import JSONReader
from gold.data.lines import LineError, Located
from gold.data.tables import csv_rows, open_workbook, sheet_rows

KINDS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_ARCHIVES = {".zip": "zip", ".tar": "tar", ".tgz": "tar"}
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "tests", "testing", "eval", "evaluation", "holdout", "heldout"], "test"),
}
_NOT_DATA = re.compile(
    r"(^|/)(\.|__|~\$)|(^|/)(readme|licen[cs]e|dataset_infos?|config|state|dataset_dict)(\.(md|txt|json))?$"
    r"|(^|/)metadata\.json$|\.(bak|old|orig|tmp|part|lock)$",
    re.IGNORECASE,
)
_UNREADABLE = (
    OSError,
    EOFError,
    UnicodeError,
    KeyError,
    SyntaxError,
    BadZipFile,
    tarfile.TarError,
    lzma.LZMAError,
    zlib.error,
    pyarrow.ArrowException,
)


def _by_suffix(name: str, table: dict[str, str]) -> str | None:
    return next((table[suffix] for suffix in PurePath(name.lower()).suffixes[::-1] if suffix in table), None)


def kind_of(name: str) -> str | None:
    return _by_suffix(name, KINDS)


class DataFile(NamedTuple):
    path: str
    member: str | None = None
    """Its name inside the archive at `path`."""
    sheet: str | None = None

    def __str__(self) -> str:
        return "/".join(part.removeprefix("./") for part in self if part)

    @property
    def kind(self) -> str | None:
        return kind_of(self.member or self.path)

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        system = fsspec.filesystem("file") if self.member is None else _archive(self.path)
        with (
            _explained(self),
            fsspec.core.OpenFile(system, self.member or self.path, compression="infer") as file,
        ):
            yield file

    def schema(self) -> str:
        """Of a Parquet or Arrow file."""
        with self.opened() as file:
            is_parquet = self.kind == "parquet"
            schema = pyarrow.parquet.read_schema(file) if is_parquet else pyarrow.ipc.open_stream(file).schema
        return str(sorted((column.name, str(column.type)) for column in schema))

    def rows(self) -> Iterator[Located]:
        with self.opened() as file:
            start = file.read(4)
        with self.opened() as file:
            if self.sheet is not None:
                yield from sheet_rows(file, self.sheet)
            elif self.kind in ("parquet", "arrow"):
                batches = (
                    pyarrow.parquet.ParquetFile(file).iter_batches(256)
                    if self.kind == "parquet"
                    else pyarrow.ipc.open_stream(file)
                )
                yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
            else:
                text = io.TextIOWrapper(file, json.detect_encoding(start), errors="surrogateescape")
                yield from JSONReader(text).rows() if self.kind == "json" else csv_rows(text)


@contextmanager
def _explained(file: object) -> Iterator[None]:
    try:
        yield
    except LineError as error:
        raise ValueError(f"{file}, line {error.args[0]}: {error.args[1]}") from None
    except _UNREADABLE as error:
        raise ValueError(f"cannot read {file}: {error}") from None


def _archive(path: str) -> Any:
    with _explained(path):
        options = {"compression": "gzip"} if path.lower().endswith(".tgz") else {}
        return fsspec.filesystem(_by_suffix(path, _ARCHIVES), fo=path, skip_instance_cache=True, **options)


def _inside(path: str) -> Iterator[DataFile]:
    members = sorted(_archive(path).find("")) if _by_suffix(path, _ARCHIVES) else [None]
    for file in (
        DataFile(path, name) for name in members if not _NOT_DATA.search((name or "").removeprefix("./"))
    ):
        if file.kind != "xlsx":
            yield file
            continue
        with file.opened() as content, open_workbook(content) as workbook:
            yield from (file._replace(sheet=sheet.title) for sheet in workbook.worksheets)


def find_splits(path: Path, sole_split: str) -> dict[str, list[DataFile]]:
    """Empty if `path` holds nothing of a known kind. Files that name no split are `sole_split`."""
    walked = (Path(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names)
    listed = [found for found in walked if not _NOT_DATA.search(found.relative_to(path).as_posix())]
    files = [
        file for found in sorted(map(str, listed or filter(Path.is_file, [path]))) for file in _inside(found)
    ]
    splits: dict[str | None, list[DataFile]] = {}
    # An archive's one top folder stands for the archive.
    top = (
        os.path.commonpath([PurePath(str(file)).parent for file in files])
        if path.is_file() and files
        else path
    )
    for file in (file for file in files if file.kind):
        is_alone = path.is_file() and len(files) == 1
        name = str(PurePath(str(file))).removeprefix(str(top))
        splits.setdefault(None if is_alone else _split_of(name), []).append(file)
    if splits:
        _warn(
            path,
            "leaves out {}: gold reads only " + ", ".join(KINDS),
            [file for file in files if not (file.kind or IMAGE_NAME.search(str(file)))],
        )
    unnamed = splits.pop(None, [])
    for split, found in splits.items():
        forms = {(file.kind, PurePath(file.member or file.path).suffix) for file in found}
        _warn(path, f"joins {{}} into the {split} split", found * (len(forms) > 1))
    if "train" in splits:
        _warn(path, "leaves out {}, whose names have no split. Put 'train' or 'test' in them", unnamed)
    elif splits and unnamed:
        _warn(path, "takes {} as the train split", splits.setdefault("train", unnamed))
    elif unnamed:
        _warn(path, f"joins {{}} into the {sole_split} split", unnamed * (len(unnamed) > 1))
        splits[sole_split] = unnamed
    return {str(split): found for split, found in splits.items()}


def _split_of(name: str) -> str | None:
    if shard := re.search(r"/data/(?!(?:part|data|shard|chunk)-)([\w.]+)-\d{5}-of-\d{5}", name):
        return shard[1]
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    found = {_SPLITS.get(word.lower().removesuffix("set").removesuffix("data")) for word in words} - {None}
    if len(found) > 1:
        raise ValueError(f"{name.lstrip('/')} is named for more than one split. Rename it")
    return found.pop() if found else None


def _warn(path: Path, message: str, files: Sequence[DataFile]) -> None:
    if files:
        names = ", ".join(str(file).removeprefix(str(path)).lstrip("/") for file in files[:8])
        more = f" and {len(files) - 8} more" * (len(files) > 8)
        warnings.warn(f"reading {path} {message.replace('{}', names + more)}", stacklevel=2)
