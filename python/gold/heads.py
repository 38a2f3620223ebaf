"""Finds a model's head, and runs the model up to it."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gold.packing import Packer, keeps_sequences_apart


class LogitTransform(nn.Module):
    """What some models do after their output layer: scale (Cohere, Granite) or soft-cap (Gemma 2)."""

    def __init__(self, scale: float, cap: float | None) -> None:
        super().__init__()
        self.scale, self.cap = scale, cap

    def forward(self, logits: Tensor) -> Tensor:
        logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


class Body:
    """Splits a model into the states that its head reads, and `head`, which turns them into logits.

    If no head reproduces the model's logits, `head` is None and the states are the logits themselves.
    """

    def __init__(self, model: Any, role: str, pad_to_multiple_of: int | None = None) -> None:
        self._output_layer = model.get_output_embeddings()
        self._captured: list[Tensor] = []
        self._packer = None
        was_training = model.training
        try:
            with torch.no_grad():
                self.head, self.width = self._probe(model.eval())
                # Prompt learning adds tokens of its own to every line.
                adds_tokens = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
                if (
                    self.head is not None
                    and not adds_tokens
                    and keeps_sequences_apart(partial(self._run, model), model.device)
                ):
                    self._packer = Packer(model.config.get_text_config(), pad_to_multiple_of)
        finally:
            model.train(was_training)
        if self.head is None:
            warnings.warn(
                f"the {role}'s logits do not come from its output layer in a way that gold can apply in "
                "chunks, so all of them are computed at once. The loss is the same, but needs more memory",
                stacklevel=2,
            )

    def states(self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """[rows, length, features], with no meaning at padding. `model` may be wrapped, as by DDP."""
        if packed := self._packer and self._packer.pack(input_ids, attention_mask):
            return packed.unpack(
                self._run(model, input_ids=packed.input_ids, position_ids=packed.position_ids)
            )
        # Prompt tuning puts virtual tokens first.
        return self._run(model, input_ids=input_ids, attention_mask=attention_mask)[:, -input_ids.shape[1] :]

    def _run(self, model: nn.Module, **inputs: Tensor) -> Tensor:
        if self.head is None:
            return model(**inputs, use_cache=False).logits
        with self._output_layer.register_forward_pre_hook(self._capture):
            model(**inputs, use_cache=False)
        return self._captured.pop()

    def _capture(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Keeps the output layer's input, and leaves the layer no position to work on."""
        self._captured = [inputs[0]]
        return inputs[0][:, :0], *inputs[1:]

    def _probe(self, model: Any) -> tuple[nn.Module | None, int]:
        """Config names mislead, so this feeds known values through whatever follows the output layer."""
        ramps = []

        def write_ramp(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if len(inputs) != 1 or output.ndim != 3:
                return output
            ramps.append(torch.linspace(-60, 60, output.shape[-1]).to(output).expand_as(output))
            return ramps[-1].clone()

        layer, ids = self._output_layer, torch.zeros((1, 2), dtype=torch.long, device=model.device)
        hook = layer.register_forward_hook(write_ramp) if layer is not None else None
        try:
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        finally:
            if hook is not None:
                hook.remove()
        if len(ramps) == 1 and ramps[0].shape == logits.shape:
            ramp = ramps[0].to(logits.device)
            if torch.equal(ramp.to(logits), logits):
                return layer, logits.shape[-1]
            tolerance = 4 * torch.finfo(ramp.dtype).eps
            for transform in _candidates(model.config.get_text_config()):
                if torch.allclose(transform(ramp).to(logits), logits, rtol=tolerance, atol=tolerance):
                    return nn.Sequential(layer, transform), logits.shape[-1]
        return None, logits.shape[-1]


def _candidates(config: Any) -> list[LogitTransform]:
    factors = [
        getattr(config, name, None) for name in ("logit_scale", "logits_scaling", "lm_head_multiplier")
    ]
    scales = [1.0, *(scale for factor in factors if factor for scale in (factor, 1 / factor))]
    caps = {None, getattr(config, "final_logit_softcapping", None), getattr(config, "logits_soft_cap", None)}
    return [LogitTransform(scale, cap) for scale in scales for cap in caps]
