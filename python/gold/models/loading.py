"""Loads one model: an object, a hub name, or a folder with a model or an adapter."""

import copy
import inspect
import logging
import os
import re
import sys
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from gold.models.origin import (
    Origin,
    base_fingerprint,
    changed_settings,
    computing_settings,
    files_fingerprint,
    keeps_wrapped_weights,
    origin_of,
    set_origin,
    weights_fingerprint,
)
from gold.models.precision.dtypes import check_experts
from gold.models.sharding import is_sharded
from gold.patches import forward_hooks, keep_unpacked, uncompiled, write_count
from gold.tokens.adapters import Adapter, find_adapter, find_file
from gold.types import ModelSource

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from typing_extensions import TypeIs

_LAYER_SETTINGS = ("num_hidden_layers", "layer_types")
_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "trust_remote_code")
_PEFT_PREFIX = "base_model.model."
# A multimodal model's weights have one of these in their names, and those of its text class have none.
_PART_OF_MULTIMODAL = re.compile(r"\.(language_model|text_model|visual|vision_\w+|multi_modal_projector)\.")


def is_name(model: object) -> "TypeIs[str | os.PathLike[str]]":
    return isinstance(model, str | os.PathLike)


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def is_adapter_layer(module: nn.Module) -> bool:
    """Whether `module` is one of peft's wrappers around a layer."""
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def base_of(model: PreTrainedModel) -> Any:
    """Without the wrappers of torch.compile and peft."""
    model = uncompiled(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def adapter_config(model: PreTrainedModel) -> Any:
    """That of the active adapter, from peft or from transformers' own `add_adapter`. None if it has none."""
    if hasattr(model, "active_peft_config"):
        return model.active_peft_config
    # transformers raises for layers that it has not put there itself.
    with suppress(ValueError):
        return model.peft_config[model.active_adapters()[0]] if hasattr(model, "peft_config") else None
    return None


def embedding_rows(model: PreTrainedModel) -> int:
    return model.get_input_embeddings().num_embeddings


def import_peft(user: str) -> Any:
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"{user} needs the peft package: install gold's [peft] extra") from error
    return peft


def load_model(
    model: ModelSource,
    role: str,
    options: dict[str, Any],
    weights: bool = True,
    use_vision: bool = False,
    saves_whole: bool = False,
) -> Any:
    """A causal language model from an object, a hub name, or a folder with a model or an adapter.

    Some multimodal models, such as Qwen3.5, have a class for text alone, which is the one that is loaded.
    With `use_vision` they get their vision tower. With `saves_whole` they get it too, frozen, so that what
    is saved is the kind of model that went in. Without `weights`, a named model is built empty.
    """
    if is_name(model):
        name = os.path.expanduser(model)
        options = {"dtype" if key == "torch_dtype" else key: value for key, value in options.items()}
        dtype = options.get("dtype")
        if (
            isinstance(dtype, str)
            and dtype != "auto"
            and not isinstance(getattr(torch, dtype, None), torch.dtype)
        ):
            raise ValueError(f"the {role}'s dtype must be auto, float32, bfloat16 or float16, got {dtype!r}")
        adapter = find_adapter(name, options)
        if adapter is not None:
            model = _with_adapter(name, options, adapter, role == "student", weights, use_vision)
        else:
            model = _plain_model(name, options, weights, use_vision or saves_whole)
            if saves_whole and not use_vision:
                _freeze_all_but_text(model)
    elif hasattr(model, "config"):
        set_origin(base_of(model), origin_of(model)._replace(is_users=True))
    if not hasattr(model, "generate") or getattr(model.config, "is_encoder_decoder", False):
        raise ValueError(f"the {role} must be a causal language model, got {type(model).__name__}")
    if getattr(model.config, "output_router_logits", False):
        logger.warning(f"gold adds no router loss, so it turns off the {role}'s output_router_logits")
        model.config.output_router_logits = False
    keep_unpacked(model)
    return model


