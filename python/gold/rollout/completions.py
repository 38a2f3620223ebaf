"""Who writes a step's completions, and one call to that sampler for all of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import torch

from gold.config import GOLDConfig
from gold.data.batch import IGNORE_INDEX, PREFIXES, Batch, unpad_prompts
from gold.data.collator import GOLDCollator
from gold.data.scan import NOTHING_TO_SAMPLE
from gold.rollout.engine import Sampler

Source = Literal["student", "teacher", "data"]


def draw_source(args: GOLDConfig, step: int, steps: int) -> Source:
    """Where the completions of one of `steps` steps come from. Every process draws the same."""
    warmup = args.lmbda_warmup_steps
    is_warm = step >= (warmup if warmup >= 1 else warmup * steps)
    if is_warm and np.random.default_rng([args.seed, step]).random() < args.lmbda:
        return "student"
    return "teacher" if args.seq_kd else "data"


def fill_completions(
    batches: Sequence[Batch],
    source: Source,
    args: GOLDConfig,
    collator: GOLDCollator,
    samplers: Mapping[str, Sampler],
    context_lengths: Mapping[str, int | None],
    on_any_process: Callable[[bool], bool],
) -> list[Batch]:
    """Gives `batches` the completions of `source`. Rows with none in the data are always sampled."""
    wanted = [[source != "data" or not has for has in batch["has_completion"].tolist()] for batch in batches]
    if not on_any_process(any(map(any, wanted))):
        return list(batches)
    if not args.can_sample:
        raise ValueError(f"a row {NOTHING_TO_SAMPLE}")
    by_teacher = source == "teacher" or (source == "data" and args.seq_kd and args.has_off_policy_steps)
    writer, reader = ("teacher", "student") if by_teacher else ("student", "teacher")
    prompts = [
        prompt
        for batch, rows in zip(batches, wanted, strict=True)
        for prompt, is_wanted in zip(unpad_prompts(batch, PREFIXES[writer]), rows, strict=True)
        if is_wanted
    ]
    try:
        samples = samplers[writer](prompts)
    except FloatingPointError as error:
        raise FloatingPointError(f"the {writer} cannot sample: {error}") from None
    completions, scores = iter(samples.ids), iter(samples.log_probabilities or ())
    filled: list[Batch] = []
    for batch, rows in zip(batches, wanted, strict=True):
        batch = collator.with_completions(
            batch,
            [next(completions) if is_wanted else None for is_wanted in rows],
            sampled_by=writer,
            reader_max_length=context_lengths[reader],
        )
        if samples.log_probabilities is not None:
            by_row = [next(scores) if is_wanted else [] for is_wanted in rows]
            batch["sampler_log_probabilities"] = _beside_labels(by_row, batch["labels"])
        filled.append(batch)
    return filled


def _beside_labels(rows: list[list[float]], labels: torch.Tensor) -> torch.Tensor:
    """Each row's values at its supervised positions, and NaN elsewhere."""
    values = torch.full(labels.shape, torch.nan)
    for row, (scores, supervised) in enumerate(zip(rows, labels.cpu() != IGNORE_INDEX, strict=True)):
        if scores:
            values[row, supervised] = torch.tensor(scores[: supervised.sum()])
    return values.to(labels.device)
