"""Saves a student so that plain transformers prompts, pads and stops it as it was trained."""

import copy
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.utils import (
    ADAPTER_SAFE_WEIGHTS_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
)

from gold.data.rewriting import rewriting_in_jinja
from gold.data.template import Template
from gold.models.loading import adapter_config, base_of
from gold.models.objects import check_config_describes
from gold.models.origin import Origin, files_fingerprint, identify_base, origin_of
from gold.models.profile import Profile, generation_defaults
from gold.models.sharding import is_sharded
from gold.models.vision import PROCESSOR_FILES
from gold.patches import mark_as_edited
from gold.tokens.adapters import BASE, find_file
from gold.tokens.chat import PLAIN_TEMPLATE, RAW_TEMPLATE, needs_parts, plain_template
from gold.tokens.vocabulary import Vocabulary, load_tokenizer

_MOST_COPIED_BYTES = 2**31


class _AsPublished(GenerationConfig):
    """Is saved with settings that only have no effect, such as a temperature without `do_sample`.

    transformers loads those but refuses to save them. Other runtimes do use them, so they must stay.
    """

    def validate(self, strict: bool = False, *args: Any, **kwargs: Any) -> None:
        super().validate(False, *args, **kwargs)


def write_student(model: PreTrainedModel, vocabulary: Vocabulary, folder: Path) -> None:
    """Writes a model or its adapter into `folder`, with the template and the stop tokens of `vocabulary`."""
    adapter = adapter_config(model)
    if adapter is not None:
        adapter.revision = adapter.revision or identify_base(model).revision
    with ready_to_serve(model, vocabulary):
        model.save_pretrained(folder)
        vocabulary.tokenizer.save_pretrained(folder)
        save_processor(model, vocabulary, folder)
        complete_adapter(model, vocabulary.tokenizer, folder)
    make_weights_readable(folder)


def make_weights_readable(folder: Path) -> None:
    """Gives the weights the mode of the other files. safetensors lets only their owner read them."""
    # An adapter may be saved beside its base, which is the user's.
    for weights in list(folder.glob(ADAPTER_SAFE_WEIGHTS_NAME)) or folder.glob("model*.safetensors"):
        shutil.copymode(folder / TOKENIZER_CONFIG_FILE, weights)


def save_without_weights(model: PreTrainedModel, vocabulary: Vocabulary, folder: Path) -> None:
    """Writes the small files of a student, and raises where its weights could not be written either."""
    base = base_of(model)
    with ready_to_serve(model, vocabulary):
        base.generation_config.save_pretrained(folder)
        vocabulary.tokenizer.save_pretrained(folder)
        if vocabulary.processor is not None:
            vocabulary.processor.save_pretrained(folder)
        for config in getattr(model, "peft_config", {}).values():
            config.save_pretrained(folder)
        if not hasattr(model, "peft_config"):
            base.config.save_pretrained(folder)
            if origin_of(base).is_users:
                check_config_describes(base)
            if not is_sharded(model):
                # It raises on weights that share memory without the model's saying so.
                remove_tied_weights_from_state_dict(base.state_dict(), base)


@contextmanager
def ready_to_serve(model: PreTrainedModel, vocabulary: Vocabulary) -> Iterator[None]:
    """Gives the model and its tokenizer the settings to be saved with, and afterwards their own again."""
    tokenizer, base = vocabulary.tokenizer, base_of(model)
    pad_token = tokenizer.pad_token or tokenizer.eos_token
    generation = copy.deepcopy(base.generation_config)
    if not set(vocabulary.stop_ids[:1]) <= _as_set(generation.eos_token_id):
        generation.eos_token_id = list(dict.fromkeys([*vocabulary.stop_ids, *Profile.of(base).stop_ids]))
    generation.use_cache = True
    if type(generation) is GenerationConfig:
        generation.__class__ = _AsPublished
    if generation.pad_token_id is None and pad_token is not None:
        generation.pad_token_id = tokenizer.convert_tokens_to_ids(pad_token)
    mark_as_edited(generation)
    changes = [
        (tokenizer, "chat_template", _template_to_serve(vocabulary)),
        (tokenizer, "pad_token", pad_token),
        (base, "generation_config", generation),
        *(
            (config, "use_cache", True)
            for config in (base.config, base.config.get_text_config())
            if hasattr(config, "use_cache")
        ),
    ]
    if vocabulary.has_rewritten_turns and getattr(vocabulary.processor, "chat_template", None):
        # A processor saves its own template over its tokenizer's.
        changes.append((vocabulary.processor, "chat_template", _template_to_serve(vocabulary)))
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for change in before:
            setattr(*change)


def _template_to_serve(vocabulary: Vocabulary) -> str | dict[str, str]:
    """Returns the template that writes conversations as the student has read them."""
    tokenizer = vocabulary.tokenizer
    plain = PLAIN_TEMPLATE if vocabulary.conversational else RAW_TEMPLATE
    template = tokenizer.chat_template or plain_template(tokenizer, plain)
    if not vocabulary.has_rewritten_turns or not (tokenizer.chat_template or vocabulary.conversational):
        return template
    rewriting = rewriting_in_jinja(Template(tokenizer, vocabulary.turn).places, needs_parts(tokenizer))
    if isinstance(template, dict):
        return {name: rewriting + each for name, each in template.items()}
    return rewriting + template


