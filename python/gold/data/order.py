"""The order of training rows: a function of the seed and the epoch alone, so that resuming is exact."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Sampler


class RepeatingSampler(Sampler[int]):
    """Yields each index `repeats` times in a row, shuffled unless `seed` is None."""

    def __init__(self, size: int, repeats: int, seed: int | None) -> None:
        self.size, self.repeats, self.seed = size, repeats, seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size * self.repeats

    def __iter__(self) -> Iterator[int]:
        order = np.arange(self.size)
        if self.seed is not None:
            np.random.default_rng([self.seed, self.epoch]).shuffle(order)
        return iter(order.repeat(self.repeats).tolist())


class RepeatingStream(IterableDataset[Any]):
    """Yields each row of a stream `repeats` times in a row."""

    def __init__(self, rows: Any, repeats: int) -> None:
        self.rows, self.repeats = rows, repeats

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.rows, "set_epoch"):
            self.rows.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return (row for row in self.rows for _ in range(self.repeats))
