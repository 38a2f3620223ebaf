"""Takes each step's batches from a loader, and can look at the next step's first."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from gold.data.batch import Batch
from gold.loss.plan import EpisodeBatch
from gold.models.generation import seeded
from gold.training.loaders import unload


class Loaded(NamedTuple):
    batches: list[EpisodeBatch]
    ends_epoch: bool


class Feed:
    def __init__(self, args: Any, accelerator: Any) -> None:
        self._args, self._accelerator = args, accelerator
        self._ahead: tuple[Iterator[Batch], Loaded] | None = None

    def take(self, iterator: Iterator[Batch], count: int, step: int) -> Loaded:
        ahead, self._ahead = self._ahead, None
        if ahead is not None and ahead[0] is iterator:
            return ahead[1]
        # A loader draws from the global generator, at moments that a resumed run cannot repeat.
        with seeded(self._args.device, self._args.seed, step):
            batches = list(map(unload, islice(iterator, count)))
        return Loaded(batches, self._accelerator.gradient_state.end_of_dataloader)

    def peek(self, iterator: Iterator[Batch], step: int) -> list[EpisodeBatch]:
        """What `take` will give next."""
        self._ahead = iterator, self.take(iterator, self._args.gradient_accumulation_steps, step)
        return self._ahead[1].batches
