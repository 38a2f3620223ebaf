"""Sampling: who writes a step's completions, and one generation call for all of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from gold import nucleus
from gold.config import GOLDConfig
from gold.data.batch import IGNORED, PREFIXES, Batch, pack_prompts, unpack_prompts, unpad
from gold.data.collator import GOLDCollator
from gold.data.survey import NOTHING_TO_SAMPLE
from gold.vocabulary import Vocabulary

Source = Literal["student", "teacher", "data"]
Sampler = Callable[[Batch], Tensor]
"""From `prompts` and `prompt_attention_mask` to labels that hold the sampled ids."""


def draw_source(args: GOLDConfig, step: int) -> Source:
    """Where a step's completions come from. Every process draws the same."""
    if np.random.default_rng([args.seed, step]).random() < args.lmbda:
        return "student"
    return "teacher" if args.seq_kd else "data"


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
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    own_config, was_training = base.generation_config, model.training
    # The model's own settings, such as a repetition penalty, would fill every gap in `config`.
    base.generation_config = GenerationConfig()
    try:
        output = model.eval().generate(
            input_ids=prompts, attention_mask=prompt_mask, **nucleus.generate_arguments(config)
        )
    finally:
        base.generation_config = own_config
        model.train(was_training)
    input_ids = getattr(output, "sequences", output)
    sampled = input_ids[:, prompts.shape[1] :]
    stops = torch.isin(
        sampled, sampled.new_tensor([] if config.eos_token_id is None else config.eos_token_id)
    )
    kept = stops.cumsum(dim=1) <= stops
    labels = torch.cat([torch.full_like(prompts, IGNORED), sampled.where(kept, IGNORED)], dim=1)
    return input_ids, torch.cat([prompt_mask, kept.to(prompt_mask)], dim=1), labels


def fill_completions(
    batches: Sequence[Batch],
    source: Source,
    args: GOLDConfig,
    collator: GOLDCollator,
    samplers: dict[str, Sampler],
    context_lengths: dict[str, int | None],
) -> list[Batch]:
    """Gives `batches` the completions of `source`. Rows with none in the data are always sampled."""
    wanted = [[source != "data" or not has for has in batch["has_completion"].tolist()] for batch in batches]
    if not any(map(any, wanted)):
        return list(batches)
    if not args.can_sample:
        raise ValueError(f"a row {NOTHING_TO_SAMPLE}")
    by_teacher = source == "teacher" or (source == "data" and args.seq_kd and args.lmbda < 1)
    writer, reader = ("teacher", "student") if by_teacher else ("student", "teacher")
    prompts = [
        prompt
        for batch, rows in zip(batches, wanted, strict=True)
        for prompt, is_wanted in zip(unpack_prompts(batch, PREFIXES[writer]), rows, strict=True)
        if is_wanted
    ]
    labels = samplers[writer](pack_prompts(prompts, pad_id=0))
    completions = iter(unpad(labels, labels != IGNORED))
    return [
        collator.with_completions(
            batch,
            [next(completions) if is_wanted else None for is_wanted in rows],
            sampled_by=writer,
            reader_max_length=context_lengths[reader],
        )
        for batch, rows in zip(batches, wanted, strict=True)
    ]
