"""Narrows MLPs, and refits their last matrix so that a cut model's hidden states stay near the source's.

A layer's output is linear in that matrix, so least squares finds the best one, with no training.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.pytorch_utils import Conv1D

from gold.derivation.stack import Stack, refusal

_MLP_NAMES = ("mlp", "feed_forward")
_DOWN_NAMES = ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2")
_WIDTH_NAMES = ("intermediate_size", "n_inner", "ffn_hidden_size")
# The old weights count as much as this many tokens for each neuron. With less, the fit learns its own text.
_PRIOR_TOKENS = 4
# Dropping a neuron changes what the others are worth, so they go in several rounds.
_ROUNDS = 4


class MLP(NamedTuple):
    module: nn.Module
    ups: list[Any]
    """The matrices that make the neurons. One may hold a gate and its values, one after the other."""
    down: Any

    @property
    def width(self) -> int:
        return _matrix(self.down).shape[1]


def _matrix(layer: Any) -> Tensor:
    """The weight as [outputs, inputs]. GPT-2 keeps it the other way round."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _set_matrix(layer: Any, matrix: Tensor) -> None:
    is_transposed = isinstance(layer, Conv1D)
    layer.weight.data = (matrix.T if is_transposed else matrix).to(layer.weight).contiguous()
    if is_transposed:
        layer.nf = len(matrix)


def _as_mlp(module: nn.Module | None) -> MLP | None:
    """None for a module with any other weights than an MLP's matrices, such as a mixture of experts."""
    if module is None:
        return None
    parts = {name: part for name, part in module.named_children() if isinstance(part, nn.Linear | Conv1D)}
    has_others = len(list(module.parameters())) > sum(len(list(part.parameters())) for part in parts.values())
    down = next((parts.pop(name) for name in _DOWN_NAMES if name in parts), None)
    return None if down is None or has_others else MLP(module, list(parts.values()), down)


def _mlp_of(layer: nn.Module) -> MLP | None:
    return _as_mlp(next((getattr(layer, name) for name in _MLP_NAMES if hasattr(layer, name)), None))


def narrower_settings(stack: Stack, width: int) -> dict[str, int]:
    """Returns the change to the config for MLPs of that `width`. Raises if they cannot have it."""
    model, mlps = stack.model, list(filter(None, map(_mlp_of, stack.layers)))
    names = [name for name in _WIDTH_NAMES if name in model.config.to_dict()]
    if len(mlps) < len(stack) or len({mlp.width for mlp in mlps}) > 1:
        raise refusal(
            model, "narrow", "not every layer has an MLP of one width and of a kind that gold knows"
        )
    if width >= mlps[0].width:
        raise ValueError(f"intermediate_size must be below the model's own {mlps[0].width:,}, got {width:,}")
    if not _can_narrow(mlps[0]):
        raise refusal(model, "narrow", "the neurons of its MLPs depend on one another")
    settings = dict.fromkeys(names, width)
    with torch.device("meta"):
        empty = type(model)(type(model.config).from_dict(model.config.to_dict() | settings))
    if {mlp and mlp.width for mlp in map(_mlp_of, empty.get_submodule(stack.name).children())} != {width}:
        raise refusal(model, "narrow", "its config has no plain setting for the width of its MLPs")
    return settings


def _can_narrow(mlp: MLP) -> bool:
    """Whether a copy with every third neuron gives what the MLP does with the others silenced."""
    narrow, silenced = (_as_mlp(copy.deepcopy(mlp.module).float()) for _ in range(2))
    assert narrow is not None
    assert silenced is not None
    down = _matrix(silenced.down)
    neurons = torch.arange(mlp.width, device=down.device)
    _set_matrix(silenced.down, down * (neurons % 3 == 0))
    states = torch.linspace(-1, 1, len(down), device=down.device)[None, None]
    try:
        _keep_neurons(narrow, neurons[::3], down[:, ::3])
        return torch.allclose(narrow.module(states), silenced.module(states), atol=1e-3, rtol=1e-3)
    except (TypeError, RuntimeError, IndexError):
        return False


def _keep_neurons(mlp: MLP, neurons: Tensor, down: Tensor) -> None:
    """Leaves `mlp` only those `neurons`, with `down` as its last matrix."""
    for up in mlp.ups:
        rows = torch.cat([neurons + start for start in range(0, len(_matrix(up)), mlp.width)])
        _set_matrix(up, _matrix(up)[rows])
        if up.bias is not None:
            up.bias.data = up.bias[rows]
    _set_matrix(mlp.down, down)


