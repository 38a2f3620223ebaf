"""Loads a checkpoint's weights into the student: all of them, or an error.

transformers renames, splits and transposes weights as it saves them. Only `from_pretrained` undoes that.
"""

import copy
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from gold.models.loading import load_adapter_weights


@torch.no_grad()
def restore(model: Any, checkpoint: Path) -> None:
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


def _restore_model(model: Any, checkpoint: Path) -> None:
    own = model.state_dict(keep_vars=True)
    saved = _converted(model, checkpoint)
    # Tied weights are saved once.
    found = {id(own[name]) for name in saved if name in own}
    unsaved = model._keys_to_ignore_on_save or ()
    missing = [name for name, weight in own.items() if id(weight) not in found and name not in unsaved]
    if hasattr(model.config, "vision_config") and not _has_vision_tower(checkpoint):
        # It holds only the text class of this model, and the rest does not train.
        missing = [name for name in missing if own[name].requires_grad]
    _check(checkpoint, missing, saved.keys() - own.keys())
    model.load_state_dict(saved, strict=False)


def _has_vision_tower(checkpoint: Path) -> bool:
    return "vision_config" in json.loads((checkpoint / "config.json").read_bytes())


def _converted(model: Any, checkpoint: Path) -> dict[str, Tensor]:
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


def _restore_adapters(model: Any, checkpoint: Path) -> None:
    from peft import load_peft_weights

    saved = {}
    for adapter in model.peft_config:
        folder = checkpoint if adapter == "default" else checkpoint / adapter
        if not any(folder.glob("adapter_model.*")):
            raise ValueError(f"{checkpoint} lacks the adapter {adapter!r}")
        saved[adapter] = load_peft_weights(str(folder), device="cpu")
    _check(checkpoint, *load_adapter_weights(model, saved))
