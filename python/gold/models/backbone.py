"""Finds a model's head, and runs the model up to it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from accelerate.utils import extract_model_from_parallel, has_compiled_regions
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from gold.data.tensors import Pixels
from gold.models.packing import Arranged, find_packer
from gold.models.precision.centring import PreciseHead
from gold.models.precision.check import check_rounding
from gold.models.precision.dtypes import product_dtype
from gold.models.sharding import (
    WithLoss,
    gathered,
    is_deepspeed_engine,
    is_partitioned,
    is_sharded,
    score_inside,
    without_hooks,
)
from gold.models.transfer import for_model, to_host
from gold.patches import keep_unpacked, replaced_forward

logger = logging.getLogger(__name__)


class LogitTransform(nn.Module):
    """What some models do after their output layer: scale (Cohere, Granite) or soft-cap (Gemma 2)."""

    def __init__(self, scale: float, cap: float | None) -> None:
        super().__init__()
        self.scale, self.cap = scale, cap

    def forward(self, logits: Tensor) -> Tensor:
        logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


class Backbone:
    """Splits a model into the states that its head reads, and `head`, which turns them into logits.

    If no head reproduces the model's logits, `head` is None and the states are the logits themselves.
    """

    def __init__(self, model: PreTrainedModel, role: str, pad_to_multiple_of: int | None = None) -> None:
        self._output_layer = layer = model.get_output_embeddings()
        self._model = ref(model)
        self._device, self._dtype = model.device, model.dtype
        self._captured: list[Tensor] = []
        self.is_sharded = is_sharded(model)
        self.head: Any = None
        self._embeddings: Any = None
        # Under ZeRO-3 each part of a layer gathers its own weights, so all processes would need equal chunks.
        has_sharded_parts = layer is not None and any(
            is_partitioned(weight) for part in layer.children() for weight in part.parameters()
        )
        # Prompt learning, aLoRA and Llama 4's attention all go by a token's place in its line.
        adapter, config = getattr(model, "active_peft_config", None), model.config.get_text_config()
        goes_by_line = getattr(config, "attn_temperature_tuning", False) or any(
            getattr(adapter, name, None) for name in ("is_prompt_learning", "alora_invocation_tokens")
        )
        keep_unpacked(model)
        was_training = model.training
        try:
            with torch.no_grad():
                self.head = None if layer is None or has_sharded_parts else self._probe(model.eval())
                run = None if self.head is None or goes_by_line else partial(self._run, model)
                self._packer = find_packer(model, run, pad_to_multiple_of)
                if self._packer.packs:
                    self._embeddings = model.get_input_embeddings()
        finally:
            model.train(was_training)
            # Some versions of torch would reuse the weights cast here, which pass no gradient.
            torch.clear_autocast_cache()
        if self.head is None:
            logger.warning(
                f"the {role}'s logits do not come from its output layer in a way that gold can apply in "
                "chunks, so all of them are computed at once. The loss is the same, but needs more memory"
            )

    @property
    def is_outdated(self) -> bool:
        """Whether the model has another output layer by now, as after `resize_token_embeddings`."""
        model = self._model()
        return model is not None and model.get_output_embeddings() is not self._output_layer

    def hidden_states(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, pixels: Pixels | None = None
    ) -> Tensor:
        """[rows, length, features], with no meaning at padding. `model` may be wrapped, as by DDP."""
        inputs, restore = self._arrange(model, input_ids, attention_mask, pixels)
        with self._unpacked_noise(inputs, input_ids):
            return restore(self._run(model, **inputs))

    def score(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        score: Callable[[Tensor, nn.Module | None], WithLoss],
        pixels: Pixels | None = None,
    ) -> WithLoss:
        """`score(hidden_states, head)`, at a time when the head's weights are whole."""
        if self.head is None or not (self.is_sharded or is_deepspeed_engine(model)):
            return score(self.hidden_states(model, input_ids, attention_mask, pixels), self.head)
        inputs, restore = self._arrange(model, input_ids, attention_mask, pixels)
        with self._unpacked_noise(inputs, input_ids):
            return score_inside(
                self._output_layer,
                lambda: model(**inputs, use_cache=False).logits,
                lambda hidden_states, layer: score(restore(hidden_states), self._head_with(layer)),
            )

    @contextmanager
    def frozen_head(self) -> Iterator[nn.Module | None]:
        """The head of a model that is not trained, with whole weights."""
        if self.head is None or not any(map(is_partitioned, self.head.parameters())):
            yield self.head
            return
        with gathered(self.head.parameters()):
            yield self._head_with(without_hooks(self._output_layer))

    @contextmanager
    def _unpacked_noise(self, inputs: dict[str, Tensor], batch_ids: Tensor) -> Iterator[None]:
        """NEFTune's noise shrinks with the length of its input, which packing changes."""
        embeddings = self._embeddings
        alpha = getattr(embeddings, "neftune_noise_alpha", None)
        if alpha is None:
            yield
            return
        embeddings.neftune_noise_alpha = alpha * (inputs["input_ids"].shape[1] / batch_ids.shape[1]) ** 0.5
        try:
            yield
        finally:
            embeddings.neftune_noise_alpha = alpha

    def _head_with(self, layer: nn.Module) -> nn.Module:
        return layer if self.head is self._output_layer else nn.Sequential(layer, self.head[1])

    def _arrange(self, model: nn.Module, ids: Tensor, mask: Tensor, pixels: Pixels | None) -> Arranged:
        host = to_host({"ids": ids, "mask": mask})
        if pixels is not None:
            # Not packed, since a model may place an image's tokens and attend among them in its own way.
            inputs = {"input_ids": host["ids"], "attention_mask": host["mask"], **pixels.inputs(host["ids"])}
            return Arranged(
                for_model(inputs, self._device, self._dtype), lambda states: states[:, -ids.shape[1] :]
            )
        # The gradients of a shared token would be added up in half precision, and in no fixed order.
        may_share = not torch.is_grad_enabled()
        return self._packer.arrange(host["ids"], host["mask"], has_compiled_regions(model), may_share)

    def _run(self, model: nn.Module, **inputs: Tensor) -> Tensor:
        if self.head is None:
            with PreciseHead(self._output_layer).applied():
                return model(**inputs, use_cache=False).logits
        with self._output_layer.register_forward_pre_hook(self._capture), _uncast(self._output_layer):
            model(**inputs, use_cache=False)
        return self._captured.pop()

    def _capture(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Keeps the hidden states, and gives the output layer an empty sequence, so it makes no logits."""
        self._captured = [inputs[0]]
        return inputs[0][:, :0], *inputs[1:]

    def _probe(self, model: PreTrainedModel) -> nn.Module | None:
        """Config names mislead, so this feeds known values through whatever follows the output layer."""
        ramps = []

        def write_ramp(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if len(inputs) != 1 or output.ndim != 3:
                return output
            ramps.append(torch.linspace(-60, 60, output.shape[-1]).to(output).expand_as(output))
            return ramps[-1].clone()

        layer, ids = self._output_layer, torch.zeros((1, 2), dtype=torch.long, device=model.device)
        with layer.register_forward_hook(write_ramp):
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        if len(ramps) == 1 and ramps[0].shape == logits.shape:
            ramp = ramps[0].to(logits.device)
            if torch.equal(ramp.to(logits), logits):
                return layer
            tolerance = 4 * torch.finfo(ramp.dtype).eps
            for transform in _candidates(model.config.get_text_config()):
                if torch.allclose(transform(ramp).to(logits), logits, rtol=tolerance, atol=tolerance):
                    return nn.Sequential(layer, transform)
        return None


def _uncast(layer: Any) -> AbstractContextManager[None]:
    """Spares an output layer autocast, which would copy its whole weight to multiply an empty sequence."""

    def forward(states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return nn.Linear.forward(layer, states.to(layer.weight.dtype))

    if type(layer) is not nn.Linear or "forward" in vars(layer):
        return nullcontext()
    is_cast = product_dtype(layer.weight) != layer.weight.dtype
    return replaced_forward(layer, forward) if is_cast else nullcontext()


class Backbones:
    """Finds a model's backbone at its first batch, when it has been placed and can run."""

    def __init__(self, pad_to_multiple_of: int | None = None) -> None:
        self._multiple = pad_to_multiple_of
        self._found: WeakKeyDictionary[nn.Module, Backbone] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Backbones, (self._multiple,)

    def of(self, model: nn.Module, role: str, input_ids: Tensor, attention_mask: Tensor) -> Backbone:
        if model not in self._found or self._found[model].is_outdated:
            inner = extract_model_from_parallel(model, keep_torch_compile=False)
            check_rounding(inner, role, input_ids, attention_mask)
            self._found[model] = Backbone(inner, role, self._multiple)
        return self._found[model]


def _candidates(config: PreTrainedConfig) -> list[LogitTransform]:
    factors = [
        getattr(config, name, None) for name in ("logit_scale", "logits_scaling", "lm_head_multiplier")
    ]
    scales = [1.0, *(scale for factor in factors if factor for scale in (factor, 1 / factor))]
    caps = {None, getattr(config, "final_logit_softcapping", None), getattr(config, "logits_soft_cap", None)}
    return [LogitTransform(scale, cap) for scale in scales for cap in caps]
