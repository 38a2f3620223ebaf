"""What tells one model from another: its name, its commit, its files and its weights."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import constants, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from gold.models.sharding import gathered
from gold.options.credentials import without_credentials

# What tells one model from another, for a run's record.


_SAMPLES_A_PARAMETER = 256
# The ends of the names in a config that do not decide what its model computes, or that gold sets itself.
_INCIDENTAL = (
    *("_token_id", "use_cache", "dtype", "architectures", "_version", "name_or_path", "_config"),
    *("model_type", "auto_map", "vocab_size", "id2label", "label2id"),
)


def digest(parts: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(len(part).to_bytes(8, "little") + part)
    return total.hexdigest()[:16]


def weights_fingerprint(weights: Iterable[torch.Tensor]) -> str:
    """Of a sample of each weight, in bfloat16, so that a float32 copy of such weights has the same."""

    def sample(weight: torch.Tensor) -> bytes:
        with gathered([weight]):
            values = weight.detach().flatten()
            if values.is_meta:
                return b""
            picked = values[:: max(len(values) // _SAMPLES_A_PARAMETER, 1)].bfloat16()
            return picked.float().cpu().numpy().tobytes()

    return digest(map(sample, weights))


def base_fingerprint(student: PreTrainedModel) -> dict[str, Any]:
    """Of what an adapter's checkpoint leaves out. It holds the embeddings if they have grown."""
    if not hasattr(student, "active_peft_config"):
        return {}
    ends = filter(None, (student.get_input_embeddings(), student.get_output_embeddings()))
    skipped = {weight for layer in ends for weight in layer.parameters()}
    frozen = (weight for weight in student.parameters() if not (weight.requires_grad or weight in skipped))
    return {"base_model": weights_fingerprint(frozen)}


def computing_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """What decides a language model's output beside its weights, such as the scale of its positions."""
    settings = json.loads(config.get_text_config().to_json_string(use_diff=False))
    # A record blanks whatever looks like a secret, as `experts_per_token` does.
    recorded = without_credentials(settings)
    return {
        name: value
        for name, value in settings.items()
        if recorded[name] == value and not name.endswith(_INCIDENTAL)
    }


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both values of each setting that differs. One that only one version of transformers knows does not."""
    return {name: (old[name], value) for name, value in new.items() if old.get(name, value) != value}


def describe(model: PreTrainedModel, options: dict[str, Any]) -> dict[str, Any]:
    return describe_name(model.config.name_or_path, options)


def identify_teacher(model: PreTrainedModel, source: object, options: dict[str, Any]) -> dict[str, Any]:
    """An adapter that was loaded from `source` goes by that name, and not by its base's."""
    is_adapter = isinstance(source, str | Path) and origin_of(model).adapter_folder
    described = describe_name(str(source), options) if is_adapter else describe(model, options)
    return described | {"fingerprint": weights_fingerprint(model.parameters())}


