"""Holds weights that are not trained in the dtype that they compute in."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from gold.models.origin import origin_of
from gold.models.precision.check import HARMLESS, allow_float32, divergence_between, predict
from gold.models.precision.dtypes import HALF, InFloat32, compute_dtype
from gold.models.sharding.setups import asked_sharding
from gold.models.sharding.weights import is_sharded
from gold.options.models import ModelOptions

_TRIED_TOKENS = 32


def freeze_teacher(teacher: Any, student: Any, args: ModelOptions) -> None:
    """Under mixed precision it is rounded too, unless it was given a dtype."""
    shared = set(student.parameters())
    for weight in set(teacher.parameters()) - shared:
        weight.requires_grad_(False)
    allow_float32(teacher, args)
    # The user's own weights stay where they are, so a rounded copy would only add to the device's memory.
    is_held_by_user = origin_of(teacher).is_users and teacher.device.type != "cpu"
    if not (is_held_by_user or _names_dtype(args.teacher_model_init_kwargs)):
        _round_if_harmless(teacher, args, shared)


def round_adapter_base(student: Any, args: ModelOptions) -> None:
    """Under mixed precision, unless it was given a dtype, or is the user's own object."""
    # FSDP and DeepSpeed choose their shards' dtype.
    is_chosen = _names_dtype(args.model_init_kwargs) or asked_sharding(args) or origin_of(student).is_users
    if _trains_only_an_adapter(student) and not is_chosen:
        _round_if_harmless(student, args, ())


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


@torch.no_grad()
def _round_if_harmless(model: Any, args: ModelOptions, spared: Collection[Tensor]) -> None:
    """Rounds the frozen weights. Where gold chose the precision, only if the predictions stay as they are."""
    dtype = compute_dtype(args)
    if dtype is None:
        return
    weights = _weights_to_round(model, dtype, spared)
    head: Any = getattr(model.get_output_embeddings(), "weight", None)
    has_digits_to_lose = args.is_bf16_chosen and any(
        not weight.is_meta and not torch.equal(weight.to(dtype).to(weight.dtype), weight)
        for weight in weights
    )
    exact = _predictions(model) if has_digits_to_lose else None
    originals = [] if exact is None else [(weight, weight.data) for weight in weights]
    for weight in weights:
        rounded = weight.data.to(dtype)
        if weight is head and not weight.is_meta and (error := weight.data - rounded).any():
            # Centring needs the digits that a large shared part would push out.
            vars(weight)["rounding_error"] = error.to(dtype)
        weight.data = rounded
    if exact is None:
        return
    after = _predictions(model)
    if after is None or divergence_between(exact, after) > HARMLESS:
        for weight, original in originals:
            weight.data = original
            vars(weight).pop("rounding_error", None)


def _predictions(model: Any) -> Tensor | None:
    """In float32, on a few ids. None if the model cannot run before it is placed on its device."""
    width = model.get_input_embeddings().num_embeddings
    # Most tokenizers have their commonest words just after the single bytes.
    ids = (torch.arange(256, 256 + _TRIED_TOKENS, device=model.device) % width)[None]
    was_training = model.training
    try:
        # Kernels that need a GPU raise whatever they like.
        with suppress(Exception):
            return predict(model.eval(), ids, InFloat32())
        return None
    finally:
        model.train(was_training)


def _weights_to_round(model: Any, dtype: torch.dtype, spared: Collection[Tensor]) -> list[Tensor]:
    """Unlike `model.to`, this leaves out buffers, such as rotary frequencies, which need their precision."""
    is_offloaded = hasattr(model, "hf_device_map") and any(weight.is_meta for weight in model.parameters())
    if is_offloaded or is_sharded(model):
        return []
    delicate = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        delicate += getattr(model, "_keep_in_fp32_modules", None) or ()
    found: dict[Tensor, None] = {}
    for prefix, module in model.named_modules():
        weights = dict(module.named_parameters(prefix, recurse=False))
        # A quantised layer's scales stay too.
        if not all(map(_is_plain, weights.values())):
            continue
        for name, weight in weights.items():
            is_kept = (
                weight.requires_grad or weight in spared or any(re.search(part, name) for part in delicate)
            )
            if weight.dtype != dtype and not is_kept:
                found[weight] = None
    return list(found)
