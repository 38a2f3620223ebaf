"""How weights are held: trained ones in float32, and frozen ones once, in the dtype that they compute in."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gold.models.origin import origin_of
from gold.models.precision.check import HARMLESS, allow_float32, divergence_between, predict
from gold.models.precision.dtypes import HALF, compute_dtype, in_float32
from gold.models.sharding import asked_sharding, is_sharded
from gold.options.models import ModelOptions
from gold.patches import float32_modules

logger = logging.getLogger(__name__)

# Holds the weights that are trained in float32, since half precision would lose most of their updates.


def widen_trained_weights(student: PreTrainedModel, args: ModelOptions) -> None:
    """Turns the student's half-precision weights into float32, in place. No value changes.

    A step of 1e-5 is less than bfloat16 can add to a weight of 0.02, and float16's gradients overflow.
    """
    trained = {weight.dtype for weight in student.parameters() if weight.requires_grad}
    # DeepSpeed adds the updates to a float32 copy of its own.
    has_master_copy = args.deepspeed_plugin is not None and torch.float16 not in trained
    if has_master_copy or not trained & set(HALF):
        return
    if torch.float16 in trained:
        logger.warning("the student's float16 weights would overflow in training; using float32")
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


# Holds weights that are not trained in the dtype that they compute in.


_TRIED_TOKENS = 32


def freeze_teacher(teacher: PreTrainedModel, student: Any, args: ModelOptions) -> None:
    """Under mixed precision it is rounded too, unless it was given a dtype."""
    shared = set(student.parameters())
    for weight in set(teacher.parameters()) - shared:
        weight.requires_grad_(False)
    allow_float32(teacher, args)
    # The user's own weights stay where they are, so a rounded copy would only add to the device's memory.
    is_held_by_user = origin_of(teacher).is_users and teacher.device.type != "cpu"
    if not (is_held_by_user or _names_dtype(args.teacher_model_init_kwargs)):
        _round_if_harmless(teacher, args, shared, in_float32)


def round_adapter_base(student: PreTrainedModel, args: ModelOptions) -> None:
    """Under mixed precision, unless it was given a dtype, or is the user's own object."""
    # FSDP and DeepSpeed choose their shards' dtype.
    is_chosen = _names_dtype(args.model_init_kwargs) or asked_sharding(args) or origin_of(student).is_users
    if _trains_only_an_adapter(student) and not (is_chosen or _would_save_rounded_weights(student, args)):
        # Its user goes on to run it as it is, with no centring and no part in float32.
        _round_if_harmless(student, args, (), nullcontext)


def _would_save_rounded_weights(student: PreTrainedModel, args: ModelOptions) -> bool:
    """peft saves the embeddings and the head along with an adapter on either."""
    dtype, ends = compute_dtype(args), (student.get_input_embeddings(), student.get_output_embeddings())
    if dtype is None or not any(hasattr(layer, "base_layer") for layer in ends):
        return False
    return _loses_digits((layer.weight for layer in ends), dtype)


def _loses_digits(weights: Iterable[Tensor], dtype: torch.dtype) -> bool:
    return any(
        not weight.is_meta and not torch.equal(weight.to(dtype).to(weight.dtype), weight)
        for weight in weights
    )


def _names_dtype(options: Any) -> bool:
    return any(name in (options or {}) for name in ("dtype", "torch_dtype"))


def _trains_only_an_adapter(student: PreTrainedModel) -> bool:
    """Other students would be saved rounded, or could no longer run outside autocast."""
    if not hasattr(student, "active_peft_config"):
        return False
    prefix = getattr(student.base_model, "prefix", "prompt_encoder")
    return all(prefix in name for name, weight in student.named_parameters() if weight.requires_grad)


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype in (torch.float32, *HALF)


@torch.no_grad()
def _round_if_harmless(
    model: PreTrainedModel,
    args: ModelOptions,
    spared: Collection[Tensor],
    precision: Callable[[], AbstractContextManager[object]],
) -> None:
    """Rounds the frozen weights.

    Where gold chose `bf16`, it does so only if the predictions under `precision` stay as they were.
    """
    dtype = compute_dtype(args)
    if dtype is None:
        return
    weights = _weights_to_round(model, dtype, spared)
    head: Any = getattr(model.get_output_embeddings(), "weight", None)
    exact = (
        _predictions(model, in_float32()) if args.is_bf16_chosen and _loses_digits(weights, dtype) else None
    )
    originals = [] if exact is None else [(weight, weight.data) for weight in weights]
    for weight in weights:
        rounded = weight.data.to(dtype)
        if weight is head and not weight.is_meta and (error := weight.data - rounded).any():
            # Centring needs the digits that a large shared part would push out.
            vars(weight)["rounding_error"] = error.to(dtype)
        weight.data = rounded
    if exact is None:
        return
    after = _predictions(model, precision())
    if after is None or divergence_between(exact, after) > HARMLESS:
        for weight, original in originals:
            weight.data = original
            vars(weight).pop("rounding_error", None)


def _predictions(model: PreTrainedModel, precision: AbstractContextManager[object]) -> Tensor | None:
    """On a few ids. None if the model cannot run before it is placed on its device."""
    width = model.get_input_embeddings().num_embeddings
    # Most tokenizers have their commonest words just after the single bytes.
    ids = (torch.arange(256, 256 + _TRIED_TOKENS, device=model.device) % width)[None]
    was_training = model.training
    try:
        # Kernels that need a GPU raise whatever they like.
        with suppress(Exception):
            return predict(model.eval(), ids, precision)
        return None
    finally:
        model.train(was_training)


def _weights_to_round(model: PreTrainedModel, dtype: torch.dtype, spared: Collection[Tensor]) -> list[Tensor]:
    """Unlike `model.to`, this leaves out buffers, such as rotary frequencies, which need their precision."""
    is_offloaded = hasattr(model, "hf_device_map") and any(weight.is_meta for weight in model.parameters())
    if is_offloaded or is_sharded(model):
        return []
    delicate = float32_modules(model, dtype)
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


# Holds a frozen weight once, however many models have it.


def frozen_weights(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Those that never change, under the names that they have without an adapter."""
    for name, weight in model.named_parameters():
        if not (weight.requires_grad or getattr(weight, "is_averaged", False)):
            yield name.removeprefix("base_model.model.").replace(".base_layer", ""), weight


def share_frozen_weights(model: PreTrainedModel, donors: Iterable[Any]) -> None:
    """Gives up each of the model's weights that a donor has too, bit for bit."""
    for donor in () if is_sharded(model) else (donor for donor in donors if not is_sharded(donor)):
        theirs = dict(frozen_weights(donor))
        for name, weight in frozen_weights(model):
            other = theirs.get(name)
            if (
                other is None
                or weight.is_meta
                or (other.dtype, other.device) != (weight.dtype, weight.device)
            ):
                continue
            if torch.equal(other.data, weight.data):
                weight.data = other.data
