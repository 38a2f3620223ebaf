"""Finds out how sure the teacher is, and decides whether its probabilities are sharpened.

On varied prompts, the student is taught only along the teacher's greedy answers. If it takes one of the
teacher's second choices, it is somewhere that it has never been, and may well break the answer's format.
"""

import math
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from transformers import GenerationConfig

from gold.data.example import Example
from gold.data.tokenize import ExampleTokenizer
from gold.loss.criterion import Criterion
from gold.options.fields import changed
from gold.options.loss import LossOptions
from gold.rollout.rollout import Writer, greedy_in_room
from gold.rollout.teacher_answers import AnsweringOnce, Answers, TeacherAnswers
from gold.teachers.local import LocalTeacher
from gold.training.contrasts import answers_of, doubts_about, is_sure
from gold.training.defaults.agreement import as_in_training
from gold.training.defaults.choices import Choices
from gold.training.distiller import Pairing

_TEMPERATURE_FACTOR, _PROMPTS = 0.5, 16
# A teacher with more doubt than this about each token has open-ended answers, and its second choices count.
_MOST_DOUBT_A_TOKEN = -math.log(0.95)
_OF_ANOTHER_LOSS = ("beta", "uld_student_temperature", "uld_teacher_temperature")


class FirstLook(NamedTuple):
    """How sure a run's sole teacher is of its answers to a few real prompts. Empty if it was not asked."""

    answers: Answers
    """Which it need not write again."""
    is_sure: bool = False
    is_nearly_sure: bool = False
    """Of most tokens, but not of whole answers."""


def look_at_teacher(
    choices: Choices,
    examples: Iterable[Example],
    tokenizer: ExampleTokenizer,
    pairing: Pairing,
    sampling: GenerationConfig,
) -> FirstLook:
    """Asks the teacher of `pairing`, if a choice depends on that. All processes call this together.

    `examples` are the rows to vary, or none if no teacher is loaded. `sampling` is the teacher's.
    """
    args, (_, teacher, id), answers = choices.args, pairing, TeacherAnswers()
    is_plain = args.teacher_fills_in and not (
        args.can_sample or args.teacher_model_kind or args.uld_crossentropy_weight
    )
    is_open = choices.is_open("sharpen_teacher") or choices.is_open("hidden_state_weight")
    if not (args.vary_prompts and is_plain and is_open and id is None and isinstance(teacher, LocalTeacher)):
        return FirstLook({})
    generator = AnsweringOnce(teacher.generator, answers, pairing.signature, keep_in=answers.ids)
    writer = Writer(tokenizer, 0, generator, greedy_in_room(sampling, tokenizer))
    with as_in_training(args):
        replies = answers_of(writer, list(islice(examples, _PROMPTS)))
        doubts = doubts_about(teacher, replies)
    clear = sum(
        doubt <= _MOST_DOUBT_A_TOKEN * len(each.ids) for each, doubt in zip(replies, doubts, strict=True)
    )
    return FirstLook(answers.ids, is_sure(doubts), 2 * clear > len(replies) and not is_sure(doubts))


def choose_sharpening(choices: Choices, look: FirstLook, criterion: Criterion) -> None:
    if look.is_nearly_sure and criterion.name == "prefix" and not changed(choices.args, _OF_ANOTHER_LOSS):
        reason = "the teacher is nearly sure of its answers, so its second choices get less weight"
        choices.choose("recipe", reason, sharpen_teacher=True)
    choices.fill(sharpen_teacher=False)


def sharpened(pairing: Pairing) -> Pairing:
    """Returns `pairing` with a criterion that reads the teacher at half its temperature."""
    criterion = pairing.criterion
    if criterion.name in ("jsd", "sft"):
        raise ValueError(
            f"the {criterion.name} objective has no teacher's temperature, so unset sharpen_teacher"
        )
    temperature = _TEMPERATURE_FACTOR * criterion.options.uld_teacher_temperature
    options = LossOptions.of(criterion.options, uld_teacher_temperature=temperature)
    return pairing._replace(criterion=Criterion(criterion.aligner, options))
