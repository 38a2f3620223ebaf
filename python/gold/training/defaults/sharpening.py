"""Decides whether the teacher's probabilities are sharpened.

On varied prompts, the student is taught only along the teacher's greedy answers. If it takes one of the
teacher's second choices, it is somewhere that it has never been, and may well break the answer's format.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import islice

import torch

from gold.data.example import Example
from gold.data.tokenize import ExampleTokenizer
from gold.generation.base import as_greedy, sampling_config
from gold.loss.criterion import Criterion
from gold.models.cpu_matmul import torch_optimizations
from gold.models.precision.dtypes import compute_dtype
from gold.options.fields import changed
from gold.options.loss import LossOptions
from gold.rollout.rollout import Writer
from gold.teachers.local import LocalTeacher
from gold.training.contrasts import LONGEST_ANSWER, answers_of, doubts_about, is_sure
from gold.training.defaults.choices import Choices
from gold.training.distiller import Pairing

_TEMPERATURE_FACTOR, _PROMPTS = 0.5, 16
# A teacher with more doubt than this about each token has open-ended answers, and its second choices count.
_MOST_DOUBT_A_TOKEN = -math.log(0.95)
_OF_ANOTHER_LOSS = ("beta", "uld_student_temperature", "uld_teacher_temperature")


def choose_sharpening(
    choices: Choices, examples: Iterable[Example], tokenizer: ExampleTokenizer, pairings: Sequence[Pairing]
) -> None:
    """`examples` are the rows to vary, or none if no teacher is loaded. All processes call this."""
    args, (criterion, teacher, id) = choices.args, pairings[0]
    is_plain = (
        args.vary_prompts and args.teacher_fills_in and not (args.can_sample or args.teacher_model_kind)
    )
    is_usual_loss = criterion.name == "prefix" and not (
        args.uld_crossentropy_weight or changed(args, _OF_ANOTHER_LOSS)
    )
    is_open = choices.is_open("sharpen_teacher") and is_plain and is_usual_loss
    if is_open and id is None and isinstance(teacher, LocalTeacher):
        room = min(args.max_completion_length or LONGEST_ANSWER, LONGEST_ANSWER)
        config = as_greedy(sampling_config(criterion.aligner.teacher, room))
        writer, dtype = Writer(tokenizer, 0, teacher.generator, config), compute_dtype(args)
        with torch.autocast(args.device.type, dtype, enabled=dtype is not None), torch_optimizations(args):
            if _is_nearly_sure(teacher, writer, list(islice(examples, _PROMPTS))):
                reason = "the teacher is nearly sure of its answers, so its second choices get less weight"
                choices.choose("recipe", reason, sharpen_teacher=True)
    choices.fill(sharpen_teacher=False)


def _is_nearly_sure(teacher: LocalTeacher, writer: Writer, examples: list[Example]) -> bool:
    """Whether the teacher is sure of most tokens, but not of whole answers."""
    answers = answers_of(writer, examples)
    doubts = doubts_about(teacher, answers)
    are_clear = [
        doubt <= _MOST_DOUBT_A_TOKEN * len(each.ids) for each, doubt in zip(answers, doubts, strict=True)
    ]
    return 2 * sum(are_clear) > len(answers) and not is_sure(doubts)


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
