"""Finds out whether a model reads images, and freezes the part that does."""

import copy
import os
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from gold.models.loading import base_of, hub_options, is_name
from gold.tokens.adapters import find_file, without_adapter
from gold.tokens.vision import is_processor, load_processor
from gold.types import ModelSource

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def can_read_images(model: ModelSource, options: dict[str, Any]) -> bool:
    """Whether a model, or the one of that name, is of a kind that has a vision tower."""
    if is_name(model):
        base, base_options = without_adapter(os.fspath(model), hub_options(options))
        kind = PreTrainedConfig.get_config_dict(base, **base_options)[0].get("model_type")
    else:
        kind = model.config.model_type
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def refuse_unread_images(model: ModelSource, options: dict[str, Any], columns: Collection[str]) -> None:
    """For rows with no images and a model that reads them. The `columns` seem to hold some."""
    if columns and can_read_images(model, options):
        raise ValueError(
            f"the column {min(columns)!r} seems to hold images, which the model would never be shown. "
            "Name it `image`, or remove it to use the text alone"
        )


def find_processor(
    model: ModelSource,
    given: Any,
    tokenizer: PreTrainedTokenizerBase,
    options: dict[str, Any],
    keywords: Any,
) -> Any:
    """For a model or its name, unless it reads only text. `given` may be a processor or its name."""
    hub, name = hub_options(options), os.fspath(model) if is_name(model) else model.config.name_or_path
    if not can_read_images(model, options):
        if keywords:
            raise ValueError(f"{name!r} reads no images, so it takes no arguments for a processor")
        return None
    if is_processor(given):
        if keywords:
            raise ValueError("processor_kwargs is set, but the processor is not loaded from a name")
        processor = copy.copy(given)
        processor.tokenizer = tokenizer
        return processor
    source = os.fspath(given) if is_name(given) else name
    if not any(find_file(source, file, hub) for file in PROCESSOR_FILES):
        source, hub = without_adapter(source, hub)
    processor = load_processor(source, tokenizer, **hub, **keywords or {})
    if processor is None:
        raise ValueError(f"{source!r} has no processor for images")
    _refuse_unknown(processor, keywords or {})
    return processor


def _refuse_unknown(processor: ProcessorMixin, keywords: Mapping[str, Any]) -> None:
    """transformers passes over them in silence."""
    images = processor.image_processor
    known = {*vars(processor), *vars(images), *images.valid_kwargs.__annotations__, "use_fast", "backend"}
    unknown = sorted(keywords.keys() - known)
    if unknown:
        name = unknown[0]
        hint = "".join(f". Did you mean {close}?" for close in get_close_matches(name, known, 1))
        raise ValueError(f"{type(processor).__name__} has no argument {name!r} for images{hint}")


def image_token_ids(model: PreTrainedModel) -> list[int]:
    """A sample that held one would be taken to have an image there."""
    ids = (
        getattr(model.config, name, None)
        for name in ("image_token_id", "video_token_id", "vision_start_token_id")
    )
    return [id for id in ids if isinstance(id, int)]


def freeze_vision_tower(model: PreTrainedModel) -> None:
    """With any adapter in it."""
    base = base_of(model)
    tower = base.get_encoder(modality="image")
    if tower is base:
        raise ValueError("gold cannot find the student's vision tower: set freeze_vision_tower=False")
    tower.requires_grad_(False)
