"""Runs a model's attention in float32, or all of its layers, whatever the run's precision.

pythia-70m's attention scores are so large that bfloat16 spoils its gradient.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from gold.models.loading import base_of
from gold.models.precision.dtypes import HALF, InFloat32


class _InFloat32:
    """Stays in place between calls, since gradient checkpointing runs a layer again in the backward pass."""

    def __init__(self, forward: Callable[..., Any], is_own: bool) -> None:
        self.forward, self.is_own = forward, is_own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden_states = args[0] if args else kwargs.get("hidden_states")
        with InFloat32():
            output = self.forward(*args, **kwargs)
        if (dtype := getattr(hidden_states, "dtype", None)) not in HALF:
            return output
        return (output[0].to(dtype), *output[1:]) if isinstance(output, tuple) else output.to(dtype)


class _LayerInFloat32(_InFloat32):
    """Passes float32 states on, since rounding them between the layers would undo its work."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with InFloat32():
            return self.forward(*args, **kwargs)


def has_float32_attention(model: nn.Module) -> bool:
    return any(isinstance(module.forward, _InFloat32) for module in model.modules())


def has_float32_layers(model: nn.Module) -> bool:
    return any(isinstance(module.forward, _LayerInFloat32) for module in model.modules())


def set_float32_attention(model: nn.Module, is_on: bool) -> None:
    for module in model.children():
        if type(module.forward) is _InFloat32 or type(module).__name__.endswith("Attention"):
            _wrap(module, _InFloat32, is_on)
        else:
            set_float32_attention(module, is_on)


def set_float32_layers(model: Any, is_on: bool) -> None:
    """For all that comes before the head."""
    if not (is_on or has_float32_layers(model)):
        return
    body = base_of(model).base_model
    stacks = [module for module in body.modules() if isinstance(module, nn.ModuleList)]
    # Checkpointing runs these again in the backward pass, outside any wrapper around their layer.
    parts = [part for stack in stacks for layer in stack for part in layer.children()]
    for module in (body, *parts):
        _wrap(module, _LayerInFloat32, is_on)


def _wrap(module: nn.Module, wrapper: type[_InFloat32], is_on: bool) -> None:
    forward: Any = module.forward
    if is_on and not isinstance(forward, _InFloat32):
        vars(module)["forward"] = wrapper(forward, "forward" in vars(module))
    elif not is_on and type(forward) is wrapper:
        del module.forward
        if forward.is_own:
            vars(module)["forward"] = forward.forward
