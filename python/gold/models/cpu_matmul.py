"""Sends matrix products on the CPU to the routine that is fastest there, and holds torch's other settings."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from gold.models.packing import without_cudnn_attention
from gold.models.precision.centring import plain_product
from gold.models.precision.check import float32_parts
from gold.models.precision.dtypes import is_in_float32, product_dtype
from gold.patches import (
    TorchDispatchMode,
    compiling_checkpointed_layers,
    has_onednn_linear,
    in_onednn_layout,
    onednn_linear,
    replaced_cpu_kernels,
    replaced_forward,
)

# Sends a run's matrix products on the CPU to whichever routine is fastest on this processor.


# Below these, the call costs more than oneDNN saves.
_FEWEST_OPERATIONS, _SHORTEST_SIDE = 1 << 24, 32
# A result is made in blocks of about this many numbers, since fresh memory for a large one is slow.
_BLOCK = 1 << 21
_OPERATORS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_")
_IN_PLACE = threading.Lock()


def _is_intel() -> bool:
    return "intel" in torch.cpu.get_capabilities()["cpu_name"].lower()


def prefers_onednn() -> bool:
    """MKL, torch's default, uses AVX-512 only on Intel's processors. oneDNN uses it wherever it is."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not has_both or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    limit = os.environ.get("MKL_ENABLE_INSTRUCTIONS", "AVX512")
    return not _is_intel() or not limit.startswith("AVX512")


# oneDNN, and torch's wrapper of it, each keep the kernels of the last 1,024 shapes. Nearly every batch has
# new shapes, so that would hold gigabytes for nothing. Both read these once, at their first use.
if prefers_onednn():
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


@contextmanager
def onednn_products() -> Iterator[None]:
    """Replaces torch's kernels meanwhile, which reaches the backward pass and slows no other operation."""
    # Passes may nest, and some versions of torch refuse a second replacement.
    if not _IN_PLACE.acquire(blocking=False):
        yield
        return
    try:
        with replaced_cpu_kernels({name: partial(_kernel, name == "addmm_") for name in _OPERATORS}):
            yield
    finally:
        _IN_PLACE.release()


