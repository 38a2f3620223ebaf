"""Finds the layers that a model misses least, and builds the model without them."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedModel

from gold.derivation.stack import Stack, refusal
from gold.models.precision.check import has_float32_attention, set_float32_attention
from gold.patches import without_reserving_memory

# After the first round, only so many of the layers that hurt least are measured again.
_SHORTLIST = 8
# Predictions are compared at every so many positions, which saves most of the head's work.
_STRIDE = 4
_COUNTS_OF_FIRST_LAYERS = ("first_k_dense_replace", "num_dense_layers", "max_window_layers")
_LISTS_OF_INDICES = ("mlp_only_layers", "moe_layers", "full_attn_idxs", "attn_layer_indices")
_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention")
_TRIED_TOKENS, _TOLERANCE = 24, 0.01


def choose_layers(stack: Stack, ids: Tensor, count: int) -> list[int]:
    """Returns the `count` layers to keep.

    Each round drops the layer without which the predictions for `ids` stay nearest to the whole model's.
    """
    kept, positions = list(range(len(stack))), range(ids.shape[1] - 1, -1, -_STRIDE)
    whole = stack.run(ids, kept, positions=positions).logits.float().softmax(dim=-1)
    # How much each layer added to the loss, when that was last measured.
    harm: dict[int, float] = {}
    for _ in tqdm(range(len(stack) - count), "Choosing layers", leave=False, disable=None):
        current = stack.run(ids, kept, positions=positions)
        before = _cross_entropy(whole, current.logits)
        needed = _last_of_their_kind(stack, kept)
        free = [layer for layer in kept if layer not in needed]
        candidates = sorted(harm.keys() & free, key=harm.__getitem__)[:_SHORTLIST] or free
        for layer in candidates:
            later = [index for index in kept if index > layer]
            without = stack.run(ids, later, current.inputs[layer], positions)
            harm[layer] = _cross_entropy(whole, without.logits) - before
        dropped = min(candidates, key=harm.__getitem__)
        kept.remove(dropped)
        del harm[dropped]
    return kept


def _kinds(stack: Stack) -> list[str]:
    """Returns for each layer what its cache holds: keys and values, or the state of another kind of layer."""
    config = stack.model.config
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    return ["attention" if kind in _ATTENTION else kind for kind in kinds] or ["attention"] * len(stack)


def _last_of_their_kind(stack: Stack, kept: list[int]) -> set[int]:
    """Returns the layers that must stay. A hybrid model cannot generate without its attention."""
    kinds = _kinds(stack)
    counts = Counter(kinds[layer] for layer in kept)
    return {layer for layer in kept if counts[kinds[layer]] == 1}


def _cross_entropy(probabilities: Tensor, logits: Tensor) -> float:
    losses = -(probabilities * logits.float().log_softmax(dim=-1)).where(probabilities > 0, 0).sum(dim=-1)
    return float(losses.mean().nan_to_num(torch.inf))


def check_can_cut(stack: Stack, count: int) -> None:
    """Raises now if the model could not be built with `count` layers. In this trial, most of them move."""
    if count >= len(stack):
        raise ValueError(f"num_layers must be below the model's own {len(stack)}, got {count}")
    kinds = _kinds(stack)
    firsts = set(map(kinds.index, kinds))
    if count < len(firsts):
        raise ValueError(f"the model has {len(firsts)} kinds of layer, so num_layers must be at least that")
    others = [layer for layer in reversed(range(len(stack))) if layer not in firsts]
    rebuilt(stack, sorted([*firsts, *others][:count]), {})


def rebuilt(stack: Stack, kept: Sequence[int], settings: dict[str, Any]) -> PreTrainedModel:
    """Returns the model as transformers will load it, with the `kept` layers and other `settings`.

    It shares their weights. Raises unless it computes what those layers do in the source.
    """
    source, ids = stack.model, torch.arange(_TRIED_TOKENS)[None]
    try:
        with without_reserving_memory():
            model, report = type(source).from_pretrained(
                None,
                config=_config_of(source.config, kept, settings),
                state_dict=_weights_of(stack, kept),
                dtype=source.dtype,
                device_map={"": source.device},
                output_loading_info=True,
            )
        # Sampling may have left the source's attention so, and the two must round alike.
        set_float32_attention(model, has_float32_attention(source))
        expected = stack.run(ids, kept, positions=range(_TRIED_TOKENS)).logits
        cut = Stack(model.eval())
        found = cut.run(ids, range(len(kept)), positions=range(_TRIED_TOKENS)).logits
        # Generating needs a cache, which has its own expectations of the layers.
        model(input_ids=ids.to(model.device), use_cache=True)
    except torch.OutOfMemoryError:
        raise
    # A model whose layers depend on one another fails in whatever way it likes.
    except Exception as error:
        raise refusal(source, "cut", f"it does not run without some layers ({error!r:.200})") from error
    misfits = [*report["missing_keys"], *report["unexpected_keys"]]
    if misfits:
        raise refusal(source, "cut", f"a layer's kind depends on its place, as {min(misfits)} shows")
    for index, layer in zip(kept, cut.layers, strict=True):
        old, new = _settings_of(stack.layers[index]), _settings_of(layer)
        differing = [name for name in old.keys() & new.keys() if old[name] != new[name]]
        if differing:
            raise refusal(source, "cut", f"a layer's {min(differing)} depends on its place")
    if not (found.float().softmax(dim=-1) - expected.float().softmax(dim=-1)).abs().max() <= _TOLERANCE:
        raise refusal(source, "cut", "its layers compute something else once they have moved")
    model.generation_config = source.generation_config
    return model


def _config_of(source: PreTrainedConfig, kept: Sequence[int], settings: dict[str, Any]) -> PreTrainedConfig:
    """Returns the config for the `kept` layers. Settings that go by the layer follow theirs."""
    values = copy.deepcopy(source.to_dict())
    for name, value in values.items():
        if name in _LISTS_OF_INDICES and value is not None:
            values[name] = [place for place, index in enumerate(kept) if index in value]
        elif name in _COUNTS_OF_FIRST_LAYERS and value is not None:
            values[name] = sum(index < value for index in kept)
        elif isinstance(value, list) and len(value) == source.num_hidden_layers:
            is_by_layer = name != "architectures" and not name.endswith("_id")
            values[name] = [value[index] for index in kept] if is_by_layer else value
    values[source.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = len(kept)
    return type(source).from_dict(values | settings)


def _weights_of(stack: Stack, kept: Sequence[int]) -> dict[str, Tensor]:
    """Returns the model's state, with the `kept` layers numbered anew."""
    weights = stack.model.state_dict()
    weights = {name: weight for name, weight in weights.items() if not name.startswith(f"{stack.name}.")}
    for place, index in enumerate(kept):
        weights |= stack.layers[index].state_dict(prefix=f"{stack.name}.{place}.")
    return weights


def _settings_of(layer: nn.Module) -> dict[str, Any]:
    """Returns a layer's switches and scales. A short text would not show a sliding window, but these do."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | float) or ("window" in name and isinstance(value, int | None))
        if not name.startswith("_")
    }
