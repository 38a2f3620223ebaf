"""Computes the loss inside a sharded output layer, the only time at which its weights are whole.

FSDP and ZeRO-3 prepare a module's backward pass from hooks on its output. So the loss's gradient is
relayed: from the loss to the model's empty logits, through those hooks, and then into the real graph.
"""

import copy
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn


class HasLoss(Protocol):
    loss: Tensor


WithLoss = TypeVar("WithLoss", bound=HasLoss)


class _WithoutHooks(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.layer.forward(hidden_states)


def without_hooks(layer: nn.Module) -> nn.Module:
    """`layer` on the weights that it has now, without the hooks that gather and release them."""
    if type(layer).forward is not nn.Linear.forward:
        return _WithoutHooks(layer)
    linear = nn.Linear(1, 1, device="meta")
    linear._parameters.update(weight=layer.weight, bias=layer.bias)  # type: ignore[call-overload]
    return linear


class _Relay(torch.autograd.Function):
    """Returns `result`, as if computed from `source`. `swap` maps its gradient to that of `source`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, result: Tensor, swap: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.swap = swap
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.swap(gradient), None, None


def score_inside(
    layer: nn.Module, run_model: Callable[[], Tensor], score: Callable[[Tensor, nn.Module], WithLoss]
) -> WithLoss:
    """Calls `score(hidden_states, layer)` while `run_model`, which returns logits, is at that layer."""
    results: list[WithLoss] = []
    upstream: list[Tensor] = []

    @torch.compiler.disable
    def compute(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        results.append(score(inputs[0], without_hooks(layer)))
        return inputs[0][:, :0], *inputs[1:]

    @torch.compiler.disable
    def attach(layer: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        return _Relay.apply(results[0].loss, logits.detach(), lambda _: upstream.pop())

    with layer.register_forward_pre_hook(compute), layer.register_forward_hook(attach, prepend=True):
        logits = run_model()
    no_gradient = torch.zeros_like(logits)

    def hand_over(gradient: Tensor) -> Tensor:
        upstream.append(gradient)
        return no_gradient

    result = copy.copy(results[0])
    result.loss = _Relay.apply(logits, result.loss.detach(), hand_over)
    return result