def _kernel(
    in_place: bool, usual: Callable[..., Tensor], keys: object, *tensors: Tensor, **options: Any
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
    return onednn_linear(inputs, weight, bias)


# Makes bfloat16 usable on a processor that lacks it, where torch's own products are very slow.


_PRODUCTS = {getattr(torch.ops.aten, name) for name in ("mm", "addmm", "bmm", "baddbmm")}


class WideProducts(TorchDispatchMode):
    """Multiplies in float32 and rounds the result, as bfloat16 hardware does. The backward pass too."""

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket not in _PRODUCTS or types or not all(map(_is_narrow, args)):
            return func(*args, **kwargs)
        product: Callable[..., Tensor] = func.overloadpacket.default
        out = kwargs.pop("out", None)
        result = product(*(tensor.float() for tensor in args), **kwargs)
        return result.bfloat16() if out is None else out.resize_(result.shape).copy_(result)


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16 and value.is_cpu


def lacks_bfloat16() -> bool:
    """With AVX-512 alone oneDNN takes bfloat16, but at a quarter of float32's speed."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx")) and not any(
        map(features.get, ("avx512_bf16", "amx_bf16", "avx_ne_convert"))
    )


def is_bfloat16_faster() -> bool:
    """Without AMX, Intel's bfloat16 instructions are no faster than its float32 ones."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("amx_bf16") or (features.get("avx512_bf16") and not _is_intel()))


# Speeds up a model's linear layers while it samples on the CPU.
#
# torch's usual product copies a weight into a layout of its own on every call, which for the few rows of a
# sampling step is most of the time. oneDNN, which torch ships, need not.


# Beyond this many rows, or below this many weights, the usual product is as fast.
_MOST_ROWS = 64
_FEWEST_WEIGHTS = 1 << 16
# A copy in oneDNN's layout is faster still, and pays for itself over this many steps.
_FEWEST_STEPS_TO_COPY = 32
_MOST_BYTES_TO_COPY = 1 << 31


def _fast_dtypes(rows: int) -> tuple[torch.dtype, ...]:
    """Those in which oneDNN multiplies so many rows faster than torch does."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if rows > _MOST_ROWS or not (is_x86 and has_onednn_linear()):
        return ()
    return (torch.float32,) if lacks_bfloat16() else (torch.float32, torch.bfloat16)


def _repays_a_copy(weights: Iterable[Tensor], steps: int) -> bool:
    return steps >= _FEWEST_STEPS_TO_COPY and sum(weight.nbytes for weight in weights) <= _MOST_BYTES_TO_COPY


def _is_large(weight: Tensor) -> bool:
    return weight.is_cpu and weight.numel() >= _FEWEST_WEIGHTS


def _is_plain(layer: nn.Linear) -> bool:
    return type(layer) is nn.Linear and "forward" not in vars(layer) and type(layer.weight) is nn.Parameter


def sampling_product(weight: Tensor, rows: int, steps: int) -> Callable[[Tensor], Tensor]:
    """Returns a function that multiplies states by `weight`, for `steps` steps of `rows` rows."""
    if _is_large(weight) and weight.dtype in _fast_dtypes(rows) and _repays_a_copy([weight], steps):
        return partial(onednn_linear, weight=in_onednn_layout(weight, rows), bias=None)
    return plain_product(weight)


def _forward(layer: nn.Linear, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    has_few_rows = 0 < inputs.numel() <= _MOST_ROWS * layer.in_features
    if not has_few_rows or (weight.dtype != torch.float32 and is_in_float32()):
        return nn.Linear.forward(layer, inputs)
    return onednn_linear(inputs.to(weight.dtype), weight, bias)


@contextmanager
def fast_linear_layers(model: nn.Module, rows: int, steps: int) -> Iterator[None]:
    """For `steps` steps of `rows` rows, with no gradient and no change to the weights.

    A layer whose `forward` has been replaced, as that of a `PreciseHead` has, is left as it is.
    """
    fast_dtypes, spared = _fast_dtypes(rows), float32_parts(model)
    dtypes: dict[nn.Linear, torch.dtype] = {}
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and _is_plain(layer) and _is_large(layer.weight):
            dtype = torch.float32 if layer in spared else product_dtype(layer.weight)
            if dtype in fast_dtypes:
                dtypes[layer] = dtype
    copies = _repays_a_copy((layer.weight for layer in dtypes), steps)
    with ExitStack() as stack:
        for layer, dtype in dtypes.items():
            if copies:
                weight = in_onednn_layout(layer.weight.to(dtype), rows)
            elif dtype == layer.weight.dtype == torch.float32:
                weight = layer.weight
            else:
                continue
            bias = None if layer.bias is None else layer.bias.to(dtype)
            stack.enter_context(replaced_forward(layer, partial(_forward, layer, weight, bias)))
        yield


# The settings of torch under which a run's models are fastest.


@contextmanager
def fast_products(device: torch.device, has_bfloat16: bool) -> Iterator[None]:
    """Gives the products on `device` their fastest routines. `has_bfloat16` says that some are in that."""
    with ExitStack() as stack:
        if device.type == "cpu" and prefers_onednn():
            stack.enter_context(onednn_products())
        if device.type == "cpu" and has_bfloat16 and lacks_bfloat16():
            stack.enter_context(WideProducts())
        yield


@contextmanager
def torch_optimizations(args: TrainingArguments) -> Iterator[None]:
    """Holds only around a model's passes, so that callbacks, rewards and tools find torch as it was.

    It must cover a backward pass too, since gradient checkpointing has to repeat the same kernels.
    """
    with ExitStack() as stack:
        stack.enter_context(without_cudnn_attention())
        stack.enter_context(fast_products(args.device, args.bf16 and not args.torch_compile))
        if args.torch_compile:
            stack.enter_context(compiling_checkpointed_layers())
        yield
