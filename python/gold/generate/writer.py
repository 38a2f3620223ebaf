"""Writes a store so that a kill loses only the batch in hand, and processes never wait for each other.

Each batch is a small file at first. Whichever process writes a shard's last row joins those into the shard.
"""

import json
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from filelock import FileLock

from gold.data.manifest import MANIFEST, TOKENIZER, read_manifest
from gold.data.store import check_shard, shard_paths
from gold.generate.card import card
from gold.generate.filtering import kept_rows
from gold.generate.options import GenerateOptions
from gold.training.run import disk

ROWS_A_SHARD = 1024
_PARTS, _LOCK, _NUMBER = ".parts", ".lock", "source_row"


def check_free(folder: Path) -> None:
    """A store may go on only in its own folder."""
    if folder.is_file():
        raise ValueError(f"output_dir is a file: {folder}")
    if any(not path.name.startswith(".") for path in folder.glob("*")) and not read_manifest(folder):
        raise ValueError(f"{folder} holds files that are not a store's. Choose another output_dir")


class StoreWriter:
    def __init__(
        self, folder: Path, manifest: dict[str, Any], schema: pyarrow.Schema, tokenizer: Any
    ) -> None:
        self._folder, self._manifest, self._schema = folder, manifest, schema
        self._lock = FileLock(folder / _LOCK)
        folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            if (saved := read_manifest(folder)) is None:
                self._publish(folder / MANIFEST, lambda path: path.write_text(json.dumps(manifest, indent=2)))
            elif difference := _difference(saved, json.loads(json.dumps(manifest))):
                raise ValueError(
                    f"{folder} is a store with {difference}. Repeat its command, or choose another output_dir"
                )
            if not (folder / "README.md").exists():
                self._publish(folder / "README.md", lambda path: path.write_text(card(manifest), "utf-8"))
            if tokenizer is not None and not (folder / TOKENIZER).exists():
                self._publish(folder / TOKENIZER, tokenizer.save_pretrained)

    def missing(self, split: str, shard: int, numbers: Sequence[int]) -> list[int]:
        """Those of a shard's row `numbers` that are not written yet. With none left, it joins the parts."""
        path = shard_paths(self._folder, self._manifest, split)[shard]
        with self._lock:
            if path.exists():
                check_shard(path)
            else:
                parts = sorted((self._folder / _PARTS / path.stem).glob("*.parquet"))
                done = {number for part in parts for number in _read(part, [_NUMBER])[0].to_pylist()}
                if left := [number for number in numbers if number not in done]:
                    return left
                rows = pyarrow.concat_tables(map(_read, parts))
                # Two runs of one command may both have written a row.
                rows = rows.take(np.unique(rows[_NUMBER].to_numpy(), return_index=True)[1])
                if (settings := self._manifest["settings"])["reward_funcs"]:
                    rows = kept_rows(rows, settings["min_reward"])
                self._publish(path, lambda staged: _write(rows, staged))
            shutil.rmtree(self._folder / _PARTS / path.stem, ignore_errors=True)
        return []

    def add(self, split: str, shard: int, rows: list[dict[str, Any]]) -> None:
        table = pyarrow.Table.from_pylist(rows, self._schema)
        name = shard_paths(self._folder, self._manifest, split)[shard].stem
        with self._lock:
            path = self._folder / _PARTS / name / f"{uuid.uuid4().hex}.parquet"
            self._publish(path, lambda staged: pyarrow.parquet.write_table(table, staged))

    def finish(self) -> list[Path]:
        """The shards, or none while another process is still at work."""
        paths = [
            path
            for split in self._manifest["splits"]
            for path in shard_paths(self._folder, self._manifest, split)
        ]
        with self._lock:
            if not all(map(Path.exists, paths)):
                return []
            shutil.rmtree(self._folder / _PARTS, ignore_errors=True)
        return paths

    def _publish(self, path: Path, write: Callable[[Path], object]) -> None:
        staged = self._folder / _PARTS / uuid.uuid4().hex
        for folder in (staged.parent, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            write(staged)
            disk.sync(*staged.glob("*"), staged)
        except OSError as error:
            raise OSError(f"cannot write {path}: {error}. The rows so far are kept") from error
        staged.rename(path)
        disk.sync(path.parent)


def _read(path: Path, columns: list[str] | None = None) -> pyarrow.Table:
    with pyarrow.parquet.ParquetFile(check_shard(path).path) as file:
        return file.read(columns)


def _write(rows: pyarrow.Table, path: Path) -> None:
    with pyarrow.parquet.ParquetWriter(path, rows.schema, compression="zstd", compression_level=9) as writer:
        # `datasets` cannot read a group of no rows.
        if len(rows):
            writer.write_table(rows, row_group_size=256)


def _difference(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    for name, value in current["settings"].items():
        # A store that does not mention an option is older than it, and had its default.
        if (old := saved["settings"].get(name, getattr(GenerateOptions, name, value))) != value:
            return f"{name}={old!r}, not {value!r}"
    for name in ("fingerprint", "vocabulary", "top_k"):
        if saved["teacher"][name] != current["teacher"][name]:
            was = saved["teacher"]
            return f"teacher_top_k={was[name]}" if name == "top_k" else f"another teacher, {was['name']!r}"
    return "other rows" if any(saved[name] != current[name] for name in ("splits", "columns")) else None
