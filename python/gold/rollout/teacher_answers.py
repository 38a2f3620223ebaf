"""The answers that a teacher writes for rows that have none. Each is written once, and kept with the run."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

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


def answer_room(longest: int) -> int:
    """The tokens to allow an answer that should be like others, of which the `longest` has so many."""
    return max(2 * longest, LEAST_ANSWER_ROOM)


class TeacherAnswers:
    """Every process holds all of them, since a row may go to another process in each epoch."""

    def __init__(self) -> None:
        self.ids: dict[str, list[int]] = {}
        self.prompts: dict[str, list[str]] = {}
        """The written prompts and the contrasts, by a checksum of what they were made from."""

    def forget(self) -> None:
        self.ids = {}

    def save(self, checkpoint: Path) -> None:
        if self.ids or self.prompts:
            saved = {"format_version": FORMAT_VERSION, "ids": self.ids, "prompts": self.prompts}
            (checkpoint / FILE_NAME).write_text(json.dumps(saved))

    def restore(self, checkpoint: Path) -> None:
        path = checkpoint / FILE_NAME
        if not path.exists():
            return
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has format {saved['format_version']}, which needs a newer gold")
        self.ids, self.prompts = saved["ids"], saved.get("prompts", {})


@dataclass(frozen=True)
class AnsweringOnce(Generator):
    """Asks `generator` only for the answers that `answers` lack."""

    generator: Generator
    answers: TeacherAnswers
    teacher: str
    """Tells one teacher's answers from another's."""
    keeps_answers: bool
    """Whether new ones are remembered."""

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        known, keys = self.answers.ids, [answer_key(self.teacher, prompt, config) for prompt in prompts]
        new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in known}
        written: dict[str, list[int]] = {}
        # A sharded teacher needs every process, even one that has nothing new.
        if any(gather_object([bool(new)])):
            written = dict(zip(new, self.generator.generate(list(new.values()), config).ids, strict=True))
            if self.keeps_answers:
                for share in gather_object([written]):
                    known.update(share)
        return Generations([known[key] if key in known else written[key] for key in keys])


@dataclass(frozen=True)
class WithinUsualLength(Generator):
    """Gives `generator` twice the room that the longest of the known `answers` took.

    A teacher may ramble on about a varied prompt that makes no sense, and the whole step would wait for it.
    """

    generator: Generator
    answers: TeacherAnswers

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        lengths = [len(without_loop(ids, config.eos_token_id or [])) for ids in self.answers.ids.values()]
        if lengths:
            config = copy.copy(config)
            config.max_new_tokens = min(config.max_new_tokens, answer_room(max(lengths)))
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
