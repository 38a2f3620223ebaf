"""The record of a run: a JSON file in the output folder and in each checkpoint."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from enum import Enum
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

import gold
from gold.config import GOLDConfig
from gold.credentials import without_credentials
from gold.pair import Pair
from gold.sharding.weights import gathered
from gold.vocabulary import Vocabulary

FILE_NAME = "gold_run.json"
FORMAT_VERSION = 1
Record = dict[str, Any]

_PACKAGES = ("torch", "transformers", "tokenizers", "accelerate", "datasets", "peft", "deepspeed", "vllm")
_SAMPLES_A_WEIGHT = 256


def _digest(parts: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(len(part).to_bytes(8, "little") + part)
    return total.hexdigest()[:16]


def _weights_fingerprint(model: torch.nn.Module) -> str:
    """Of a sample of each weight, in bfloat16, so that a float32 copy of such weights has the same."""

    def sample(weight: torch.Tensor) -> bytes:
        with gathered([weight]):
            values = weight.detach().flatten()
            if values.is_meta:
                return b""
            picked = values[:: max(len(values) // _SAMPLES_A_WEIGHT, 1)].bfloat16()
            return picked.float().cpu().numpy().tobytes()

    return _digest(map(sample, model.parameters()))


def _tokenizer_fingerprint(vocabulary: Vocabulary) -> str:
    """Of what decides a model's input: each id's bytes, the template, and the token that ends a turn."""
    core, tokenizer = vocabulary.core, vocabulary.tokenizer
    shape = json.dumps([tokenizer.chat_template, vocabulary.stop_ids[:1]], sort_keys=True)
    return _digest([*map(core.token_bytes, range(len(core))), shape.encode()])


def _describe(model: Any, options: Any, revision: str | None = None) -> Record:
    """The commit is that of the hub's cache, from which a named model has just been loaded."""
    name, options = model.config.name_or_path, options or {}
    revision, cached = revision or options.get("revision"), None
    # A folder's path is no valid name.
    with suppress(ValueError):
        cached = try_to_load_from_cache(
            name, "config.json", cache_dir=options.get("cache_dir"), revision=revision
        )
    return {
        "name": name,
        "revision": revision,
        "commit": Path(cached).parent.name if isinstance(cached, str) else None,
    }


def make_record(pair: Pair, args: GOLDConfig, data_fingerprint: str | None) -> Record:
    """Call it before FSDP splits the teacher."""
    record = _as_json(
        {
            "format_version": FORMAT_VERSION,
            "objective": pair.loss.objective,
            "student": _describe(pair.student, args.model_init_kwargs),
            "teacher": _describe(pair.teacher, args.teacher_model_init_kwargs, args.teacher_model_revision),
            "fingerprints": {
                "teacher": _weights_fingerprint(pair.teacher),
                "student_tokenizer": _tokenizer_fingerprint(pair.aligner.student),
                "teacher_tokenizer": _tokenizer_fingerprint(pair.aligner.teacher),
                "training_data": data_fingerprint,
            },
            "processes": args.world_size,
            "versions": {"gold": gold.__version__, **_versions()},
            "settings": {entry.name: getattr(args, entry.name) for entry in fields(args) if entry.init},
        }
    )
    return without_credentials(record)


def _versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


def _as_json(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, Enum):
        return value.value
    return value if isinstance(value, int | float | None) else str(value)


def write(folder: Path, record: Record) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"_{FILE_NAME}"
    partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    partial.replace(folder / FILE_NAME)


def read(folder: Path) -> Record | None:
    """None for a folder with no record."""
    path = folder / FILE_NAME
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    if is_newer:
        raise ValueError(f"{path} has format {record['format_version']}, which needs a newer gold")
    return record


def differences(saved: Record, current: Record) -> list[str]:
    """What `current` trains on that `saved` did not."""
    found = []
    for name, value in saved["fingerprints"].items():
        if value != current["fingerprints"].get(name):
            was = f" (it was {saved['teacher']['name']!r})" if name == "teacher" else ""
            found.append(f"the {name.replace('_', ' ')}{was}")
    return found
