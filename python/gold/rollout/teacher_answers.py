"""The answers that a teacher writes for rows that have none. Each is written once, and kept with the run."""

import copy
import json
from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import GenerationConfig

from gold.data.images import fingerprint
from gold.data.tensors import joined_pixels
from gold.generation.base import Generations, Generator
from gold.models.origin import digest

FILE_NAME = "teacher_answers.json"
FORMAT_VERSION = 1
# An answer that never ends, and repeats this many tokens, is taken to be stuck in a loop.
_LOOP_TOKENS = 16
LEAST_ANSWER_ROOM = 64
Answers = dict[str, list[int]]
"""Each one's ids, by its `answer_key`."""


def answer_room(longest: int) -> int:
    """The tokens to allow an answer that should be like others, of which the `longest` has so many."""
    return max(2 * longest, LEAST_ANSWER_ROOM)


class TeacherAnswers:
    """Every process holds all of them, since a row may go to another process in each epoch."""

    def __init__(self) -> None:
        self.ids: Answers = {}
        self.ahead: Answers = {}
        self.ahead_from: int | None = None
        """The first of the few epochs whose varied prompts `ahead` has the answers to."""
        self.prompts: dict[str, list[Any]] = {}
        """The written prompts and the contrasts, by a checksum of what they were made from."""

    def forget(self) -> None:
        self.ids, self.ahead, self.ahead_from = {}, {}, None

    def usual_room(self, config: GenerationConfig) -> int:
        """The tokens that `config` allows, or fewer if the known answers are all much shorter."""
        lengths = [len(without_loop(ids, config.eos_token_id or [])) for ids in self.ids.values()]
        return min(config.max_new_tokens, answer_room(max(lengths, default=config.max_new_tokens)))

    def save(self, checkpoint: Path) -> None:
        if self.ids or self.prompts or self.ahead:
            saved = {"format_version": FORMAT_VERSION, **vars(self)}
            (checkpoint / FILE_NAME).write_text(json.dumps(saved))

    def restore(self, checkpoint: Path) -> None:
        path = checkpoint / FILE_NAME
        if not path.exists():
            return
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has format {saved['format_version']}, which needs a newer gold")
        self.ids, self.prompts = saved["ids"], saved.get("prompts", {})
        self.ahead, self.ahead_from = saved.get("ahead", {}), saved.get("ahead_from")


@dataclass(frozen=True)
class AnsweringOnce(Generator):
    """Asks `generator` only for the answers that `answers` lack."""

    generator: Generator
    answers: TeacherAnswers
    teacher: str
    """Tells one teacher's answers from another's."""
    keep_in: Answers | None
    """The part of `answers` that new ones are added to, if any."""

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        known = ChainMap(self.answers.ids, self.answers.ahead)
        keys = [answer_key(self.teacher, prompt, config) for prompt in prompts]
        new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in known}
        written: Answers = {}
        # A sharded teacher needs every process, even one that has nothing new.
        if any(gather_object([bool(new)])):
            written = dict(zip(new, self.generator.generate(list(new.values()), config).ids, strict=True))
            if self.keep_in is not None:
                for share in gather_object([written]):
                    self.keep_in.update(share)
        return Generations([known[key] if key in known else written[key] for key in keys])


@dataclass(frozen=True)
class WithinUsualLength(Generator):
    """Gives `generator` twice the room that the longest of the known `answers` took.

    A teacher may ramble on about a varied prompt that makes no sense, and the whole step would wait for it.
    """

    generator: Generator
    answers: TeacherAnswers

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        config = copy.copy(config)
        config.max_new_tokens = self.answers.usual_room(config)
        return self.generator.generate(prompts, config)


@dataclass(frozen=True)
class WithoutLoops(Generator):
    """Cuts each of the answers of `generator` that is stuck."""

    generator: Generator

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        answers = self.generator.generate(prompts, config).ids
        return Generations([without_loop(ids, config.eos_token_id or []) for ids in answers])


def answer_key(model: str, prompt: list[int], config: GenerationConfig) -> str:
    pixels = joined_pixels([prompt])
    images = list(map(fingerprint, pixels.images)) if pixels else []
    return digest([json.dumps([model, config.max_new_tokens, prompt, images]).encode()])


def without_loop(ids: list[int], stop_ids: list[int]) -> list[int]:
    """An answer that ran to the limit, up to where it starts to repeat itself.

    A greedy teacher can get stuck. Such an answer is many times as long as the others, so the student would
    learn little but to get stuck too.
    """
    if not set(ids[-1:]).isdisjoint(stop_ids):
        return ids
    # Only a stretch that the answer also ends with is a loop. Others may be repeated for a reason.
    ending = ids[-_LOOP_TOKENS:]
    places = [at for at in range(len(ids) - _LOOP_TOKENS + 1) if ids[at : at + _LOOP_TOKENS] == ending]
    return ids[: places[1]] if len(places) > 2 else ids
