"""Moves many small arrays to the device in one copy for each dtype."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gold.models.transfer import to_device

# On the host, and on the device. A size among them stays a number.
Arrays = Mapping[str, Any]
DeviceArrays = Mapping[str, Any]

# Triton compiles a kernel anew for a pointer that is not aligned to this many bytes.
ALIGNMENT = 16
ROLES = ("student", "teacher")


def for_role(side: int, arrays: Arrays) -> Arrays:
    """Names one side's arrays so that they can share a bundle with the other's."""
    return {f"{ROLES[side]}.{name}": array for name, array in arrays.items()}


def of_role(side: int, tensors: DeviceArrays) -> DeviceArrays:
    """Undoes `for_role`."""
    prefix = f"{ROLES[side]}."
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def upload(bundles: Sequence[Arrays], device: torch.device) -> list[DeviceArrays]:
    """The same bundles, with each array as a flat tensor. Its few calls do not wait for the device."""
    placed = [dict(bundle) for bundle in bundles]
    slots = [(bundle, name) for bundle in placed for name in bundle if isinstance(bundle[name], np.ndarray)]
    for dtype in {bundle[name].dtype for bundle, name in slots}:
        alike = [(bundle, name) for bundle, name in slots if bundle[name].dtype == dtype]
        parts = [
            part
            for array in (bundle[name] for bundle, name in alike)
            for part in (array.ravel(), np.zeros(-array.nbytes % ALIGNMENT // dtype.itemsize, dtype))
        ]
        pieces = to_device(np.concatenate(parts), device).split_with_sizes(list(map(len, parts)))
        for (bundle, name), piece in zip(alike, pieces[::2], strict=True):
            bundle[name] = piece
    return list(placed)
