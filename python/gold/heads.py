"""Finds a model's head, and runs the model up to it."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn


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

    def __init__(self, model: Any, role: str) -> None:
        self._output_layer = model.get_output_embeddings()
        self._captured: list[Tensor] = []
        self.head, self.width = self._probe(model)
        if self.head is None:
            warnings.warn(
                f"the {role}'s logits do not come from its output layer in a way that gold can apply in "
                "chunks, so all of them are computed at once. The loss is the same, but needs more memory",
                stacklevel=2,
            )

    def states(self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """[rows, length, features]. `model` may be wrapped, as by DDP."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": False}
        if self.head is None:
            states = model(**inputs).logits
        else:
            with self._output_layer.register_forward_pre_hook(self._capture):
                model(**inputs)
            states = self._captured.pop()
        # Prompt tuning puts virtual tokens first.
        return states[:, -input_ids.shape[1] :]

    def _capture(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Keeps the output layer's input, and leaves the layer no position to work on."""
        self._captured = [inputs[0]]
        return inputs[0][:, :0], *inputs[1:]

    @torch.no_grad()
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
        was_training = model.training
        try:
            logits = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        finally:
            model.train(was_training)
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
