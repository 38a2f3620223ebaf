"""Measures what half precision does to a model's predictions."""

import warnings
from typing import Any

import torch
from torch import Tensor

from gold.models.precision.centring import PreciseHead
from gold.models.precision.dtypes import InFloat32, runs_in_half

_TOKENS = 128
# In nats a token. Most models lose a tenth of this or less.
_HARMLESS = 0.02


@torch.no_grad()
def check_rounding(model: Any, role: str, input_ids: Tensor, attention_mask: Tensor) -> None:
    """Compares the model with itself in float32, on the start of a batch's longest row."""
    if not runs_in_half(model):
        return
    row = attention_mask.sum(dim=1).argmax()
    ids = input_ids[row][attention_mask[row].bool()][None, :_TOKENS].to(model.device)

    def predict() -> Tensor:
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        return logits[0].float().log_softmax(dim=-1)

    was_training = model.training
    model.eval()
    try:
        with PreciseHead(model.get_output_embeddings()).applied():
            rounded = predict()
        try:
            with InFloat32():
                exact = predict()
        except RuntimeError as error:
            warnings.warn(f"cannot compare the {role}'s half precision with float32: {error}", stacklevel=2)
            return
    finally:
        model.train(was_training)
    divergence = float((exact.exp() * (exact - rounded)).where(exact.exp() > 0, 0).sum(dim=-1).mean())
    if divergence > _HARMLESS:
        warnings.warn(
            f"half precision changes the {role}'s predictions: their KL divergence from float32 is "
            f"{divergence:.3f} nats a token, on {ids.shape[1]} tokens. For float32's results, set "
            f"bf16=False and fp16=False, and load the {role} with dtype float32",
            stacklevel=2,
        )
