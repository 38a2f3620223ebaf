"""What tells one model from another, for a run's record."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from gold.models.sharding.weights import gathered

_SAMPLES_A_WEIGHT = 256


def digest(parts: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(len(part).to_bytes(8, "little") + part)
    return total.hexdigest()[:16]


def weights_fingerprint(weights: Iterable[torch.Tensor]) -> str:
    """Of a sample of each weight, in bfloat16, so that a float32 copy of such weights has the same."""

    def sample(weight: torch.Tensor) -> bytes:
        with gathered([weight]):
            values = weight.detach().flatten()
            if values.is_meta:
                return b""
            picked = values[:: max(len(values) // _SAMPLES_A_WEIGHT, 1)].bfloat16()
            return picked.float().cpu().numpy().tobytes()

    return digest(map(sample, weights))


def base_fingerprint(student: Any) -> dict[str, Any]:
    """Of what an adapter's checkpoint leaves out. It holds the embeddings if they have grown."""
    if not hasattr(student, "active_peft_config"):
        return {}
    ends = filter(None, (student.get_input_embeddings(), student.get_output_embeddings()))
    skipped = {weight for layer in ends for weight in layer.parameters()}
    frozen = (weight for weight in student.parameters() if not (weight.requires_grad or weight in skipped))
    return {"base_model": weights_fingerprint(frozen)}


def describe(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    return describe_name(model.config.name_or_path, options)


def describe_name(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """The commit is that of the hub's cache, from which a named model has just been loaded."""
    revision, cached = options.get("revision"), None
    # A folder's path is no valid name.
    with suppress(ValueError):
        cached = try_to_load_from_cache(
            name, "config.json", cache_dir=options.get("cache_dir"), revision=revision
        )
    return {
        "name": name,
        "revision": revision,
        "commit": Path(cached).parent.name if isinstance(cached, str) else None,
    }
