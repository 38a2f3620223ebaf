"""Runs a model's RMS norms on a GPU as one kernel each, where transformers spells them out in up to eight."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import rms_norm

from gold.models.sharding import is_sharded
from gold.patches import forward_name, replaced_forward

_PLAIN_NORMS: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()


@contextmanager
def fused_norms(model: Any) -> Iterator[None]:
    """For passes with no gradient, since gradient checkpointing would repeat one outside this context."""
    with ExitStack() as stack:
        for norm in _plain_norms(model) if _gains(model) else ():
            spelled_out = getattr(norm, forward_name(norm))
            stack.enter_context(replaced_forward(norm, partial(_normalise, norm, spelled_out)))
        yield


def _gains(model: Any) -> bool:
    return bool(model.device.type == "cuda")


def _plain_norms(model: nn.Module) -> list[Any]:
    if model not in _PLAIN_NORMS:
        named = [part for part in model.modules() if type(part).__name__.endswith("RMSNorm")]
        _PLAIN_NORMS[model] = [] if is_sharded(model) else list(filter(_is_plain, named))
    return _PLAIN_NORMS[model]


def _is_plain(norm: Any) -> bool:
    """Found by trial, since the name covers other formulas too. Gemma's adds one to its weight."""
    weights = dict(norm.named_parameters())
    if list(weights) != ["weight"] or norm.weight.ndim != 1 or norm.weight.is_meta:
        return False
    weight = torch.linspace(0.5, 1.5, len(norm.weight), device=norm.weight.device)
    # The second row is so small that the epsilon counts.
    states = torch.stack([weight.square(), weight.sqrt() / 1000])[None]
    try:
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            found = functional_call(norm, {"weight": weight}, states)
            expected = rms_norm(states, weight.shape, weight, norm.variance_epsilon)
            return torch.allclose(found, expected, rtol=1e-5, atol=0)
    # A norm that needs more inputs, or has no such epsilon, fails in whatever way it likes.
    except Exception:
        return False


def _normalise(norm: Any, spelled_out: Any, *inputs: Tensor, **options: Any) -> Tensor:
    # The kernel takes one dtype, and some norms take a gate too.
    if len(inputs) != 1 or options or inputs[0].dtype != norm.weight.dtype:
        return spelled_out(*inputs, **options)
    with torch.autocast(inputs[0].device.type, enabled=False):
        return rms_norm(inputs[0], norm.weight.shape, norm.weight, norm.variance_epsilon)
