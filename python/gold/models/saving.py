"""Saves a student so that plain transformers prompts, pads and stops it as it was trained."""

import copy
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate.utils import extract_model_from_parallel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from transformers.utils import (
    ADAPTER_SAFE_WEIGHTS_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    cached_file,
)

from gold.models.profile import generation_defaults
from gold.tokens.aligner import Aligner
from gold.tokens.chat import PLAIN_TEMPLATE, RAW_TEMPLATE, plain_template
from gold.tokens.vocabulary import BASE, Vocabulary

_MOST_COPIED_BYTES = 2**31
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def save_student(model: Any, aligner: Aligner, folder: str | os.PathLike[str]) -> None:
    """Saves a model or its adapter, with the template and the stop tokens that `aligner`'s batches had.

    >>> from transformers import AutoModelForCausalLM, pipeline
    >>> aligner = Aligner("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> save_student(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), aligner, "student")
    >>> chat = pipeline("text-generation", "student")
    >>> chat([{"role": "user", "content": "Hi"}], max_new_tokens=1)[0]["generated_text"][1]["role"]
    'assistant'
    """
    model, path = extract_model_from_parallel(model, keep_torch_compile=False), Path(folder).expanduser()
    with ready_to_serve(model, aligner.student):
        model.save_pretrained(path)
        aligner.student.tokenizer.save_pretrained(path)
        save_processor(model, aligner.student, path)
        complete_adapter(model, aligner.student.tokenizer, path)


@contextmanager
def ready_to_serve(model: Any, vocabulary: Vocabulary) -> Iterator[None]:
    """Gives the model and its tokenizer the settings to be saved with, and afterwards their own again."""
    tokenizer, base = vocabulary.tokenizer, model.get_base_model() if hasattr(model, "peft_config") else model
    template = plain_template(tokenizer, PLAIN_TEMPLATE if vocabulary.conversational else RAW_TEMPLATE)
    pad_token = tokenizer.pad_token or tokenizer.eos_token
    generation = copy.deepcopy(base.generation_config)
    if not set(vocabulary.stop_ids[:1]) <= _as_set(generation.eos_token_id):
        generation.eos_token_id = list(vocabulary.stop_ids)
    generation.use_cache = True
    if generation.pad_token_id is None and pad_token is not None:
        generation.pad_token_id = tokenizer.convert_tokens_to_ids(pad_token)
    # Its mark would have transformers make it anew from the model's configuration.
    generation._from_model_config = False
    changes = [
        (tokenizer, "chat_template", tokenizer.chat_template or template),
        (tokenizer, "pad_token", pad_token),
        (base, "generation_config", generation),
        *(
            (config, "use_cache", True)
            for config in (base.config, base.config.get_text_config())
            if hasattr(config, "use_cache")
        ),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for change in before:
            setattr(*change)


def save_processor(model: Any, vocabulary: Vocabulary, folder: str | os.PathLike[str]) -> None:
    """A model with a vision tower is not served without one, even if it was trained on text alone."""
    if vocabulary.processor is not None:
        vocabulary.processor.save_pretrained(folder)
    elif hasattr(model.config, "vision_config") and (name := model.config.name_or_path):
        for file in _PROCESSOR_FILES:
            # Each model has only some of them.
            with suppress(OSError, ValueError):
                shutil.copyfile(cached_file(name, file), Path(folder, file))


def complete_adapter(model: Any, tokenizer: Any, folder: Path) -> None:
    """`pipeline` takes an adapter's tokenizer from its base, unless the adapter's folder has that too."""
    if (config := getattr(model, "active_peft_config", None)) is None:
        return
    model.generation_config.save_pretrained(folder)
    if getattr(config, "use_dora", False) and (path := folder / ADAPTER_SAFE_WEIGHTS_NAME).exists():
        # peft reads both names, but under its own transformers leaves the magnitudes untrained.
        weights = load_file(path)
        renamed = {
            re.sub(r"(?<=lora_magnitude_vector)$", ".weight", key): weights[key].clone() for key in weights
        }
        save_file(renamed, path, {"format": "pt"})
    if not (name := config.base_model_name_or_path):
        return
    options = {"revision": config.revision, "local_files_only": True}
    try:
        theirs = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
        stops = generation_defaults(name, options).eos_token_id, model.generation_config.eos_token_id
        is_alike = theirs.chat_template == tokenizer.chat_template and _as_set(stops[0]) >= _as_set(stops[1])
        if not (is_alike and theirs.pad_token):
            _link_base(Path(cached_file(name, "config.json", **options)).parent, folder)
    except (OSError, ValueError) as error:
        shutil.rmtree(folder / BASE, ignore_errors=True)
        warnings.warn(
            f"pipeline() would give this adapter its base's tokenizer, as the base cannot be linked "
            f"({error}). Pass the folder as its tokenizer too, or merge the adapter with `gold export`",
            stacklevel=2,
        )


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
        (folder / BASE / (entry := f"from_above.{index.name}")).write_text(json.dumps(weights))
    config |= {"transformers_weights": f"{BASE}/{entry}", "use_cache": True}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
