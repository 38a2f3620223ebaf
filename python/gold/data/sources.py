"""Opens a data set from a hub name, a folder or a file."""

from pathlib import Path
from typing import Any

import datasets
import pandas
from datasets.exceptions import DatasetGenerationError

_BUILDERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet", ".arrow": "arrow"}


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
    builder = next((_BUILDERS[suffix] for suffix in path.suffixes[::-1] if suffix in _BUILDERS), None)
    if not path.exists() and (builder or path.is_absolute() or name.startswith(".")):
        raise FileNotFoundError(f"there is no file or folder {name!r}")
    try:
        if not path.is_file():
            return dict(datasets.load_dataset(name, config, streaming=streaming))
        if builder is None:
            raise ValueError(
                f"cannot tell the format of {name!r}: its name must contain one of {list(_BUILDERS)}"
            )
        if path.stat().st_size == 0:
            raise ValueError(f"{name!r} is empty")
        options = _csv_options(name) if builder == "csv" else {}
        return {
            sole_split: datasets.load_dataset(builder, data_files=name, streaming=streaming, **options)[
                "train"
            ]
        }
    except DatasetGenerationError as error:
        raise ValueError(f"cannot read {name!r}: {error.__cause__ or error}") from error


def _csv_options(name: str) -> dict[str, Any]:
    """Cells are text as written: "007" and "None" are answers, and only an empty cell is missing."""
    columns = pandas.read_csv(name, nrows=0).columns
    types = {column: datasets.Value("float64" if column == "weight" else "string") for column in columns}
    return {"features": datasets.Features(types), "keep_default_na": False, "na_values": [""]}


def pick_split(splits: dict[str, Any], name: str, flag: str) -> Any:
    if name not in splits:
        raise ValueError(f"the data has no split {name!r} for --{flag}; it has {list(splits)}")
    return splits[name]
