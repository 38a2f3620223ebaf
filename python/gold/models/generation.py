"""Samples from a model: by gold's own loop where it can, and otherwise by transformers' `generate`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from gold.data.batch import IGNORE_INDEX, Batch, pad, pad_prompts, unpad
from gold.data.pixels import PIXELS, Pixels, joined_pixels
from gold.models.causal_rows import without_cudnn_attention
from gold.models.decoder import can_decode
from gold.models.decoding import decode
from gold.models.loading import base_of
from gold.models.onednn_linear import fast_linear_layers
from gold.models.precision.centring import PreciseHead
from gold.models.sharding.weights import is_sharded
from gold.models.top_p import generate_arguments, is_plain
from gold.models.transfer import for_model
from gold.tokens.vocabulary import Vocabulary


class Generations(NamedTuple):
    ids: list[list[int]]
    """For each prompt, the completion with its stop token if it has one."""
    log_probabilities: list[list[float]] | None = None
    """Of each id at temperature 1, if the sampler keeps weights of its own."""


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


@torch.no_grad()
def generate(model: Any, inputs: Batch, config: GenerationConfig) -> tuple[Tensor, Tensor, Tensor]:
    """The `input_ids`, `attention_mask` and `labels` of the prompts with their samples."""
    prompts = inputs["prompts"].to(model.device)
    prompt_mask = inputs.get("prompt_attention_mask", torch.ones_like(prompts)).to(model.device)
    base = base_of(model)
    sharded = is_sharded(model)
    own_config, was_training = base.generation_config, model.training
    # The model's own settings, such as a repetition penalty, would fill every gap in `config`.
    base.generation_config = GenerationConfig()
    try:
        with (
            nullcontext() if sharded else fast_linear_layers(model, len(prompts), config.max_new_tokens or 0),
            PreciseHead(model.get_output_embeddings()).applied(),
            without_cudnn_attention(),
            # A compiled model would be compiled again for each shape.
            torch.compiler.set_stance("force_eager"),
        ):
            sampled = _continue(model.eval(), prompts, prompt_mask, config, sharded, inputs.get(PIXELS))
    finally:
        base.generation_config = own_config
        model.train(was_training)
    # Weights that are offloaded lie on another device than the one that computes.
    prompts, prompt_mask = prompts.to(sampled.device), prompt_mask.to(sampled.device)
    stops = torch.isin(
        sampled, sampled.new_tensor([] if config.eos_token_id is None else config.eos_token_id)
    )
    kept = stops.cumsum(dim=1) <= stops
    labels = torch.cat([torch.full_like(prompts, IGNORE_INDEX), sampled.where(kept, IGNORE_INDEX)], dim=1)
    input_ids = torch.cat(
        [prompts, sampled.where(kept, sampled if config.pad_token_id is None else config.pad_token_id)], dim=1
    )
    return input_ids, torch.cat([prompt_mask, kept.to(prompt_mask)], dim=1), labels


def _continue(
    model: Any, prompts: Tensor, mask: Tensor, config: GenerationConfig, sharded: bool, pixels: Pixels | None
) -> Tensor:
    images = {} if pixels is None else for_model(pixels.inputs(prompts), model.device, model.dtype)
    # Every process must join each pass of a sharded model.
    if config.max_new_tokens and is_plain(config) and not (sharded or images) and can_decode(model):
        rows = unpad(prompts, mask)
        if all(rows):
            samples = decode(model, rows, config)
            return pad(samples, config.pad_token_id or 0).to(prompts.device)
    output = model.generate(
        input_ids=prompts, attention_mask=mask, synced_gpus=sharded, **images, **generate_arguments(config)
    )
    return getattr(output, "sequences", output)[:, prompts.shape[1] :]


def through_generate(labels_for: Callable[[Batch], Tensor], prompts: list[list[int]]) -> Generations:
    """`labels_for` gives the labels of `generate`."""
    # A process with no prompt must still take part in gathering sharded weights.
    batch: dict[str, Any] = pad_prompts(prompts or [[0]], pad_id=0)
    if pixels := joined_pixels(prompts):
        batch[PIXELS] = pixels
    labels = labels_for(batch)[: len(prompts)]
    return Generations(unpad(labels, labels != IGNORE_INDEX))


def sample(model: Any, prompts: list[list[int]], config: GenerationConfig) -> Generations:
    return through_generate(lambda batch: generate(model, batch, config)[2], prompts)
