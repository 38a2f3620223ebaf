"""Writes a store so that a kill loses no finished batch, and processes never wait for each other.

Each batch is a small file at first. Whichever process writes a shard's last row joins those into the shard.
These files hold rows by their place in the data, so they are valid only under the manifest's `layout`. Once
the data or a reward function changes, they become spare rows, from which the shards are written anew.
"""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.compute
import pyarrow.parquet
import yaml
from filelock import FileLock, Timeout
from transformers import PreTrainedTokenizerBase

from gold import disk
from gold.data.store import check_shard, files_of_split, shard_paths
from gold.data.stored import (
    CONVERTED_COLUMN,
    KEY_COLUMN,
    MANIFEST,
    SAMPLE_COLUMN,
    SCORE_COLUMNS,
    SOURCE_COLUMN,
    TOKENIZER,
    UNANSWERED,
    count_rows,
    read_manifest,
)
from gold.generate.authors import ROOM
from gold.generate.columns import OF_THE_TEACHER
from gold.generate.engines import SIGNATURE
from gold.generate.filtering import split_by_reward
from gold.generate.options import GenerateOptions
from gold.generate.spare import CUT_OFF, SPARE, Spare, read_table, writing
from gold.generate.tasks import LeftOut, Row, checksum
from gold.rollout import new_prompts
from gold.training.run.hub import public_name
from gold.vllm.scoring import are_alike

# A store's README, which is its data set card.


_TEXT = """\
# Answers of {name}

Written with `gold generate` by the model {name}. Completions that the source data had are kept{kept}.
{scores}

    gold train --model_name_or_path STUDENT --dataset_name THIS_DATA_SET

| column | holds |
|---|---|
| `messages`, or `prompt` and `completion` | The text. A message's other fields are JSON in `extra`. |
| `is_cut_off` | Whether the answer hit the length limit. It then gets no stop token. |
| `is_by_teacher` | Whether the model wrote the answer, or only scored the source data's. |
| `source_row` | The row's place in the source data. |
| `row_key` | A checksum of what the teacher was asked, by which `gold generate` knows the row again. |
| `teacher_info` | The teacher, and the format's version, as JSON. |
{score_columns}{added}{converted}{sample}{filtered}
Rows may be filtered and reordered. {editing}`gold_store.json` has the settings.
"""
_SCORE_COLUMNS = """\
| `teacher_input_ids` | The text as the tokenizer in `tokenizer/` reads it. |
| `top_ids`, `top_logprobs` | For each token of an answer, the likeliest ids and its own, at temperature 1. |
| `tail_logprobs` | The logarithm of the probability of all other ids. |
"""
_ADDED = """\
| `prompt_source` | `written` for a prompt by a model, and `varied` for one that was mixed from others. |
"""
_SAMPLE = """\
| `teacher_sample` | The answer as the model wrote it, with any reasoning, for reward functions to read. |
"""
_CONVERTED = """\
| `converted_columns` | The row's cells that hold JSON, or a whole number as a float, to fit their column. |
"""


def card(manifest: dict[str, Any]) -> str:
    name, k = manifest["teacher"]["name"], manifest["teacher"]["top_k"]
    # The header lists no `configs`: `datasets` would then key its cache by the header and the folder's last
    # name, and give one store's rows for another. It finds the splits by the shards' names.
    header = {"tags": ["gold", "distillation", "synthetic"]}
    text = _TEXT.format(
        name="`" + public_name(name).replace("`", "") + "`",
        kept=" in `source_completion`" * manifest["settings"]["seq_kd"],
        scores=f"Each token has up to the model's top {k}, so it can teach a student with any tokenizer:"
        if k
        else "It holds no scores, so training on it is fine-tuning:",
        score_columns=_SCORE_COLUMNS * bool(k),
        added=_ADDED * (SOURCE_COLUMN in manifest["columns"]),
        converted=_CONVERTED * (CONVERTED_COLUMN in manifest["columns"]),
        sample=_SAMPLE * (SAMPLE_COLUMN in manifest["columns"]),
        filtered="\nOnly answers with a high enough `teacher_reward` were kept.\n"
        * bool(manifest["settings"]["reward_funcs"]),
        editing="One whose text is edited must be scored again. " if k else "",
    )
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n{text}"


