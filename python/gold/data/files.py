"""Finds the files of rows in a file, a folder or an archive, and tells them from what gold wrote there."""

import lzma
import os
import re
import tarfile
import tempfile
import warnings
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote
from zipfile import BadZipFile

import datasets
import fsspec
import pyarrow.parquet

from gold import disk
from gold.data.images import IMAGE_NAME
from gold.data.messages import by_plain_name
from gold.data.readers import (
    JSONReader,
    LineError,
    Located,
    Workbook,
    check_stream,
    check_unpacked_size,
    check_zip,
    csv_rows,
    sheets_of_notes,
)
from gold.data.split_names import is_split_name, splits_in
from gold.data.stored import MANIFEST

# Tells what gold and its libraries wrote into a data set's folder from the data.
#
# Otherwise a run whose `output_dir` lies in that folder would train, the second time, on its own answers.


_OF_A_MODEL = (
    r"(tokenizer|tekken|vocab|added_tokens|special_tokens_map|chat_template|.*_config|.*\.index)\.json"
    r"|(merges|vocab)\.txt|.*\.(safetensors|bin|pt|pth|model|jinja|py)"
)
_OF_A_RUN = (
    r"gold_(run\.json|(answers|prompts)\.jsonl|report\.html)|completions\.jsonl|checkpoint-\d+|_.*"
    r"|(teacher_answers|trainer_state|(all|train|eval)_results)\.json"
)
# For each file that marks a folder, the names there that are output. Elsewhere they may well be data.
_OUTPUTS = {
    "gold_run.json": re.compile(f"{_OF_A_RUN}|{_OF_A_MODEL}"),
    "gold_eval.html": re.compile(r"gold_eval\.(html|jsonl)"),
    "gold_derived.json": re.compile(rf"gold_(derived\.json|texts\.jsonl)|{_OF_A_MODEL}"),
    MANIFEST: re.compile(re.escape(MANIFEST)),
    **dict.fromkeys(
        ["adapter_config.json", "tokenizer_config.json", "generation_config.json"], re.compile(_OF_A_MODEL)
    ),
}
_TRACKERS = {"wandb", "mlruns"}


def without_outputs(paths: Iterable[PurePath]) -> list[PurePath]:
    """Returns `paths` without the files of runs, models and reports. They are relative to the data's folder.

    Files are left out one by one, since an output folder may hold the user's data too.
    """
    paths = list(paths)
    patterns: dict[PurePath, list[re.Pattern[str]]] = {}
    for path in paths:
        if path.name in _OUTPUTS:
            patterns.setdefault(path.parent, []).append(_OUTPUTS[path.name])

    def is_output(path: PurePath) -> bool:
        if path.name.startswith("events.out.tfevents.") or _TRACKERS.intersection(path.parent.parts):
            return True
        return any(
            pattern.fullmatch(entry.name)
            for entry in (path, *path.parents)
            for pattern in patterns.get(entry.parent, ())
        )

    return [path for path in paths if not is_output(path)]


def stores_among(paths: Iterable[PurePath]) -> set[PurePath]:
    """Returns the folders that `gold generate` wrote. It writes only into a folder of its own."""
    return {path.parent for path in paths if path.name == MANIFEST}


# Finds the files of rows in a file, a folder or an archive, and reads each by its kind.


