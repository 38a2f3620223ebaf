"""The order of training rows: a function of the seed and the epoch alone, so that resuming is exact."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, repeat
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset, Sampler

from gold.data.example import Excerpt
from gold.data.messages import typed_rows
from gold.data.scan import usable_in_stream
from gold.data.tensors import numbered
from gold.types import RowSource

_WHOLE_ROW: Sequence[Excerpt | None] = (None,)


def shuffling_seed(settings: Mapping[str, Any], is_stream: bool) -> int | None:
    """Returns the seed by which a run with those `settings` shuffles its rows, or None if it does not."""
    if not (
        settings["shuffle_dataset"] or (settings["train_sampling_strategy"] == "random" and not is_stream)
    ):
        return None
    return settings["seed"] if settings["data_seed"] is None else settings["data_seed"]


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


def set_epoch(loader: Any, epoch: int) -> None:
    """Gives the `RepeatingSampler` of `loader` its epoch, however deep accelerate has wrapped it."""
    batches = loader
    while getattr(batches, "batch_sampler", None) is not None:
        batches = batches.batch_sampler
    if isinstance(getattr(batches, "sampler", None), RepeatingSampler):
        batches.sampler.set_epoch(epoch)


class UsableRows(Dataset[Any]):
    """The rows of `rows` at `indices`, each knowing its index. A row with excerpts comes once for each."""

    def __init__(
        self, rows: RowSource, indices: Sequence[int], excerpts: Mapping[int, Sequence[Excerpt]] | None = None
    ) -> None:
        self.rows, self.indices = typed_rows(rows), indices
        self._excerpts: list[Excerpt | None] = []
        if excerpts:
            pairs = [(index, excerpt) for index in indices for excerpt in excerpts.get(index) or _WHOLE_ROW]
            self.indices, self._excerpts = [index for index, _ in pairs], [excerpt for _, excerpt in pairs]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Any:
        index = self.indices[position]
        return numbered(self.rows[index], index, self._excerpts[position] if self._excerpts else None)


class StreamError(ValueError):
    """A stream's next row cannot be read, or is refused. No step is half done."""


class LostStreamError(StreamError, OSError):
    """A disk or the network has failed, and perhaps for one process alone."""


class RepeatingStream(IterableDataset[Any]):
    """Yields each usable row of a stream `repeats` times in a row, shuffled unless `seed` is None.

    It starts over by itself, because Trainer takes a resumed stream to be in its first epoch.
    """

    def __init__(
        self,
        rows: RowSource,
        repeats: int,
        seed: int | None,
        validate: Callable[[Any], object] | None,
        share: tuple[int, int] = (0, 1),
        is_held_out: Callable[[Any], bool] | None = None,
        splitters: Sequence[Callable[[Any], Sequence[Excerpt]]] = (),
    ) -> None:
        """`share` says which of how many shares of the stream's files this process begins with.

        A new run has one, since files differ in size and a `skip` would apply to each of them.
        """
        self._is_held_out, self._splitters = is_held_out, splitters
        rows = typed_rows(rows)
        if seed is not None and not hasattr(rows, "shuffle"):
            raise ValueError(f"shuffle_dataset is set, but a {type(rows).__name__} cannot be shuffled")
        self.rows, self.repeats, self.seed, self.validate, self.share = rows, repeats, seed, validate, share

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._passes()
        except OSError as error:
            raise LostStreamError(str(error)) from error
        except ValueError as error:
            raise StreamError(str(error)) from error

    def _passes(self) -> Iterator[Any]:
        (first, shares), empty_passes = self.share, 0
        for epoch in count():
            # It goes on to the next share, or else the rows of small files would come up more often.
            rows = self.rows if shares == 1 else self.rows.shard(shares, (first + epoch) % shares)
            rows, empty_passes = (
                rows if self.seed is None else rows.shuffle(seed=self.seed + epoch),
                empty_passes + 1,
            )
            for number, row in usable_in_stream(rows, "train_dataset", self.validate):
                if self._is_held_out and self._is_held_out(row):
                    continue
                empty_passes = 0
                excerpts = [excerpt for split in self._splitters for excerpt in split(row)]
                for excerpt in excerpts or _WHOLE_ROW:
                    yield from repeat(numbered(row, number, excerpt), self.repeats)
            if empty_passes == shares:
                return
