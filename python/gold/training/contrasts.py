"""Finds contrasts: prompts that differ from a real one in a single word, and get another answer.

A few prompts leave out much of their task: they have "or less" but never "or more", or five of the twelve
months. Mixing seldom comes upon such a word. So the teacher is asked about many, once, before the first step.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from random import Random
from typing import NamedTuple

import numpy as np
import torch

from gold.data.example import Example
from gold.data.tensors import pad
from gold.data.variation import PromptMixer, words_in
from gold.models.collectives import as_on_main_process
from gold.rollout.rollout import Writer
from gold.teachers.base import Request
from gold.teachers.local import LocalTeacher

_MOST_REAL_PROMPTS, _PROMPTS_AT_A_TIME, _SCORED_AT_A_TIME = 64, 32, 8
# A teacher that is less sure than this changes its answers for no reason.
_DOUBT_WHEN_SURE = -math.log(0.95)
_LEAST_DOUBT_ALLOWED = 0.005
# With more tokens, an answer's logits would take too much memory.
_LONGEST_ANSWER = 256


class Swap(NamedTuple):
    """A real prompt with one other word, and what the teacher made of it."""

    prompt: str
    old: str
    new: str
    makes_sense: bool
    changes_answer: bool

    @property
    def is_contrast(self) -> bool:
        return self.makes_sense and self.changes_answer


class Reply(NamedTuple):
    example: Example
    """As it was asked."""
    text: str
    prompt: list[int]
    ids: list[int]
    """Empty if the answer was cut off."""


@dataclass(frozen=True)
class Examiner:
    """Has a teacher answer new prompts, and compares its doubts with those about real ones.

    All processes use it together, with the same arguments.
    """

    teacher: LocalTeacher
    for_real_prompts: Writer
    for_new_prompts: Writer
    """Both write the teacher's greedy answers. Only the first keeps them for the run."""
    examples: Sequence[Example]
    """Of one task."""
    seed: int

    @cached_property
    def real(self) -> list[Reply]:
        chosen = Random(self.seed).sample(self.examples, min(len(self.examples), _MOST_REAL_PROMPTS))
        return answers_of(self.for_real_prompts, chosen)

    @cached_property
    def _doubts(self) -> list[float]:
        return doubts_about(self.teacher, self.real)

    @property
    def is_sure(self) -> bool:
        return is_sure(self._doubts)

    @property
    def has_short_answers(self) -> bool:
        """Whether most of the real answers end soon enough for the teacher's doubt to be measured."""
        return 2 * sum(map(math.isfinite, self._doubts)) > len(self._doubts)

    def answer(self, examples: list[Example]) -> list[Reply]:
        return answers_of(self.for_new_prompts, examples)

    def make_sense(self, answers: list[Reply]) -> list[bool]:
        """Whether the teacher is about as sure of each of the `answers` as of the real ones.

        Doubt mostly shows that a new prompt made no sense.
        """
        usual = sorted(filter(math.isfinite, self._doubts))
        allowed = max(usual[int(0.9 * len(usual))], 2 * statistics.median(usual), _LEAST_DOUBT_ALLOWED)
        return [doubt <= allowed for doubt in doubts_about(self.teacher, answers)]


def try_swaps(examiner: Examiner, mixer: PromptMixer, tries: int) -> list[Swap]:
    """Puts a similar word into a real prompt, so many times, if the teacher is sure enough to judge."""
    if not examiner.is_sure:
        return []
    planned = list(islice(_words_to_swap(examiner.real, mixer, Random(examiner.seed)), tries))
    answers = examiner.answer(
        [real.example.with_question(partial(mixer.with_word, old=old, new=new)) for real, old, new in planned]
    )
    verdicts = examiner.make_sense(answers)
    return [
        Swap(answer.example.question, old, new, makes_sense, answer.ids != real.ids)
        for (real, old, new), answer, makes_sense in zip(planned, answers, verdicts, strict=True)
    ]


def _words_to_swap(real: list[Reply], mixer: PromptMixer, random: Random) -> Iterator[tuple[Reply, str, str]]:
    """Yields a real prompt's answer, a word of that prompt and another. The most similar come first."""
    having: dict[str, list[Reply]] = {}
    similar = mixer.similar_words
    for answer in real:
        question = answer.example.question
        # Another word for one that the answer copies would change it, and show nothing new.
        for word in sorted(words_in(question) - words_in(answer.text)):
            if word in similar and mixer.with_word(question, word, "") != question:
                having.setdefault(word, []).append(answer)
    changes = [(rank, word, other) for word in having for rank, other in enumerate(similar[word])]
    for _, word, other in sorted(changes):
        yield random.choice(having[word]), word, other


def answers_of(writer: Writer, examples: list[Example]) -> list[Reply]:
    # A row's other columns may hold anything, and could not be sent to other processes.
    examples, answers = [replace(example.unanswered(), row={}) for example in examples], []
    for first in range(0, len(examples), _PROMPTS_AT_A_TIME):
        rows = list(map(writer.tokenizer.tokenize_unopened, examples[first : first + _PROMPTS_AT_A_TIME]))
        for row, written in zip(rows, writer.submit(rows)(), strict=True):
            assert written.sample is not None
            ids = [] if written.is_cut_off else written.sample.ids
            answers.append(Reply(row.example, written.sample.text, row.prompt(writer.teacher), ids))
    return as_on_main_process(answers)


@torch.no_grad()
def doubts_about(teacher: LocalTeacher, answers: list[Reply]) -> list[float]:
    """Returns each answer's negative log-probability, or infinity for one that is cut off or long."""
    doubts = [math.inf] * len(answers)
    whole = [at for at, answer in enumerate(answers) if 0 < len(answer.ids) <= _LONGEST_ANSWER]
    for first in range(0, len(whole), _SCORED_AT_A_TIME):
        places = whole[first : first + _SCORED_AT_A_TIME]
        batch = [answers[at] for at in places]
        with teacher.submit(_request(batch)) as predictions:
            start = 0
            for at, answer in zip(places, batch, strict=True):
                logits = predictions.logits(slice(start, start + len(answer.ids))).float()
                targets = torch.tensor(answer.ids, device=logits.device)
                doubts[at] = torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
                start += len(answer.ids)
    # Rounding may differ between devices.
    return as_on_main_process(doubts)


def is_sure(doubts: Sequence[float]) -> bool:
    """Whether a teacher with those doubts about its answers is sure of a quarter of them."""
    return 4 * sum(doubt <= _DOUBT_WHEN_SURE for doubt in doubts) >= max(len(doubts), 2)


def _request(answers: list[Reply]) -> Request:
    texts = [answer.prompt + answer.ids for answer in answers]
    ids, mask = pad(texts, 0), pad([[1] * len(text) for text in texts], 0)
    positions = [
        row * ids.shape[1] + np.arange(len(answer.prompt), len(text)) - 1
        for row, (answer, text) in enumerate(zip(answers, texts, strict=True))
    ]
    return Request(ids, mask, np.concatenate(positions), ())
