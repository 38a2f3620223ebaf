"""Moves many small arrays to the device in one copy."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = Mapping[str, NDArray[Any]]
Tensors = Mapping[str, Tensor]

# Triton compiles a kernel anew for a pointer that is not aligned to this many bytes.
ALIGNMENT = 16
ROLES = ("student", "teacher")


def for_role(side: int, arrays: Arrays) -> Arrays:
    """Names one side's arrays so that they can share a bundle with the other's."""
    return {f"{ROLES[side]}.{name}": array for name, array in arrays.items()}


def of_role(side: int, tensors: Tensors) -> Tensors:
    """Undoes `for_role`."""
    prefix = f"{ROLES[side]}."
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def upload(bundles: Sequence[Arrays], device: torch.device) -> list[Tensors]:
    """The same bundles, as contiguous tensors. The host does not wait for the device."""
    sizes = [-(-array.nbytes // ALIGNMENT) * ALIGNMENT for bundle in bundles for array in bundle.values()]
    staging = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    storage = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    slots = zip(staging.split(sizes), storage.split(sizes), strict=True)

    def place(array: NDArray[Any]) -> Tensor:
        staged, stored = next(slots)
        copy = staged.numpy()[: array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        return stored[: array.nbytes].view(torch.from_numpy(copy).dtype).view(array.shape)

    placed: list[Tensors] = [{name: place(array) for name, array in bundle.items()} for bundle in bundles]
    storage.copy_(staging, non_blocking=True)
    return placed
