"""Checkpoint folders that are either whole or not there."""

import re
import shutil
import zlib
from pathlib import Path

from gold.training.run import disk, record

STAGING = "_saving"
"""Where a checkpoint is written, or deleted. Neither resuming nor a push to the hub looks there."""
STATE = "trainer_state.json"
_WEIGHTS = ("*.safetensors", "*/*.safetensors", "*model*.bin", "pytorch_model*", "global_step*")
_BLOCKS, _BLOCK = 64, 4096
_OPTIMIZER = ("optimizer*", "global_step*")


def publish(staged: Path, final: Path, run: record.Record) -> None:
    """Lists the files of `staged` in its record, and gives it its name once all are on the disk."""
    files = sorted(path for path in staged.rglob("*") if path.is_file() and path.name != record.FILE_NAME)
    named = {path.relative_to(staged).as_posix(): path for path in files}
    sizes = {name: path.stat().st_size for name, path in named.items()}
    record.write(
        staged, {**run, "files": sizes, "checksums": {name: _checksum(path) for name, path in named.items()}}
    )
    disk.sync(*staged.rglob("*"), staged)
    if final.exists():
        final.rename(staged.with_name("replaced"))
    staged.rename(final)
    disk.sync(final.parent)
    shutil.rmtree(staged.parent)


def _checksum(path: Path) -> int:
    """Of blocks from all over the file, since reading the whole would slow every save down."""
    size, checksum = path.stat().st_size, 0
    with path.open("rb") as file:
        for start in [*range(0, size, max(size // _BLOCKS, _BLOCK)), max(size - _BLOCK, 0)]:
            file.seek(start)
            checksum = zlib.crc32(file.read(_BLOCK), checksum)
    return checksum


def _has(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def has_optimizer(folder: Path) -> bool:
    return _has(folder, *_OPTIMIZER) and _has(folder, "scheduler.pt", "global_step*")


def damage(folder: Path, only_model: bool = True) -> str | None:
    """What keeps `folder` from being a whole checkpoint. Only a record can say that it has `only_model`."""
    try:
        saved = record.read(folder) or {}
    except record.DamagedError:
        return f"its {record.FILE_NAME} is damaged"
    for name, size in {STATE: None, **saved.get("files", {})}.items():
        if not (folder / name).is_file():
            return f"it has no {name}"
        if size not in (None, (folder / name).stat().st_size):
            return f"its {name} has {(folder / name).stat().st_size} bytes instead of {size}"
    for name, checksum in saved.get("checksums", {}).items():
        if _checksum(folder / name) != checksum:
            return f"its {name} has changed since it was saved"
    if "files" not in saved:
        if not _has(folder, *_WEIGHTS):
            return "it has no weights"
        if not (only_model or (has_optimizer(folder) and _has(folder, "rng_state*"))):
            return "it lacks the state of the optimizer, the schedule or the random generators"
    return None


def step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def listed(folder: Path) -> list[Path]:
    """The oldest first."""
    found = (path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(filter(Path.is_dir, found), key=step)


def rotate(newest: Path, limit: int | None, best: str | None, only_model: bool) -> None:
    """Deletes the damaged checkpoints, and then the oldest, down to `limit`."""
    if not limit or limit < 0:
        return
    folder, spared = newest.parent, {newest.name, Path(best or newest).name}
    others = [path for path in listed(folder) if path.name not in spared]
    whole = [path for path in others if not damage(path, only_model)]
    kept = whole[::-1][: max(limit - len(spared), 0)]
    for path in (path for path in others if path not in kept):
        # Half of a checkpoint must never bear its name.
        path.rename(folder / STAGING)
        disk.sync(folder)
        shutil.rmtree(folder / STAGING)
