"""Opens a data set from a hub name, a folder or a file."""

import base64
import dataclasses
import glob
import hashlib
import json
import os
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time
from itertools import accumulate
from pathlib import Path, PurePath
from typing import Any

import datasets
import pyarrow
from datasets.exceptions import DatasetGenerationError

from gold.data.arrow import typed_row, with_encoded_images
from gold.data.files import KINDS, DataFile, find_outputs, find_splits, kind_of
from gold.data.images import IMAGE_NAME
from gold.data.messages import date_text, typed_rows
from gold.data.store import find_shards
from gold.data.stored import read_manifest

_READER_VERSION = 6
_TEXT = datasets.Value("large_string")
_ENCODED = datasets.Features({"row": _TEXT, "file": _TEXT, "line": datasets.Value("int64")})
_HASHED_BYTES = 1 << 30
_BYTES = "$bytes"


class _Decoder:
    """Turns an entry of `_encode` back into its row."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        self._features = {str(file): file.features() for file in files if file.is_arrow}

    def __call__(self, entry: Mapping[str, Any]) -> Any:
        features = self._features.get(entry["file"])
        if features is None:
            return json.loads(entry["row"])
        row = json.loads(entry["row"], object_hook=_restore_bytes)
        known = {name: row[name] for name in features}
        return typed_row(features, row | with_encoded_images(features).decode_example(known))


class FileRows:
    """Rows kept on disk as JSON, since Arrow would need them all to have the same keys and types."""

    def __init__(self, encoded: Any, decode: _Decoder) -> None:
        self._encoded, self._decode = encoded, decode

    def __len__(self) -> int:
        return len(self._encoded)

    def __getitem__(self, index: int) -> Any:
        return self._decode(self._encoded[index])

    def __iter__(self) -> Iterator[Any]:
        for batch in self._encoded.with_format("arrow").iter(16):
            yield from map(self._decode, batch.to_pylist())

    def place(self, index: int) -> str:
        entry = self._encoded[index]
        return f"{entry['file']}, line {entry['line']}"


def open_splits(name: str, config: str | None, streaming: bool, sole_split: str) -> dict[str, Any]:
    """Returns the splits that have rows, by name. A single file or table is `sole_split`."""
    name = os.path.expanduser(name)
    try:
        splits = _open_splits(name, config, streaming, sole_split)
    except (DatasetGenerationError, pyarrow.ArrowException) as error:
        cause = error.__cause__ or error
        raise ValueError(
            str(cause) if type(cause) is ValueError else f"cannot read {name!r}: {cause}"
        ) from error
    empty = [split for split, rows in splits.items() if rows is None]
    if len(empty) == len(splits):
        raise ValueError(f"{name!r} has no rows")
    for split in empty:
        warnings.warn(f"the {split} split of {name} has no rows, and is left out", stacklevel=2)
    return {split: typed_rows(rows) for split, rows in splits.items() if rows is not None}


def _open_splits(name: str, config: str | None, streaming: bool, sole_split: str) -> dict[str, Any]:
    """Returns every split by name, with None for one that has no rows."""
    path = Path(name)
    is_saved = (path / "dataset_dict.json").exists() or (
        (path / "state.json").exists() and (path / "dataset_info.json").exists()
    )
    if config is not None and (is_saved or path.is_file()):
        raise ValueError(f"dataset_config={config!r} names part of a hub data set, but {name!r} has no parts")
    if is_saved:
        return _open_saved(path, streaming, sole_split)
    if not path.exists():
        if kind_of(name) or path.is_absolute() or name.startswith("."):
            raise FileNotFoundError(f"there is no file or folder {name!r}")
        # The cache knows these by their commit.
        return _build(datasets.load_dataset_builder(name, config), streaming)
    has_card = config is not None or _has_configs(path)
    found = None
    if config is None and (manifest := read_manifest(path)):
        found = find_shards(path, manifest)
    elif not has_card:
        found = find_splits(path, sole_split)
    if found:
        return {split: _open_files(files, streaming) for split, files in found.items()}
    if path.is_file():
        raise ValueError(f"cannot tell the format of {name!r}: its name must contain one of {list(KINDS)}")
    if not has_card:
        raise ValueError(f"the folder {name!r} has no file that gold reads: {', '.join(KINDS)}")
    return _open_by_card(path, config, streaming)


def _open_saved(path: Path, streaming: bool, sole_split: str) -> dict[str, Any]:
    """Opens what `save_to_disk` wrote, split by split, since `datasets` cannot open one with no rows."""
    folders = {sole_split: path}
    index = path / "dataset_dict.json"
    if index.exists():
        folders = {split: path / split for split in json.loads(index.read_bytes())["splits"]}
    splits: dict[str, Any] = dict.fromkeys(folders)
    for split, folder in folders.items():
        has_files = json.loads((folder / "state.json").read_bytes())["_data_files"]
        if has_files and len(rows := datasets.load_from_disk(str(folder))):
            splits[split] = rows.to_iterable_dataset() if streaming else rows
    return splits


def _has_configs(folder: Path) -> bool:
    """Whether a data set's card says how to read its files."""
    card = (folder / "README.md").read_bytes() if (folder / "README.md").is_file() else b""
    return card.removeprefix(b"\xef\xbb\xbf").startswith(b"---") and b"\nconfigs:" in card


