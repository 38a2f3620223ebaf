"""A batch's images, which each model's processor turns into tensors only when that model runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gold.data.tensors import Tensors, unpad
from gold.tokens.vision import Vision
from gold.tokens.vocabulary import Vocabulary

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
    if IMAGES not in batch or (vision := vocabulary.vision) is None:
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
