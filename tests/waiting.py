"""Counts the calls at which the host would wait for a GPU. Without one, `cpu:0` plays the device."""

import traceback
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from accelerate import Accelerator
from torch.overrides import TorchFunctionMode
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from gold import GOLDConfig

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu:0")
READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
# The size of their result, or the result itself, must be on the host.
SIZED = {"nonzero", "equal", "allclose", "unique", "masked_select", "bincount", "new_tensor"}


class PretendDevice(TorchFunctionMode):
    """Follows which tensors would lie on the device, by CUDA's rules."""

    def __init__(self, placed):
        super().__init__()
        self.placed, self.waits = WeakTensorKeyDictionary(dict.fromkeys(placed)), []

    def is_placed(self, value):
        return isinstance(value, torch.Tensor) and value in self.placed

    def wait(self, name):
        frame = next(frame for frame in traceback.extract_stack()[::-1] if frame.filename != __file__)
        self.waits.append(f"{name} at {frame.filename}:{frame.lineno}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        given = tree_leaves((args, {key: value for key, value in kwargs.items() if key != "out"}))
        is_there, result = any(map(self.is_placed, given)), func(*args, **kwargs)
        if is_there and name in ("device", "is_cpu"):
            return name == "device" and DEVICE
        devices = [value for value in given if isinstance(value, torch.device | str) and "cpu" in str(value)]
        goes_there = torch.device(devices[0]) == DEVICE if devices else is_there and name not in READS
        if name in ("to", "as_tensor", "tensor", *READS):
            if goes_there == self.is_placed(args[0]):
                return self.mark(result) if goes_there else result
            if not kwargs.get("non_blocking"):
                self.wait(name)
            result = result.clone() if result is args[0] else result
        elif is_there and (name in SIZED or (name.endswith("etitem__") and self.index_waits(args[1]))):
            self.wait(name)
        elif is_there:
            strays = [value for value in given if torch.is_tensor(value) and not self.is_placed(value)]
            assert not any(value.ndim and value.numel() for value in strays), f"{name} mixes two devices"
        return self.mark(result) if goes_there else result

    def index_waits(self, index):
        return any(
            isinstance(part, np.ndarray | list)
            or (torch.is_tensor(part) and (part.dtype == torch.bool or not self.is_placed(part)))
            for part in (index if isinstance(index, tuple) else [index])
        )

    def mark(self, result):
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.placed[tensor] = None
        return result


def group_on_device(tensors):
    """torch groups gradients in C++, which sees through the pretence."""
    groups = _group_tensors_by_device_and_dtype(tensors)
    return {(DEVICE, dtype): group for (_, dtype), group in groups.items()}


@contextmanager
def counting_waits(*models):
    """Gives a list that grows by each wait's place in the code."""
    if DEVICE.type == "cpu":
        mode = PretendDevice(part for model in models for part in (*model.parameters(), *model.buffers()))
        with (
            patch.object(GOLDConfig, "device", DEVICE),
            patch.object(Accelerator, "device", DEVICE),
            patch("torch.nn.utils.clip_grad._group_tensors_by_device_and_dtype", group_on_device),
            mode,
        ):
            yield mode.waits
        return
    waits, synchronize = [], torch.cuda.Event.synchronize

    def wait_for_event(event):
        waits.append(f"an event at {traceback.extract_stack()[-3].filename}")
        synchronize(event)

    with warnings.catch_warnings(), patch.object(torch.cuda.Event, "synchronize", wait_for_event):
        warnings.filterwarnings("always", ".*called a synchronizing CUDA operation")
        warnings.showwarning = lambda message, _, file, line, *__: waits.extend(
            [f"{file}:{line}"] * ("called a synchronizing" in str(message))
        )
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
