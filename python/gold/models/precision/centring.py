"""Keeps a head's logits precise in half precision.

A head's rows can share a large part: pythia-70m's logits lie near 1,076, where bfloat16 steps by 8.
That part adds the same to each logit of a token, so it is taken out before anything is rounded.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gold.models.precision.dtypes import HALF, in_float32, product_dtype, runs_in_half
from gold.models.transfer import allocate
from gold.patches import forward_name, replaced_forward

_SAMPLED_ROWS = 63
# The CPU makes a whole difference before it rounds that, so it takes few enough rows to stay in the cache.
_ROWS_ON_CPU = 512


def typical_row(weight: Tensor) -> Tensor:
    """A median, since ids that are masked or never used lie far from the rest."""
    sample = weight.detach()[:: max(len(weight) // _SAMPLED_ROWS, 1)]
    # By counting, since on CUDA a sort is slow and `median` is refused under `full_determinism`.
    ranks = (sample[:, None] > sample).sum(dim=1, dtype=torch.uint8)
    return sample.masked_fill(ranks > len(sample) // 2, -torch.inf).amax(dim=0)


def centred(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`weight` less its typical row, in `dtype`, and that row in float32."""
    centre = typical_row(weight)
    error = getattr(weight, "rounding_error", None)
    if error is not None:
        vars(weight)["rounding_error"] = error = error.to(weight.device)
        return (weight - centre).add_(error).to(dtype), centre.float()
    if weight.requires_grad and torch.is_grad_enabled():
        return (weight - centre).to(dtype), centre.float()
    result = allocate(weight.numel(), dtype, weight).view(weight.shape)
    rows = _ROWS_ON_CPU if weight.is_cpu else len(weight)
    for part, out in zip(weight.split(rows), result.split(rows), strict=True):
        torch.sub(part, centre, out=out)
    return result, centre.float()


def _size(layer: nn.Module) -> int:
    # A sharded or quantised weight hides its size.
    if isinstance(layer, nn.Linear):
        return layer.in_features * layer.out_features
    return sum(weight.numel() for weight in layer.parameters(recurse=False))


def _forward_in_float32(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with in_float32():
        return forward(*args, **kwargs)


Product = Callable[[Tensor], Tensor]


def plain_product(weight: Tensor) -> Product:
    return lambda states: states @ weight.T


class PreciseHead:
    """Makes a head that runs in half precision give float32 logits, whatever is built on them.

    It keeps the centred weights, so the head's own must not change during its life. `product_with`
    gets them, and returns the function that multiplies by them.
    """

    def __init__(
        self, head: nn.Module | None, product_with: Callable[[Tensor], Product] = plain_product
    ) -> None:
        self._product_with = product_with
        layers = list(head.modules()) if head is not None and runs_in_half(head) else []
        largest = max(map(_size, layers), default=0)
        self._layers = [layer for layer in layers if _size(layer) == largest]
        self._centred: dict[nn.Module, tuple[Product, Tensor]] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers:
                forward = getattr(layer, forward_name(layer))
                is_linear = getattr(forward, "__func__", None) is nn.Linear.forward
                precise = partial(self._linear, layer) if is_linear else partial(_forward_in_float32, forward)
                stack.enter_context(replaced_forward(layer, precise))
            yield

    def _linear(self, layer: Any, states: Tensor) -> Tensor:
        dtype = product_dtype(layer.weight)
        if dtype not in HALF:
            return nn.Linear.forward(layer, states)
        if layer not in self._centred:
            weight, centre = centred(layer.weight, dtype)
            self._centred[layer] = self._product_with(weight), centre
        product, centre = self._centred[layer]
        logits = product(states.to(dtype)) + (states.float() * centre).sum(dim=-1, keepdim=True)
        return logits if layer.bias is None else logits + layer.bias
