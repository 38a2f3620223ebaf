"""Runs a model one token at a time, over a key-value cache of fixed shape.

Only the contents of tensors change from one token to the next, so a GPU can replay the pass as a graph. Each
row has its own position, and its keys stand at that position modulo the layer's window, with no padding
before them.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad as pad_tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from gold.data.tensors import pad
from gold.generation.graph import as_graph
from gold.models.loading import base_of
from gold.models.packing import Packer, find_packer
from gold.models.precision.check import has_float32_attention
from gold.models.precision.dtypes import runs_in_half
from gold.models.transfer import to_device
from gold.patches import attention_of, promises_static_decoding, using_attention

# The cache grows by at least so many tokens. Spare room slows attention, but on a GPU growing costs a graph.
_ROOM_ON_CPU, _ROOM_ON_GPU = 32, 256
# Attention's kernels want a multiple of this.
_ALIGNMENT = 16
# A capture runs the model twice and then builds the graph, which a few replays would not repay.
_FEWEST_PASSES_FOR_A_GRAPH = 8
_NO_WINDOW = 1 << 40
_ONE_QUERY_ATTENTION = "gold_one_query"
# The total variation that rounding may put between two ways to the same prediction.
_TOLERANCE, _TOLERANCE_IN_HALF = 0.005, 0.1


@dataclass
class _Findings:
    """What trials have shown of a model."""

    packer: Packer | None = None
    decodes: bool | None = None


_FINDINGS: WeakKeyDictionary[Any, dict[tuple[torch.device, str, bool], _Findings]] = WeakKeyDictionary()


def can_decode(model: PreTrainedModel) -> bool:
    """Whether `Decoder` gives the model's own logits. The model is in eval mode."""
    if not _keeps_plain_keys_and_values(model):
        return False
    findings = _findings(model)
    if findings.decodes is None:
        findings.decodes = _passes_trial(model)
    return findings.decodes


def _findings(model: PreTrainedModel) -> _Findings:
    # A resumed run begins with its attention in float32, and must find what the unbroken run did.
    setup = model.device, attention_of(model.config.get_text_config()), has_float32_attention(model)
    return _FINDINGS.setdefault(model, {}).setdefault(setup, _Findings())


def _passes_trial(model: PreTrainedModel) -> bool:
    """Compares two short rows with a plain pass, since a layer may read its cache in any way."""
    rows, steps = [[5, 9, 6, 8, 7, 4], [5, 9, 4, 7, 6, 8]], 3
    ids = to_device(rows, model.device)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    expected = torch.stack([logits[0, 2:5], logits[1, 1:4]]).float().softmax(dim=-1)
    try:
        decoder, found = Decoder(model, [rows[0][:3], rows[1][:2]], steps), []
        for step in range(steps):
            found.append(decoder.logits().float().softmax(dim=-1))
            decoder.append(to_device([[rows[0][3 + step]], [rows[1][2 + step]]], model.device))
    except torch.OutOfMemoryError:
        raise
    # A model that takes no such cache or mask fails in whatever way it likes.
    except Exception:
        return False
    variation = (torch.stack(found, dim=1) - expected).abs().sum(dim=-1).mean() / 2
    return bool(variation <= (_TOLERANCE_IN_HALF if runs_in_half(model) else _TOLERANCE))


def _keeps_plain_keys_and_values(model: PreTrainedModel) -> bool:
    base, config = base_of(model), model.config.get_text_config()
    # Code from the hub inherits these promises, whether it keeps them or not.
    is_known = type(base).__module__.startswith("transformers.")
    if not (is_known and promises_static_decoding(base)):
        return False
    adapter = getattr(model, "active_peft_config", None)
    if any(getattr(adapter, name, None) for name in ("is_prompt_learning", "alora_invocation_tokens")):
        return False
    # Such a layer looks back to the start of its chunk, which no window describes.
    if getattr(config, "attention_chunk_size", None):
        return False
    # The first holds each row's offset, and the second changes every position when one row grows long.
    if any(
        hasattr(part, "rope_deltas") or getattr(part, "rope_type", None) in ("dynamic", "longrope")
        for part in model.modules()
    ):
        return False
    if {weight.device for weight in model.parameters()} != {model.device} or model.device.type == "meta":
        return False
    layers = DynamicCache(config=config).layers
    # Gemma 4's last layers read the keys of earlier ones.
    while layers and type(layers[-1]).__name__ == "DummyLayer":
        layers.pop()
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


