"""Measures what half precision does to a model's predictions, and runs the parts that suffer in float32."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gold.models.loading import base_of
from gold.models.precision.centring import PreciseHead
from gold.models.precision.dtypes import HALF, in_float32, runs_in_half
from gold.models.sharding import is_sharded
from gold.models.transfer import to_device
from gold.options.models import ModelOptions

# Runs a model's attention in float32, or all of its layers, whatever the run's precision.
#
# pythia-70m's attention scores are so large that bfloat16 spoils its gradient.


class _InFloat32:
    """Stays in place between calls, since gradient checkpointing runs a layer again in the backward pass."""

    def __init__(self, forward: Callable[..., Any], is_own: bool) -> None:
        self.forward, self.is_own = forward, is_own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden_states = args[0] if args else kwargs.get("hidden_states")
        with in_float32():
            output = self.forward(*args, **kwargs)
        dtype = getattr(hidden_states, "dtype", None)
        if dtype not in HALF:
            return output
        return (output[0].to(dtype), *output[1:]) if isinstance(output, tuple) else output.to(dtype)


class _LayerInFloat32(_InFloat32):
    """Passes float32 states on, since rounding them between the layers would undo its work."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with in_float32():
            return self.forward(*args, **kwargs)


def has_float32_attention(model: nn.Module) -> bool:
    return any(isinstance(module.forward, _InFloat32) for module in model.modules())


def has_float32_layers(model: nn.Module) -> bool:
    return any(isinstance(module.forward, _LayerInFloat32) for module in model.modules())


def float32_parts(model: nn.Module) -> set[nn.Module]:
    """The modules that run in float32 whatever the run's precision."""
    wrapped = (module for module in model.modules() if isinstance(module.forward, _InFloat32))
    return {part for module in wrapped for part in module.modules()}


def set_float32_attention(model: nn.Module, is_on: bool) -> None:
    for module in model.children():
        if type(module.forward) is _InFloat32 or type(module).__name__.endswith("Attention"):
            _wrap(module, _InFloat32, is_on)
        else:
            set_float32_attention(module, is_on)


def set_float32_layers(model: PreTrainedModel, is_on: bool) -> None:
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


# Measures what half precision does to a model's predictions, and spares the parts that suffer from it.


_TOKENS = 128
# In nats a token. Most models lose a tenth of this or less.
HARMLESS = 0.02
_WORTH_MENDING = 0.005
_MAY_USE_FLOAT32 = "gold_may_use_float32"
_COMPARED: WeakSet[nn.Module] = WeakSet()


def allow_float32(model: PreTrainedModel, args: ModelOptions) -> None:
    """Lets `check_rounding` take the whole model out of half precision, unless the user asked for that."""
    vars(base_of(model))[_MAY_USE_FLOAT32] = args.is_bf16_chosen


def predict(model: PreTrainedModel, ids: Tensor, precision: AbstractContextManager[object]) -> Tensor:
    """The model's log-probabilities after each of `ids`, a batch of one row."""
    with precision:
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return logits[0].float().log_softmax(dim=-1)


def divergence_between(exact: Tensor, rounded: Tensor) -> float:
    """The KL divergence of two results of `predict`, in nats a token. An overflow makes it infinite."""
    divergence = float((exact.exp() * (exact - rounded)).where(exact.exp() > 0, 0).sum(dim=-1).mean())
    return math.inf if math.isnan(divergence) else divergence


def mend_before_sampling(model: PreTrainedModel, prompt: Sequence[int]) -> None:
    """A model may write before its first batch is scored. `check_rounding` then reports what is left."""
    if base_of(model) not in _COMPARED and runs_in_half(model):
        with suppress(Exception):
            _mend(model, to_device([prompt[:_TOKENS]], model.device, torch.long))


def check_rounding(model: PreTrainedModel, role: str, input_ids: Tensor, attention_mask: Tensor) -> None:
    """Compares the model with itself in float32, on the start of a batch's longest row, and mends it."""
    if not runs_in_half(model):
        return
    row = attention_mask.sum(dim=1).argmax()
    ids = input_ids[row][attention_mask[row].bool()][None, :_TOKENS].to(model.device)
    try:
        divergence = _mend(model, ids)
    # Kernels that take only half precision raise whatever they like.
    except Exception as error:
        warnings.warn(f"cannot compare the {role}'s half precision with float32: {error}", stacklevel=2)
        return
    if divergence <= HARMLESS:
        return
    remedy = (
        "bf16=False and fp16=False"
        if model.dtype == torch.float32
        else f"the {role}'s dtype to float32, with bf16=False"
    )
    message = (
        f"half precision changes the {role}'s predictions: their KL divergence from float32 is "
        f"{divergence:.3f} nats a token, on {ids.shape[1]} tokens. For float32's results, set {remedy}"
    )
    # A quantised model rounds its products whatever the precision, and the user has asked for that.
    if getattr(model, _MAY_USE_FLOAT32, False) and not getattr(model, "is_quantized", False):
        raise ValueError(f"{message}. To go on in half precision, set bf16=True")
    warnings.warn(message, stacklevel=2)


@torch.no_grad()
def _mend(model: PreTrainedModel, ids: Tensor) -> float:
    """If the model differs from itself in float32, its attention stays in that, or else all of its layers do.

    Returns the divergence that is left.
    """
    _COMPARED.add(base_of(model))
    may_use_float32 = getattr(model, _MAY_USE_FLOAT32, False)

    def divergence_from(exact: Tensor) -> float:
        precision = PreciseHead(model.get_output_embeddings()).applied()
        return divergence_between(exact, predict(model, ids, precision))

    was_training = model.training
    spares_layers = may_use_float32 and has_float32_layers(model)
    if not spares_layers:
        # An earlier run may have left the model so.
        set_float32_layers(model, False)
    spares_attention = has_float32_attention(model.eval())
    try:
        exact = predict(model, ids, in_float32())
        divergence = divergence_from(exact)
        # Each is tried whatever the figure, since every process must join each pass of a sharded model.
        set_float32_attention(model, True)
        mended = divergence_from(exact)
        if spares_attention or divergence > max(_WORTH_MENDING, 2 * mended):
            spares_attention, divergence = True, mended
        if may_use_float32 and (divergence > HARMLESS or is_sharded(model)):
            set_float32_layers(model, True)
            mended = divergence_from(exact)
            if divergence > max(HARMLESS, mended):
                spares_attention, spares_layers, divergence = True, True, mended
    finally:
        set_float32_attention(model.train(was_training), spares_attention)
        set_float32_layers(model, spares_layers)
    return divergence