def refit(stack: Stack, batches: Sequence[Tensor], kept: Sequence[int], width: int | None) -> None:
    """Has each of the `kept` layers make up for what is lost before it and just after it, in place.

    With a `width`, each MLP is also narrowed to it. A layer without a plain MLP stays as it is.
    """
    # For each batch, the hidden states of the source, and of the cut model, as far as they have come.
    source: list[Any] = [None] * len(batches)
    cut, done = source, 0
    for place, index in enumerate(tqdm(kept, "Refitting layers", leave=False, disable=None)):
        end = kept[place + 1] if place + 1 < len(kept) else len(stack)
        source = [
            stack.run(ids, range(done, end), each).output for ids, each in zip(batches, source, strict=True)
        ]
        done = end
        if end == place + 1 and width is None:
            # Nothing has been dropped so far.
            cut = source
            continue
        mlp = _mlp_of(stack.layers[index])
        if mlp is not None:
            _fit(mlp, _collect(stack, index, mlp, batches, cut, source), width or mlp.width)
        cut = [stack.run(ids, [index], each).output for ids, each in zip(batches, cut, strict=True)]


class _Sums(NamedTuple):
    """What least squares needs to know of all the tokens."""

    gram: Tensor
    """[neurons, neurons]: the products of the activations with one another."""
    errors: Tensor
    """[neurons, features]: their products with what the layer's output lacks of the source's."""
    tokens: int


def _collect(
    stack: Stack, index: int, mlp: MLP, batches: Sequence[Tensor], cut: list[Any], source: list[Tensor]
) -> _Sums:
    """Runs the layer `index` on the `cut` model's states, and compares its output with the `source`'s."""
    gram = torch.zeros(mlp.width, mlp.width, device=source[0].device)
    errors = torch.zeros(mlp.width, source[0].shape[-1], device=gram.device)
    can_correct = _adds_to_the_states(stack, index, mlp)
    seen: list[Tensor] = []
    with mlp.down.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        for ids, states, wanted in zip(batches, cut, source, strict=True):
            output = stack.run(ids, [index], states).output.flatten(0, 1).float()
            wanted = wanted.flatten(0, 1).float()
            # A few tokens, such as a text's first, have states so vast that they alone would decide the fit.
            scales = 1 / wanted.norm(dim=1, keepdim=True).clamp(min=1e-6)
            activations = seen.pop().reshape(len(output), -1) * scales
            gram += activations.T @ activations
            if can_correct:
                errors += activations.T @ ((wanted - output) * scales)
    return _Sums(gram, errors, sum(ids.numel() for ids in batches))


def _adds_to_the_states(stack: Stack, index: int, mlp: MLP) -> bool:
    """Whether the MLP's result joins the hidden states as it is. In Gemma, a norm comes between."""
    ids = torch.zeros((1, 2), dtype=torch.long)
    plain = stack.run(ids, [index]).output.float()
    # Large enough to survive rounding in half precision.
    shift = float(plain.abs().max()) + 1
    with mlp.down.register_forward_hook(lambda _, __, output: output + shift):
        shifted = stack.run(ids, [index]).output.float()
    return bool(((shifted - plain) / shift - 1).abs().max() < 0.05)


def _fit(mlp: MLP, sums: _Sums, width: int) -> None:
    """Keeps the `width` neurons that the others can stand in for least, and gives them the best matrix."""
    sizes = sums.gram.diagonal()
    prior = _PRIOR_TOKENS * mlp.width / sums.tokens * (sizes + sizes.median()) / 2
    gram = sums.gram + prior.clamp(min=1e-20).diag()
    targets = gram @ _matrix(mlp.down).float().T + sums.errors
    neurons, a_round = torch.arange(mlp.width, device=gram.device), -((width - mlp.width) // _ROUNDS)
    while True:
        inverse = torch.linalg.inv(gram[neurons][:, neurons])
        down = inverse @ targets[neurons]
        if len(neurons) == width:
            break
        # The error that dropping a neuron would add, once the others have been fitted again.
        worth = down.square().sum(dim=1) / inverse.diagonal()
        neurons = neurons[worth.topk(max(len(neurons) - a_round, width)).indices.sort().values]
    _keep_neurons(mlp, neurons, down.T)
