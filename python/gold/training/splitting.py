"""Splits a batch that runs out of memory. The step goes on, and its gradient stays the same."""

import gc
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, TrainingArguments

from gold.config import GOLDConfig
from gold.data.tensors import Tensors
from gold.generation.base import Generations, Generator
from gold.models.sharding import asked_sharding
from gold.training.defaults.choices import Choices
from gold.training.metrics import Meter


def may_split_batches(args: GOLDConfig, choices: Choices) -> bool:
    """Whether gold chose the batch's size, and no other process would wait for a pass that failed."""
    is_chosen = args.is_batch_chosen or "per_device_train_batch_size" in choices.replaced
    # These optimizers change the weights during the backward pass, which therefore cannot be repeated.
    steps_early = "lomo" in args.optim or "layerwise" in args.optim
    return is_chosen and args.world_size == 1 and not (steps_early or asked_sharding(args))


class BatchSplitter:
    """Runs a step's batches in pieces of `most_rows`, which it halves whenever the memory runs out.

    The pieces' losses are shares of the whole step's, so their gradients add up to the batch's.
    """

    def __init__(self) -> None:
        self.most_rows: int | None = None
        self.most_prompts: int | None = None
        self._done: list[Tensors] = []
        self._sizes: list[int] = []

    def begin_step(self, sizes: Sequence[int]) -> None:
        """`sizes` are the rows in each of the step's batches."""
        self._done, self._sizes = [], list(sizes)

    def train_on(
        self,
        batch: Tensors,
        forward_and_backward: Callable[[Tensors], Tensor],
        split: Callable[[Tensors, int], list[Tensors]],
        student: nn.Module,
        meter: Meter,
    ) -> Tensor:
        """Returns the loss of the step's next batch, whose gradient is added to the student's."""
        if len(self._done) == len(self._sizes):
            # A user's own loop has called for it, and only that knows what the gradients hold.
            return forward_and_backward(batch)

        def run(whole: Tensors) -> Tensor:
            pieces = [whole] if self.most_rows is None else split(whole, self.most_rows)
            losses = [forward_and_backward(piece) for piece in pieces]
            return sum(losses[1:], losses[0])

        to_repeat: list[Tensors] = []
        totals = meter.totals.clone()
        while True:
            try:
                for earlier in to_repeat:
                    run(earlier)
                # The metrics count every row once, however often it was tried.
                meter.totals.copy_(totals)
                loss = run(batch)
                self._done.append(batch)
                return loss
            except torch.OutOfMemoryError:
                rows = self.most_rows or max(self._sizes)
                if rows == 1:
                    raise
            self.most_rows = _halve(rows, "a batch is now trained on")
            # The backward pass may have stopped halfway, so the step's gradient is summed anew.
            student.zero_grad()
            to_repeat = self._done


@dataclass(frozen=True)
class SplittingGenerator(Generator):
    """Makes as many calls to `generator` as the memory needs."""

    generator: Generator
    splitter: BatchSplitter

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        while True:
            size = self.splitter.most_prompts or max(len(prompts), 1)
            try:
                starts = range(0, len(prompts) or 1, size)
                parts = [self.generator.generate(prompts[start : start + size], config) for start in starts]
                return Generations([ids for part in parts for ids in part.ids])
            except torch.OutOfMemoryError:
                if min(size, len(prompts)) <= 1:
                    raise
            self.splitter.most_prompts = _halve(min(size, len(prompts)), "completions are now written")


def splitting_by_itself(generator: Generator, args: TrainingArguments) -> Generator:
    """Returns a teacher's `generator` for what it writes before there is a batch, in a number of gold's."""
    return SplittingGenerator(generator, BatchSplitter()) if args.world_size == 1 else generator


def _halve(rows: int, what: str) -> int:
    """Called outside the `except` block, whose traceback holds the tensors of the pass that failed."""
    gc.collect()
    half = math.ceil(rows / 2)
    warnings.warn(f"{rows} rows ran out of memory, so {what} {half} at a time", stacklevel=3)
    return half
