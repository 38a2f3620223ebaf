"""Between lists of ids and the padded tensors of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gold.data.example import EncodedTurn, Excerpt

Tensors = Mapping[str, Any]

IGNORE_INDEX = -100
"""The label of a position that is not supervised."""
PREFIXES = {"student": "", "teacher": "teacher_"}
"""What each side's keys start with."""

ADVANTAGE = "scaled_advantage"
"""With rewards, the key of each row's advantage times the weight of the policy's term."""
SHARE = "teacher_share"
"""With several teachers, the key of each row's share of one."""
SAMPLER_SCORES = "sampler_log_probabilities"
"""With vLLM, the key of the log-probability that its weights gave each sampled token."""


def teacher_prefix(index: int) -> str:
    """Returns what the keys of one of several teachers start with, in the tensors that a user's code gets."""
    return f"teachers/{index}/"


class NumberedRow(dict[str, Any]):
    """A row that knows its index in the training data."""

    number: int
    excerpt: Excerpt | None = None
    """The part that this copy of the row stands for, if the row is taught in parts."""


def numbered(row: Any, number: int, excerpt: Excerpt | None = None) -> Any:
    if isinstance(row, dict) or excerpt is not None:
        row = NumberedRow(row)
        row.number, row.excerpt = number, excerpt
    return row


def row_numbers(rows: Sequence[Any]) -> dict[str, torch.Tensor]:
    numbers = [row.number for row in rows if isinstance(row, NumberedRow)]
    return {"row_number": torch.tensor(numbers)} if len(numbers) == len(rows) else {}


def pad(
    rows: Sequence[list[int]], value: int, *, left: bool = False, multiple: int | None = None
) -> torch.Tensor:
    width = max(1, *map(len, rows))
    width += -width % (multiple or 1)
    padded = [
        [value] * (width - len(row)) + row if left else row + [value] * (width - len(row)) for row in rows
    ]
    return torch.tensor(padded, dtype=torch.long)


def unpad(ids: torch.Tensor, mask: torch.Tensor) -> list[list[int]]:
    return [row[keep].tolist() for row, keep in zip(ids.cpu(), mask.cpu().bool(), strict=True)]


def pad_prompts(prompts: Sequence[list[int]], pad_id: int, prefix: str = "") -> dict[str, torch.Tensor]:
    """Padded on the left, ready for `generate`."""
    return {
        f"{prefix}prompts": pad(prompts, pad_id, left=True),
        f"{prefix}prompt_attention_mask": pad([[1] * len(prompt) for prompt in prompts], 0, left=True),
    }


def unpad_prompts(batch: Tensors, prefix: str) -> list[list[int]]:
    return unpad(batch[f"{prefix}prompts"], batch[f"{prefix}prompt_attention_mask"])


def unpad_turns(batch: Tensors, prefix: str) -> list[list[EncodedTurn]]:
    """One side's turns in each row: a run of context, then a run of labels."""
    mask, rows = batch[f"{prefix}attention_mask"], []
    for ids, labels in zip(
        *(unpad(batch[prefix + key], mask) for key in ("input_ids", "labels")), strict=True
    ):
        turns = [EncodedTurn([], [])]
        for id, label in zip(ids, labels, strict=True):
            if label == IGNORE_INDEX and turns[-1].completion:
                turns.append(EncodedTurn([], []))
            turns[-1][label != IGNORE_INDEX].append(id)
        rows.append(turns)
    return rows


def last_turns(batch: Tensors, prefix: str) -> list[EncodedTurn]:
    """Each row's last turn, with all that comes before it as context."""
    return [
        EncodedTurn([id for turn in earlier for part in turn for id in part] + last.context, last.completion)
        for *earlier, last in unpad_turns(batch, prefix)
    ]