KINDS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_PARQUET_BATCH, _USUAL_GROUP_ROWS, _MOST_GROUP_BYTES = 256, 1024, 512_000_000
_ARCHIVES = {".zip": "zip", ".tar": "tar", ".tgz": "tar"}
_UNOPENED = (".zst", ".zstd", ".lz4", ".br", ".7z", ".rar")
_PARTITION = re.compile(r"(?:^|/)([^/=]+)=([^/=]*)(?=/)")
_NOT_DATA = re.compile(
    r"(^|/)(\.|__|~\$)|(^|/)(readme|licen[cs]e|dataset_infos?|config|state|dataset_dict)(\.(md|txt|json))?$"
    r"|(^|/)metadata\.json$|\.(bak|backup|old|orig|tmp|part|lock|dvc|md5|sha\d+)$",
    re.IGNORECASE,
)
_TABLES_OR_METADATA = ("state.json", "license.json", "licence.json")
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
    partitions: tuple[tuple[str, str | None], ...] = ()
    """The columns that its rows lack, since folders such as `language=de` hold them."""

    def __str__(self) -> str:
        return "/".join(part.removeprefix("./") for part in (self.path, self.member, self.sheet) if part)

    @property
    def kind(self) -> str | None:
        return kind_of(self.member or self.path)

    @property
    def is_arrow(self) -> bool:
        """Whether its columns have types, as in Parquet."""
        return self.kind in ("parquet", "arrow")

    @contextmanager
    def opened(self, compression: str | None = "infer") -> Iterator[IO[bytes]]:
        system = fsspec.filesystem("file") if self.member is None else _archive(self.path)
        with (
            _explained(self),
            fsspec.core.OpenFile(system, self.member or self.path, compression=compression) as file,
        ):
            yield file

    def check_size(self) -> None:
        """Raises if the file is compressed, and unpacks to more than the limit."""
        compression = fsspec.utils.infer_compression(self.member or self.path)
        if not compression and (self.member or self.path).lower().endswith(_UNOPENED):
            raise ValueError(f"{self} is compressed in a way that gold cannot read. Unpack it first")
        with self.opened(compression=None) as file:
            if compression == "zip":
                check_zip(file)
            elif compression:
                check_stream(file, compression)
            elif self.kind == "parquet":
                metadata = pyarrow.parquet.read_metadata(file)
                groups = map(metadata.row_group, range(metadata.num_row_groups))
                check_unpacked_size(file.seek(0, os.SEEK_END), sum(group.total_byte_size for group in groups))

    def schema(self) -> Any:
        """Returns the Arrow schema of a Parquet or Arrow file."""
        with self.opened() as file:
            return pyarrow.parquet.read_schema(file) if self.kind == "parquet" else _open_arrow(file)[0]

    def features(self) -> Any:
        """Returns the column types of a Parquet or Arrow file, without those that `datasets` lacks."""
        schema, features = self.schema(), datasets.Features()
        with suppress(ValueError):
            return datasets.Features.from_arrow_schema(schema)
        for column in schema:
            with suppress(ValueError):
                features |= datasets.Features.from_arrow_schema(pyarrow.schema([column], schema.metadata))
        return features

    def has_vast_row_group(self) -> bool:
        """Whether it is Parquet with a row group too large for `datasets`, which unpacks a whole one at once.

        pandas puts a million rows into one, and their declared size counts a repeated text only once.
        """
        if self.kind != "parquet":
            return False
        with self.opened() as file:
            table = pyarrow.parquet.ParquetFile(file)
            rows = max(table.metadata.row_group(at).num_rows for at in range(table.num_row_groups))
            if rows <= _USUAL_GROUP_ROWS:
                return False
            first = next(table.iter_batches(_PARQUET_BATCH))
            return first.nbytes / len(first) * rows > _MOST_GROUP_BYTES

    def workbook(self) -> Workbook:
        return _loaded_workbook(DataFile(self.path, self.member), _version(self.path))

    def has_rows(self) -> bool:
        if self.kind == "parquet":
            with self.opened() as file:
                return pyarrow.parquet.read_metadata(file).num_rows > 0
        return any(row is not None for _, row in self.rows())

    def rows(self) -> Iterator[Located]:
        for line, row in self._rows_in_file():
            yield line, dict(self.partitions) | row if row and self.partitions else row

    def _rows_in_file(self) -> Iterator[Located]:
        if self.sheet is not None:
            with _explained(self):
                yield from self.workbook().rows(self.sheet)
            return
        with self.opened() as file:
            if self.is_arrow:
                batches = (
                    pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH)
                    if self.kind == "parquet"
                    else _open_arrow(file)[1]
                )
                rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
                yield from enumerate(rows, 1)
            else:
                with disk.as_text(file, self) as text:
                    delimiter = "\t" if ".tsv" in PurePath(str(self).lower()).suffixes else ","
                    yield from JSONReader(text).rows() if self.kind == "json" else csv_rows(text, delimiter)


