"""Loads a checkpoint's weights into the student: all of them, or an error.

transformers renames, splits and transposes weights as it saves them. Only `from_pretrained` undoes that.
"""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor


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
    _check(checkpoint, missing, saved.keys() - own.keys())
    model.load_state_dict(saved, strict=False)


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
    from peft import load_peft_weights, set_peft_model_state_dict

    # peft cannot tell a missing weight from a frozen one, but torch counts the writes to each.
    writes = {name: weight._version for name, weight in model.named_parameters() if weight.requires_grad}
    unexpected = []
    for adapter in model.peft_config:
        folder = checkpoint if adapter == "default" else checkpoint / adapter
        if not any(folder.glob("adapter_model.*")):
            raise ValueError(f"{checkpoint} lacks the adapter {adapter!r}")
        result = set_peft_model_state_dict(model, load_peft_weights(str(folder), device="cpu"), adapter)
        if not model.peft_config[adapter].is_prompt_learning:
            # peft saves resized or tied embeddings a second time, under these names.
            copies = ".modules_to_save.", ".original_module.", ".token_adapter."
            unexpected += [
                name for name in result.unexpected_keys if not any(part in name for part in copies)
            ]
    missing = [name for name, weight in model.named_parameters() if writes.get(name) == weight._version]
    _check(checkpoint, missing, unexpected)
