"""Sends a run's matrix products on the CPU to whichever routine is fastest on this processor."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Below these, the call costs more than oneDNN saves.
_FEWEST_OPERATIONS, _SHORTEST_SIDE = 1 << 24, 32
# A result is made in blocks of about this many numbers, since fresh memory for a large one is slow.
_BLOCK = 1 << 21
_OPERATORS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_")
_IN_PLACE = threading.Lock()


def prefers_onednn() -> bool:
    """MKL, torch's default, uses AVX-512 only on Intel's processors. oneDNN uses it wherever it is."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not has_both or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    limit = os.environ.get("MKL_ENABLE_INSTRUCTIONS", "AVX512")
    return "intel" not in torch.cpu.get_capabilities()["cpu_name"].lower() or not limit.startswith("AVX512")


@contextmanager
def onednn_products() -> Iterator[None]:
    """Replaces torch's kernels meanwhile, which reaches the backward pass and slows no other operation."""
    # An evaluation enters this again, and some versions of torch refuse a second replacement.
    if not _IN_PLACE.acquire(blocking=False):
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in _OPERATORS:
                usual = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
                library.impl(name, partial(_kernel, usual, name == "addmm_"), "CPU", with_keyset=True)
        yield
    finally:
        library._destroy()
        _IN_PLACE.release()


def _kernel(
    usual: Callable[..., Tensor], in_place: bool, keys: Any, *tensors: Tensor, **options: Any
) -> Tensor:
    *added, left, right = tensors
    out = tensors[0] if in_place else options.get("out")
    shape = (*left.shape[:1], *right.shape[1:])
    suits = (
        left.ndim == right.ndim == 2
        and left.shape[1] == len(right)
        and min(*shape, len(right)) >= _SHORTEST_SIDE
        and left.numel() * shape[1] >= _FEWEST_OPERATIONS
        and options.keys() <= {"out"}
        and all(
            part.dtype == torch.float32 and part.is_cpu for part in (*tensors, left if out is None else out)
        )
        and (out is None or out.shape == shape)
        and all(part.shape in (shape, shape[1:]) for part in added)
    )
    return (
        _multiply(left, right, added[0] if added else None, out)
        if suits
        else usual(keys, *tensors, **options)
    )


def _multiply(left: Tensor, right: Tensor, added: Tensor | None, out: Tensor | None) -> Tensor:
    rows, columns = len(left), right.shape[1]
    # oneDNN copies a transposed factor, which had better stay in the cache too.
    if out is None and (added is None or added.ndim == 1) and max(rows * columns, left.numel()) <= 2 * _BLOCK:
        return _linear(left, right.T, added)
    out = left.new_empty(rows, columns) if out is None else out
    height = max(_BLOCK // max(left.shape[1], columns), 512) if rows > columns else rows
    width = columns if rows > columns else max(_BLOCK // max(left.shape[1], rows), 512)
    for top in range(0, rows, height):
        part = left[top : top + height].contiguous()
        for start in range(0, columns, width):
            place = slice(top, top + height), slice(start, start + width)
            block = _linear(part, right[:, place[1]].T, None)
            if added is None:
                out[place].copy_(block)
            else:
                torch.add(added.expand_as(out)[place], block, out=out[place])
    return out


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN is very slow with a factor that has gaps.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    # It reads a bias as if that had none.
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