def describe_name(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """The commit is that of the hub's cache, from which a named model has just been loaded."""
    revision, cached = options.get("revision"), None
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


# Which files a model came from, known by their commit on the hub and by their content.


_SAMPLES_A_WEIGHT = 1024
_ATTRIBUTE, _TOKENIZER = "gold_origin", "gold_tokenizer"


class Origin(NamedTuple):
    name: str
    """A folder or a hub name. It is empty for a model that was built in memory."""
    options: dict[str, Any]
    """The hub's options for `name`. Their `revision` is a commit, if the cache knows it."""
    is_users: bool
    """Whether the model was passed in as an object, and may therefore differ from its files."""
    fingerprint: str | None = None
    """Of the weights, if the model is an adapter's base."""
    adapter_folder: Path | None = None
    """Of the saved adapter that gold loaded onto it, if any."""
    adapter_fingerprint: str | None = None

    @classmethod
    def of_name(cls, name: str, options: Mapping[str, Any], is_users: bool = False) -> "Origin":
        """Call it once the model is loaded, so that the hub's cache has it."""
        pinned = dict(options)
        subfolder, revision = options.get("subfolder") or "", options.get("revision")
        # A folder's path is no valid name.
        with suppress(ValueError):
            file = Path(subfolder, "config.json")
            cached = try_to_load_from_cache(name, file.as_posix(), options.get("cache_dir"), revision)
            if isinstance(cached, str) and not os.path.isdir(name):
                pinned["revision"] = Path(cached).parents[len(file.parts) - 1].name
        return cls(name, pinned, is_users)

    @property
    def revision(self) -> str | None:
        return None if os.path.isdir(self.name) else self.options.get("revision")

    @property
    def folder(self) -> Path | None:
        """Where the files lie on this machine, if they do."""
        root = Path(self.name) if os.path.isdir(self.name) else self._snapshots / str(self.revision)
        folder = root / (self.options.get("subfolder") or "")
        return folder if folder.is_dir() else None

    def other_revisions(self) -> list["Origin"]:
        """The same hub name at each commit that the cache holds."""
        snapshots = [] if os.path.isdir(self.name) else sorted(self._snapshots.glob("*"))
        return [self._replace(options={**self.options, "revision": path.name}) for path in snapshots]

    @property
    def _snapshots(self) -> Path:
        cache = Path(self.options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
        return cache / f"models--{self.name.replace('/', '--')}" / "snapshots"


def origin_of(model: PreTrainedModel) -> Origin:
    """`model` may have an adapter. One that gold did not load is known only by its name."""
    known = getattr(model, _ATTRIBUTE, None)
    if known is not None:
        return known
    revision = getattr(getattr(model, "active_peft_config", None), "revision", None)
    return Origin.of_name(model.config.name_or_path, {"revision": revision}, is_users=True)


def set_origin(model: PreTrainedModel, origin: Origin) -> None:
    """`model` has no adapter around it."""
    vars(model)[_ATTRIBUTE] = origin


def note_tokenizer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Keeps a student's tokenizer with it, since that of its name may lack its new tokens or its template.

    `model` has no adapter around it.
    """
    vars(model)[_TOKENIZER] = tokenizer


def trained_tokenizer(model: object) -> PreTrainedTokenizerBase | None:
    """The tokenizer of the last run that trained this very object, or the one that it was copied from."""
    return getattr(model, _TOKENIZER, None)


def identify_base(model: PreTrainedModel) -> Origin:
    """The origin of an adapter's base, with its fingerprint. `model` is that base, or has the adapter.

    transformers does not keep the revision of a model that the user loaded, so its weights have to tell.
    """
    origin = origin_of(model)
    if not origin.is_users:
        return origin._replace(fingerprint=files_fingerprint(origin.folder))
    held = _frozen_weights(model)
    for candidate in (origin, *origin.other_revisions()):
        fingerprint = files_fingerprint(candidate.folder)
        if fingerprint is not None and fingerprint == files_fingerprint(candidate.folder, held):
            return candidate._replace(fingerprint=fingerprint)
    return origin._replace(fingerprint=files_fingerprint(origin.folder, held))


def files_fingerprint(folder: Path | None, held: Mapping[str, Tensor] | None = None) -> str | None:
    """A hash of a sample of each weight that is saved in `folder`, or None if there are none to read.

    It is the same however the model is then loaded: quantised, in another dtype, or without a vision tower.
    Where `held` has another value for a weight, that counts, as if it had been saved there.
    """
    samples = {}
    try:
        for name, saved in chain.from_iterable(map(weights_in, _weight_files(folder) if folder else ())):
            sample, own = _sample(saved), (held or {}).get(name)
            if own is not None and own.shape == saved.shape:
                own_sample = _sample(own)
                if not torch.equal(sample.to(own.dtype).bfloat16(), own_sample.bfloat16()):
                    sample = own_sample
            values = sample.bfloat16() if sample.is_floating_point() and sample.itemsize > 1 else sample
            samples[name] = values.view(torch.uint8).numpy().tobytes()
    except (FileNotFoundError, SafetensorError):
        return None
    return digest(samples[name] for name in sorted(samples)) if samples else None


def adapter_fingerprint(folder: Path | None) -> str | None:
    """Of the adapter that is saved in `folder`. None if there is none."""
    files = sorted(folder.glob("adapter_model.*")) if folder else []
    return weights_fingerprint(weight for _, weight in weights_in(files[0])) if files else None


def _sample(weight: Tensor) -> Tensor:
    values = weight.detach().flatten()
    # An even stride could meet the same column in every row.
    stride = (len(values) // _SAMPLES_A_WEIGHT) | 1
    return values[::stride].cpu().clone(memory_format=torch.contiguous_format)


def weights_in(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The weights in one file. They are mapped into memory, so only the parts that are used are read."""
    if path.suffix == ".bin":
        from transformers.modeling_utils import load_state_dict

        yield from load_state_dict(str(path)).items()
        return
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            yield name, file.get_tensor(name)


def _weight_files(folder: Path) -> list[Path]:
    """Those that `from_pretrained` would read."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        if (folder / name).exists():
            return [folder / name]
        if index.exists():
            return [folder / shard for shard in set(json.loads(index.read_bytes())["weight_map"].values())]
    return []


def keeps_wrapped_weights(model: PreTrainedModel) -> bool:
    """Whether the model's adapter leaves the layers that it wraps as they are. PiSSA rewrites them."""
    return getattr(model.active_peft_config, "init_lora_weights", None) in (True, False, "gaussian")


def _frozen_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """The model's plain weights that an adapter leaves alone, under the names that its files may have."""
    has_adapter = hasattr(model, "get_base_model")
    base = model.get_base_model() if has_adapter else model
    is_untouched = has_adapter and keeps_wrapped_weights(model)
    held = {}
    for own_name, weight in base.named_parameters():
        name = own_name.replace(".base_layer.", ".") if is_untouched else own_name
        is_plain = type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1
        # Other weights, such as fused experts, may be transposed as they are loaded.
        is_as_saved = name.endswith(".weight") and not weight.is_meta
        if is_plain and is_as_saved and not (has_adapter and weight.requires_grad):
            held[name] = held[name.removeprefix(f"{base.base_model_prefix}.")] = weight
    return held