ROWS_A_SHARD = 1024
_PARTS, _LOCK, _CARD = ".parts", ".lock", "README.md"
# `load_dataset` would take the shards so far for all. It reads this file, and fails with the name in it.
_UNFINISHED = ".huggingface.yaml"
_NO_FILES = {"configs": [{"config_name": "default", "data_files": "unfinished store, repeat gold generate"}]}
# These change which answers are kept, and not the answers.
_FILTERS = ("reward_funcs", "reward_weights", "min_reward")

_CELLS = "source_cells"
"""In the manifest of a finished store: a checksum by which edits of its shards show."""
_RAISED_FROM = "raised_from"
"""In the manifest, until longer answers have replaced the cut-off ones: the limit that those were cut at."""


class Shard(NamedTuple):
    split: str
    position: int
    keys: list[str]
    """Of its rows, in their order."""


def check_store_is_free(folder: Path) -> None:
    """A store may go on only in its own folder."""
    if folder.is_file():
        raise ValueError(f"output_dir is a file: {folder}")
    if any(not path.name.startswith(".") for path in folder.glob("*")) and not read_manifest(folder):
        raise ValueError(f"{folder} holds files that are not a store's. Choose another output_dir")


class StoreWriter:
    def __init__(self, folder: Path, manifest: dict[str, Any], schema: pyarrow.Schema, spare: Spare) -> None:
        self._folder, self._schema, self._spare = folder, schema, spare
        # As it is once it has been read back.
        self._manifest = json.loads(json.dumps(manifest))
        self._lock = FileLock(folder / _LOCK)

    @contextmanager
    def as_only_process_of(self, rank: int) -> Iterator[None]:
        """Refuses a command that is running already, since both would pay for the same rows."""
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / f"{_LOCK}-{rank}", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise ValueError(
                f"another `gold generate` is writing {self._folder}. Wait for it to end"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def open(self, tokenizer: PreTrainedTokenizerBase | None, keys: set[str]) -> None:
        """Starts the store, or takes over the one in the folder. `keys` are those of all rows to store."""
        folder = self._folder
        with self._lock:
            saved = read_manifest(folder)
            if saved is None or self._take_over(saved, keys):
                self._retire_card(saved)
                shutil.rmtree(folder / TOKENIZER, ignore_errors=True)
                self._save_manifest(self._manifest)
            if not (folder / _CARD).exists():
                self._publish(folder / _CARD, lambda path: path.write_text(card(self._manifest), "utf-8"))
            if tokenizer is not None and not (folder / TOKENIZER).exists():
                self._publish(folder / TOKENIZER, tokenizer.save_pretrained)
            if not all(map(Path.exists, _all_shards(folder, self._manifest))):
                self._publish(folder / _UNFINISHED, lambda path: path.write_text(yaml.safe_dump(_NO_FILES)))
            self._spare.index_rows()

    def _save_manifest(self, manifest: dict[str, Any]) -> None:
        if manifest != read_manifest(self._folder):
            text = json.dumps(manifest, indent=2)
            self._publish(self._folder / MANIFEST, lambda path: path.write_text(text))

    def save_prompts(self, prompts: list[str]) -> None:
        """Puts the prompts that were added to the data's where people can read them."""
        with self._lock:
            text = new_prompts.as_jsonl(prompts)
            self._publish(self._folder / new_prompts.FILE_NAME, lambda path: path.write_bytes(text))

    def _retire_card(self, saved: dict[str, Any] | None) -> None:
        """Makes way for a new card, unless the user has edited that of the `saved` store."""
        path = self._folder / _CARD
        if saved is None or not path.exists():
            return
        if "layout" not in saved:
            # The first stores' cards have a header with which `datasets` takes one store for another.
            self._publish(self._folder / SPARE / _CARD, partial(shutil.copyfile, path))
            path.unlink()
        elif path.read_bytes() == card(saved).encode():
            path.unlink()

    def _edit_by_hand(self, saved: dict[str, Any], shards: list[Path]) -> str | None:
        """What a user has done to a finished store's `shards` that writing them anew would undo."""
        if not all(map(Path.exists, shards)):
            return None
        names = {
            name for path in shards for name in pyarrow.parquet.read_schema(check_shard(path).path).names
        }
        added = sorted(names - saved["columns"].keys())
        if added:
            return f"the added columns {added}"
        is_edited = _CELLS in saved and saved[_CELLS] != _checksum_of_cells(shards)
        edit = "rows that were edited or removed" if is_edited else None
        # A copy of a store may lack the spare rows that a reward dropped.
        if saved["settings"]["reward_funcs"] and not self._spare.row_files():
            return edit
        kept = self._spare.keys_in([*shards, *self._spare.row_files()]).values()
        notes = len(list(self._spare.notes_folder.glob("*.json")))
        known = sum(map(len, kept)) + max(notes, saved.get(UNANSWERED, 0))
        removed = count_rows(saved) - known
        return f"{removed:,} rows removed" if removed > 0 else edit

    def _take_over(self, saved: dict[str, Any], keys: set[str]) -> bool:
        """Makes the `saved` store's rows spare if they must be laid out anew, or refuses that store.

        Returns whether its manifest has to be replaced.
        """
        _refuse_rewritten_shards(self._folder, saved)
        shards = _all_shards(self._folder, saved)
        files = [*filter(Path.exists, shards), *sorted((self._folder / _PARTS).glob("*/*.parquet"))]
        all_files = [*files, *self._spare.row_files()]
        # After a server has refused a higher limit, one in between may be tried for those rows.
        rejected = {path.name for path in self._spare.rejected_folder.glob("*")}
        room, least = _room(self._manifest), saved.get(_RAISED_FROM, _room(saved))
        # A command with a higher limit that was stopped may be taken back.
        goes_back = least == room < _room(saved)
        reopened = keys if least < room or goes_back else rejected & keys
        has_more_room = bool(reopened) and _room(saved) != room
        if least < room:
            self._manifest[_RAISED_FROM] = least
        difference = _difference(saved, self._manifest, all_files, has_more_room)
        if not (difference or has_more_room) and saved.get("layout") == self._manifest["layout"]:
            return saved["settings"] != self._manifest["settings"]
        if not difference and saved["splits"] != self._manifest["splits"]:
            stored = {key for found in self._spare.keys_in(files).values() for key in found if key}
            # A finished store may be in use, and is never cut down. Nor is any store given to other data.
            if stored - keys and (all(map(Path.exists, shards)) or stored.isdisjoint(keys)):
                difference = f"other rows, {len(stored - keys):,} of which this data lacks"
        if difference and any(self._spare.keys_in(all_files).values()):
            raise ValueError(
                f"{self._folder} is a store with {difference}. "
                "Repeat its command, or choose another output_dir"
            )
        edit = None if difference or "layout" not in saved else self._edit_by_hand(saved, shards)
        if edit:
            raise ValueError(
                f"{self._folder} is a store with {edit}, and writing it anew would undo that. "
                "Write any new rows to another output_dir"
            )
        if difference:
            self._spare.forget_notes()
        if _changed_trait(saved, self._manifest):
            # The same request would now get another teacher's reply.
            shutil.rmtree(self._spare.replies_folder, ignore_errors=True)
        with writing(self._spare.rows_folder):
            self._spare.rows_folder.mkdir(parents=True, exist_ok=True)
            prefix = uuid.uuid4().hex
            for number, path in enumerate(files):
                path.rename(self._spare.rows_folder / f"{prefix}-{number:06}.parquet")
            disk.sync(self._spare.rows_folder)
        if goes_back:
            self._spare.restore_cut_off_rows()
        elif has_more_room:
            self._reopen_cut_off_answers(reopened)
            shutil.rmtree(self._spare.rejected_folder, ignore_errors=True)
        return True

    def _reopen_cut_off_answers(self, keys: set[str]) -> None:
        """Has the teacher asked again for those of `keys` whose answers reached the limit, and are kept."""
        notes = self._spare.notes(list(keys))
        self._spare.forget_notes([key for key, note in notes.items() if note.is_at_limit])
        for path, row_keys in self._spare.keys_in(self._spare.row_files()).items():
            if path.name.endswith(CUT_OFF):
                continue
            rows = read_table(path)
            if KEY_COLUMN not in rows.column_names:
                rows = rows.append_column(KEY_COLUMN, pyarrow.array(row_keys, pyarrow.string()))
            is_cut_off = pyarrow.compute.and_(rows["is_cut_off"], rows["is_by_teacher"])
            is_wanted = pyarrow.array([key in keys for key in row_keys], pyarrow.bool_())
            is_cut_off = pyarrow.compute.and_(is_cut_off, is_wanted)
            self._publish(
                path.with_name(uuid.uuid4().hex + CUT_OFF), partial(_write, rows.filter(is_cut_off))
            )
            self._publish(path, partial(_write, rows.filter(pyarrow.compute.invert(is_cut_off))))

    def missing(self, shard: Shard) -> list[str]:
        """The keys of the rows to ask the teacher for: the new ones, and those that failed at no cost."""
        path = self._path(shard)
        with self._holding():
            notes, written = self._spare.notes(shard.keys), self._in_parts(path)
            is_joined = path.exists()
            if is_joined:
                check_shard(path)
        return [
            key
            for key in shard.keys
            if key not in written and (not notes[key].is_final if key in notes else not is_joined)
        ]

    def add(self, shard: Shard, rows: list[Row], left_out: dict[str, LeftOut]) -> None:
        """Puts a batch on the disk: its `rows`, and by key why its other rows are `left_out`."""
        table = pyarrow.Table.from_pylist(rows, self._schema)
        with self._holding():
            if rows:
                path = self._parts_folder(self._path(shard)) / f"{uuid.uuid4().hex}.parquet"
                self._publish(path, partial(pyarrow.parquet.write_table, table))
            for key, note in left_out.items():
                self._spare.save_note(key, note)
        for key in [*table[KEY_COLUMN].to_pylist(), *left_out]:
            self._spare.forget_reply(key)

    def has_a_whole_answer(self) -> bool:
        """Whether any process or earlier command has stored a row that was not cut off."""
        with self._holding():
            shards = filter(Path.exists, _all_shards(self._folder, self._manifest))
            files = [*(self._folder / _PARTS).glob("*/*.parquet"), *shards, *self._spare.row_files()]
            return any(False in read_table(path, ["is_cut_off"])[0].to_pylist() for path in files)

    def set_aside(self, rows: pyarrow.Table | list[Row]) -> None:
        """Keeps `rows` as spare rows."""
        table = pyarrow.Table.from_pylist(rows, self._schema) if isinstance(rows, list) else rows
        if len(table):
            with self._lock:
                self._publish(self._spare.rows_folder / f"{uuid.uuid4().hex}.parquet", partial(_write, table))

    def join(self, shard: Shard) -> None:
        """Writes the shard once each of its rows is written or left out, or adds late rows to it."""
        path = self._path(shard)
        with self._holding():
            written = self._in_parts(path)
            if not path.exists():
                others = [key for key in shard.keys if key not in written]
                if len(self._spare.notes(others)) < len(others):
                    return
            elif not written:
                return
            files = [*filter(Path.exists, [path]), *sorted(self._parts_folder(path).glob("*.parquet"))]
            rows = pyarrow.concat_tables(map(read_table, files)) if files else self._schema.empty_table()
            # Two runs of one command may both have written a row.
            places = pyarrow.compute.index_in(pyarrow.array(shard.keys), rows[KEY_COLUMN])
            # Slices share their memory, where `take` would copy the shard twice.
            ordered = (rows.slice(place, 1) for place in places.drop_null().to_pylist())
            rows = pyarrow.concat_tables([rows.slice(0, 0), *ordered])
            settings = self._manifest["settings"]
            if settings["reward_funcs"]:
                rows, rejected = split_by_reward(rows, settings["min_reward"])
                self.set_aside(rejected)
            self._publish_shard(path, rows)
            self._spare.forget_notes(written)
            shutil.rmtree(self._parts_folder(path), ignore_errors=True)

    def _publish_shard(self, path: Path, rows: pyarrow.Table) -> None:
        """Late rows are added to a finished store's checksum, so that a user's earlier edits still show."""
        saved = read_manifest(self._folder) or self._manifest
        manifest = {name: value for name, value in saved.items() if name != _CELLS}
        is_late = _CELLS in saved and path.exists()
        before = _checksum_of_cells([path]) if is_late else 0
        self._publish(path, partial(_write, rows))
        if is_late:
            manifest[_CELLS] = saved[_CELLS] ^ before ^ _checksum_of_cells([path])
        self._save_manifest(manifest)

    def finish(self, unanswered: int) -> list[Path]:
        """Tidies the folder and returns the shards, or none while another process is still at work."""
        paths = _all_shards(self._folder, self._manifest)
        with self._holding():
            if not all(map(Path.exists, paths)) or any((self._folder / _PARTS).glob("*/*.parquet")):
                return []
            for path, unused in self._spare.unused_rows(paths):
                if len(unused):
                    self._publish(path, partial(_write, unused))
                else:
                    path.unlink()
            self._spare.remove_empty_folders()
            if not any(path.name.endswith(CUT_OFF) for path in self._spare.row_files()):
                self._manifest.pop(_RAISED_FROM, None)
            unanswered = max(unanswered, self._still_unanswered(paths))
            # Any edits since the store was last finished are the user's.
            earlier = (read_manifest(self._folder) or {}).get(_CELLS)
            self._manifest[_CELLS] = earlier or _checksum_of_cells(paths)
            self._save_manifest(self._manifest | ({UNANSWERED: unanswered} if unanswered else {}))
            (self._folder / _UNFINISHED).unlink(missing_ok=True)
            shutil.rmtree(self._folder / _PARTS, ignore_errors=True)
        return paths

    def _still_unanswered(self, shards: list[Path]) -> int:
        """How many of the rows that got no answer before still lack one. A copy may have lost their notes."""
        if self._manifest["settings"]["reward_funcs"]:
            return 0
        stored = sum(pyarrow.parquet.read_metadata(path).num_rows for path in shards)
        lacking = count_rows(self._manifest) - stored
        return min(lacking, (read_manifest(self._folder) or {}).get(UNANSWERED, 0))

    @contextmanager
    def _holding(self) -> Iterator[None]:
        """Locks the folder, which must still be laid out as this process expects."""
        with self._lock:
            if (read_manifest(self._folder) or {}).get("layout") != self._manifest["layout"]:
                raise ValueError(f"another `gold generate`, with other rows, has taken over {self._folder}")
            yield

    def _path(self, shard: Shard) -> Path:
        return shard_paths(self._folder, self._manifest, shard.split)[shard.position]

    def _parts_folder(self, shard_path: Path) -> Path:
        return self._folder / _PARTS / shard_path.stem

    def _in_parts(self, shard_path: Path) -> set[str]:
        parts = self._parts_folder(shard_path).glob("*.parquet")
        return {key for part in parts for key in read_table(part, [KEY_COLUMN])[0].to_pylist()}

    def _publish(self, path: Path, write: Callable[[Path], object]) -> None:
        """Has `write` make a file or a folder, which then appears at `path` whole or not at all."""
        with writing(path), disk.staged(path, self._folder / _PARTS) as place:
            write(place)


def _all_shards(folder: Path, manifest: dict[str, Any]) -> list[Path]:
    return [path for split in manifest["splits"] for path in shard_paths(folder, manifest, split)]


def _refuse_rewritten_shards(folder: Path, manifest: dict[str, Any]) -> None:
    """A split that is saved under other names would be bought again, and then be there twice."""
    for split in manifest["splits"]:
        found = files_of_split(folder, split)
        if found and set(found).isdisjoint(shard_paths(folder, manifest, split)):
            raise ValueError(
                f"{folder} is a store whose {split} split was saved anew, as {found[0].name}, and writing it "
                "again would undo that. Write any new rows to another output_dir"
            )


def _checksum_of_cells(shards: list[Path]) -> int:
    """Of which rows there are, and of the cells that would be taken from the source data again.

    It is the XOR of each row's, so that a shard's part can be replaced.
    """
    total = 0
    for path in shards:
        names = pyarrow.parquet.read_schema(check_shard(path).path).names
        table = read_table(path, [name for name in names if name == KEY_COLUMN or name not in OF_THE_TEACHER])
        for row in table.to_pylist():
            # pandas makes floats of a column of whole numbers that has a gap.
            cells = {name: float(each) if type(each) is int else each for name, each in row.items()}
            # 48 bits are a number that every reader of JSON keeps exactly.
            total ^= int(checksum(cells)[:12], 16)
    return total


def _write(rows: pyarrow.Table, path: Path) -> None:
    with pyarrow.parquet.ParquetWriter(path, rows.schema, compression="zstd", compression_level=9) as writer:
        # `datasets` cannot read a group of no rows.
        if len(rows):
            writer.write_table(rows, row_group_size=256)


def _difference(
    saved: dict[str, Any], current: dict[str, Any], files: list[Path], has_more_room: bool
) -> str | None:
    """What makes the saved store's answers, which are in `files`, other than this command's would be."""
    was = saved["teacher"]
    is_same_teacher = was["fingerprint"] == current["teacher"]["fingerprint"]
    if is_same_teacher and bool(was["top_k"]) != bool(current["teacher"]["top_k"]):
        return "scores, which this command does not get from the server" if was["top_k"] else "no scores"
    for name in ("fingerprint", "vocabulary", "top_k"):
        if was[name] != current["teacher"][name]:
            return f"teacher_top_k={was[name]}" if name == "top_k" else f"another teacher, {was['name']!r}"
    if set(was["stop_ids"]) != set(current["teacher"]["stop_ids"]):
        return f"a teacher that stopped at the ids {was['stop_ids']}, not {current['teacher']['stop_ids']}"
    for name, value in current["settings"].items():
        # A store that does not mention an option is older than it, and had its default.
        old = saved["settings"].get(name, getattr(GenerateOptions, name, value))
        if old == value or name in _FILTERS or (name == "reasoning" and "drop" not in (old, value)):
            continue
        # The answers that ended by themselves stay, and the others are written again.
        if name == "max_completion_length" and (has_more_room or _room(saved) == _room(current)):
            continue
        # A higher limit would change only the rows that were scored in windows.
        if name == "max_length" and old < value and all(_longest_row(path) <= old for path in files):
            continue
        return f"{name}={old!r}, not {value!r}"
    return _changed_trait(saved, current)


def _changed_trait(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    """How the saved store's teacher differs from this command's, though it has the same name."""
    was = saved["teacher"]
    for name, value in current["teacher_traits"].items():
        old = saved.get("teacher_traits", {}).get(name, value)
        if name == SIGNATURE and not are_alike(old, value):
            return f"another teacher: the server had other weights for {was['name']!r}"
        if name != SIGNATURE and old != value and not (name == ROOM and old < value):
            return f"another teacher, whose {name} was {old}, not {value}"
    return None


def _room(manifest: dict[str, Any]) -> int:
    """How many tokens the teacher of a store may write."""
    return int(manifest.get("teacher_traits", {}).get(ROOM, manifest["settings"]["max_completion_length"]))


def _longest_row(path: Path) -> int:
    """In the teacher's tokens."""
    lengths = pyarrow.compute.list_value_length(read_table(path, [SCORE_COLUMNS[0]])[0])
    return pyarrow.compute.max(lengths).as_py() or 0
