"""Finds out how sure the teachers are, and by that chooses sharpening and the teaching of hidden states.

On varied prompts, the student is taught only along the teacher's greedy answers. If it takes one of the
teacher's second choices, it is somewhere that it has never been, and may well break the answer's format.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, tee
from typing import Any, NamedTuple

from transformers import GenerationConfig

from gold.config import GOLDConfig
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
from gold.training.probes import state_width
from gold.training.splitting import splitting_by_itself

_TEMPERATURE_FACTOR, _PROMPTS = 0.5, 16
# A teacher with more doubt than this about each token has open-ended answers, and its second choices count.
_MOST_DOUBT_A_TOKEN = -math.log(0.95)
_HIDDEN_STATE_WEIGHT = 10.0
_OF_ANOTHER_LOSS = ("beta", "uld_student_temperature", "uld_teacher_temperature")


class FirstLook(NamedTuple):
    """How sure all of a run's teachers are of their answers to a few real prompts, if they were asked."""

    answers: Answers
    """Which they need not write again."""
    is_sure: bool = False
    is_nearly_sure: bool = False
    """Of most tokens, but not of whole answers."""


def look_at_teachers(
    choices: Choices,
    examples: Iterable[Example],
    tokenizer: ExampleTokenizer,
    pairings: Sequence[Pairing],
    sampling: Mapping[int | None, GenerationConfig],
) -> FirstLook:
    """Asks the teachers, if a choice depends on that. All processes call this together.

    `examples` are the rows to vary, or none if no teacher is loaded. `sampling` is by each teacher's index.
    """
    args, answers = choices.args, TeacherAnswers()
    is_open = choices.is_open("sharpen_teacher") or choices.is_open("hidden_state_weight")
    are_frozen = all(type(pairing.teacher) is LocalTeacher for pairing in pairings)
    if not (_has_plain_variations(args) and args.teacher_fills_in and is_open and are_frozen):
        return FirstLook({})
    sure, nearly_sure = [], []
    for index, (pairing, rows) in enumerate(zip(pairings, tee(examples, len(pairings)), strict=True)):
        assert isinstance(pairing.teacher, LocalTeacher)
        own = list(islice((each for each in rows if tokenizer.router.shares(each)[index]), _PROMPTS))
        generator = splitting_by_itself(pairing.teacher.generator, args)
        generator = AnsweringOnce(generator, answers, pairing.signature, keep_in=answers.ids)
        writer = Writer(tokenizer, index, generator, greedy_in_room(sampling[index], tokenizer))
        with as_in_training(args):
            replies = answers_of(writer, own)
            doubts = doubts_about(pairing.teacher, replies)
        clear = [
            doubt <= _MOST_DOUBT_A_TOKEN * len(each.ids) for each, doubt in zip(replies, doubts, strict=True)
        ]
        sure.append(is_sure(doubts))
        nearly_sure.append(2 * sum(clear) > len(clear) and not is_sure(doubts))
    return FirstLook(answers.ids, all(sure), all(nearly_sure))


def _has_plain_variations(args: GOLDConfig) -> bool:
    """Whether prompts are varied, and all that teaches is a frozen teacher's scores for fixed answers."""
    has_more = args.can_sample or args.teacher_model_kind or args.uld_crossentropy_weight
    return bool(args.vary_prompts) and not has_more


def choose_hidden_state_weight(
    choices: Choices, student: Any, teachers: Sequence[Any], is_sure: bool
) -> None:
    """`teachers` are their models, or None. The states of one that `is_sure` have shown no gain."""
    args = choices.args
    teaches = not args.is_fine_tuning and args.distillation_weight != 0 and args.uld_distillation_weight
    is_possible = teaches and state_width(student) and any(map(state_width, teachers))
    if args.hidden_state_weight and not is_possible:
        raise ValueError("hidden_state_weight needs a teacher that teaches, with its weights in this process")
    if is_possible and _has_plain_variations(args) and not is_sure:
        reason = "the student also learns the teacher's hidden states, which say more than its answers"
        choices.choose("recipe", reason, hidden_state_weight=_HIDDEN_STATE_WEIGHT)
    choices.fill(hidden_state_weight=0.0)


def choose_sharpening(choices: Choices, look: FirstLook, pairings: Sequence[Pairing]) -> None:
    is_prefix = all(pairing.criterion.name == "prefix" for pairing in pairings)
    has_own_loss = any(changed(args, _OF_ANOTHER_LOSS) for args in choices.teachers_args)
    if look.is_nearly_sure and is_prefix and not has_own_loss:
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
