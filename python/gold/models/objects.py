"""Checks a model that is passed as an object, which may have been changed since it was loaded.

Each of these changes would train well, and then be saved or read as another model.
"""

import copy
import warnings
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from gold.models.loading import base_of, embedding_rows
from gold.models.origin import origin_of
from gold.patches import uncompiled

# Embeddings that were only padded, for speed, have a multiple of this many rows.
_ROUND_ROWS = 8


def without_compilation(student: Any, will_compile: bool) -> Any:
    """Returns the model inside `torch.compile`'s wrapper, whose weights would be saved under other names."""
    if not isinstance(student, nn.Module):
        return student
    model = uncompiled(student)
    if any(uncompiled(part) is not part for part in model.modules()):
        raise ValueError(
            "parts of the student are compiled, so its weights would be saved under names that no loader "
            "knows. Pass the plain model, and set torch_compile=True"
        )
    if model is not student and not will_compile:
        warnings.warn("the student is trained without its compilation. Set torch_compile=True", stacklevel=4)
    return model


def check_has_not_grown(model: PreTrainedModel, own: PreTrainedTokenizerBase, role: str, remedy: str) -> None:
    """Refuses the tokenizer of a model's name, if the object has since been given rows for new tokens."""
    rows = embedding_rows(model)
    if rows <= len(own) or rows % _ROUND_ROWS == 0:
        return
    saved = _saved_config(model)
    if saved is not None and rows > saved.get_text_config().vocab_size:
        raise ValueError(
            f"the {role} has embeddings for {rows - len(own):,} tokens that the tokenizer of "
            f"{model.config.name_or_path!r} lacks. {remedy}"
        )


def check_config_describes(model: PreTrainedModel) -> None:
    """Refuses a model with no adapter whose layers were cut, added or tied by hand."""
    with torch.device("meta"):
        try:
            described = type(model)(copy.deepcopy(model.config))
        except TypeError:
            # The user's own class takes more than a config.
            return
    lengths = {name: len(part) for name, part in described.named_modules() if isinstance(part, nn.ModuleList)}
    for name, layers in model.named_modules():
        if isinstance(layers, nn.ModuleList) and len(layers) != lengths.get(name, len(layers)):
            raise ValueError(
                f"its config describes {lengths[name]} of {name!r}, but it has {len(layers)}. Mend the "
                "config, or make the student with `gold derive`"
            )
    if _is_tied(model) and not _is_tied(described):
        raise ValueError(
            "its head is tied to its embeddings, but its config has tie_word_embeddings=False, so it would "
            "be loaded with a random head. Set that to True, or give the head a copy of its own"
        )


def is_tied_as_saved(model: PreTrainedModel) -> bool:
    """False if the head was tied to the embeddings after loading, or untied and given other values."""
    saved = _saved_config(model)
    head, embeddings = _ends(model)
    if saved is None or head is None or embeddings is None:
        return True
    if not _says_tied(saved):
        return head is not embeddings
    return _says_tied(model.config) or (head.shape == embeddings.shape and bool((head == embeddings).all()))


def refuse_shared_base(teacher: Any, other: Any, other_name: str) -> None:
    """peft puts all adapters into the base object's own layers, where only one of them is active."""
    if uncompiled(teacher) is not uncompiled(other) and base_of(teacher) is base_of(other):
        raise ValueError(
            f"the teacher and {other_name} have one object as their base, so both would run one adapter. "
            "Load the base once for each, or name the adapters' folders"
        )


def is_frozen_by_a_merged_adapter(model: PreTrainedModel) -> bool:
    """Such a model goes on to train only what the adapter's `modules_to_save` named, such as its head."""
    # Only an adapter's base has an origin with a fingerprint.
    if origin_of(model).fingerprint is None:
        return False
    layers = (part for part in model.modules() if isinstance(part, nn.ModuleList))
    weights = [weight for part in layers for weight in part.parameters()]
    return bool(weights) and not any(weight.requires_grad for weight in weights)


def _saved_config(model: PreTrainedModel) -> PreTrainedConfig | None:
    folder = origin_of(model).folder
    if folder is None or not (folder / "config.json").exists():
        return None
    return type(model.config).from_pretrained(folder)


def _says_tied(config: PreTrainedConfig) -> bool:
    return getattr(
        config, "tie_word_embeddings", getattr(config.get_text_config(), "tie_word_embeddings", False)
    )


def _ends(model: PreTrainedModel) -> list[torch.Tensor | None]:
    """The weights of the head and of the embeddings, as they are beneath any adapter."""
    layers = model.get_output_embeddings(), model.get_input_embeddings()
    return [getattr(getattr(layer, "original_module", layer), "weight", None) for layer in layers]


def _is_tied(model: PreTrainedModel) -> bool:
    head, embeddings = _ends(model)
    return head is not None and head is embeddings