class Decoder:
    """Reads `prompts`, and then takes up to `limit` more tokens for each. The model is in eval mode."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[list[int]], limit: int) -> None:
        self._model, self._device = model, model.device
        self._tokens = to_device([prompt[-1:] for prompt in prompts], self._device)
        self._positions = to_device([[len(prompt) - 1] for prompt in prompts], self._device)
        self._length = max(map(len, prompts))
        self._last_length = self._length + limit - 1
        self._capacity = self._length
        self._cache = _read_prompts(model, prompts)
        for layer in self._cache.layers:
            layer.positions = self._positions
        self._pass: Callable[[], Tensor] | None = None

    def logits(self) -> Tensor:
        """[rows, ids], for each row's next token. The next call may write over them."""
        if self._pass is None or self._length > self._capacity:
            self._pass = self._prepare_pass()
        return self._pass()

    def append(self, ids: Tensor) -> None:
        """Takes [rows, 1] ids."""
        self._tokens.copy_(ids)
        self._positions += 1
        self._length += 1

    def keep(self, rows: Sequence[int]) -> None:
        """Drops all other rows."""
        index = to_device(rows, self._device)
        self._tokens, self._positions, self._pass = self._tokens[index], self._positions[index], None
        for layer in self._cache.layers:
            layer.keys, layer.values, layer.positions = (
                layer.keys[index],
                layer.values[index],
                self._positions,
            )

    def _prepare_pass(self) -> Callable[[], Tensor]:
        on_gpu = self._device.type == "cuda"
        room = max(_ROOM_ON_GPU, self._length // 2) if on_gpu else max(_ROOM_ON_CPU, self._length // 8)
        capacity = min(self._length + room, self._last_length)
        self._capacity = max(capacity + -capacity % _ALIGNMENT, self._capacity)
        for layer in self._cache.layers:
            layer.grow(self._capacity)
        # It holds no reference to this object, so the cache is freed without the garbage collector.
        forward = functools.partial(_next_logits, self._model, self._tokens, self._positions, self._cache)
        if on_gpu and self._last_length - self._length >= _FEWEST_PASSES_FOR_A_GRAPH:
            return as_graph(forward, self._device)
        return forward


class _FixedLayer(CacheLayerMixin):
    """One layer's keys and values, as [rows, heads, columns, features]."""

    is_sliding = False
    positions: Tensor
    """[rows, 1]: of the tokens that are being read."""

    def __init__(self, keys: Tensor, values: Tensor, window: int) -> None:
        super().__init__()
        self.keys, self.values, self.window, self.is_initialized = keys, values, window, True

    def grow(self, capacity: int) -> None:
        added = min(capacity, self.window) - self.keys.shape[2]
        if added:
            self.keys, self.values = (pad_tensor(part, (0, 0, 0, added)) for part in (self.keys, self.values))

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        columns = self.positions if self.window == _NO_WINDOW else self.positions % self.window
        for held, new in ((self.keys, keys), (self.values, values)):
            if held.is_cpu:
                # There, scattering into half precision would convert the whole cache and back.
                held[torch.arange(len(held)), :, columns[:, 0]] = new[:, :, 0].to(held.dtype)
            else:
                held.scatter_(2, columns[:, None, :, None].expand_as(new), new.to(held.dtype))
        return self.keys, self.values

    def lazy_initialization(self, *_: object) -> None:
        """It is made from the prompts' keys and values."""

    def get_seq_length(self) -> Tensor:
        # A number would be frozen into a graph.
        return self.positions.max()

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    def get_mask_sizes(self, *_: object) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def mask(self) -> Tensor:
        """[rows, 1, 1, columns], to add to the scores. Once a window has wrapped around, it hides nothing."""
        is_empty = torch.arange(self.keys.shape[2], device=self.keys.device) > self.positions
        return torch.zeros_like(is_empty, dtype=self.keys.dtype).masked_fill_(is_empty, -torch.inf)[
            :, None, None
        ]


def _next_logits(model: PreTrainedModel, tokens: Tensor, positions: Tensor, cache: DynamicCache) -> Tensor:
    kinds = {
        "full_attention" if layer.window == _NO_WINDOW else "sliding_attention": layer
        for layer in cache.layers
    }
    masks = {kind: layer.mask() for kind, layer in kinds.items()}
    with _attending_with_one_query(model.config.get_text_config()):
        # Without the hooks on the whole model. DeepSpeed's waits for the GPU, which no graph can.
        output = model.forward(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=masks if len(masks) > 1 else next(iter(masks.values())),
            **_with_cache(model, cache),
        )
    return output.logits[:, 0]


def _read_prompts(model: PreTrainedModel, prompts: Sequence[list[int]]) -> DynamicCache:
    """Their keys and values. What several prompts begin with is read once, if the model can be packed."""
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    ids, mask = pad(list(map(list, distinct)), 0), pad([[1] * len(prompt) for prompt in distinct], 0)
    inputs, restore = _packer_of(model).arrange(ids, mask, may_share=True)
    cache = _prefill(model, **inputs)

    rows = to_device([[distinct[tuple(prompt)]] for prompt in prompts], model.device)
    last = to_device([[len(prompt) - 1] for prompt in prompts], model.device)
    usual = DynamicCache(config=model.config.get_text_config()).layers
    for number, layer in enumerate(cache.layers):
        window = getattr(usual[number], "sliding_window", _NO_WINDOW)
        columns = torch.arange(min(ids.shape[1], window), device=model.device)
        # The latest position that falls on each column. A column that none has reached yet is masked.
        positions = (last - (last - columns) % window).clamp(min=0)
        # Under autocast the keys are float32, but attention rounds them to the dtype of the values.
        keys, values = (
            restore(part.transpose(1, 2))[rows, positions].transpose(1, 2).to(layer.values.dtype).contiguous()
            for part in (layer.keys, layer.values)
        )
        cache.layers[number] = _FixedLayer(keys, values, window)
    return cache


def _prefill(model: PreTrainedModel, **inputs: Any) -> DynamicCache:
    # Without a config, no layer drops what has left its window, which in a shorter row it has not.
    cache = DynamicCache()
    model(**inputs, **_with_cache(model, cache), logits_to_keep=1)
    return cache


def _with_cache(model: PreTrainedModel, cache: DynamicCache) -> dict[str, Any]:
    return {_cache_argument(type(base_of(model)).forward): cache, "use_cache": True}


@functools.cache
def _cache_argument(forward: Callable[..., Any]) -> str:
    """Its name depends on the version of transformers."""
    return "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"


def _packer_of(model: PreTrainedModel) -> Packer:
    def last_keys(**inputs: Any) -> Tensor:
        return _prefill(model, **inputs).layers[-1].keys.transpose(1, 2).flatten(2)

    findings = _findings(model)
    if findings.packer is None:
        findings.packer = find_packer(model, last_keys)
    return findings.packer


def _attending_with_one_query(config: PreTrainedConfig) -> AbstractContextManager[None]:
    """Flash and flex attention take no dense mask. The model's own eager attention does all that they do."""
    return using_attention(config, _ONE_QUERY_ATTENTION if attention_of(config) == "sdpa" else "eager")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The heads that share a key become its queries. Otherwise the cache would be copied for each of them."""
    rows, heads, _, features = query.shape
    grouped = query.reshape(rows, key.shape[1], -1, features)
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(_ONE_QUERY_ATTENTION, _attend)
