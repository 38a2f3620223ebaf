"""What a quantised model needs before gold runs it."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn


def check_experts(quantisation: Any, build_empty: Callable[[], nn.Module]) -> None:
    """Refuses bitsandbytes for a model that is mostly fused experts: it quantises only linear layers."""
    settings = quantisation if isinstance(quantisation, dict) else quantisation.to_dict()
    asked = [name for name in ("load_in_4bit", "load_in_8bit") if settings.get(name)]
    if not asked or any("experts" in name for name in settings.get("llm_int8_skip_modules") or ()):
        return
    weights = dict(build_empty().named_parameters())
    fused = sum(weight.numel() for name, weight in weights.items() if weight.ndim == 3 and "expert" in name)
    share = fused / sum(weight.numel() for weight in weights.values())
    message = f"{asked[0]} cannot quantise this model's fused experts, which are {share:.0%} of its weights"
    if share > 0.5:
        raise ValueError(
            f"{message}. Load it in bfloat16, or name a model that was saved quantised. To quantise only "
            'the rest, give its quantization_config "llm_int8_skip_modules": ["experts", "lm_head"]'
        )
    if share:
        warnings.warn(message, stacklevel=2)


def keep_unpacked(model: nn.Module) -> None:
    """Stops bitsandbytes from repacking 4-bit weights in eval mode, as it does on CPUs with AVX-512 bf16.

    A repacked layer passes no gradient back, and must be a multiple of 64 wide.
    """
    for layer in model.modules():
        if vars(layer).get("support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False
            # This unpacks a layer that has run already.
            layer.state_dict()
