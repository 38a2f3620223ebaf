"""Has the teacher make up prompts, by going on with a list of real ones.

Mixing brings in no new way to say a thing. A teacher that is tuned for one task cannot be asked for prompts,
since it would answer the request. But it is still a language model, and ends a line that has been begun.
"""

import math
from collections.abc import Collection, Sequence
from itertools import compress
from random import Random

import torch

from gold.data.example import Example
from gold.data.variation import reserved_texts, word_ends
from gold.generation.base import Generator, sampling_config, seeded
from gold.models.collectives import as_on_main_process
from gold.rollout.new_prompts import Inspector
from gold.tokens.chat import leading_bos_id
from gold.tokens.vocabulary import Vocabulary
from gold.training.contrasts import Examiner

_FEWEST_PROMPTS, _EXAMPLES, _MOST_GIVEN_WORDS = 8, 6, 6
# The prompts of a batch follow the same examples, which the teacher then reads once.
_BATCH = 32
_TEMPERATURE, _TOP_P = 0.9, 0.9
# A new prompt may have this many times the tokens of the longest real one.
_ROOM = 1.3
_LONGEST_LIST = 1024


def find_continuations(
    examiner: Examiner, generator: Generator, vocabulary: Vocabulary, tries: int, judged: Collection[str]
) -> list[str]:
    """Returns those of so many new prompts that are like the real ones, also in how sure the teacher is.

    None is among the `judged` ones. All processes call this together, with the same arguments.
    """
    real = sorted({example.question for example in examiner.examples})
    lines = [prompt.strip() for prompt in real]
    if len(real) < _FEWEST_PROMPTS or any("\n" in line for line in lines):
        return []
    # A sure teacher is just as sure of its mistakes on strange prompts, so contrasts serve it better.
    if examiner.is_sure or not examiner.has_short_answers:
        return []
    room = math.ceil(_ROOM * max(len(vocabulary.markup.literal(line)) for line in lines))
    if (_EXAMPLES + 2) * room > min(examiner.teacher.profile.context_length or math.inf, _LONGEST_LIST):
        return []

    random, inspector, prompts = Random(examiner.seed), Inspector(real, judged), []
    for first in range(0, tries, _BATCH):
        with seeded(examiner.teacher.model.device, examiner.seed, first):
            written = _write_lines(generator, vocabulary, lines, min(_BATCH, tries - first), room, random)
        prompts += [each for each in map(inspector.as_prompt, written) if not inspector.fault(each)]
    prompts = as_on_main_process(prompts)
    answers = examiner.answer([_asking(random.choice(examiner.examples), prompt) for prompt in prompts])
    return list(compress(prompts, examiner.make_sense(answers)))


def _asking(example: Example, prompt: str) -> Example:
    return example.with_question(lambda _: prompt)


@torch.no_grad()
def _write_lines(
    generator: Generator, vocabulary: Vocabulary, lines: Sequence[str], count: int, room: int, random: Random
) -> list[str]:
    """Returns up to `count` lines. Each begins as one of the `lines` does, and follows some of the others."""
    shuffled = random.sample(lines, len(lines))
    listed = "".join(f"{line}\n" for line in shuffled[:_EXAMPLES])
    # Left to begin a line by itself, a tuned teacher would answer the one before.
    starts = [
        line[: random.choice(word_ends(line)[:-1][:_MOST_GIVEN_WORDS] or [1])]
        for line in random.choices(shuffled[_EXAMPLES:], k=count)
    ]
    bos = leading_bos_id(vocabulary.tokenizer)
    prompts = [([] if bos is None else [bos]) + vocabulary.markup.literal(listed + start) for start in starts]
    config = sampling_config(vocabulary, room, temperature=_TEMPERATURE, top_k=0, top_p=_TOP_P)
    config.eos_token_id = [*vocabulary.stop_ids, *vocabulary.line_break_ids]
    reserved = [*reserved_texts(vocabulary.tokenizer), "\ufffd"]
    written = [
        start + vocabulary.core.decode(ids).partition("\n")[0]
        for start, ids in zip(starts, generator.generate(prompts, config).ids, strict=True)
        if ids[-1] in config.eos_token_id
    ]
    return [line for line in written if not any(mark in line for mark in reserved)]