def _open_by_card(folder: Path, config: str | None, streaming: bool) -> dict[str, Any]:
    """Opens a folder whose files `datasets` finds by its card."""
    name = str(folder.resolve())
    builder = datasets.load_dataset_builder(name, config)
    outputs, found = find_outputs(folder), {}
    for split, paths in builder.config.data_files.items():
        # A card may well name a store's shards or a run's answers, and nothing else.
        found[str(split)] = [DataFile(path) for path in paths if path not in outputs] or list(
            map(DataFile, paths)
        )
    local = [file for files in found.values() for file in files if os.path.isfile(file.path)]
    is_all_known = len(local) == sum(map(len, found.values())) and all(file.kind for file in local)
    if is_all_known and _names_only_files(builder):
        return {split: _open_files(files, streaming) for split, files in found.items()}
    for file in local:
        file.check_size()
    empty = {file for file in local if file.is_arrow and not file.has_rows()}
    data_files = {
        split: [glob.escape(file.path) if os.path.isfile(file.path) else file.path for file in kept]
        for split, files in found.items()
        if (kept := [file for file in files if file not in empty])
    }
    if not data_files:
        return dict.fromkeys(found)
    builder = datasets.load_dataset_builder(
        name,
        config,
        data_files=data_files,
        features=builder.info.features,
        cache_dir=_cache_of(local, streaming),
    )
    return dict.fromkeys(found) | _build(builder, streaming)


def _names_only_files(builder: Any) -> bool:
    """Whether a card gives no types or options for reading its files, which are then read as any others."""
    usual = type(builder.config)()
    options = {field.name for field in dataclasses.fields(usual)}
    options -= {field.name for field in dataclasses.fields(datasets.BuilderConfig)}
    has_options = any(getattr(builder.config, option) != getattr(usual, option) for option in options)
    return builder.name in ("json", "csv", "parquet", "arrow") and not (has_options or builder.info.features)


def _build(builder: Any, streaming: bool) -> dict[str, Any]:
    """Does what `load_dataset` does, which fails for all splits if one of them has no rows."""
    if streaming:
        return dict(builder.as_streaming_dataset())
    builder.download_and_prepare()
    return {
        split: builder.as_dataset(split) if info.num_examples else None
        for split, info in builder.info.splits.items()
    }


