"""What every generator has in common: the interface, its settings and its seed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig

from gold.tokens.vocabulary import Vocabulary


class Generations(NamedTuple):
    ids: list[list[int]]
    """For each prompt, the completion with its stop token if it has one."""
    log_probabilities: list[list[float]] | None = None
    """Of each id at temperature 1, if the generator keeps weights of its own."""


class Generator(ABC):
    """Continues prompts, which are lists of one model's ids.

    All processes make each call together, even those that have no prompt.
    """

    @abstractmethod
    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations: ...

    def submit(self, prompts: list[list[int]], config: GenerationConfig) -> Callable[[], Generations]:
        """Returns a function that waits for the completions. Only a server can write them in the meantime."""
        generations = self.generate(prompts, config)
        return lambda: generations


class StudentCopy(Generator):
    """A generator with its own copy of the student's weights, which `generate` has to bring up to date.

    It is made from the student, its tokenizer, the run's options and the accelerator.
    """

    _student: torch.nn.Module
    _step = 0
    """The student to copy, and how many steps it has taken."""
    _synced_step: int | None = None
    """`_step` as it was when a subclass last copied the weights. None if it has to copy them again."""

    @property
    def context(self) -> int | None:
        """The most tokens of a prompt and its completion, if it has a limit of its own."""
        return None

    def follow(self, student: torch.nn.Module, step: int) -> None:
        """Has the next completions written by `student`, as it is after `step` steps."""
        self._student, self._step = student, step

    def forget_weights(self) -> None:
        """Has the weights sent again before the next completions."""
        self._synced_step = None


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Seeds sampling from `key` alone, and leaves the global random state as it was."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng(devices=[] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            torch.get_device_module(device).manual_seed(seed)
        yield


def sampling_config(
    vocabulary: Vocabulary, max_new_tokens: int, unreadable_ids: Sequence[int] = (), **options: float
) -> GenerationConfig:
    return GenerationConfig(
        do_sample=True,
        max_new_tokens=max_new_tokens,
        eos_token_id=list(vocabulary.stop_ids) or None,
        pad_token_id=next(iter(vocabulary.stop_ids), 0),
        suppress_tokens=[id for id in unreadable_ids if id not in vocabulary.stop_ids] or None,
        use_cache=True,
        **options,
    )


def as_greedy(sampling: GenerationConfig) -> GenerationConfig:
    greedy = copy.deepcopy(sampling)
    greedy.do_sample, greedy.temperature, greedy.top_p, greedy.top_k = False, None, None, None
    return greedy
