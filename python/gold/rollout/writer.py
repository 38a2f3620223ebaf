"""The one way from episodes to finished episodes, for training, evaluation and reports alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from gold.data.adapter import collate_with_episodes
from gold.data.batch import Batch
from gold.data.collator import GOLDCollator
from gold.data.encoder import Encoder
from gold.data.episode import Episode
from gold.data.pixels import prompts_of
from gold.data.samples import with_sample
from gold.loss.plan import EpisodeBatch
from gold.models.generation import Generations

Sampler = Callable[..., Generations | Callable[[], Generations]]
"""From prompts and a `config` to samples, or at once to a function that waits for them.

All processes call it together, even those with no prompt.
"""


@dataclass(frozen=True)
class Writer:
    """A model that finishes episodes, each in one turn."""

    collator: GOLDCollator
    name: str
    """As the collator knows it."""
    sampler: Sampler
    config: GenerationConfig

    @property
    def encoder(self) -> Encoder:
        return self.collator._writer(self.name)[1]

    def prompts(self, batch: Batch) -> list[list[int]]:
        prefix, encoder = self.collator._writer(self.name)
        return prompts_of(batch, prefix, encoder.vocabulary)

    def submit(self, episodes: Sequence[Episode], prompts: list[list[int]]) -> Callable[[], list[Episode]]:
        """Starts on `episodes`, whose ids are `prompts`. The result waits for the sampler."""
        samples = self._sample(prompts, self.config)

        def finish() -> list[Episode]:
            ids, scores = samples()
            return [
                with_sample(self.encoder, episode, prompt, ids[row], scores[row] if scores else None)
                for row, (episode, prompt) in enumerate(zip(episodes, prompts, strict=True))
            ]

        return finish

    def answer(self, rows: Sequence[Mapping[str, Any]]) -> list[Episode]:
        batch = EpisodeBatch(*collate_with_episodes(self.collator, rows))
        return self.submit(episodes_of(batch), self.prompts(batch.tensors))()

    def _sample(self, prompts: list[list[int]], config: GenerationConfig) -> Callable[[], Generations]:
        samples = self.sampler(prompts, config=config)
        return samples if callable(samples) else lambda: samples


def episodes_of(batch: EpisodeBatch) -> Sequence[Episode]:
    """Where a user's collator or loader chose the text, they have an empty prompt."""
    return batch.episodes or [
        Episode([] if is_chat else "", None) for is_chat in batch.tensors["conversational"].tolist()
    ]
