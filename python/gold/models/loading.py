"""Loads one model: an object, a hub name, or a folder with a model or an adapter."""

import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from gold.models.precision.quantisation import keep_unpacked
from gold.tokens.vocabulary import BASE, adapter_base

_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "trust_remote_code")


def is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def base_of(model: Any) -> Any:
    """Without the wrappers of torch.compile and peft."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def embedding_rows(model: Any) -> int:
    return model.get_input_embeddings().num_embeddings


def import_peft(user: str) -> Any:
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"{user} needs the peft package: install gold's [peft] extra") from error
    return peft


def load_model(
    model: Any, role: str, options: dict[str, Any], weights: bool = True, sees: bool = False
) -> Any:
    """A causal language model from an object, a hub name, or a folder with a model or an adapter.

    With `sees`, a model that has a vision tower is loaded with it.
    """
    if is_name(model):
        model = os.path.expanduser(model)
        options = {"dtype" if name == "torch_dtype" else name: value for name, value in options.items()}
        if not weights:
            model = _empty_model(model, options, role == "student", sees)
        elif (base_name := adapter_base(model)) is not None:
            peft = import_peft(f"the adapter in {model!r}")
            held = Path(model, BASE)
            base = _pretrained(str(held) if held.is_dir() else base_name, options, sees)
            base.name_or_path = base.config.name_or_path = base_name
            _fit_embeddings(base, peft.load_peft_weights(os.fspath(model), device="cpu"))
            model = peft.PeftModel.from_pretrained(base, model, is_trainable=role == "student")
        else:
            model = _pretrained(model, options, sees)
    if getattr(model.config, "is_encoder_decoder", False) or not hasattr(model, "generate"):
        raise ValueError(f"the {role} must be a causal language model, got {type(model).__name__}")
    if getattr(model.config, "output_router_logits", False):
        warnings.warn(
            f"gold adds no router loss, so it turns off the {role}'s output_router_logits", stacklevel=2
        )
        model.config.output_router_logits = False
    keep_unpacked(model)
    return model


def _auto_class(config: Mapping[str, Any], sees: bool) -> Any:
    """Some multimodal models, such as Mistral 3, are not listed as causal ones, though they are."""
    kind = config.get("model_type")
    is_causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in config.get(
        "auto_map", {}
    )
    is_multimodal = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if is_multimodal and (sees or not is_causal) else AutoModelForCausalLM


def _pretrained(name: Any, options: dict[str, Any], sees: bool) -> Any:
    config = PreTrainedConfig.get_config_dict(name, **hub_options(options))[0]
    return _auto_class(config, sees).from_pretrained(name, **options)


def _fit_embeddings(base: Any, adapter: Mapping[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens brings embeddings of its own size."""
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    names = [re.escape(name.rpartition(".")[2]) for name, module in base.named_modules() if module in ends]
    pattern = rf"\.({'|'.join(names)})(\.base_layer|\.token_adapter\.base_layer)?\.weight$"
    rows = max((len(weight) for name, weight in adapter.items() if re.search(pattern, name)), default=None)
    if rows not in (None, embedding_rows(base)):
        base.resize_token_embeddings(rows, mean_resizing=False)


def _empty_model(name: str, options: dict[str, Any], is_trainable: bool, sees: bool) -> Any:
    base, hub = adapter_base(name) or name, hub_options(options)
    if Path(base).is_dir() and not any(
        path.suffix in (".safetensors", ".bin") for path in Path(base).rglob("*")
    ):
        raise FileNotFoundError(f"the folder {base!r} has no weights")
    config = AutoConfig.from_pretrained(base, **hub)
    dtype = config.dtype if options["dtype"] == "auto" else options["dtype"]
    with torch.device("meta"):
        model = _auto_class(config.to_dict(), sees).from_config(
            config, dtype=dtype, trust_remote_code=options["trust_remote_code"]
        )
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(base, **hub)
    if base == name:
        return model
    peft = import_peft(f"the adapter in {name!r}")
    _fit_embeddings(model, peft.load_peft_weights(os.fspath(name), device="cpu"))
    adapter = peft.PeftConfig.from_pretrained(name)
    adapter.inference_mode = not is_trainable
    return peft.get_peft_model(model, adapter)
