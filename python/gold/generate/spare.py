"""The teacher's work that is in no shard, kept by each row's key so that none of it is bought twice.

A store's folder `.spare` holds:

- `replies/KEY.json`: a server's reply, from the moment that it arrives until its row is written.
- `rows/*.parquet`: rows whose reward was too low, and rows that were written before the data was edited.
- `rows/*.cut.parquet`: cut-off answers, kept until a higher limit has given their rows new ones.
- `left_out/KEY.json`: why a row has no answer.
- `rejected/KEY`: an empty file for each row that kept its cut-off answer, as a server refused a higher limit.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import pyarrow
import pyarrow.parquet

from gold import disk
from gold.data.store import check_shard
from gold.data.stored import KEY_COLUMN, SCORE_COLUMNS
from gold.generate.columns import teachers_part
from gold.generate.tasks import LeftOut, Row, RowKeys
from gold.options.data import ContextOptions

T = TypeVar("T")
SPARE, CUT_OFF = ".spare", ".cut.parquet"


class Spare:
    def __init__(self, store: Path, options: ContextOptions) -> None:
        self._folder, self._options = store / SPARE, options
        self.rows_folder, self.notes_folder = self._folder / "rows", self._folder / "left_out"
        self.replies_folder, self.rejected_folder = self._folder / "replies", self._folder / "rejected"
        self._places: dict[tuple[str, bool], tuple[Path, int]] = {}
        """By a spare row's key and whether it is to be replaced, its file and its number there."""
        self._loaded: dict[tuple[str, bool], pyarrow.Table] = {}

    def save_reply(self, key: str, request: str, reply: object) -> None:
        """`request` is a checksum of what was asked."""
        _write_json(self._reply_path(key), {"request": request, "reply": reply})

    def reply(self, key: str, request: str) -> Any:
        """What `save_reply` was given for the same request, or None."""
        with suppress(FileNotFoundError):
            saved = json.loads(self._reply_path(key).read_bytes())
            if saved["request"] == request:
                return saved["reply"]
        return None

    def reply_or_fetch(self, key: str, request: str, fetch: Callable[[], T]) -> T:
        """Returns the saved reply to `request`, or else fetches one and saves it."""
        reply = self.reply(key, request)
        if reply is None:
            reply = fetch()
            self.save_reply(key, request, reply)
        return reply

    def forget_reply(self, key: str) -> None:
        self._reply_path(key).unlink(missing_ok=True)

    def _reply_path(self, key: str) -> Path:
        return self.replies_folder / f"{key}.json"

    def save_note(self, key: str, note: LeftOut) -> None:
        _write_json(self.notes_folder / f"{key}.json", note._asdict())

    def notes(self, keys: Sequence[str]) -> dict[str, LeftOut]:
        """By key, why those of `keys` that are left out have no answer."""
        notes = {}
        for key in keys if self.notes_folder.exists() else ():
            with suppress(FileNotFoundError):
                notes[key] = LeftOut(**json.loads((self.notes_folder / f"{key}.json").read_bytes()))
        return notes

    def forget_notes(self, keys: Collection[str] | None = None) -> None:
        """Removes the notes of `keys`, or else all."""
        if keys is None:
            shutil.rmtree(self.notes_folder, ignore_errors=True)
        for key in self.notes(list(keys or ())):
            (self.notes_folder / f"{key}.json").unlink()

    def note_rejected_limit(self, key: str) -> None:
        with writing(self.rejected_folder):
            disk.replace(self.rejected_folder / key, b"")

    def restore_cut_off_rows(self) -> None:
        """Makes ordinary spare rows of those that were to be replaced."""
        for path in self.rows_folder.glob(f"*{CUT_OFF}"):
            # The last file with a key wins, and that should be one with a longer answer.
            path.rename(path.with_name(f"-{path.name.removesuffix(CUT_OFF)}.parquet"))

    def row_files(self) -> list[Path]:
        """Returns the files of spare rows. Those that are to be replaced come last."""
        return sorted(
            self.rows_folder.glob("*.parquet"), key=lambda path: (path.name.endswith(CUT_OFF), path)
        )

    def keys_in(self, paths: Sequence[Path]) -> dict[Path, list[str | None]]:
        """The key of each row of each file. None stands for a row that is not worth keeping."""
        found, keys = {}, RowKeys()
        for path in paths:
            names = pyarrow.parquet.read_schema(check_shard(path).path).names
            if KEY_COLUMN in names:
                found[path] = read_table(path, [KEY_COLUMN])[0].to_pylist()
            else:
                texts = read_table(path, [name for name in names if name not in SCORE_COLUMNS]).to_pylist()
                found[path] = [self._key_from_text(row, keys) for row in texts]
        return found

    def _key_from_text(self, row: Row, keys: RowKeys) -> str | None:
        """For the first stores, which have no keys, and hold an empty answer where a request failed."""
        last = (row.get("messages") or [{}])[-1]
        is_empty = last.get("content") == "" and not (last["reasoning_content"] or last["extra"])
        if row["is_by_teacher"] and row["is_cut_off"] and is_empty:
            return None
        has_context = self._options.use_privileged_context
        context = row.get(ContextOptions.privileged_context_column) if has_context else None
        return keys.of_text(row, row["is_by_teacher"], context)

    def index_rows(self) -> None:
        """Notes where the spare rows are, for `load_rows`."""
        for path, keys in self.keys_in(self.row_files()).items():
            is_cut_off = path.name.endswith(CUT_OFF)
            self._places.update(((key, is_cut_off), (path, number)) for number, key in enumerate(keys) if key)

    def load_rows(self, keys: Sequence[str]) -> None:
        """Reads the spare rows of a shard's `keys`, for `rows`, with one pass over each file that has any."""
        wanted: dict[Path, dict[tuple[str, bool], int]] = defaultdict(dict)
        for entry in product(keys, (False, True)):
            if entry in self._places:
                path, number = self._places[entry]
                wanted[path][entry] = number
        self._loaded = {}
        for path, numbers in wanted.items():
            rows = read_table(path).take(list(numbers.values()))
            self._loaded.update((entry, rows.slice(at, 1)) for at, entry in enumerate(numbers))

    def rows(self, keys: Sequence[str], cut_off: bool = False) -> dict[str, Row]:
        """By key, the text and scores of those of `keys` that have a spare row, or else a `cut_off` one."""
        found = [key for key in keys if (key, cut_off) in self._loaded]
        return {key: teachers_part(self._loaded[key, cut_off].to_pylist()[0]) for key in found}

    def unused_rows(self, shards: Sequence[Path]) -> Iterator[tuple[Path, pyarrow.Table]]:
        """Each file that has rows which are in `shards` or in an earlier file, with its other rows."""
        files = self.row_files()
        seen = {key for keys in self.keys_in(shards if files else []).values() for key in keys} | {None}
        for path, keys in self.keys_in(files).items():
            unused = {number: key for number, key in enumerate(keys) if key not in seen}
            seen.update(keys)
            if not unused:
                yield path, pyarrow.table({})
            elif len(unused) < len(keys):
                rows = read_table(path).take(list(unused))
                if KEY_COLUMN not in rows.column_names:
                    rows = rows.append_column(KEY_COLUMN, pyarrow.array(unused.values()))
                yield path, rows

    def remove_empty_folders(self) -> None:
        for folder in (*self._folder.glob("*"), self._folder):
            with suppress(OSError):
                folder.rmdir()


def read_table(path: Path, columns: list[str] | None = None) -> pyarrow.Table:
    with pyarrow.parquet.ParquetFile(check_shard(path).path) as file:
        return file.read(columns)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns any failure to write `path`, as on a full disk, into an OSError that names it."""
    try:
        yield
    # The tokenizers library raises a bare Exception.
    except Exception as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _write_json(path: Path, value: object) -> None:
    with writing(path):
        disk.replace(path, json.dumps(value).encode())
