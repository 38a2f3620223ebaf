"""Lays the rows of a batch end to end, so that a model spends no work on padding.

transformers keeps sequences apart when it is given positions that restart and no attention mask.
"""

import heapq
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Packing must save this share of the work to be worth its mask.
_LEAST_SAVING = 0.05


class Packed(NamedTuple):
    input_ids: Tensor
    position_ids: Tensor
    places: Tensor
    """[rows, length]: where each position of the batch went, in the flattened lines."""

    def unpack(self, states: Tensor) -> Tensor:
        return states.flatten(0, 1)[self.places]


class Packer:
    def __init__(self, config: Any, multiple: int | None) -> None:
        self._multiple = multiple or 1
        self._longest_line = getattr(config, "max_position_embeddings", None) or np.inf
        # The length of a line at which attention under a mask costs as much as the rest of a layer.
        self._break_even = 6 * getattr(config, "hidden_size", 1)
        self._skips_masked_work = "flash" in str(config._attn_implementation)

    def pack(self, input_ids: Tensor, attention_mask: Tensor) -> Packed | None:
        """None if the batch is better run as it is, or is not padded on the right."""
        mask = attention_mask.cpu().numpy() != 0
        lengths = mask.sum(axis=1)
        if (mask != (np.arange(mask.shape[1]) < lengths[:, None])).any() or not lengths.any():
            return None
        if self._skips_masked_work:
            # Flash attention finds the sequences only in a single line.
            return None if mask.all() else _arrange(input_ids, mask, *self._layout(lengths, 1))
        fewest = max(int(lengths.sum() // min(self._longest_line, self._break_even + mask.shape[1])), 1)
        counts = np.unique(np.geomspace(fewest, len(lengths), 12).round().astype(int))
        layouts = [self._layout(lengths, count) for count in counts]
        layouts = [layout for layout in layouts if layout[1][1] <= self._longest_line]
        best = min(layouts, key=lambda layout: self._cost(layout[1]), default=None)
        if best is None or self._cost(best[1]) > (1 - _LEAST_SAVING) * self._cost(mask.shape):
            return None
        return _arrange(input_ids, mask, *best)

    def _cost(self, shape: tuple[int, ...]) -> float:
        return shape[0] * shape[1] * (1 + shape[1] / self._break_even)

    def _layout(self, lengths: np.ndarray, count: int) -> tuple[np.ndarray, tuple[int, int]]:
        """Each row's start in the flattened lines, and their shape. The longest goes to the emptiest."""
        lines, places = [(0, line) for line in range(count)], np.zeros((len(lengths), 2), dtype=np.int64)
        for row in np.argsort(-lengths, kind="stable"):
            places[row] = used, line = lines[0]
            heapq.heapreplace(lines, (used + int(lengths[row]), line))
        width = max(lines)[0]
        width += -width % self._multiple
        return places @ [1, width], (count, width)


def _arrange(input_ids: Tensor, mask: np.ndarray, starts: np.ndarray, shape: tuple[int, int]) -> Packed:
    rows, columns = np.nonzero(mask)
    places, sources = np.zeros(mask.shape, dtype=np.int64), np.zeros(shape, dtype=np.int64)
    places[mask] = starts[rows] + columns
    sources.flat[places[mask]] = rows * mask.shape[1] + columns
    # What is left of a line is one-token sequences.
    positions = sources % mask.shape[1]
    tensor = partial(torch.as_tensor, device=input_ids.device)
    return Packed(input_ids.flatten()[tensor(sources)], tensor(positions), tensor(places))


def keeps_sequences_apart(run: Callable[..., Tensor], device: torch.device) -> bool:
    """Whether a model, which `run` calls with keyword inputs, reads a packed sequence as it would alone."""
    ids = torch.tensor([[1, 0, 1, 1, 0, 0, 1, 0], [0, 1, 0, 1, 0, 0, 1, 0]], device=device) + 2
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]], device=device)
    alone = run(input_ids=ids[:1, 3:], attention_mask=torch.ones_like(ids[:1, 3:]))
    try:
        first, second = (run(input_ids=line[None], position_ids=positions)[:, 3:] for line in ids)
    # A model that takes no positions fails in whatever way it likes.
    except Exception:
        return False
    if first.shape != alone.shape:
        return False
    leak, error = ((first - other).float().norm() / alone.float().norm() for other in (second, alone))
    # A recurrent layer leaks only a little of the sequence before, but more than experts differ in rounding.
    return bool(leak <= 16 * torch.finfo(torch.float32).eps and error <= 4 * torch.finfo(torch.bfloat16).eps)
