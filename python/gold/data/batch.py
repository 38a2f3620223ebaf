"""Between lists of ids and the padded tensors of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

Batch = Mapping[str, Any]

IGNORED = -100
"""The label of a position that is not supervised."""
PREFIXES = {"student": "", "teacher": "teacher_"}
"""What each side's keys start with."""


class Sample(NamedTuple):
    """What one model reads."""

    context: list[int]
    completion: list[int]


def pad(
    rows: Sequence[list[int]], value: int, *, left: bool = False, multiple: int | None = None
) -> torch.Tensor:
    width = max(map(len, rows))
    width += -width % (multiple or 1)
    padded = [
        [value] * (width - len(row)) + row if left else row + [value] * (width - len(row)) for row in rows
    ]
    return torch.tensor(padded, dtype=torch.long)


def unpad(ids: torch.Tensor, mask: torch.Tensor) -> list[list[int]]:
    return [row[keep].tolist() for row, keep in zip(ids.cpu(), mask.cpu().bool(), strict=True)]


def pack_prompts(prompts: Sequence[list[int]], pad_id: int, prefix: str = "") -> dict[str, torch.Tensor]:
    """Padded on the left, ready for `generate`."""
    return {
        f"{prefix}prompts": pad(prompts, pad_id, left=True),
        f"{prefix}prompt_attention_mask": pad([[1] * len(prompt) for prompt in prompts], 0, left=True),
    }


def unpack_prompts(batch: Batch, prefix: str) -> list[list[int]]:
    return unpad(batch[f"{prefix}prompts"], batch[f"{prefix}prompt_attention_mask"])


def pack_samples(
    samples: Sequence[Sample], pad_id: int, prefix: str, multiple: int | None
) -> dict[str, torch.Tensor]:
    """Padded on the right, so that positions are correct without position ids."""
    ids = [context + completion for context, completion in samples]
    labels = [[IGNORED] * len(context) + completion for context, completion in samples]
    return {
        f"{prefix}input_ids": pad(ids, pad_id, multiple=multiple),
        f"{prefix}attention_mask": pad([[1] * len(row) for row in ids], 0, multiple=multiple),
        f"{prefix}labels": pad(labels, IGNORED, multiple=multiple),
    }


def unpack_samples(batch: Batch, prefix: str) -> list[Sample]:
    ids, supervised = batch[f"{prefix}input_ids"], batch[f"{prefix}labels"] != IGNORED
    contexts = unpad(ids, batch[f"{prefix}attention_mask"].bool() & ~supervised)
    return list(map(Sample, contexts, unpad(ids, supervised)))
