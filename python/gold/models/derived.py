"""The file in which `gold derive` tells `gold train` what it has changed in a student."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gold.tokens.adapters import find_file

FILE_NAME, FORMAT_VERSION = "gold_derived.json", 1
TEXTS = "gold_texts.jsonl"
"""Holds what the source wrote for its student, as the rows of a store that has only text."""
_SHAPE = ("model_type", "vocab_size", "hidden_size", "n_embd", "num_hidden_layers", "n_layer")


class Derived(NamedTuple):
    source: dict[str, Any]
    """Its `name`, and its `shape`."""
    is_cut: bool
    """Whether it has lost layers or neurons."""
    kept_layers: list[int]
    new_ids: list[int]
    """Of the tokens that the source has no row for."""
    fitted_to: dict[str, Any] | None = None
    """The hashes of its data's prompts, in the form of an entry in a run's `lineage`."""

    def write(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(
            json.dumps({"format_version": FORMAT_VERSION, **self._asdict()}) + "\n"
        )

    @classmethod
    def find(cls, name: Any, options: Mapping[str, Any]) -> "Derived | None":
        """Returns how the model `name` was derived. None for any other model, and for one that is healed."""
        path = find_file(name, FILE_NAME, options) if name else None
        if path is None:
            return None
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] <= FORMAT_VERSION:
                return cls(**{field: fields[field] for field in cls._fields if field in fields})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}. Derive the student again") from None
        raise ValueError(f"{path} has format {fields['format_version']}, which needs a newer gold")


def copy_derivation(name: str, folder: Path) -> None:
    """Lets a copy of the model `name` be healed as that would be."""
    if Derived.find(name, {}):
        for path in filter(None, (find_file(name, file, {}) for file in (FILE_NAME, TEXTS))):
            shutil.copyfile(path, folder / path.name)


def shape_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what tells a model, and its tuned copies, from models of another kind or size."""
    return {name: config[name] for name in _SHAPE if name in config}
