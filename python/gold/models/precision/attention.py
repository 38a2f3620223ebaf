"""Runs a model's attention in float32. pythia-70m's scores are so large that bfloat16 spoils its gradient."""

from collections.abc import Callable
from typing import Any

from torch import nn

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


def has_float32_attention(model: nn.Module) -> bool:
    return any(isinstance(module.forward, _InFloat32) for module in model.modules())


def set_float32_attention(model: nn.Module, is_on: bool) -> None:
    for module in model.children():
        if isinstance(forward := module.forward, _InFloat32):
            if not is_on:
                del module.forward
                vars(module).update({"forward": forward.forward} if forward.is_own else {})
        elif is_on and type(module).__name__.endswith("Attention"):
            vars(module)["forward"] = _InFloat32(forward, "forward" in vars(module))
        else:
            set_float32_attention(module, is_on)