def sharing_copy(model: PreTrainedModel, shared: Collection[Tensor]) -> Any:
    """A copy of `model` that gold can freeze, round and move, while the user's stays as it is.

    Its weights are views of the same memory. Those in `shared` stay the very same parameters.
    A model that is sharded, offloaded or otherwise cannot be copied is returned itself.
    """
    if not isinstance(model, nn.Module) or is_sharded(model) or any(w.is_meta for w in model.parameters()):
        return model
    copies: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for weight in model.parameters():
        copies[id(weight)] = weight
        if type(weight) is nn.Parameter and weight not in shared:
            copies[id(weight)] = nn.Parameter(weight.data, weight.requires_grad)
            vars(copies[id(weight)]).update(vars(weight))
    for module in model.modules():
        # A hook may be a method of any object, which must not be copied with it.
        for hook in forward_hooks(module):
            copies[id(hook)] = hook
    with suppress(TypeError, RuntimeError, copy.Error):
        return _without_compiled_forwards(copy.deepcopy(model, copies))
    return model


def _without_compiled_forwards(model: nn.Module) -> nn.Module:
    """In a copy, the result of `torch.compile(module.forward)` would still run the original module."""
    for module in model.modules():
        forward = vars(module).get("forward")
        wrapped = getattr(forward, "__wrapped__", None) if inspect.isfunction(forward) else None
        if getattr(wrapped, "__func__", None) is type(module).forward:
            del module.forward
    return model


def _has_text_class(kind: str | None) -> bool:
    """Whether that kind of multimodal model has another class for text alone."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(kind))
    return causal is not None and causal != MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(str(kind), causal)


def _auto_class(config: Mapping[str, Any], is_whole: bool) -> Any:
    """Some multimodal models, such as Mistral 3, are not listed as causal ones, though they are."""
    kind = config.get("model_type")
    is_causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in config.get(
        "auto_map", {}
    )
    if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and (is_whole or not is_causal):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _plain_model(name: str, options: dict[str, Any], weights: bool, is_whole: bool) -> Any:
    quantisation = options.get("quantization_config")
    if quantisation:
        check_experts(quantisation, lambda: _empty_model(name, options, is_whole))
    model = (_pretrained if weights else _empty_model)(name, options, is_whole)
    set_origin(model, Origin.of_name(name, hub_options(options)))
    return model


def _pretrained(name: str, options: dict[str, Any], is_whole: bool) -> Any:
    config = PreTrainedConfig.get_config_dict(name, **hub_options(options))[0]
    try:
        model, report = _auto_class(config, is_whole).from_pretrained(
            name, **options, output_loading_info=True
        )
    except SafetensorError as error:
        raise ValueError(f"the weights of {name!r} cannot be read: {error}") from error
    missing = report["missing_keys"]
    if missing:
        raise ValueError(
            f"{name!r} lacks {len(missing)} of the weights of a {type(model).__name__}, such as "
            f"{min(missing)}, so they would be random. If you mean that, load it yourself and pass the object"
        )
    # Options may leave layers out on purpose, and transformers has none for predicting several tokens.
    is_cut = "config" in options or any(key in config for key in options.keys() - {"dtype"})
    if is_cut or config.get("text_config", config).get("num_nextn_predict_layers"):
        return model
    unused = _within_layers(model, report["unexpected_keys"])
    if unused:
        raise ValueError(
            f"{name!r} has {len(unused)} weights that its config.json has no place for, such as "
            f"{min(unused)}. If you mean to leave them out, load it yourself and pass the object"
        )
    return model


def _within_layers(model: PreTrainedModel, names: Collection[str]) -> list[str]:
    """Those of `names` that are weights of the model's layers, unlike a value head or an old buffer."""
    modules = dict(model.named_modules())
    stacks = tuple(f"{name}." for name, module in modules.items() if isinstance(module, nn.ModuleList))
    found = []
    for name in names:
        owner, _, kind = name.rpartition(".")
        is_bias = kind == "bias" and isinstance(modules.get(owner), nn.Linear)
        if name.startswith(stacks) and (kind == "weight" or is_bias):
            found.append(name)
    return found


def _empty_model(name: str, options: dict[str, Any], is_whole: bool) -> Any:
    hub = hub_options(options)
    if Path(name).is_dir() and not any(
        path.suffix in (".safetensors", ".bin") for path in Path(name).rglob("*")
    ):
        raise FileNotFoundError(f"the folder {name!r} has no weights")
    config = AutoConfig.from_pretrained(name, **hub)
    dtype = options.get("dtype", "auto")
    with torch.device("meta"):
        model = _auto_class(config.to_dict(), is_whole).from_config(
            config,
            dtype=config.dtype if dtype == "auto" else dtype,
            trust_remote_code=options.get("trust_remote_code", False),
        )
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(name, **hub)
    return model