def save_processor(model: PreTrainedModel, vocabulary: Vocabulary, folder: str | os.PathLike[str]) -> None:
    """A model with a vision tower is not served without one, even if it was trained on text alone."""
    if vocabulary.processor is not None:
        vocabulary.processor.save_pretrained(folder)
    elif hasattr(model.config, "vision_config"):
        origin = origin_of(model)
        if origin.name:
            copy_processor(origin.name, origin.options, Path(folder))
        # An adapter was trained with its own, which may have other settings than its base's.
        if origin.adapter_folder:
            copy_processor(str(origin.adapter_folder), {}, Path(folder))


def copy_processor(name: str, options: dict[str, Any], folder: Path) -> None:
    """Copies those files of a processor that the model `name` has."""
    for file in PROCESSOR_FILES:
        path = find_file(name, file, options)
        if path is not None and path.resolve() != (folder / file).resolve():
            shutil.copyfile(path, folder / file)


def complete_adapter(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """`pipeline` takes an adapter's tokenizer from its base, unless the adapter's folder has that too."""
    config = adapter_config(model)
    if config is None:
        return
    model.generation_config.save_pretrained(folder)
    path = folder / ADAPTER_SAFE_WEIGHTS_NAME
    if getattr(config, "use_dora", False) and path.exists():
        # peft reads both names, but under its own transformers leaves the magnitudes untrained.
        weights = load_file(path)
        renamed = {
            re.sub(r"(?<=lora_magnitude_vector)$", ".weight", key): weights[key].clone() for key in weights
        }
        save_file(renamed, path, {"format": "pt"})
    name = config.base_model_name_or_path
    if not name:
        return
    try:
        base = _find_base(name, origin_of(model))
        if base != _plain_folder(name, origin_of(model)) or not _serves_alike(base, model, tokenizer):
            _link_base(base, folder)
    except (OSError, ValueError) as error:
        shutil.rmtree(folder / BASE, ignore_errors=True)
        warnings.warn(
            f"the adapter is saved, but its base cannot be linked beside it ({error}). So pipeline() would "
            "take the tokenizer and the weights of the base's main branch. Pass the folder as its tokenizer "
            "too, or merge the adapter with `gold export`",
            stacklevel=2,
        )


def _serves_alike(base: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the folder `base` has a pad token, and the template and the stop tokens of the student."""
    try:
        theirs = load_tokenizer(base, trust_remote_code=False)
    except (OSError, ValueError):
        return False
    their_stops = _as_set(generation_defaults(str(base), {}).eos_token_id)
    has_stops = their_stops >= _as_set(model.generation_config.eos_token_id)
    return theirs.chat_template == tokenizer.chat_template and has_stops and bool(theirs.pad_token)


def _plain_folder(name: str, origin: Origin) -> Path | None:
    """The base that plain transformers would load. It reads only the name, and not the adapter's revision."""
    return Origin.of_name(name, {"cache_dir": origin.options.get("cache_dir")}).folder


def _find_base(name: str, origin: Origin) -> Path:
    """The folder that has the base that an adapter was trained on. A run may have moved it to `name`."""
    for folder in (Origin.of_name(name, origin.options).folder, origin.folder):
        if folder is not None and origin.fingerprint in (None, files_fingerprint(folder)):
            return folder
    raise ValueError(f"{name!r} does not have the weights that the adapter was trained on")


def _as_set(ids: int | list[int] | None) -> set[int | None]:
    return set(ids) if isinstance(ids, list) else {ids}


def _link_base(source: Path, folder: Path) -> None:
    """In a folder of its own, so that a program which knows no adapters cannot take it for the student."""
    config, index = json.loads((source / "config.json").read_bytes()), source / SAFE_WEIGHTS_INDEX_NAME
    if "auto_map" in config:
        raise ValueError("it has code of its own")
    weights = json.loads(index.read_bytes()) if index.exists() else None
    files = (
        [source / name for name in set(weights["weight_map"].values())]
        if weights
        else [source / SAFE_WEIGHTS_NAME]
    )
    is_small = sum(path.stat().st_size for path in files) <= _MOST_COPIED_BYTES
    shutil.rmtree(folder / BASE, ignore_errors=True)
    (folder / BASE).mkdir()
    for path in files:
        try:
            os.link(path.resolve(), folder / BASE / path.name)
        except OSError:
            if not is_small:
                raise
            shutil.copyfile(path, folder / BASE / path.name)
    (folder / BASE / "config.json").write_text(json.dumps(config))
    entry = SAFE_WEIGHTS_NAME
    if weights:
        (folder / BASE / index.name).write_text(json.dumps(weights))
        weights["weight_map"] = {key: f"{BASE}/{name}" for key, name in weights["weight_map"].items()}
        entry = f"from_above.{index.name}"
        (folder / BASE / entry).write_text(json.dumps(weights))
    config |= {"transformers_weights": f"{BASE}/{entry}", "use_cache": True}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
