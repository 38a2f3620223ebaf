"""Holds a frozen weight once, however many models have it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gold.models.sharding.weights import is_sharded


def frozen_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Those that never change, under the names that they have without an adapter."""
    for name, weight in model.named_parameters():
        if not (weight.requires_grad or getattr(weight, "is_averaged", False)):
            yield name.removeprefix("base_model.model.").replace(".base_layer", ""), weight


def share_frozen_weights(model: Any, donors: Iterable[Any]) -> None:
    """Gives up each of the model's weights that a donor has too, bit for bit."""
    for donor in () if is_sharded(model) else (donor for donor in donors if not is_sharded(donor)):
        theirs = dict(frozen_weights(donor))
        for name, weight in frozen_weights(model):
            other = theirs.get(name)
            if (
                other is None
                or weight.is_meta
                or (other.dtype, other.device) != (weight.dtype, weight.device)
            ):
                continue
            if torch.equal(other.data, weight.data):
                weight.data = other.data
