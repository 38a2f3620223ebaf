"""Applies a head to one chunk of states at a time, and sums its gradients over the chunks."""

from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gold.loss.top_k import TopK
from gold.models.precision.centring import PreciseHead, centred
from gold.models.precision.dtypes import HALF, product_dtype
from gold.models.transfer import allocate, to_device
from gold.patches import forward_hooks


class Projection(Protocol):
    parameters: list[Tensor]
    """The head's parameters that need a gradient."""
    gradients: list[Tensor | None]

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Contiguous logits, which the caller may overwrite and the next call may reuse."""

    def backward(self, logit_gradient: Tensor) -> Tensor:
        """Adds the last chunk's share to `gradients`, and returns the gradient of its states."""


class LogitBuffer:
    """Memory for one chunk's logits. It outlives the step on the CPU, where fresh pages are slow."""

    def __init__(self) -> None:
        self._storage = torch.empty(0)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LogitBuffer, ()

    def take(self, rows: int, width: int, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or like.dtype
        if like.device.type != "cpu":
            return like.new_empty(rows, width, dtype=dtype)
        if self._storage.dtype != dtype or len(self._storage) < rows * width:
            # A buffer made during inference could not be written to in training.
            with torch.inference_mode(False):
                self._storage = allocate(rows * width, dtype, like)
        return self._storage.as_strided((rows, width), (width, 1))

    def converted(self, logits: Tensor, dtype: torch.dtype) -> Tensor:
        """`logits` themselves if they have that dtype, and otherwise a copy in this memory."""
        if logits.dtype == dtype:
            return logits
        rows, width = logits.shape
        return self.take(rows, width, logits, dtype).copy_(logits)


def project(head: nn.Module | None, buffer: LogitBuffer, needs_gradient: bool) -> Projection:
    # Hooks, or a forward replaced on the instance, can make a Linear compute anything.
    if type(head) is nn.Linear and not (forward_hooks(head) or "forward" in vars(head)):
        return LinearProjection(head, buffer, needs_gradient)
    return ModuleProjection(nn.Identity() if head is None else head, needs_gradient)


def _trainable(head: nn.Module, needs_gradient: bool) -> list[Tensor]:
    return [parameter for parameter in head.parameters() if needs_gradient and parameter.requires_grad]


def _add(total: Tensor | None, share: Tensor | None) -> Tensor | None:
    if share is None:
        return total
    if total is not None:
        return total.add_(share)
    if share.dtype in HALF:
        return allocate(share.numel(), torch.float32, share).view(share.shape).copy_(share)
    return share


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> bool:
    """Adds in place if torch can, which for half-precision factors depends on the device."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return True
    try:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return True


class LinearProjection:
    """A plain linear head, with no allocation the size of the logits or the weight for each chunk."""

    def __init__(self, head: nn.Linear, buffer: LogitBuffer, needs_gradient: bool) -> None:
        self._head, self._buffer = head, buffer
        dtype = product_dtype(head.weight)

        @torch.no_grad()
        def cast(weight: Tensor) -> Tensor:
            # The softmax does not see what centring takes out. It needs this copy: given the centre's part
            # to subtract, cuBLAS may round the product first.
            return centred(weight, dtype)[0] if dtype in HALF else weight.detach().to(dtype)

        self._weight, self._bias = cast(head.weight), None if head.bias is None else cast(head.bias)
        self._transposed, self.parameters = self._weight.T, _trainable(head, needs_gradient)
        # On a GPU even the first chunk adds to float32, so that no half-precision gradient stands beside it.
        self.gradients: list[Tensor | None] = [
            torch.zeros_like(parameter, dtype=torch.float32) if parameter.is_cuda and dtype in HALF else None
            for parameter in self.parameters
        ]

    def forward(self, hidden_states: Tensor) -> Tensor:
        self._hidden_states = hidden_states.to(self._weight)
        logits = self._buffer.take(len(hidden_states), len(self._weight), self._weight)
        if self._bias is None:
            return torch.mm(self._hidden_states, self._transposed, out=logits)
        return torch.addmm(self._bias, self._hidden_states, self._transposed, out=logits)

    def backward(self, logit_gradient: Tensor) -> Tensor:
        gradient = self._buffer.converted(logit_gradient.to(self._weight.device), self._weight.dtype)
        for index, (parameter, total) in enumerate(zip(self.parameters, self.gradients, strict=True)):
            if parameter is self._head.bias:
                self.gradients[index] = _add(total, logit_gradient.sum(0))
            elif total is None or not _add_product(total, gradient.T, self._hidden_states):
                share = allocate(parameter.numel(), gradient.dtype, gradient).view(parameter.shape)
                self.gradients[index] = _add(total, torch.mm(gradient.T, self._hidden_states, out=share))
        return gradient @ self._weight


class ModuleProjection:
    """Any head, through autograd: adapters, quantised weights, scaling and soft-capping."""

    def __init__(self, head: nn.Module, needs_gradient: bool) -> None:
        self._head, self._needs_gradient, self._precise = head, needs_gradient, PreciseHead(head)
        self.parameters = _trainable(head, needs_gradient)
        self.gradients: list[Tensor | None] = [None] * len(self.parameters)

    def forward(self, hidden_states: Tensor) -> Tensor:
        self._hidden_states = hidden_states.detach().requires_grad_(self._needs_gradient)
        with torch.set_grad_enabled(self._needs_gradient), self._precise.applied():
            self._logits = self._head(self._hidden_states)
        # The head's backward pass may read its output, so the caller gets a copy.
        return self._logits.detach().clone(memory_format=torch.contiguous_format)

    def backward(self, logit_gradient: Tensor) -> Tensor:
        inputs, gradient = [self._hidden_states, *self.parameters], logit_gradient.to(self._logits)
        # This runs inside the forward pass, whose autocast would round the products that were in float32.
        with torch.autocast(gradient.device.type, enabled=False):
            state_gradient, *shares = torch.autograd.grad(self._logits, inputs, gradient, allow_unused=True)
        self.gradients = list(map(_add, self.gradients, shares))
        return state_gradient


# A model's predictions for a batch's completion tokens, to be read a chunk at a time.


class Distributions(Protocol):
    def logits(self, tokens: slice) -> Tensor | TopK:
        """[tokens, ids], contiguous. Row i predicts token i, and the next call may reuse the memory."""


class HeadDistributions:
    """From [rows, length, features] and a head. `positions` index the flattened rows."""

    def __init__(self, hidden_states: Tensor, positions: NDArray[np.int64], projection: Projection) -> None:
        index = to_device(positions, hidden_states.device)
        self.hidden_states, self.projection = hidden_states.flatten(0, 1).index_select(0, index), projection
        self.positions, self._detached = positions, self.hidden_states.detach()

    def logits(self, tokens: slice | Tensor) -> Tensor:
        return self.projection.forward(self._detached[tokens])
