"""The one way from examples to finished examples, for training, evaluation and reports alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from gold.data.encoder import Encoder
from gold.data.example import Example
from gold.data.pixels import Pixels, Prompt
from gold.data.samples import with_sample
from gold.data.tokenize import ExampleTokenizer, TokenizedExample
from gold.generation.base import Generator

Pending = Callable[[], list[Example]]
"""Waits for a generator, and returns the examples with what it wrote."""


@dataclass(frozen=True)
class Writer:
    """A model that finishes examples, each in one turn."""

    tokenizer: ExampleTokenizer
    teacher: int | None
    """The index of the teacher that writes, or None for the student."""
    generator: Generator
    config: GenerationConfig

    @property
    def encoder(self) -> Encoder:
        return self.tokenizer.encoder(self.teacher)

    def submit(self, rows: Sequence[TokenizedExample]) -> Pending:
        """Has the generator start on the prompts of `rows`. All processes call this together."""
        prompts: list[list[int]] = list(map(self._prompt, rows))
        wait = self.generator.submit(prompts, self.config)

        def finish() -> list[Example]:
            ids, scores = wait()
            return [
                with_sample(
                    self.encoder,
                    row.example,
                    prompts[at],
                    ids[at],
                    scores[at] if scores else None,
                    self.teacher,
                )
                for at, row in enumerate(rows)
            ]

        return finish

    def answer(self, rows: Sequence[Mapping[str, Any]]) -> list[Example]:
        """Returns rows of the data as examples with this model's answers."""
        return self.submit(self.tokenizer.tokenize_rows(rows))()

    def _prompt(self, row: TokenizedExample) -> Prompt:
        prompt, vision = Prompt(row.prompt(self.teacher)), self.encoder.vocabulary.vision
        if vision is not None and row.example.images:
            prompt.pixels = Pixels(vision, row.example.images)
        return prompt
