"""Tells whether weights are split over the processes, and reaches them when they are."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from transformers.integrations import deepspeed as hf_deepspeed

# Activation checkpointing and torch.compile put a module under one of these names.
WRAPPED_NAMES = ("_checkpoint_wrapped_module", "_orig_mod")


def is_partitioned(weight: Tensor) -> bool:
    """By DeepSpeed's ZeRO-3."""
    return hasattr(weight, "ds_id")


def is_sharded(model: nn.Module) -> bool:
    """Whether every process must join each of the model's forward passes."""
    is_under_fsdp = any(hasattr(module, "unshard") for module in model.modules())
    return is_under_fsdp or any(map(is_partitioned, model.parameters()))


def is_deepspeed_engine(model: nn.Module) -> bool:
    return type(model).__module__.startswith("deepspeed.")


def local_parts(model: nn.Module) -> Iterator[Tensor]:
    """This process's share of each trainable weight."""
    for weight in model.parameters():
        if weight.requires_grad:
            part: Any = getattr(weight, "ds_tensor", weight).detach()
            yield part.to_local() if hasattr(part, "to_local") else part


def gathered(weights: Iterable[Tensor]) -> AbstractContextManager[object]:
    """Makes those of `weights` that ZeRO-3 has partitioned whole, to be read."""
    if not (partitioned := list(filter(is_partitioned, weights))):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(partitioned)


def whole(tensor: Any) -> Tensor:
    """All processes call it together. The result may be the tensor's own data."""
    if is_partitioned(tensor):
        with gathered([tensor]):
            return tensor.data.clone()
    if hasattr(tensor, "full_tensor"):
        # Offloaded shards lie on the CPU, where NCCL cannot gather them.
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return tensor.data


@contextmanager
def outside_zero() -> Iterator[None]:
    """Keeps transformers from partitioning the models that are built meanwhile."""
    config = hf_deepspeed._hf_deepspeed_config_weak_ref
    hf_deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        hf_deepspeed._hf_deepspeed_config_weak_ref = config
