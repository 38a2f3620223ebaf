"""Between lists of ids and the padded tensors of a batch, and a batch's images."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gold.data.example import EncodedTurn, Excerpt
from gold.tokens.vision import Vision
from gold.tokens.vocabulary import Vocabulary

# Between lists of ids and the padded tensors of a batch.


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


def numbered(row: Mapping[str, Any], number: int, excerpt: Excerpt | None = None) -> Any:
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


# A batch's images, which each model's processor turns into tensors only when that model runs.


IMAGES, PIXELS = "row_images", "prompt_pixels"
"""The keys of a batch's `RowImages`, and of the `Pixels` of prompts that are ready to be sampled from."""


@dataclass(frozen=True, eq=False)
class RowImages:
    """Not a list, so that nothing takes it apart on its way to a device."""

    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Pixels:
    """The images whose tokens are in some rows of ids, in that order."""

    vision: Vision
    images: Sequence[Any]

    def inputs(self, input_ids: Tensor) -> dict[str, Tensor]:
        """What the model takes besides `input_ids` and their mask, on the host."""
        found = dict(self.vision.process(self.images, return_tensors="pt"))
        ids = found.pop("input_ids")[0]
        found.pop("attention_mask", None)
        for name in (name for name in found if name.endswith("token_type_ids")):
            table = torch.zeros(int(max(ids.max(), input_ids.max())) + 1, dtype=torch.long)
            found[name] = table.index_put_((ids,), found[name][0].long())[input_ids.cpu()]
        return found


def pixels_of(batch: Tensors, vocabulary: Vocabulary, ids: str, mask: str) -> Pixels | None:
    """For that model, and the rows under those keys."""
    vision = vocabulary.vision
    if IMAGES not in batch or vision is None:
        return None
    rows = zip(unpad(batch[ids], batch[mask]), batch[IMAGES].rows, strict=True)
    # Truncation drops later turns whole, with their images.
    images = [image for row, own in rows for image in own[: len(list(vision.find(row, own)))]]
    return Pixels(vision, images) if images else None


class Prompt(list[int]):
    """Ids that take along what a generator may need besides."""

    pixels: Pixels | None = None
    key: str = ""
    """In `gold generate`, what stands for the prompt's row."""


def joined_pixels(prompts: Iterable[list[int]]) -> Pixels | None:
    parts = [prompt.pixels for prompt in prompts if isinstance(prompt, Prompt) and prompt.pixels]
    return Pixels(parts[0].vision, [image for part in parts for image in part.images]) if parts else None
