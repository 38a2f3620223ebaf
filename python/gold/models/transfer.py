"""Places tensors on the host or a device, with as little waiting for either as can be."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gold.patches import write_count

_CACHE_LINE = 64


def allocate(count: int, dtype: torch.dtype, like: Tensor) -> Tensor:
    """`like.new_empty`, on the CPU through NumPy: its huge pages are several times faster to touch first."""
    if not like.is_cpu:
        return like.new_empty(count, dtype=dtype)
    memory = np.empty(count * dtype.itemsize + _CACHE_LINE, dtype=np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start:]).narrow(0, 0, count * dtype.itemsize).view(dtype)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A plain `.to(device)` would wait until the device has done all that it was given."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu and (tensor.is_pinned() or device.type == "cpu"))


def to_host(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Waits once for each device, whose copies run in order."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    last = {tensor.device: key for key, tensor in tensors.items()}.values()
    return {
        **batch,
        **{key: tensor.to("cpu", non_blocking=key not in last) for key, tensor in tensors.items()},
    }


def fetch_early(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. Its reader waits for that, and not for what the device is given later."""
    if not tensor.is_cuda:
        return tensor.cpu
    copy, arrival = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    arrival.record(torch.cuda.current_stream(tensor.device))

    def read() -> Tensor:
        arrival.synchronize()
        return copy

    return read


def for_model(inputs: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    return {
        name: to_device(each, device, dtype if each.is_floating_point() else None)
        for name, each in inputs.items()
    }


class _Copy(NamedTuple):
    original: Tensor
    placed: Tensor
    version: int


class Mirror:
    """Remembers a batch that went to the device, so that only what was changed there is read back."""

    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}

    def remember(self, batch: Mapping[str, Any], placed: Mapping[str, Any]) -> None:
        self._copies = {
            key: _Copy(batch[key], tensor, write_count(tensor))
            for key, tensor in placed.items()
            if isinstance(tensor, Tensor) and not tensor.is_inference()
        }

    def on_host(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        unchanged = {
            key: copy.original
            for key, copy in self._copies.items()
            if batch.get(key) is copy.placed and write_count(copy.placed) == copy.version
        }
        return to_host({**batch, **unchanged})
