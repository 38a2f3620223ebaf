"""Opens a data set from a hub name, a folder or a file."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from datasets.exceptions import DatasetGenerationError

from gold.data.files import read_rows

_KINDS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_TEXT_KINDS = ("json", "csv")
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
    path = Path(name)
    is_saved = (path / "dataset_dict.json").exists() or (path / "state.json").exists()
    if config is not None and (is_saved or path.is_file()):
        raise ValueError(f"dataset_config={config!r} names part of a hub data set, but {name!r} has no parts")
    if is_saved:
        saved = datasets.load_from_disk(name)
        splits = dict(saved) if isinstance(saved, dict) else {sole_split: saved}
        return {key: rows.to_iterable_dataset() for key, rows in splits.items()} if streaming else splits
    if not path.exists() and (_kind(path) or path.is_absolute() or name.startswith(".")):
        raise FileNotFoundError(f"there is no file or folder {name!r}")
    try:
        if path.is_file():
            return {sole_split: _open_files([name], streaming)}
        # A data set's card may say how to read its files.
        if path.is_dir() and config is None and not _has_card(path):
            files = datasets.load_dataset_builder(name).config.data_files
            if all(_kind(Path(file)) for split in files.values() for file in split):
                return {str(split): _open_files(list(paths), streaming) for split, paths in files.items()}
        return dict(datasets.load_dataset(name, config, streaming=streaming))
    except (DatasetGenerationError, pyarrow.ArrowException) as error:
        cause = error.__cause__ or error
        raise ValueError(
            str(cause) if type(cause) is ValueError else f"cannot read {name!r}: {cause}"
        ) from error


def _has_card(folder: Path) -> bool:
    return (folder / "README.md").is_file() and (folder / "README.md").read_bytes().startswith(b"---")


def _kind(path: Path) -> str | None:
    return next((_KINDS[suffix.lower()] for suffix in path.suffixes[::-1] if suffix.lower() in _KINDS), None)


def _open_files(paths: Sequence[str], streaming: bool) -> Any:
    kind = _kind(Path(paths[0]))
    if kind is None:
        raise ValueError(
            f"cannot tell the format of {paths[0]!r}: its name must contain one of {list(_KINDS)}"
        )
    if kind not in _TEXT_KINDS:
        return datasets.load_dataset(kind, data_files=paths, streaming=streaming)["train"]
    # The cache is keyed by these, so that a file is read again when it changes.
    stats = [Path(path).stat() for path in paths]
    stamp = str(
        [
            (Path(path).resolve(), stat.st_size, stat.st_ctime_ns)
            for path, stat in zip(paths, stats, strict=True)
        ]
    )
    source = {"features": _ENCODED, "gen_kwargs": {"paths": list(paths), "stamp": stamp}}
    if next(_encode(paths, stamp), None) is None:
        raise ValueError(f"{paths[0]!r} has no rows")
    if streaming:
        from gold.data.file_stream import FileStream

        return FileStream(datasets.IterableDataset.from_generator(_encode, **source))
    return FileRows(datasets.Dataset.from_generator(_encode, **source))


def _encode(paths: Sequence[str], stamp: str) -> Iterator[dict[str, str]]:
    for path in paths:
        for line, row in read_rows(path, _kind(Path(path)) or ""):
            yield {"row": json.dumps(row), "place": f"{path}, line {line}"}


def pick_split(splits: dict[str, Any], name: str, flag: str) -> Any:
    if name not in splits:
        raise ValueError(f"the data has no split {name!r} for --{flag}; it has {list(splits)}")
    return splits[name]
