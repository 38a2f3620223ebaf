"""Causal attention within each row of a batch, packed or not, with no dense mask.

transformers hands a four-dimensional mask to torch's attention as it is. Like torch's own `CausalBias`, this
one is empty, and takes over that call. Gradient checkpointing keeps it, and no model has to be changed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_COPIES = (Tensor.to, Tensor.detach, Tensor.contiguous)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN, which torch prefers on an H100, plans anew for each shape, and no two batches have the same."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class CausalRows(Tensor):
    buckets: Sequence[Tensor]
    """Each is [rows, length]: where rows of like length lie in the flattened lines. Empty if not packed."""
    sources: Tensor | None
    """Where each position of the lines lies in the flattened buckets."""

    @staticmethod
    def of(
        device: torch.device, buckets: Sequence[Tensor] = (), sources: Tensor | None = None
    ) -> "CausalRows":
        mask = torch.empty((1, 1, 0, 0), dtype=torch.bool, device=device).as_subclass(CausalRows)
        mask.buckets, mask.sources = buckets, sources
        return mask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention:
            return _attend(*args, **kwargs or {})
        if func in _COPIES and isinstance(args[0], cls):
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: CausalRows, **options: Any) -> Tensor:
    options, buckets = {**options, "is_causal": True}, attn_mask.buckets
    if attn_mask.sources is None:
        return _causal(query, key, value, options)
    places = torch.cat([bucket.flatten() for bucket in buckets]).to(query.device)
    sizes = [bucket.numel() for bucket in buckets]
    sides = [
        states.transpose(1, 2).flatten(0, 1).index_select(0, places).split(sizes)
        for states in (query, key, value)
    ]
    outputs = []
    for bucket, *parts in zip(buckets, *sides, strict=True):
        queries, keys, values = (part.unflatten(0, bucket.shape).transpose(1, 2) for part in parts)
        outputs.append(_causal(queries, keys, values, options).transpose(1, 2).flatten(0, 1))
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    lines = output.index_select(0, attn_mask.sources.to(query.device))
    return lines.unflatten(0, (query.shape[0], query.shape[2])).transpose(1, 2)


def _causal(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    if torch.compiler.is_compiling():
        return scaled_dot_product_attention(query, key, value, **options)
    with without_cudnn_attention():
        return scaled_dot_product_attention(query, key, value, **options)
