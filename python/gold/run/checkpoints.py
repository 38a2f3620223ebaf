"""Checkpoint folders that are either whole or not there."""

import os
import re
import shutil
import warnings
from pathlib import Path

from gold.run import record

STAGING = "_saving"
"""Where a checkpoint is written. Neither resuming nor a push to the hub looks there."""
_STATE = "trainer_state.json"


def publish(staged: Path, final: Path, run: record.Record) -> None:
    """Lists the files of `staged` in its record, and gives it its name once all are on the disk."""
    files = sorted(path for path in staged.rglob("*") if path.is_file() and path.name != record.FILE_NAME)
    sizes = {path.relative_to(staged).as_posix(): path.stat().st_size for path in files}
    record.write(staged, {**run, "files": sizes})
    for path in (*files, staged / record.FILE_NAME):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    if final.exists():
        final.rename(staged.with_name("replaced"))
    staged.rename(final)
    shutil.rmtree(staged.parent)


def damage(folder: Path) -> str | None:
    """What keeps `folder` from being a whole checkpoint."""
    saved = record.read(folder) or {}
    for name, size in {_STATE: None, **saved.get("files", {})}.items():
        if not (folder / name).is_file():
            return f"it has no {name}"
        if size not in (None, (folder / name).stat().st_size):
            return f"its {name} has {(folder / name).stat().st_size} bytes instead of {size}"
    return None


def choose(wanted: str | os.PathLike[str] | bool, run_folder: Path) -> Path | None:
    """The checkpoint to resume from. True is the last whole one, or None if the run made none."""
    if not isinstance(wanted, bool):
        if problem := damage(Path(wanted)):
            raise ValueError(f"cannot resume from {os.fspath(wanted)!r}: {problem}")
        return Path(wanted)
    folders = [path for path in run_folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for folder in sorted(folders, key=lambda path: int(path.name.split("-")[1]), reverse=True):
        if not (problem := damage(folder)):
            return folder
        warnings.warn(f"passing over {folder}: {problem}", stacklevel=2)
    if folders or not (run_folder / record.FILE_NAME).exists():
        raise ValueError(f"there is no whole checkpoint to resume from in {str(run_folder)!r}")
    warnings.warn(f"the run in {run_folder} made no checkpoint, so it starts over", stacklevel=2)
    return None
