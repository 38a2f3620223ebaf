"""What a model takes to run: its size, and its speed on this machine."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from transformers import GenerationConfig

from gold.generation.base import Generations, Generator
from gold.rollout.answers import Row
from gold.rollout.rollout import Writer

COSTS = {
    "million_parameters": ("parameters, in millions", 1),
    "megabytes": ("weights, in MB", 0),
    "tokens_per_second": ("tokens a second", 0),
    "training_steps": ("training steps", 0),
    "training_seconds": ("training seconds", 0),
}
"""The title of each, and its decimals."""
_WARM_UP_TOKENS, _TIMED_TOKENS = 2, 32


def size_of(model: nn.Module) -> dict[str, float]:
    count = size = 0
    for weight in model.parameters():
        # ZeRO-3 leaves a weight empty, and bitsandbytes packs several numbers into one.
        stored = getattr(weight, "ds_numel", weight.numel())
        packed = getattr(weight, "quant_state", None)
        count += stored if packed is None else packed.shape.numel()
        size += stored * weight.itemsize
    return {"million_parameters": count / 1e6, "megabytes": size / 1e6}


@dataclass
class _Timed(Generator):
    generator: Generator
    tokens_per_second: float = 0

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        start = time.perf_counter()
        generations = self.generator.generate(prompts, config)
        self.tokens_per_second = sum(map(len, generations.ids)) / (time.perf_counter() - start)
        return generations


def speed_of(writer: Writer, rows: Sequence[Row]) -> dict[str, float]:
    """Times one answer by itself, as a user would wait for it. All processes call this together."""
    if not rows:
        return {}
    timed, config = _Timed(writer.generator), copy.deepcopy(writer.config)
    # Every model writes as many tokens, or one with short answers would seem slow.
    config.eos_token_id = None
    for tokens in (_WARM_UP_TOKENS, _TIMED_TOKENS):
        config.max_new_tokens = min(tokens, writer.config.max_new_tokens)
        Writer(writer.tokenizer, writer.teacher, timed, config).answer(rows[:1])
    return {"tokens_per_second": timed.tokens_per_second}