def _cache_of(files: Sequence[DataFile], streaming: bool) -> str | None:
    """Returns a cache folder that only files with this content use. A stream needs none.

    `datasets` knows a folder by its name and its card, and a file by its path and the time that it was
    modified, which `cp -p` and unpacking set back. Files too large to hash at every start are known by the
    time of their last change too, which cannot be set back.
    """
    if streaming:
        return None
    paths = list(dict.fromkeys(Path(file.path).resolve() for file in files))
    is_small = sum(path.stat().st_size for path in paths) <= _HASHED_BYTES
    digest = hashlib.sha256(repr([_READER_VERSION, *files]).encode())
    for path in paths:
        stat = path.stat()
        digest.update(repr((str(path), stat.st_size)).encode())
        if not is_small:
            digest.update(repr((stat.st_mtime_ns, stat.st_ctime_ns)).encode())
            continue
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return str(Path(datasets.config.HF_DATASETS_CACHE, "gold", digest.hexdigest()[:32]))


def _open_files(files: Sequence[DataFile], streaming: bool) -> Any:
    """Returns the rows of `files` as one data set, or None if there are none."""
    for file in files:
        file.check_size()
    files = [file for file in files if file.has_rows()]
    if not files:
        return None
    cache = _cache_of(files, streaming)
    if _is_one_table(files):
        paths = [glob.escape(file.path) for file in files]
        tables = datasets.load_dataset(files[0].kind, data_files=paths, streaming=streaming, cache_dir=cache)
        return tables["train"]
    source = {"features": _ENCODED, "gen_kwargs": {"files": list(files)}}
    if streaming:
        from gold.data.file_stream import FileStream

        entries = datasets.IterableDataset.from_generator(_encode_rows, **source)
        return FileStream(entries, _Decoder(files))
    entries = datasets.Dataset.from_generator(_encode, cache_dir=cache, **source)
    # The lines of totals are in the cache, so that every run speaks of them and not only the first.
    if entries.data["row"].null_count:
        is_total = entries.data["row"].is_null().to_numpy()
        for entry in entries.select(is_total.nonzero()[0], keep_in_memory=True):
            _warn_of_total(entry)
        entries = entries.select((~is_total).nonzero()[0], keep_in_memory=True)
    return FileRows(entries, _Decoder(files))


def _is_one_table(files: Sequence[DataFile]) -> bool:
    """Whether `datasets` can read `files` itself. It would cast every file to the first one's types."""
    if not all(file.is_arrow and file.kind == files[0].kind and file.member is None for file in files):
        return False
    if any(file.partitions or _lists_images(file) or file.has_vast_row_group() for file in files):
        return False
    first = files[0].features()
    return all(file.features() == first and len(file.schema()) == len(first) for file in files)


def _lists_images(file: DataFile) -> bool:
    """Whether `file` is an image folder's `metadata.csv` or the like, whose `file_name`s are its images."""
    return file.member is None and PurePath(file.path).stem == "metadata"


def _encode(files: Sequence[DataFile]) -> Iterator[dict[str, Any]]:
    """Yields each row as JSON, with its file and line. A line of totals has None for its row."""
    for file in files:
        lists_images = _lists_images(file)
        for line, row in file.rows():
            if lists_images and row and IMAGE_NAME.search(str(row.get("file_name"))):
                row.setdefault("image", os.path.abspath(Path(file.path).parent / row["file_name"]))
            text = None if row is None else json.dumps(row, default=_as_json)
            yield {"row": text, "file": str(file), "line": line}


def _encode_rows(files: Sequence[DataFile]) -> Iterator[dict[str, Any]]:
    """Yields what `_encode` does, without the lines of totals."""
    for entry in _encode(files):
        if entry["row"] is None:
            _warn_of_total(entry)
        else:
            yield entry


def _warn_of_total(entry: Mapping[str, Any]) -> None:
    warnings.warn(f"{entry['file']}, line {entry['line']} is a line of totals, and is left out", stacklevel=2)


def _as_json(value: object) -> Any:
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    return date_text(value) if isinstance(value, date | time) else str(value)


def _restore_bytes(mapping: dict[str, Any]) -> Any:
    return base64.b64decode(mapping[_BYTES]) if mapping.keys() == {_BYTES} else mapping


def pick_split(splits: dict[str, Any], name: str, flag: str) -> Any:
    if name not in splits:
        raise ValueError(f"the data has no split {name!r} for --{flag}; it has rows in {list(splits)}")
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
