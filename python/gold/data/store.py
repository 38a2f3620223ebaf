"""The folder that `gold generate` writes: a manifest, a card, the teacher's tokenizer and Parquet shards."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from gold.data.files import DataFile
from gold.data.stored import MANIFEST, TOKENIZER, UNANSWERED, count_rows

_SHARD_NAME = re.compile(r"-\d{5}-of-\d{5}\.parquet$")


def shard_paths(folder: Path, manifest: dict[str, Any], split: str) -> list[Path]:
    count = manifest["splits"][split]["shards"]
    return [folder / "data" / f"{split}-{index:05}-of-{count:05}.parquet" for index in range(count)]


def check_shard(path: Path) -> DataFile:
    try:
        file = DataFile(str(path))
        file.schema()
    except ValueError as error:
        raise ValueError(
            f"{error} The shard is cut short or damaged. "
            "Copy it again, or delete it and repeat `gold generate`"
        ) from None
    return file


def files_of_split(folder: Path, split: str) -> list[Path]:
    return sorted((folder / "data").glob(f"{split}-*.parquet"))


def find_shards(folder: Path, manifest: dict[str, Any]) -> dict[str, list[DataFile]]:
    """The shards of a finished store, by split. Those that a person has rewritten under other names count."""
    splits = {}
    for split in manifest["splits"]:
        found, expected = files_of_split(folder, split), shard_paths(folder, manifest, split)
        present = len(set(found) & set(expected))
        if not found or 0 < present < len(expected):
            raise ValueError(
                f"{folder} has only {present} of the {len(expected)} shards of its {split} split. To finish "
                f"it, repeat `gold generate`. To use the shards that it has, name {folder / 'data'} instead"
            )
        # Copying a store over its earlier self leaves shards with another count in their names.
        stale = [path for path in found if path not in expected and _SHARD_NAME.search(path.name)]
        if stale and present == len(expected):
            names = ", ".join(path.name for path in stale)
            warnings.warn(
                f"reading {folder} leaves out {names}, which seem to be of an earlier copy. To read all "
                f"shards, name {folder / 'data'} instead",
                stacklevel=2,
            )
            found = [path for path in found if path not in stale]
        if set(found) > set(expected):
            others = ", ".join(path.name for path in found if path not in expected)
            warnings.warn(f"reading {folder} adds {others} to the store's own rows", stacklevel=2)
        splits[split] = list(map(check_shard, found))
    rows = count_rows(manifest)
    unanswered = manifest.get(UNANSWERED, 0)
    if 2 * unanswered > rows:
        raise ValueError(
            f"{unanswered:,} of the {rows:,} rows of {folder} got no answer. Repeat `gold generate`, "
            f"which says why. To use the others, name {folder / 'data'} instead"
        )
    return splits


def find_tokenizer(name: str) -> str | None:
    """The folder with the teacher's tokenizer, for a store on the disk or on the hub."""
    folder = Path(os.path.expanduser(name))
    if folder.name == "data" and (folder.parent / MANIFEST).is_file():
        folder = folder.parent
    if not folder.exists():
        from huggingface_hub import snapshot_download

        with suppress(OSError, ValueError):
            folder = Path(snapshot_download(name, repo_type="dataset", allow_patterns=f"{TOKENIZER}/*"))
    return str(folder / TOKENIZER) if (folder / TOKENIZER).is_dir() else None
