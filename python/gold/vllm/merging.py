"""A student's tensors as a plain model would hold them: whole, dequantised and with adapters merged."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gold.models.sharding.weights import WRAPPED_NAMES, whole


def plain_tensors(module: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The state dict, one layer at a time. All processes must read it to the end, since it gathers shards.

    `module` is never written to. The tensors may be its own, so copy them before changing them.
    """
    if _is_adapter(module):
        module = _merged(_private_copy(module))
    elif _is_quantised(module):
        module = _dequantised(module)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, whole(tensor)
    for name, child in module._modules.items():
        if child is not None:
            yield from plain_tensors(child, prefix if name in WRAPPED_NAMES else f"{prefix}{name}.")


def _is_adapter(module: nn.Module) -> bool:
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _is_quantised(module: nn.Module) -> bool:
    bnb = sys.modules.get("bitsandbytes")
    return bnb is not None and isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)


def _private_copy(module: Any) -> Any:
    """A copy with whole tensors of its own and no hooks. `deepcopy` cannot copy a sharded module."""
    if _is_quantised(module):
        return _dequantised(module)
    kind = type(module)
    if kind.__module__ == "peft.tuners.lora.bnb":
        # These would quantise the merged weight again, and round most of the adapter away.
        from peft.tuners.lora import Linear

        kind = Linear
    twin = object.__new__(kind)
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if type(value) in (dict, list, set) else value
    nn.Module.__init__(twin)
    twin._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    for name, tensor in module._parameters.items():
        twin._parameters[name] = None if tensor is None else _frozen(whole(tensor).clone())
    for name, tensor in module._buffers.items():
        twin._buffers[name] = None if tensor is None else whole(tensor).clone()
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _private_copy(child)
    return twin


@torch.no_grad()
def _merged(adapter: Any) -> nn.Module:
    if hasattr(adapter, "unload_and_optionally_merge_module"):
        return adapter.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    if not adapter.merged:
        adapter.merge()
    return adapter.get_base_layer()


def _dequantised(layer: Any) -> nn.Linear:
    import bitsandbytes as bnb

    weight = whole(layer.weight)
    if isinstance(layer, bnb.nn.Linear4bit):
        # Sharding replaces the parameter, and leaves the scales only on the layer.
        state = getattr(layer.weight, "quant_state", None) or layer.quant_state
        weight = bnb.functional.dequantize_4bit(weight, state)
    else:
        # The first forward pass moves the scales from the parameter to the layer.
        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        weight = bnb.functional.int8_vectorwise_dequant(weight, scales.to(weight.device))
    linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    linear.weight = _frozen(weight.float())
    if layer.bias is not None:
        linear.bias = _frozen(whole(layer.bias).clone())
    return linear


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
