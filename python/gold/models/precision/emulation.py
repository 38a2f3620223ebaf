"""Makes bfloat16 usable on a processor that lacks it, where torch's own products are very slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = {getattr(torch.ops.aten, name) for name in ("mm", "addmm", "bmm", "baddbmm")}


class WideProducts(TorchDispatchMode):
    """Multiplies in float32 and rounds the result, as bfloat16 hardware does. The backward pass too."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket not in _PRODUCTS or types or not all(map(_is_narrow, args)):
            return func(*args, **kwargs)
        product: Callable[..., Tensor] = func.overloadpacket.default
        out = kwargs.pop("out", None)
        result = product(*(tensor.float() for tensor in args), **kwargs)
        return result.bfloat16() if out is None else out.resize_(result.shape).copy_(result)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16 and value.is_cpu


def lacks_bfloat16() -> bool:
    """With AVX-512 alone oneDNN takes bfloat16, but at a quarter of float32's speed."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx")) and not any(
        map(features.get, ("avx512_bf16", "amx_bf16", "avx_ne_convert"))
    )
