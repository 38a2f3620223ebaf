"""Runs whichever collator a user gave. An ordinary transformers one adds to gold's batch."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gold.data.batch import row_numbers, unpad
from gold.data.collator import GOLDCollator
from gold.data.episode import Episode
from gold.data.multi_teacher import MultiTeacherCollator
from gold.data.rows import TEACHER_ID, read_row


class CollatorAdapter:
    """Gives `collator` the student's ids and the columns that gold did not read, and keeps what it adds."""

    def __init__(
        self, own: GOLDCollator, collator: Callable[[list[dict[str, Any]]], Mapping[str, Any]]
    ) -> None:
        self.own, self.collator = own, collator

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return self.add_to(self.own(rows), rows)

    def add_to(self, batch: dict[str, Any], rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        name = type(self.collator).__name__
        ids = unpad(batch["input_ids"], batch["attention_mask"])
        extras = list(map(self._extra_columns, rows))
        # Collators take their keys from the first row, so every row gets them all.
        names = dict.fromkeys(key for extra in extras for key in extra)
        extras = [
            {name: weight if name == "weight" else extra.get(name) for name in names}
            for extra, weight in zip(extras, batch["weight"].tolist(), strict=True)
        ]
        features = [
            {**extra, "input_ids": list(row), "attention_mask": [1] * len(row)}
            for extra, row in zip(extras, ids, strict=True)
        ]
        try:
            added = self.collator(features)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"data_collator {name} failed on input_ids, attention_mask and the columns "
                f"{list(extras[0])}: {error!r}"
            ) from error
        if not isinstance(added, Mapping):
            raise TypeError(f"data_collator {name} must return a mapping of fields, got {added!r:.80}")
        if "input_ids" in added:
            padded = torch.as_tensor(added["input_ids"])
            if unpad(padded, torch.as_tensor(added.get("attention_mask", torch.ones_like(padded)))) != ids:
                raise ValueError(
                    f"data_collator {name} changed or reordered the student's tokens, which the teacher must "
                    "read too. To change the text, subclass GOLDCollator"
                )
        if clashes := [
            key for key in added if key in batch and key not in ("input_ids", "attention_mask", "weight")
        ]:
            warnings.warn(f"gold keeps its own {', '.join(clashes)} in place of {name}'s", stacklevel=2)
        weight = torch.as_tensor(added["weight"]).float() if "weight" in added else batch["weight"]
        return {**added, **batch, "weight": weight}

    def _extra_columns(self, row: Mapping[str, Any]) -> dict[str, Any]:
        read = read_row(row, self.own).columns
        if isinstance(self.own, MultiTeacherCollator):
            read |= {TEACHER_ID}
        return {
            key: value for key, value in row.items() if key.strip().lower() not in read and value is not None
        }


def collate_with_episodes(
    collate: Any, rows: Sequence[Mapping[str, Any]]
) -> tuple[dict[str, Any], Sequence[Episode]]:
    """Reads each row once. There are no episodes if a user's code may have changed the text."""
    own = collate.own if isinstance(collate, CollatorAdapter) else collate
    if type(own) not in (GOLDCollator, MultiTeacherCollator):
        return collate(rows), ()
    episodes = list(map(own._read, rows))
    batch = own._collate(episodes) | row_numbers(rows)
    return batch if own is collate else collate.add_to(batch, rows), episodes