def _open_arrow(file: IO[bytes]) -> tuple[Any, Iterator[Any]]:
    """Returns the schema and the batches. `datasets` writes Arrow's stream format, and pandas its other."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        stream = pyarrow.ipc.open_stream(file)
        return stream.schema, stream
    table = pyarrow.ipc.open_file(file)
    return table.schema, map(table.get_batch, range(table.num_record_batches))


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
        return _indexed_archive(path, _version(path))


def _version(path: str) -> object:
    """What tells when a file has to be opened again."""
    state = os.stat(path)
    # A forked worker must not share its parent's place in the file.
    return state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns, os.getpid()


@lru_cache(maxsize=1)
def _loaded_workbook(file: DataFile, version: object) -> Workbook:
    """Loading reads the texts of all sheets, and so is not repeated for each of them."""
    with file.opened() as content:
        return Workbook(content.read())


@lru_cache(maxsize=1)
def _indexed_archive(path: str, version: object) -> Any:
    """Indexing takes a pass over all members, and so is not repeated for each of them."""
    kind, compression = _by_suffix(path, _ARCHIVES), _compression_of_tar(path)
    if compression is None:
        return fsspec.filesystem(kind, fo=path, skip_instance_cache=True)
    # In a compressed stream, each step back to an earlier member would unpack it from the start.
    unpacked = tempfile.NamedTemporaryFile(suffix=".tar")  # noqa: SIM115
    with fsspec.core.OpenFile(fsspec.filesystem("file"), path, compression=compression) as packed:
        while unpacked.write(packed.read(1 << 20)):
            check_unpacked_size(os.path.getsize(path), unpacked.tell())
    unpacked.seek(0)
    return fsspec.filesystem(kind, fo=unpacked, skip_instance_cache=True)


def _compression_of_tar(path: str) -> str | None:
    is_zip = _by_suffix(path, _ARCHIVES) == "zip"
    return None if is_zip else fsspec.utils.infer_compression(path.lower().replace(".tgz", ".gz"))


def _members(path: str) -> list[str]:
    """Returns the names of the files in an archive, once it is known to unpack within the limit."""
    with _explained(path), open(path, "rb") as file:
        if _by_suffix(path, _ARCHIVES) == "zip":
            check_zip(file)
        elif compression := _compression_of_tar(path):
            check_stream(file, compression)
    return _archive(path).find("")


def _inside(path: str) -> Iterator[DataFile]:
    """Yields the file at `path`, or else its members or its sheets."""
    members: Sequence[str | None] = [None]
    if _by_suffix(path, _ARCHIVES):
        members = _data_names(Path(path), _members(path))
    for file in (DataFile(path, name) for name in members):
        if file.kind != "xlsx":
            yield file
            continue
        with _explained(file):
            workbook = file.workbook().values
            names = [sheet.title for sheet in workbook.worksheets]
            notes = [name for name in sheets_of_notes(workbook) if not _split_of(name)]
        _warn(Path(str(file)), "leaves out the sheet {}, which has none of the other sheets' columns", notes)
        yield from (file._replace(sheet=name) for name in names if name not in notes)


def _walk(top: Path) -> Iterator[str]:
    """Yields the relative names of the files under `top`. A folder counts once, also if links lead to it."""
    seen = set()
    for folder, subfolders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        subfolders[:] = [] if real in seen else sorted(name for name in subfolders if name[0] != ".")
        if real not in seen:
            yield from (Path(folder, name).relative_to(top).as_posix() for name in names)
        seen.add(real)


def _data_names(top: Path, names: Iterable[str]) -> list[str]:
    """Returns the names, of those in a folder or an archive, that are neither metadata nor gold's output.

    Stores are the data only where there is no other. Beside other data, they were most likely made from it.
    """
    by_path = {PurePath(name): name for name in names}
    if any("_delta_log" in path.parts for path in by_path):
        raise ValueError(f"{top} holds a Delta table, whose files include deleted rows. Export it as Parquet")
    stores = stores_among(by_path)
    kept = [path for path in without_outputs(by_path) if not _NOT_DATA.search(path.as_posix())]
    if kept and all(path.suffix == ".json" for path in kept):
        # Among files such as city.json, these are tables too.
        kept += [
            path for path in by_path if path.name in _TABLES_OR_METADATA and path.parent == kept[0].parent
        ]
    own = [path for path in kept if stores.isdisjoint(path.parents)]
    if stores and any(kind_of(path.name) or _by_suffix(path.name, _ARCHIVES) for path in own):
        _warn(top, "leaves out the store {}. To train on a store, name its own folder", sorted(stores))
        kept = own
    return sorted(by_path[path] for path in kept)


def find_outputs(folder: Path) -> set[str]:
    """Returns the absolute paths of the files in `folder` that are of runs, reports and inner stores."""
    paths = list(map(PurePath, _walk(folder)))
    stores = stores_among(paths) - {PurePath()}
    own = [path for path in without_outputs(paths) if stores.isdisjoint(path.parents)]
    return {(folder.resolve() / path).as_posix() for path in set(paths).difference(own)}


def find_splits(path: Path, sole_split: str) -> dict[str, list[DataFile]]:
    """Empty if `path` holds nothing of a known kind. Files that name no split are `sole_split`."""
    paths = [path] if path.is_file() else [path / name for name in _data_names(path, _walk(path))]
    files = [file for found in paths for file in _inside(str(found))]
    splits: dict[str | None, list[DataFile]] = {}
    # An archive's one top folder stands for the archive.
    top = (
        os.path.commonpath([PurePath(str(file)).parent for file in files])
        if path.is_file() and files
        else path
    )
    names = {file: str(PurePath(str(file))).removeprefix(str(top)) for file in files if file.kind}
    of_splits = _columns_of_splits(names.values())
    for file, name in names.items():
        is_alone = path.is_file() and len(files) == 1
        split, partitions = (None, ()) if is_alone else (_split_of(name, of_splits), _partitions(name))
        splits.setdefault(split, []).append(file._replace(partitions=partitions))
    if splits:
        _warn(
            path,
            "leaves out {}: gold reads only " + ", ".join(KINDS),
            [file for file in files if not (file.kind or IMAGE_NAME.search(str(file)))],
        )
    splits = {split: _without_copies(path, found) for split, found in splits.items()}
    unnamed = splits.pop(None, [])
    for split, found in splits.items():
        # Shards have one name but for their numbers. Other files may be versions of one another.
        if len({re.sub(r"[-_]\d+(-of-[\w-]+)?(?=\.)", "", str(file)) for file in found}) > 1:
            _warn(path, f"joins {{}} into the {split} split", found)
    if "train" in splits:
        _warn(path, "leaves out {}, whose names have no split. Put 'train' or 'test' in them", unnamed)
    elif splits and unnamed:
        _warn(path, "takes {} as the train split", splits.setdefault("train", unnamed))
    elif unnamed:
        _warn(path, f"joins {{}} into the {sole_split} split", unnamed * (len(unnamed) > 1))
        splits[sole_split] = unnamed
    return {str(split): found for split, found in splits.items()}


def _columns_of_splits(names: Iterable[str]) -> set[str]:
    """Returns those columns of a partitioned table whose values name splits, and not topics or the like."""
    values = defaultdict(set)
    for column, value in (found for name in names for found in _PARTITION.findall(name)):
        values[column].add(value.lower())
    return {
        column
        for column, own in values.items()
        if "split" in column.lower() or own >= {"train", "test"} or all(map(is_split_name, own))
    }


def _partitions(name: str) -> tuple[tuple[str, str | None], ...]:
    """Returns the columns in a file's folders, as pandas, Spark and DuckDB write a partitioned table."""
    found = _PARTITION.findall(name)
    return tuple(
        (unquote(column), None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value))
        for column, value in found
        if column.lower() != "split"
    )


