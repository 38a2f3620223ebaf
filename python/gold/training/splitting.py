"""Splits a batch that runs out of memory. The step goes on, and its gradient stays the same."""

import gc
import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from gold.data.batch import Batch
from gold.data.pixels import RowImages
from gold.loss.plan import EpisodeBatch
from gold.models.generation import Generations
from gold.training.distiller import Distiller
from gold.training.metrics import Meter


class BatchSplitter:
    """Runs a step's batches in pieces of `most_rows`, which it halves whenever the memory runs out.

    The pieces' losses are shares of the whole step's, so their gradients add up to the batch's. It serves one
    process only: others would wait for the passes that failed.
    """

    def __init__(self) -> None:
        self.most_rows: int | None = None
        self._most_prompts: int | None = None
        self._batches: list[EpisodeBatch] = []
        self._done = 0

    def begin_step(self, batches: Sequence[EpisodeBatch]) -> list[EpisodeBatch]:
        """Returns the pieces that will be scored, in order."""
        self._batches, self._done = list(batches), 0
        return self._pieces(batches)

    def train_on(
        self,
        tensors: Batch,
        forward_and_backward: Callable[[Batch], Tensor],
        student: nn.Module,
        distiller: Distiller,
        meter: Meter,
    ) -> Tensor:
        """The loss of the step's next batch, whose gradient is added to the student's."""
        if self._done == len(self._batches):
            # A user's own loop has called for it, and only that knows what the gradients hold.
            return forward_and_backward(tensors)
        # A subclass may have changed the tensors.
        batch = self._batches[self._done] = EpisodeBatch(tensors, self._batches[self._done].episodes)
        earlier: list[EpisodeBatch] = []
        totals = meter.totals.clone()
        while True:
            try:
                for piece in self._pieces(earlier):
                    forward_and_backward(piece.tensors)
                # The metrics count every row once, however often it was tried.
                meter.totals.copy_(totals)
                losses = [forward_and_backward(piece.tensors) for piece in self._pieces([batch])]
                self._done += 1
                return sum(losses[1:], losses[0])
            except torch.OutOfMemoryError:
                rows = self.most_rows or max(len(each.tensors["labels"]) for each in self._batches)
                if rows == 1:
                    raise
            self.most_rows = _halve(rows, "a batch is now trained on")
            # The backward pass may have stopped halfway, so the step's gradient is summed anew.
            student.zero_grad()
            earlier = self._batches[: self._done]
            distiller.submit(self._pieces(self._batches))

    def sample(
        self, sample: Callable[..., Generations], prompts: list[list[int]], config: GenerationConfig
    ) -> Generations:
        """The result of `sample`, from as many calls as the memory needs."""
        while True:
            size = self._most_prompts or max(len(prompts), 1)
            try:
                starts = range(0, len(prompts) or 1, size)
                parts = [sample(prompts[start : start + size], config) for start in starts]
                return Generations([ids for part in parts for ids in part.ids])
            except torch.OutOfMemoryError:
                if min(size, len(prompts)) <= 1:
                    raise
            self._most_prompts = _halve(min(size, len(prompts)), "completions are now written")

    def _pieces(self, batches: Sequence[EpisodeBatch]) -> list[EpisodeBatch]:
        if (size := self.most_rows) is None:
            return list(batches)
        return [
            _rows_of(batch, slice(start, start + size))
            for batch in batches
            for start in range(0, len(batch.tensors["labels"]), size)
        ]


def _halve(rows: int, what: str) -> int:
    """Called outside the `except` block, whose traceback holds the tensors of the pass that failed."""
    gc.collect()
    half = math.ceil(rows / 2)
    warnings.warn(f"{rows} rows ran out of memory, so {what} {half} at a time", stacklevel=3)
    return half


def _rows_of(batch: EpisodeBatch, rows: slice) -> EpisodeBatch:
    tensors = {}
    for key, value in batch.tensors.items():
        if isinstance(value, RowImages):
            value = RowImages(value.rows[rows])
        elif isinstance(value, Tensor) and value.shape[:1] == batch.tensors["labels"].shape[:1]:
            value = value[rows]
        tensors[key] = value
    return EpisodeBatch(tensors, batch.episodes[rows])
