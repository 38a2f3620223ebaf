"""Samples from a model in this process: by gold's own loop where it can, or else by transformers'."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from gold.data.pixels import PIXELS, Pixels, joined_pixels
from gold.data.tensors import IGNORE_INDEX, Tensors, pad, pad_prompts, unpad
from gold.generation.base import Generations, Generator
from gold.models.causal_rows import without_cudnn_attention
from gold.models.decoder import can_decode
from gold.models.decoding import decode, stop_ids_of
from gold.models.loading import base_of
from gold.models.onednn_linear import fast_linear_layers
from gold.models.precision.centring import PreciseHead
from gold.models.sharding.weights import is_sharded
from gold.models.top_p import generate_arguments, is_plain
from gold.models.transfer import for_model


@dataclass(frozen=True)
class ModelGenerator(Generator):
    model: Any
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """What the model runs under, such as autocast."""

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        with self.context():
            return sample(self.model, prompts, config)


@torch.no_grad()
def sample(
    model: Any, prompts: list[list[int]], config: GenerationConfig, pixels: Pixels | None = None
) -> Generations:
    """Returns what follows each prompt. `pixels` are their images, unless the prompts bring their own."""
    # A process with no prompt must still take part in gathering sharded weights.
    rows, pixels = prompts or [[0]], pixels or joined_pixels(prompts)
    with _ready_to_sample(model, len(rows), config):
        is_simple = is_plain(config) and all(rows) and not (is_sharded(model) or pixels)
        if config.max_new_tokens and is_simple and can_decode(model):
            samples = decode(model, rows, config)
        else:
            samples = _by_transformers(model, rows, config, pixels)
    return Generations(samples[: len(prompts)])


def generate(model: Any, inputs: Tensors, config: GenerationConfig) -> tuple[Tensor, Tensor, Tensor]:
    """`sample` for padded prompts.

    Returns the `input_ids`, `attention_mask` and `labels` with the samples.
    """
    prompts = inputs["prompts"]
    mask = inputs.get("prompt_attention_mask", torch.ones_like(prompts))
    samples = sample(model, unpad(prompts, mask), config, inputs.get(PIXELS)).ids
    labels = pad(samples, IGNORE_INDEX).to(prompts.device)
    is_sampled = labels != IGNORE_INDEX
    return (
        torch.cat([prompts, labels.where(is_sampled, config.pad_token_id or 0)], dim=1),
        torch.cat([mask, is_sampled.to(mask)], dim=1),
        torch.cat([torch.full_like(prompts, IGNORE_INDEX), labels], dim=1),
    )


@contextmanager
def _ready_to_sample(model: Any, rows: int, config: GenerationConfig) -> Iterator[None]:
    base = base_of(model)
    own_config, was_training = base.generation_config, model.training
    # The model's own settings, such as a repetition penalty, would fill every gap in `config`.
    base.generation_config = GenerationConfig()
    try:
        with (
            nullcontext()
            if is_sharded(model)
            else fast_linear_layers(model, rows, config.max_new_tokens or 0),
            PreciseHead(model.get_output_embeddings()).applied(),
            without_cudnn_attention(),
            # A compiled model would be compiled again for each shape.
            torch.compiler.set_stance("force_eager"),
        ):
            model.eval()
            yield
    finally:
        base.generation_config = own_config
        model.train(was_training)


def _by_transformers(
    model: Any, prompts: list[list[int]], config: GenerationConfig, pixels: Pixels | None
) -> list[list[int]]:
    ids, mask = (values.to(model.device) for values in pad_prompts(prompts, pad_id=0).values())
    images = {} if pixels is None else for_model(pixels.inputs(ids), model.device, model.dtype)
    # Every process must join each pass of a sharded model.
    output = model.generate(
        input_ids=ids,
        attention_mask=mask,
        synced_gpus=is_sharded(model),
        **images,
        **generate_arguments(config),
    )
    stop_ids, samples = stop_ids_of(config), []
    for row in getattr(output, "sequences", output)[:, ids.shape[1] :].tolist():
        end = next((place + 1 for place, id in enumerate(row) if id in stop_ids), len(row))
        samples.append(row[:end])
    return samples
