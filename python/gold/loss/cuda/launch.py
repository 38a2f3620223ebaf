"""The host's side of a kernel: moving its small arrays to the device, and starting it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gold.models.transfer import to_device


class KernelError(RuntimeError):
    """A kernel did not compile or load, and so has written nothing."""


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 8) -> None:
    if not programs:
        return
    try:
        # Triton 3.9 warns unless fusion is chosen, because its default is about to change.
        kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=True)
    # Triton passes on whatever its front end, ptxas, the C compiler or the driver raises.
    except Exception as error:
        raise KernelError(f"{kernel.__name__}: {error}") from error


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
    parcels = defaultdict(list)
    for bundle in placed:
        for name, array in bundle.items():
            if isinstance(array, np.ndarray):
                # Past a megabyte, a transfer of its own costs less than joining it to the others.
                parcels[array.dtype, id(array) if array.nbytes > 2**20 else None].append((bundle, name))
    for (dtype, _), slots in parcels.items():
        parts: list[np.ndarray] = []
        indices, padding = [], np.zeros(ALIGNMENT, dtype)
        for bundle, name in slots:
            indices.append(len(parts))
            parts.append(bundle[name].ravel())
            if len(slots) > 1 and (gap := -parts[-1].nbytes % ALIGNMENT):
                parts.append(padding[: gap // dtype.itemsize])
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
        pieces = to_device(joined, device).split_with_sizes(list(map(len, parts)))
        for (bundle, name), index in zip(slots, indices, strict=True):
            bundle[name] = pieces[index]
    return list(placed)
