"""Holds the weights that are trained in float32, since half precision would lose most of their updates."""

import warnings
from typing import Any

import torch
from torch import nn

from gold.models.precision.dtypes import HALF, compute_dtype
from gold.models.sharding.setups import asked_sharding
from gold.options.models import ModelOptions


def widen_trained_weights(student: Any, args: ModelOptions) -> None:
    """Turns the student's half-precision weights into float32, in place. No value changes.

    A step of 1e-5 is less than bfloat16 can add to a weight of 0.02, and float16's gradients overflow.
    """
    trained = {weight.dtype for weight in student.parameters() if weight.requires_grad}
    # DeepSpeed adds the updates to a float32 copy of its own.
    has_master_copy = args.deepspeed_plugin is not None and torch.float16 not in trained
    if has_master_copy or not trained & set(HALF):
        return
    if torch.float16 in trained:
        warnings.warn("the student's float16 weights would overflow in training; using float32", stacklevel=3)
    # One dtype is needed by a model that is saved whole, by a product without autocast, and by FSDP.
    keeps_frozen = (
        hasattr(student, "peft_config") and compute_dtype(args) is not None and not asked_sharding(args)
    )
    for weight in student.parameters():
        is_half = type(weight) is nn.Parameter and weight.dtype in HALF
        if is_half and (weight.requires_grad or not keeps_frozen):
            weight.data = weight.data.float()
    for buffer in () if keeps_frozen else student.buffers():
        if buffer.dtype in HALF:
            buffer.data = buffer.data.float()