def _freeze_all_but_text(model: PreTrainedModel) -> None:
    """Leaves trainable the weights that the model's text class would have."""
    if _has_text_class(model.config.model_type):
        model.requires_grad_(False)
        model.get_decoder().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)


def _with_adapter(
    name: str, options: dict[str, Any], adapter: Adapter, is_trainable: bool, weights: bool, use_vision: bool
) -> Any:
    peft = import_peft(f"the adapter in {name!r}")
    if not any(find_file(name, f"adapter_model.{kind}", options) for kind in ("safetensors", "bin")):
        raise FileNotFoundError(f"the adapter in {name!r} has no weights")
    folder = str(adapter.folder)
    config, saved = peft.PeftConfig.from_pretrained(folder), peft.load_peft_weights(folder, device="cpu")
    is_of_whole = any(map(_PART_OF_MULTIMODAL.search, saved))
    if getattr(config, "layer_replication", None) and adapter.base_config:
        # Its run recorded the layers with their copies, which peft will make again.
        own = {key: value for key, value in adapter.base_config.items() if key not in _LAYER_SETTINGS}
        adapter = adapter._replace(base_config=own)
    base = _load_base(name, adapter, weights, use_vision or is_of_whole)
    fingerprint = weights_fingerprint(saved[key] for key in sorted(saved))
    set_origin(base, origin_of(base)._replace(adapter_folder=adapter.folder, adapter_fingerprint=fingerprint))
    _fit_embeddings(base, saved)
    if _has_text_class(base.config.model_type) and not (is_of_whole or config.is_prompt_learning):
        saved = _move_into_whole(base, config, saved)
    if not weights:
        config.inference_mode = not is_trainable
        return peft.get_peft_model(base, config)
    if config.is_prompt_learning:
        return _with_prompt(name, base, config, saved, is_trainable)
    with warnings.catch_warnings():
        # peft only warns of weights that it finds no place for. The check below raises.
        warnings.filterwarnings("ignore", ".*(missing|unexpected) adapter keys")
        model = peft.PeftModel.from_pretrained(base, folder, config=config, is_trainable=True)
    missing, unexpected = load_adapter_weights(model, {"default": saved})
    for names, problem in ((unexpected, "has {} weights that fit no layer"), (missing, "lacks {} weights")):
        if names:
            raise ValueError(f"the adapter in {name!r} {problem.format(len(names))}, such as {min(names)}")
    can_compare = adapter.loaded_fingerprint is not None and _is_as_saved(model)
    if can_compare and base_fingerprint(model)["base_model"] != adapter.loaded_fingerprint:
        raise _other_base(name, adapter)
    return model if is_trainable else model.eval().requires_grad_(False)


def _with_prompt(name: str, base: Any, config: Any, saved: Mapping[str, Tensor], is_trainable: bool) -> Any:
    """`base` with an adapter of virtual tokens. peft's own loader gives none that can be trained further."""
    config.inference_mode = not is_trainable
    model = import_peft(name).get_peft_model(base, config)
    missing, _ = load_adapter_weights(model, {"default": saved})
    if is_trainable and missing:
        raise ValueError(
            f"the adapter in {name!r} has only the prompt that its encoder computed, and so cannot be "
            "trained further. Resume its run from a checkpoint"
        )
    return model if is_trainable else model.eval().requires_grad_(False)


def _load_base(name: str, adapter: Adapter, weights: bool, is_whole: bool) -> Any:
    """The base of the adapter `name`. It is an error if it is not the one that the adapter was trained on."""
    try:
        options = _config_of_training(adapter) | adapter.base_options
        base = _plain_model(adapter.base_source, options, weights, is_whole)
    except OSError as error:
        raise OSError(f"cannot load {adapter.base_source!r}, the base of {name!r}: {error}") from error
    found = adapter.base_fingerprint and files_fingerprint(origin_of(base).folder)
    if found and found != adapter.base_fingerprint:
        raise _other_base(name, adapter)
    base.name_or_path = base.config.name_or_path = adapter.base_name
    if _was_untied(adapter) and getattr(base.config.get_text_config(), "tie_word_embeddings", False):
        untie_head(base)
    return base


