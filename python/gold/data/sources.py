"""Opens a data set from a hub name, a folder or a file."""

import glob
import json
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from datasets.exceptions import DatasetGenerationError

from gold.data.files import KINDS, DataFile, find_splits, kind_of
from gold.data.manifest import read_manifest
from gold.data.store import find_shards

_READER_VERSION = 3
_ENCODED = datasets.Features({"row": datasets.Value("large_string"), "place": datasets.Value("string")})


class FileRows:
    """Rows kept on disk as JSON, since Arrow would need them all to have the same keys and types."""

    def __init__(self, encoded: Any) -> None:
        self._encoded = encoded

    def __len__(self) -> int:
        return len(self._encoded)

    def __getitem__(self, index: int) -> Any:
        return json.loads(self._encoded[index]["row"])

    def __iter__(self) -> Iterator[Any]:
        return (json.loads(row) for batch in self._encoded.iter(256) for row in batch["row"])

    def place(self, index: int) -> str:
        return self._encoded[index]["place"]


def open_splits(name: str, config: str | None, streaming: bool, sole_split: str) -> dict[str, Any]:
    """The splits by name. A single file or table is `sole_split`."""
    path = Path(name := os.path.expanduser(name))
    is_saved = (path / "dataset_dict.json").exists() or (
        (path / "state.json").exists() and (path / "dataset_info.json").exists()
    )
    if config is not None and (is_saved or path.is_file()):
        raise ValueError(f"dataset_config={config!r} names part of a hub data set, but {name!r} has no parts")
    if is_saved:
        saved = datasets.load_from_disk(name)
        splits = dict(saved) if isinstance(saved, dict) else {sole_split: saved}
        return {key: rows.to_iterable_dataset() for key, rows in splits.items()} if streaming else splits
    if not path.exists() and (kind_of(name) or path.is_absolute() or name.startswith(".")):
        raise FileNotFoundError(f"there is no file or folder {name!r}")
    try:
        if config is None and (manifest := read_manifest(path)):
            return {
                split: _open_files(files, streaming) for split, files in find_shards(path, manifest).items()
            }
        if config is None and not _has_configs(path) and (found := find_splits(path, sole_split)):
            return {split: _open_files(files, streaming) for split, files in found.items()}
        if path.is_file():
            raise ValueError(
                f"cannot tell the format of {name!r}: its name must contain one of {list(KINDS)}"
            )
        return dict(datasets.load_dataset(name, config, streaming=streaming))
    except (DatasetGenerationError, pyarrow.ArrowException) as error:
        cause = error.__cause__ or error
        raise ValueError(
            str(cause) if type(cause) is ValueError else f"cannot read {name!r}: {cause}"
        ) from error


def _has_configs(folder: Path) -> bool:
    """Whether a data set's card says how to read its files."""
    card = (folder / "README.md").read_bytes() if (folder / "README.md").is_file() else b""
    return card.startswith(b"---") and b"\nconfigs:" in card


def _open_files(files: Sequence[DataFile], streaming: bool) -> Any:
    for kind in ("parquet", "arrow"):
        # `datasets` would cast every file to the first one's types.
        is_plain = all(file.kind == kind and file.member is None for file in files)
        if is_plain and len({file.schema() for file in files}) == 1:
            paths = [glob.escape(file.path) for file in files]
            return datasets.load_dataset(kind, data_files=paths, streaming=streaming)["train"]
    # The cache is keyed by these, so that a file is read again when it or its reader changes.
    stats = [(Path(file.path).resolve(), Path(file.path).stat()) for file in files]
    stamp = str([_READER_VERSION, *((path, stat.st_size, stat.st_ctime_ns) for path, stat in stats)])
    source = {"features": _ENCODED, "gen_kwargs": {"files": list(files), "stamp": stamp}}
    if next(_encode(files, stamp), None) is None:
        raise ValueError(f"{str(files[0])!r} has no rows")
    if streaming:
        from gold.data.file_stream import FileStream

        return FileStream(datasets.IterableDataset.from_generator(_encode, **source))
    return FileRows(datasets.Dataset.from_generator(_encode, **source))


def _encode(files: Sequence[DataFile], stamp: str) -> Iterator[dict[str, str]]:
    for file in files:
        for line, row in file.rows():
            yield {"row": json.dumps(row, default=str), "place": f"{file}, line {line}"}


def pick_split(splits: dict[str, Any], name: str, flag: str) -> Any:
    if name not in splits:
        raise ValueError(f"the data has no split {name!r} for --{flag}; it has {list(splits)}")
    return splits[name]


class Joined:
    """Data sets end to end, each with some columns set in all of its rows."""

    def __init__(self, parts: Sequence[tuple[str, Any, dict[str, Any]]]) -> None:
        """Each part is a name, the rows and those columns."""
        self._parts, self._ends = parts, list(accumulate(len(rows) for _, rows, _ in parts))

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: int) -> Any:
        (_, rows, columns), own = self._find(index)
        return {**rows[own], **columns} if columns else rows[own]

    def __iter__(self) -> Iterator[Any]:
        return ({**row, **columns} if columns else row for _, rows, columns in self._parts for row in rows)

    def place(self, index: int) -> str:
        (name, rows, _), own = self._find(index)
        return rows.place(own) if hasattr(rows, "place") else f"row {own} of {name}"

    def _find(self, index: int) -> tuple[tuple[str, Any, dict[str, Any]], int]:
        part = bisect_right(self._ends, index)
        return self._parts[part], index - (self._ends[part - 1] if part else 0)


def folder_of(name: str | None) -> str | None:
    """Where a local data set's relative paths start."""
    path = Path(name or "").expanduser()
    return None if name is None or not path.exists() else str(path if path.is_dir() else path.parent)
