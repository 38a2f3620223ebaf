"""Writes that survive a kill or a power cut."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
