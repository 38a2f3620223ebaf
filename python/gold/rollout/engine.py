"""What the trainer asks of whatever samples for it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import nn
from transformers import GenerationConfig


class Generations(NamedTuple):
    ids: list[list[int]]
    """For each prompt, the completion with its stop token if it has one."""
    log_probabilities: list[list[float]] | None = None
    """Of each id at temperature 1, if the sampler keeps weights of its own."""


Sampler = Callable[[list[list[int]]], Generations]
"""From prompts to samples. All processes call it together, each with its own prompts, or with none."""


class Engine(Protocol):
    """Samples from a copy of the student."""

    def sample(
        self, prompts: list[list[int]], student: nn.Module, config: GenerationConfig, step: int
    ) -> Generations:
        """A `Sampler` for optimizer step `step`, which first brings the copy up to date if that is due."""

    def forget_weights(self) -> None:
        """Makes the next `sample` send the weights, as after a checkpoint is loaded."""
