"""Which dtype a run's products have, and what a quantised model needs before gold runs it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import TrainingArguments

from gold.patches import GROUPED_PRODUCT, torchs_own_linear

# Which dtype a run's products have, and a way to have them in float32 whatever it is.


HALF = (torch.bfloat16, torch.float16)
# Other operations promote their arguments themselves.
_STRICT = {
    *("linear", "addmm", "mm", "bmm", "baddbmm", "matmul", "__matmul__", GROUPED_PRODUCT, "conv1d"),
    *("layer_norm", "rms_norm", "group_norm", "scaled_dot_product_attention"),
}
_IS_IN_FLOAT32 = ContextVar("is_in_float32", default=False)


def compute_dtype(args: TrainingArguments) -> torch.dtype | None:
    """The dtype of mixed precision, if it is on."""
    if args.mixed_precision == "fp16" and args.device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if args.mixed_precision == "bf16" else None


def product_dtype(weight: Tensor) -> torch.dtype:
    """The dtype of a product with `weight`, here and now."""
    device = weight.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return weight.dtype


def runs_in_half(model: nn.Module) -> bool:
    return any(product_dtype(weight) in HALF for weight in model.parameters())


def _widened(value: object) -> Any:
    if not isinstance(value, Tensor) or value.dtype not in HALF:
        return value
    error = getattr(value, "rounding_error", None)
    return value.float() if error is None else value.float() + error.to(value.device)


@contextmanager
def in_float32() -> Iterator[None]:
    """Runs a model in float32 under any autocast. Weights are widened one at a time, to save memory."""
    token = _IS_IN_FLOAT32.set(True)
    try:
        with torchs_own_linear(), _Widening():
            yield
    finally:
        _IS_IN_FLOAT32.reset(token)


def is_in_float32() -> bool:
    """For a kernel that `in_float32` cannot widen."""
    return _IS_IN_FLOAT32.get()


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        if name == "embedding":
            return _widened(func(*args, **kwargs))
        # peft folds an adapter into experts' weights, which must keep their dtype until they are used.
        if name not in _STRICT or not args or (name == "baddbmm" and isinstance(args[0], nn.Parameter)):
            return func(*args, **kwargs)
        with torch.autocast(args[0].device.type, enabled=False):
            return func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})


# What a quantised model needs before gold runs it.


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
