"""Speeds up a model's linear layers while it samples on the CPU.

torch's usual product copies a weight into a layout of its own on every call, which for the few rows
of a sampling step is most of the time. oneDNN, which torch ships, need not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

# Beyond this many rows, or below this many weights, the usual product is as fast.
_MOST_ROWS = 64
_FEWEST_WEIGHTS = 1 << 16
# A copy in oneDNN's layout is faster still, and pays for itself over this many steps.
_FEWEST_STEPS_TO_COPY = 32
_MOST_BYTES_TO_COPY = 1 << 31


def _forward(layer: nn.Linear, weight: Tensor, inputs: Tensor) -> Tensor:
    if not 0 < inputs.numel() <= _MOST_ROWS * layer.in_features or inputs.dtype != torch.float32:
        return nn.Linear.forward(layer, inputs)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, layer.bias, "none", [], "")


def _suits(layer: nn.Linear) -> bool:
    weight = layer.weight
    is_plain = type(layer) is nn.Linear and "forward" not in vars(layer) and type(weight) is nn.Parameter
    return is_plain and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS


@contextmanager
def fast_linear_layers(model: nn.Module, rows: int, steps: int) -> Iterator[None]:
    """For `steps` steps of `rows` rows, with no gradient and no change to the weights."""
    is_usable = torch.backends.cpu.get_cpu_capability().startswith("AVX") and all(
        hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")
    )
    layers = []
    if is_usable and rows <= _MOST_ROWS and not torch.is_autocast_enabled("cpu"):
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and _suits(layer)]
    copies = (
        steps >= _FEWEST_STEPS_TO_COPY and sum(layer.weight.nbytes for layer in layers) <= _MOST_BYTES_TO_COPY
    )
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows) if copies else layer.weight
            vars(layer)["forward"] = partial(_forward, layer, weight)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
