"""Holds weights that are not trained in the dtype that they compute in."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from gold.models.precision.dtypes import HALF, compute_dtype
from gold.models.sharding.setups import asked_sharding
from gold.models.sharding.weights import is_sharded
from gold.options.models import ModelOptions


def freeze_teacher(teacher: Any, student: Any, args: ModelOptions) -> None:
    """Under mixed precision it is rounded too, unless it was given a dtype."""
    shared = set(student.parameters())
    for weight in set(teacher.parameters()) - shared:
        weight.requires_grad_(False)
    if (dtype := compute_dtype(args)) and not _names_dtype(args.teacher_model_init_kwargs):
        _round(teacher, dtype, shared)


def round_adapter_base(student: Any, args: ModelOptions) -> None:
    # FSDP and DeepSpeed choose their shards' dtype.
    is_chosen = _names_dtype(args.model_init_kwargs) or asked_sharding(args)
    if (dtype := compute_dtype(args)) and _trains_only_an_adapter(student) and not is_chosen:
        _round(student, dtype, ())


def _names_dtype(options: Any) -> bool:
    return any(name in (options or {}) for name in ("dtype", "torch_dtype"))


def _trains_only_an_adapter(student: Any) -> bool:
    """Other students would be saved rounded, or could no longer run outside autocast."""
    if not hasattr(student, "active_peft_config"):
        return False
    prefix = getattr(student.base_model, "prefix", "prompt_encoder")
    return all(prefix in name for name, weight in student.named_parameters() if weight.requires_grad)


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype in (torch.float32, *HALF)


def _round(model: Any, dtype: torch.dtype, spared: Collection[Tensor]) -> None:
    """Unlike `model.to`, this leaves buffers, such as rotary frequencies, as precise as they are."""
    is_offloaded = hasattr(model, "hf_device_map") and any(weight.is_meta for weight in model.parameters())
    if is_offloaded or is_sharded(model):
        return
    delicate = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        delicate += getattr(model, "_keep_in_fp32_modules", None) or ()
    head: Any = getattr(model.get_output_embeddings(), "weight", None)
    for prefix, module in model.named_modules():
        weights = dict(module.named_parameters(prefix, recurse=False))
        # A quantised layer's scales stay too.
        if not all(map(_is_plain, weights.values())):
            continue
        for name, weight in weights.items():
            if weight.requires_grad or weight in spared or any(re.search(part, name) for part in delicate):
                continue
            rounded = weight.data.to(dtype)
            if weight is head and not weight.is_meta and (error := weight.data - rounded).any():
                # Centring needs the digits that a large shared part would push out.
                vars(weight)["rounding_error"] = error.to(dtype)
            weight.data = rounded
