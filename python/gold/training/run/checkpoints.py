"""Checkpoint folders that are either whole or not there, and loading all of their weights."""

import copy
import json
import re
import shutil
import zlib
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from gold import disk
from gold.models.loading import load_adapter_weights
from gold.models.sharding import is_sharded
from gold.patches import unsaved_weights
from gold.training.run import record

# Checkpoint folders that are either whole or not there.


STAGING = "_saving"
"""Where a checkpoint is written, or deleted. Neither resuming nor a push to the hub looks there."""
STATE = "trainer_state.json"
_WEIGHTS = ("*.safetensors", "*/*.safetensors", "*model*.bin", "pytorch_model*", "global_step*")
_BLOCKS, _BLOCK = 64, 4096
_PROMPT_ENCODER = "prompt_encoder/weights.safetensors"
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


# Loads a checkpoint's weights into the student: all of them, or an error.
#
# transformers renames, splits and transposes weights as it saves them. Only `from_pretrained` undoes that.


def save_prompt_encoder(model: PreTrainedModel, checkpoint: Path) -> None:
    """peft saves only the prompt that such an encoder computes, from which it cannot be trained further."""
    if hasattr(model, "prompt_encoder") and not is_sharded(model):
        (checkpoint / _PROMPT_ENCODER).parent.mkdir()
        save_file(model.prompt_encoder.state_dict(), checkpoint / _PROMPT_ENCODER, {"format_version": "1"})


@torch.no_grad()
def restore(model: PreTrainedModel, checkpoint: Path) -> None:
    is_adapter = hasattr(model, "active_peft_config")
    if (checkpoint / "config.json").exists() == is_adapter:
        kinds = ("a whole model", "an adapter")
        raise ValueError(
            f"{checkpoint} holds {kinds[not is_adapter]}, but the student is {kinds[is_adapter]}"
        )
    try:
        (_restore_adapters if is_adapter else _restore_model)(model, checkpoint)
    # Both libraries report a weight of another shape like this.
    except RuntimeError as error:
        raise ValueError(f"{checkpoint} does not fit the student: {error}") from error


def _check(checkpoint: Path, missing: Collection[str], unexpected: Collection[str]) -> None:
    for names, problem in (
        (missing, "lacks {} of the student's weights"),
        (unexpected, "has {} weights too many"),
    ):
        if names:
            raise ValueError(f"{checkpoint} {problem.format(len(names))}, such as {min(names)}")


def _restore_model(model: PreTrainedModel, checkpoint: Path) -> None:
    own = model.state_dict(keep_vars=True)
    saved = _converted(model, checkpoint)
    # Tied weights are saved once.
    found = {id(own[name]) for name in saved if name in own}
    unsaved = unsaved_weights(model)
    missing = [name for name, weight in own.items() if id(weight) not in found and name not in unsaved]
    if hasattr(model.config, "vision_config") and not _has_vision_tower(checkpoint):
        # It holds only the text class of this model, and the rest does not train.
        missing = [name for name in missing if own[name].requires_grad]
    _check(checkpoint, missing, saved.keys() - own.keys())
    model.load_state_dict(saved, strict=False)


def _has_vision_tower(checkpoint: Path) -> bool:
    return "vision_config" in json.loads((checkpoint / "config.json").read_bytes())


def _converted(model: PreTrainedModel, checkpoint: Path) -> dict[str, Tensor]:
    """The checkpoint's tensors, named and shaped as in the model."""
    stored: dict[str, Tensor] = {}
    for path in checkpoint.glob("model*.safetensors"):
        stored |= load_file(path)
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    try:
        loaded, report = type(model).from_pretrained(
            checkpoint,
            config=copy.deepcopy(model.config),
            dtype=max(dtypes, key=lambda dtype: dtype.itemsize),
            output_loading_info=True,
        )
    # A class that needs more than a config is the user's own, and transformers converts nothing of it.
    except TypeError:
        return stored
    tensors = {
        name: value for name, value in loaded.state_dict().items() if name not in report["missing_keys"]
    }
    # These are of modules that the user has added, or else of another model.
    _check(checkpoint, (), set(report["unexpected_keys"]) - stored.keys())
    return tensors | {name: stored[name] for name in report["unexpected_keys"]}


def _restore_adapters(model: PreTrainedModel, checkpoint: Path) -> None:
    from peft import load_peft_weights

    if hasattr(model, "prompt_encoder") and (checkpoint / _PROMPT_ENCODER).exists():
        model.prompt_encoder.load_state_dict(load_file(checkpoint / _PROMPT_ENCODER))
        return
    saved = {}
    for adapter in model.peft_config:
        folder = checkpoint if adapter == "default" else checkpoint / adapter
        if not any(folder.glob("adapter_model.*")):
            raise ValueError(f"{checkpoint} lacks the adapter {adapter!r}")
        saved[adapter] = load_peft_weights(str(folder), device="cpu")
    _check(checkpoint, *load_adapter_weights(model, saved))
