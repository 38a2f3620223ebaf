"""Who writes a step's completions, and one call to that sampler for all of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, cast

import numpy as np
import torch
from transformers import GenerationConfig

from gold.data.batch import IGNORE_INDEX, unpad_prompts
from gold.data.collator import GOLDCollator
from gold.data.pixels import prompts_of
from gold.data.samples import with_sample
from gold.data.scan import NOTHING_TO_SAMPLE
from gold.loss.plan import EpisodeBatch
from gold.models.generation import Generations
from gold.options.sampling import SamplingOptions
from gold.rollout.tool_loop import ToolLoop

Source = Literal["student", "teacher", "data"]
Sampler = Callable[..., Generations]
"""From prompts and a `config` to samples. All processes call it together, even those with no prompt."""
BackgroundSampler = Callable[..., Callable[[], Generations]]
"""The same, but it returns at once, with a function that waits for the samples."""


def draw_source(options: SamplingOptions, seed: int, step: int, steps: int) -> Source:
    """Where the completions of one of `steps` steps come from. Every process draws the same."""
    warmup = options.lmbda_warmup_steps
    is_warm = step >= (warmup if warmup >= 1 else warmup * steps)
    if is_warm and np.random.default_rng([seed, step]).random() < options.lmbda:
        return "student"
    return "teacher" if options.seq_kd else "data"


@dataclass(frozen=True)
class Rollout:
    options: SamplingOptions
    collator: GOLDCollator
    samplers: Mapping[str, Sampler | BackgroundSampler]
    """The student's and each teacher's, by the collator's names for them."""
    configs: Mapping[str, GenerationConfig]
    on_any_process: Callable[[bool], bool]
    tool_loop: ToolLoop | None = None

    def complete(self, batches: Sequence[EpisodeBatch], source: Source) -> list[EpisodeBatch]:
        """Gives `batches` the completions of `source`. Rows with none in the data are always sampled."""
        return self.submit(batches, source)()

    def submit(self, batches: Sequence[EpisodeBatch], source: Source) -> Callable[[], list[EpisodeBatch]]:
        """Starts on that. The result waits for the sampler."""
        options, tensors = self.options, [batch.tensors for batch in batches]
        wanted = [
            [source != "data" or not has for has in batch["has_completion"].tolist()] for batch in tensors
        ]
        has_gaps = any(map(any, wanted))
        # Agreeing waits for the device, so it is left out where all processes know the answer.
        if source == "data" and not (self.on_any_process(has_gaps) if options.can_sample else has_gaps):
            return lambda: list(batches)
        if not options.can_sample:
            raise ValueError(f"a row {NOTHING_TO_SAMPLE}")
        by_teacher = source == "teacher" or (
            source == "data" and options.seq_kd and options.has_off_policy_steps
        )
        role = "teacher" if by_teacher else "student"
        writers = [
            [
                name if is_wanted else None
                for name, is_wanted in zip(self.collator._choose_writers(batch, role), rows, strict=True)
            ]
            for batch, rows in zip(tensors, wanted, strict=True)
        ]
        started = {}
        for name in (name for name in self.samplers if (name != "student") == by_teacher):
            chosen = [[writer == name for writer in rows] for rows in writers]
            prefix, encoder = self.collator._writer(name)
            prompts = [
                prompt
                for batch, rows in zip(tensors, chosen, strict=True)
                for prompt in compress(prompts_of(batch, prefix, encoder.vocabulary), rows)
            ]
            if name != role and not self.on_any_process(bool(prompts)):
                continue
            try:
                if self.tool_loop is None:
                    started[name] = chosen, self.samplers[name](prompts, config=self.configs[name])
                else:
                    batches = self._use_tools(self.tool_loop, batches, chosen, name)
            except FloatingPointError as error:
                raise FloatingPointError(f"the {name} cannot sample: {error}") from None

        def finish() -> list[EpisodeBatch]:
            filled = list(batches)
            for name, (chosen, samples) in started.items():
                filled = self._fill(filled, chosen, name, samples() if callable(samples) else samples)
            return filled

        return finish

    def _use_tools(
        self, loop: ToolLoop, batches: Sequence[EpisodeBatch], wanted: list[list[bool]], writer: str
    ) -> list[EpisodeBatch]:
        """An environment changes the prompt too, so the rows are collated again."""
        if not all(batch.episodes for batch in batches):
            raise ValueError(
                "tools cannot follow rows through a loader of your own, or with dispatch_batches"
            )
        asked = [
            each
            for batch, rows in zip(batches, wanted, strict=True)
            for each in compress(batch.episodes, rows)
        ]
        sampler = cast(Sampler, self.samplers[writer])
        found, scores = loop.run(asked, self.collator, writer, sampler, self.configs[writer])
        finished, by_sample, filled = iter(found), iter(scores or ()), []
        for loaded, rows in zip(batches, wanted, strict=True):
            episodes = [
                next(finished) if is_wanted else each
                for each, is_wanted in zip(loaded.episodes, rows, strict=True)
            ]
            batch = {**loaded.tensors, **self.collator._collate(episodes), "weight": loaded.tensors["weight"]}
            if scores is not None:
                by_row = [next(by_sample) if is_wanted else [] for is_wanted in rows]
                batch["sampler_log_probabilities"] = _beside_labels(by_row, batch["labels"])
            filled.append(EpisodeBatch(batch, episodes))
        return filled

    def _fill(
        self, batches: Sequence[EpisodeBatch], wanted: list[list[bool]], writer: str, samples: Generations
    ) -> list[EpisodeBatch]:
        completions, scores = iter(samples.ids), iter(samples.log_probabilities or ())
        filled, (prefix, encoder) = [], self.collator._writer(writer)
        for loaded, rows in zip(batches, wanted, strict=True):
            ids = [next(completions) if is_wanted else None for is_wanted in rows]
            batch = self.collator.with_completions(loaded.tensors, ids, sampled_by=writer)
            if samples.log_probabilities is not None:
                by_row = [next(scores) if is_wanted else [] for is_wanted in rows]
                batch["sampler_log_probabilities"] = _beside_labels(by_row, batch["labels"])
            episodes = [
                episode
                if sample is None
                else replace(
                    with_sample(encoder, episode, prompt, sample), sampled_by=encoder.vocabulary.role
                )
                for episode, prompt, sample in zip(
                    loaded.episodes, unpad_prompts(batch, prefix), ids, strict=False
                )
            ]
            filled.append(EpisodeBatch(batch, episodes))
        return filled


def _beside_labels(rows: list[list[float]], labels: torch.Tensor) -> torch.Tensor:
    """Each row's values at its supervised positions, and NaN elsewhere."""
    values = torch.full(labels.shape, torch.nan)
    for row, (scores, supervised) in enumerate(zip(rows, labels != IGNORE_INDEX, strict=True)):
        if scores:
            values[row, supervised] = torch.tensor(scores[: supervised.sum()])
    return values
