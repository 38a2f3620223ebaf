"""Measures what half precision does to a model's predictions, and spares attention that suffers from it."""

import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gold.models.precision.attention import has_float32_attention, set_float32_attention
from gold.models.precision.centring import PreciseHead
from gold.models.precision.dtypes import InFloat32, runs_in_half

_TOKENS = 128
# In nats a token. Most models lose a tenth of this or less.
_HARMLESS = 0.02
_WORTH_MENDING = 0.005


@torch.no_grad()
def check_rounding(model: Any, role: str, input_ids: Tensor, attention_mask: Tensor) -> None:
    """Compares the model with itself in float32, on the start of a batch's longest row."""
    if not runs_in_half(model):
        return
    row = attention_mask.sum(dim=1).argmax()
    ids = input_ids[row][attention_mask[row].bool()][None, :_TOKENS].to(model.device)

    def predict(precision: AbstractContextManager[object]) -> Tensor:
        with precision:
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        return logits[0].float().log_softmax(dim=-1)

    def divergence_from(exact: Tensor) -> float:
        rounded = predict(PreciseHead(model.get_output_embeddings()).applied())
        return float((exact.exp() * (exact - rounded)).where(exact.exp() > 0, 0).sum(dim=-1).mean())

    was_training, is_precise = model.training, has_float32_attention(model.eval())
    try:
        exact = predict(InFloat32())
        divergence = divergence_from(exact)
        # Tried whatever the figure, since every process must join each pass of a sharded model.
        set_float32_attention(model, True)
        mended = divergence_from(exact)
        is_precise |= divergence > max(_WORTH_MENDING, 2 * mended)
    # Kernels that take only half precision raise whatever they like.
    except Exception as error:
        warnings.warn(f"cannot compare the {role}'s half precision with float32: {error}", stacklevel=2)
        return
    finally:
        set_float32_attention(model.train(was_training), is_precise)
    if (divergence := mended if is_precise else divergence) > _HARMLESS:
        remedy = (
            "bf16=False and fp16=False"
            if model.dtype == torch.float32
            else f"the {role}'s dtype to float32, with bf16=False"
        )
        warnings.warn(
            f"half precision changes the {role}'s predictions: their KL divergence from float32 is "
            f"{divergence:.3f} nats a token, on {ids.shape[1]} tokens. For float32's results, set {remedy}",
            stacklevel=2,
        )