def _without_copies(top: Path, files: list[DataFile]) -> list[DataFile]:
    """Returns the `files` of a split with only one of those that hold the same rows, in whatever format."""
    if len(files) == 1:
        return files
    originals: dict[object, list[DataFile]] = defaultdict(list)
    copies = []
    # A copy has the longer name.
    for file in sorted(files, key=lambda file: len(str(file))):
        candidates = originals[_likeness(file)]
        if any(_have_same_rows(file, other) for other in candidates):
            copies.append(file)
        else:
            candidates.append(file)
    _warn(top, "leaves out {}, whose rows another file has too", copies)
    return [file for file in files if file not in copies]


def _likeness(file: DataFile) -> object:
    """What a file has in common with its copies, and is quick to find."""
    path = PurePath(file.path, file.member or "")
    if path.name.startswith("metadata."):
        # Its rows name the images in its own folder.
        return path.parent
    # There may be thousands of shards, and they are not opened for this.
    return path.name if re.search(r"-\d{5}-of-\d{5}", path.name) else next(_rows_as_text(file), None)


def _have_same_rows(first: DataFile, second: DataFile) -> bool:
    # Equal numbers may stand for other classes.
    if first.is_arrow and second.is_arrow and first.features() != second.features():
        return False
    return all(one == other for one, other in zip_longest(_rows_as_text(first), _rows_as_text(second)))


def _rows_as_text(file: DataFile) -> Iterator[str]:
    """Yields each row without what formats differ in: the types, the order of keys, and missing values."""

    def as_text(value: object) -> str:
        if isinstance(value, Mapping):
            return repr(sorted((name, as_text(item)) for name, item in by_plain_name(value).items()))
        if isinstance(value, list):
            return repr(list(map(as_text, value)))
        return str(value).lower() if isinstance(value, bool) else str(value)

    file.check_size()
    return (as_text(row) for _, row in file.rows() if row is not None)


def _split_of(name: str, columns_of_splits: Collection[str] = ()) -> str | None:
    shard = re.search(r"/data/(?!(?:part|data|shard|chunk)-)([\w.]+)-\d{5}-of-\d{5}", name)
    if shard:
        return shard[1]
    found = splits_in(_PARTITION.sub(lambda part: f"/{part[2]}" * (part[1] in columns_of_splits), name))
    if len(found) > 1:
        raise ValueError(f"{name.lstrip('/')} is named for more than one split. Rename it")
    return found.pop() if found else None


def _warn(path: Path, message: str, files: Sequence[object]) -> None:
    if files:
        names = ", ".join(str(file).removeprefix(str(path)).lstrip("/") for file in files[:8])
        more = f" and {len(files) - 8} more" * (len(files) > 8)
        warnings.warn(f"reading {path} {message.replace('{}', names + more)}", stacklevel=2)
