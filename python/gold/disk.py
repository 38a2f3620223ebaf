"""Reads users' text files, and makes writes that survive a kill or a power cut."""

import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO


@contextmanager
def as_text(file: Any, name: object, newline: str | None = None) -> Iterator[TextIO]:
    """Reads a binary `file` as UTF-8, or as its byte order mark says. `newline` is as for `open`."""
    buffered = io.BufferedReader(file)
    try:
        yield io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)), newline=newline)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(errors="ignore")[-30:]
        raise ValueError(f"{name} is not UTF-8 after {before!r}. Save it as UTF-8") from None


def read_text(path: Path) -> str:
    with path.open("rb") as file, as_text(file, path) as text:
        return text.read()


def check_writable(folder: Path) -> None:
    """Raises now for an `output_dir` that could not take the results at the end of the work."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise ValueError(f"output_dir is a file, or lies under one: {existing}")
    if not os.access(existing, os.W_OK):
        raise PermissionError(f"cannot write the results to {existing}: choose another --output_dir")


def sync(*paths: Path) -> None:
    """Puts files, or the names in folders, on the disk."""
    for path in paths:
        # Windows cannot open a folder.
        if path.is_file() or os.name == "posix":
            descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def staged(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a place for a file or a folder, which then appears at `path` whole or not at all.

    That place is in `scratch`, or else beside `path`.
    """
    place = (scratch or path.parent) / f"_{uuid.uuid4().hex}"
    try:
        for folder in (place.parent, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        yield place
        sync(*place.glob("*"), place)
        place.replace(path)
        sync(path.parent)
    finally:
        # What a full disk cut short would only keep it full.
        shutil.rmtree(place, ignore_errors=True)
        place.unlink(missing_ok=True)


def replace(path: Path, content: bytes) -> None:
    with staged(path) as place:
        place.write_bytes(content)
