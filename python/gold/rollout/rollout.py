"""Has models finish examples, for training, evaluation and reports alike, and decides who writes each."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np
from transformers import GenerationConfig

from gold.data.encoder import Encoder
from gold.data.example import Example
from gold.data.images import fingerprint
from gold.data.routing import Router
from gold.data.samples import with_sample
from gold.data.tensors import Pixels, Prompt
from gold.data.tokenize import STUDENT, TEACHER, ExampleTokenizer, TokenizedExample
from gold.data.validators import NOTHING_TO_SAMPLE
from gold.generation.base import Generator, as_greedy
from gold.models.collectives import on_any_process
from gold.options.sampling import SamplingOptions
from gold.options.teachers import teacher_name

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
            finished = []
            for at, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
                room = self._room_after(prompt)
                own_scores = scores[at][:room] if scores else None
                finished.append(
                    with_sample(self.encoder, row.example, prompt, ids[at][:room], own_scores, self.teacher)
                )
            return finished

        return finish

    def _room_after(self, prompt: list[int]) -> int | None:
        """Rotary positions let a model write on past what the run may read."""
        pair = self.tokenizer.pairs[self.teacher or 0]
        # A teacher that is judged may be given more room than any row that is taught.
        is_taught = self.config.max_new_tokens <= pair.options.max_completion_length
        return pair.room_after(prompt, STUDENT if self.teacher is None else TEACHER) if is_taught else None

    def answer(self, rows: Sequence[Mapping[str, Any]]) -> list[Example]:
        """Returns rows of the data as examples with this model's answers."""
        return self.submit(self.tokenizer.tokenize_rows(rows))()

    def _prompt(self, row: TokenizedExample) -> Prompt:
        prompt, vision = Prompt(row.prompt(self.teacher)), self.encoder.vocabulary.vision
        if vision is not None and row.example.images:
            prompt.pixels = Pixels(vision, row.example.images)
        return prompt


# Decides who writes each of a step's completions, and calls each writer once for all of its rows.


Source = Literal["student", "teacher", "data"]


def greedy_in_room(sampling: GenerationConfig, tokenizer: ExampleTokenizer) -> GenerationConfig:
    """Returns greedy settings, with all the room that the run's rows leave for an answer."""
    config = as_greedy(sampling)
    config.max_new_tokens = tokenizer.pairs[0].completion_room
    return config


def draw_source(options: SamplingOptions, seed: int, step: int, steps: int) -> Source:
    """Returns where the completions of `step`, of `steps` in all, come from. Every process draws the same."""
    warmup = options.lmbda_warmup_steps
    is_warm = step >= (warmup if warmup >= 1 else warmup * steps)
    if is_warm and np.random.default_rng([seed, step]).random() < options.lmbda:
        return "student"
    return "teacher" if options.seq_kd else "data"


BY_STUDENT: Final = None
"""In the place of a teacher's index, as who writes."""


@dataclass(frozen=True)
class Rollout:
    options: SamplingOptions
    router: Router
    writer: Callable[[int | None], Writer]
    """Gives the writer of the teacher with an index, or for None the student's."""

    def submit(self, rows: Sequence[TokenizedExample], source: Source) -> Pending:
        """Has the writers start on the completions of `source`. A row with none in the data always gets one.

        The result gives every row's example, and those that nobody wrote for as they were.
        """
        examples = [row.example for row in rows]
        wanted = [place for place, row in enumerate(rows) if source != "data" or not row.has_completion]
        started = []
        for teacher, places in self._assign(rows, wanted, source).items():
            try:
                started.append((places, self.writer(teacher).submit([rows[place] for place in places])))
            except FloatingPointError as error:
                name = "the student" if teacher is BY_STUDENT else teacher_name(self.router.ids[teacher])
                raise FloatingPointError(f"{name} cannot sample: {error}") from None

        def finish() -> list[Example]:
            for places, wait in started:
                for place, example in zip(places, wait(), strict=True):
                    examples[place] = example
            return examples

        return finish

    def _assign(
        self, rows: Sequence[TokenizedExample], wanted: list[int], source: Source
    ) -> dict[int | None, list[int]]:
        """Returns the writers that all processes must call, each with the places of this process's rows."""
        options = self.options
        if not (options.can_sample or options.teacher_fills_in):
            if wanted:
                raise ValueError(f"a row {NOTHING_TO_SAMPLE}")
            return {}
        # Agreeing waits for the device, so it is left out where all processes know the answer.
        if source == "data" and not on_any_process(bool(wanted)):
            return {}
        wanted = [place for place in wanted if not self.router.has_store(rows[place].shares)]
        teacher_may_write = options.seq_kd is not False and options.has_off_policy_steps
        if source == "student" or (source == "data" and not teacher_may_write):
            return {BY_STUDENT: wanted}
        by_teacher: dict[int | None, list[int]] = {index: [] for index in range(len(self.router.ids))}
        for place in wanted:
            by_teacher[draw_teacher(rows[place])].append(place)
        if len(by_teacher) == 1:
            return by_teacher
        return {index: places for index, places in by_teacher.items() if on_any_process(bool(places))}


def draw_teacher(row: TokenizedExample) -> int:
    """Picks one of the row's teachers by their shares.

    The prompt with its images is the seed, so it is always the same one.
    """
    images = "".join(map(fingerprint, row.example.images)).encode(errors="replace")
    seed = zlib.crc32(np.array(row.student.prompt).tobytes() + images)
    return int(np.random.default_rng(seed).choice(len(row.shares), p=row.shares))