def untie_head(model: PreTrainedModel) -> None:
    """Gives the head a weight of its own, beneath any adapter, and has the config say so."""
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", getattr(head, "original_module", head))
    head.weight = nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _was_untied(adapter: Adapter) -> bool:
    """Whether the adapter's run had a head apart from the embeddings."""
    return adapter.base_config.get("tie_word_embeddings") is False


def _config_of_training(adapter: Adapter) -> dict[str, Any]:
    """The options of `from_pretrained` that give a base the config that its `adapter` was trained with.

    An adapter's files have no config, and its run may have set another than the base's own.
    """
    if not adapter.base_config:
        return {}
    config = AutoConfig.from_pretrained(adapter.base_source, **hub_options(adapter.base_options))
    changes = changed_settings(adapter.base_config, computing_settings(config))
    if _was_untied(adapter):
        # The base's files may lack the head, so it is loaded tied first.
        changes.pop("tie_word_embeddings", None)
    options = {name: trained_with for name, (trained_with, _) in changes.items()}
    return {"text_config": options} if options and config.get_text_config() is not config else options


def _other_base(name: str, adapter: Adapter) -> ValueError:
    return ValueError(
        f"the adapter in {name!r} was trained on other weights than {adapter.base_source!r} has now. "
        "Put those back, or name their folder as base_model_name_or_path in its adapter_config.json"
    )


def _is_as_saved(model: PreTrainedModel) -> bool:
    """Whether the base under a loaded adapter has the very weights of its files, and only a text model's."""
    is_untouched = keeps_wrapped_weights(model)
    is_whole = not (is_sharded(model) or any(weight.is_meta for weight in model.parameters()))
    is_rounded = getattr(model, "is_quantized", False) or model.dtype == torch.float16
    return is_untouched and is_whole and not (is_rounded or hasattr(model.config, "vision_config"))


def load_adapter_weights(
    model: PreTrainedModel, saved: Mapping[str, Mapping[str, Tensor]]
) -> tuple[list[str], list[str]]:
    """Loads each adapter's weights. Returns the trainable ones that got no value, and those left over."""
    from peft import set_peft_model_state_dict

    # peft cannot tell a missing weight from a frozen one, but torch counts the writes to each.
    writes = {name: write_count(weight) for name, weight in model.named_parameters() if weight.requires_grad}
    # peft saves resized or tied embeddings a second time, under these names.
    copies = ".modules_to_save.", ".original_module.", ".token_adapter."
    unexpected = []
    for adapter, weights in saved.items():
        result = set_peft_model_state_dict(model, dict(weights), adapter)
        if not model.peft_config[adapter].is_prompt_learning:
            unexpected += [name for name in result.unexpected_keys if not any(map(name.__contains__, copies))]
    missing = [name for name, weight in model.named_parameters() if writes.get(name) == write_count(weight)]
    return missing, unexpected


def _move_into_whole(whole: PreTrainedModel, config: Any, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of an adapter for a model's text class, under their names in the `whole` model.

    The adapter's `config` is changed to match.
    """
    names = {module: name for name, module in whole.named_modules()}
    places = {"model": names[whole.get_decoder()], "lm_head": names[whole.get_output_embeddings()]}

    def moved(name: str) -> str:
        first, dot, rest = name.partition(".")
        return places.get(first, first) + dot + rest

    if config.target_modules and not isinstance(config.target_modules, str):
        config.target_modules = set(map(moved, config.target_modules))
    return {_PEFT_PREFIX + moved(name.removeprefix(_PEFT_PREFIX)): value for name, value in saved.items()}


def _fit_embeddings(base: PreTrainedModel, adapter: Mapping[str, Tensor]) -> None:
    """An adapter that was trained with added tokens brings embeddings of its own size."""
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    names = [re.escape(name.rpartition(".")[2]) for name, module in base.named_modules() if module in ends]
    pattern = rf"\.({'|'.join(names)})(\.base_layer|\.token_adapter\.base_layer)?\.weight$"
    rows = max((len(weight) for name, weight in adapter.items() if re.search(pattern, name)), default=None)
    if rows not in (None, embedding_rows(base)):
        base.resize_token_embeddings(rows, mean_resizing=False)
