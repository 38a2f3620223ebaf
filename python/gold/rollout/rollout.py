"""Who writes a step's completions, and one call to that writer for all of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice
from typing import Literal

import numpy as np
import torch

from gold.data.batch import IGNORE_INDEX
from gold.data.collator import GOLDCollator
from gold.data.episode import Episode
from gold.data.scan import NOTHING_TO_SAMPLE
from gold.loss.plan import EpisodeBatch
from gold.options.sampling import SamplingOptions
from gold.rollout.writer import Writer, episodes_of

Source = Literal["student", "teacher", "data"]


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
    writers: Mapping[str, Writer]
    """The student and each teacher, by their names."""
    on_any_process: Callable[[bool], bool]

    def complete(self, batches: Sequence[EpisodeBatch], source: Source) -> list[EpisodeBatch]:
        """Gives `batches` the completions of `source`. Rows with none in the data are always sampled."""
        return self.submit(batches, source)()

    def submit(self, batches: Sequence[EpisodeBatch], source: Source) -> Callable[[], list[EpisodeBatch]]:
        """Starts on that. The result waits for the writers."""
        options, tensors = self.options, [batch.tensors for batch in batches]
        wanted = [
            source != "data" or not has for batch in tensors for has in batch["has_completion"].tolist()
        ]
        can_write = options.can_sample or options.teacher_fills_in
        # Agreeing waits for the device, so it is left out where all processes know the answer.
        if source == "data" and not (self.on_any_process(any(wanted)) if can_write else any(wanted)):
            return lambda: list(batches)
        if not can_write:
            raise ValueError(f"a row {NOTHING_TO_SAMPLE}")
        by_teacher = source == "teacher" or (
            source == "data" and options.seq_kd is not False and options.has_off_policy_steps
        )
        role = "teacher" if by_teacher else "student"
        names = [name for batch in tensors for name in self.collator._choose_writers(batch, role)]
        episodes, started = [each for batch in batches for each in episodes_of(batch)], []
        for name in (name for name in self.writers if (name != "student") == by_teacher):
            chosen = [is_wanted and own == name for own, is_wanted in zip(names, wanted, strict=True)]
            if name != role and not self.on_any_process(any(chosen)):
                continue
            writer = self.writers[name]
            prompts = compress(chain.from_iterable(map(writer.prompts, tensors)), chosen)
            try:
                started.append((name, chosen, writer.submit(list(compress(episodes, chosen)), list(prompts))))
            except FloatingPointError as error:
                raise FloatingPointError(f"the {name} cannot sample: {error}") from None

        def finish() -> list[EpisodeBatch]:
            filled = list(batches)
            for name, chosen, wait in started:
                finished = iter(wait())
                rows = (next(finished) if is_chosen else None for is_chosen in chosen)
                filled = [
                    self._fill(each, list(islice(rows, len(each.tensors["input_ids"]))), name)
                    for each in filled
                ]
            return filled

        return finish

    def _fill(self, loaded: EpisodeBatch, finished: Sequence[Episode | None], writer: str) -> EpisodeBatch:
        """A row that is None stays as it is."""
        episodes = [new or old for new, old in zip(finished, loaded.episodes, strict=False)]
        samples = [each and each.sample for each in finished]
        if any(sample.turns for sample in samples if sample):
            # Several turns need the templates again, and an environment may have changed the prompt.
            batch = {**loaded.tensors, **self.collator._collate(episodes), "weight": loaded.tensors["weight"]}
        else:
            ids = [sample.ids if sample else None for sample in samples]
            batch = self.collator.with_completions(loaded.tensors, ids, sampled_by=writer)
        if any(scores := [sample.log_probabilities if sample else None for sample in samples]):
            batch["sampler_log_probabilities"] = _beside_labels(scores, batch["labels"])
        return EpisodeBatch(batch, episodes)


def _beside_labels(rows: Sequence[Sequence[float] | None], labels: torch.Tensor) -> torch.Tensor:
    """Each row's values at its supervised positions, and NaN elsewhere."""
    values = torch.full(labels.shape, torch.nan)
    for row, (scores, supervised) in enumerate(zip(rows, labels != IGNORE_INDEX, strict=True)):
        if scores:
            values[row, supervised] = torch.tensor(scores[: supervised.sum()])
    return values
