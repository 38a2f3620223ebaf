"""The recipe: who writes the answers that the student is taught on, and how much their own words count."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gold.config import GOLDConfig
from gold.data.messages import WEIGHT_COLUMNS
from gold.data.rows import TEACHER_ID
from gold.data.scan import Scan
from gold.training.defaults.choices import Choices
from gold.training.defaults.memory import ROWS_A_STEP
from gold.training.distiller import Pairing

_OF_OTHER_USE = {TEACHER_ID, *WEIGHT_COLUMNS}
# Against the teacher's 1. Where the two disagree, the answer that the user gave has to win clearly.
_WEIGHT_OF_ANSWERS = 3.0
# A student that samples before it can write anything like an answer learns very slowly.
_WARM_START = 0.5
# Varied prompts take the largest share between the first two numbers of prompts, and none from the third on.
_MOST_VARIED_SHARE = 0.75
_FEWEST_TO_VARY, _FEW_PROMPTS, _PLENTY_OF_PROMPTS = 8, 64, 384
# With only an open-ended teacher's answers to go by, a student still learns hundreds of them by heart.
_LEAST_SHARE_OF_BARE_PROMPTS, _PLENTY_OF_BARE_PROMPTS = 0.2, 1000
_FEWEST_EPOCHS_TO_VARY = 4
# With duplicates, few prompts can fill so many rows that the run has only its first epoch.
MOST_ROWS_TO_VARY = 20_000


class Means(NamedTuple):
    """What a run has to teach with, besides its rows."""

    teacher_can_write: bool
    """False for stores, and for a run with no teacher."""
    is_own_teacher: bool
    has_teacher_context: bool
    has_rewards: bool
    has_tools: bool
    has_environments: bool
    is_stream: bool
    has_own_collator: bool
    is_healing: bool
    """Whether the student was derived from its teacher."""


def choose_recipe(choices: Choices, data: Scan, means: Means) -> None:
    args = choices.args
    if args.is_fine_tuning:
        _choose_for_fine_tuning(choices, data, means)
        return
    lmbda, warm_start, reason = _sampling(choices, data, means)
    choices.choose("recipe", reason, lmbda=lmbda)
    if args.lmbda and warm_start and "lmbda" in choices.replaced:
        choices.choose("recipe", reason, lmbda_warmup_steps=warm_start)
    choices.fill(lmbda_warmup_steps=0, seq_kd=None if means.teacher_can_write else False)
    if data.unanswered and args.teacher_fills_in and args.has_off_policy_steps:
        choices.note("recipe", _about_unanswered(data))

    unscored = data.completions - data.scored
    if data.scored and unscored and not means.teacher_can_write:
        choices.note("recipe", f"the {unscored:,} rows that have no stored scores are taught as written")

    # Cross-entropy on samples would only harden them, and a teacher's own context is meant to change answers.
    is_plain_run = not (args.can_sample or means.has_teacher_context)
    usual_losses = [each.objective == "auto" and not each.use_uld_loss for each in choices.teachers_args]
    if args.uld_distillation_weight == 0:
        choices.choose("recipe", "distillation is turned off", uld_crossentropy_weight=1.0)
    elif data.own_answers and means.is_healing and means.teacher_can_write:
        reason = (
            "a derived student is to become its source again, so only the teacher's view of the text counts"
        )
        choices.choose("recipe", reason, uld_crossentropy_weight=0.0)
    elif data.own_answers and is_plain_run and any(usual_losses):
        reason = "the data's answers are taught as written, beside the teacher's view of them"
        choices.choose("recipe", reason, uld_crossentropy_weight=_WEIGHT_OF_ANSWERS)
    choices.fill(uld_crossentropy_weight=0.0)
    _choose_variation(choices, data, means)
    if args.beta is None and all(usual_losses) and args.defaults != "trl" and args.distillation_weight != 0:
        choices.note("recipe", "the teacher's loss is forward KL (--beta 0)")


def _choose_for_fine_tuning(choices: Choices, data: Scan, means: Means) -> None:
    args = choices.args
    choices.insist(lmbda=0.0, lmbda_warmup_steps=0, uld_crossentropy_weight=1.0)
    choices.insist(vary_prompts=_MOST_VARIED_SHARE if args.new_prompts else 0.0)
    choices.fill(seq_kd=None if means.teacher_can_write else False)
    choices.note("recipe", "this is plain fine-tuning: cross-entropy on the answers, and no teacher's scores")
    if data.unanswered and not means.teacher_can_write:
        raise ValueError(
            f"objective='sft' needs answers, and {data.unanswered:,} rows have none. Name a teacher to write "
            "them, or their column with dataset_completion_field"
        )
    if data.unanswered and args.teacher_fills_in:
        choices.note("recipe", _about_unanswered(data))


def _choose_variation(choices: Choices, data: Scan, means: Means) -> None:
    """Beside answers of the data's own, it leaves the choice to `choose_variation_beside_answers`."""
    args = choices.args
    if args.new_prompts:
        choices.insist(vary_prompts=_MOST_VARIED_SHARE)
        reason = f"after the first epoch it also answers {args.new_prompts:,} new prompts, and variations"
        choices.note("recipe", reason)
    teacher_answers = means.teacher_can_write and args.teacher_fills_in and not means.is_own_teacher
    is_plain = not (args.can_sample or means.is_stream or means.has_own_collator)
    if not (
        teacher_answers and is_plain and _suited_share(data) and _has_many_epochs(args, len(data.usable))
    ):
        choices.fill(vary_prompts=0.0)
    elif not data.completions:
        choices.choose("recipe", _about_variation(data), vary_prompts=_suited_share(data))
    elif data.scored or not choices.is_open("vary_prompts"):
        choices.fill(vary_prompts=0.0)


def needs_agreement(args: GOLDConfig, data: Scan) -> bool:
    """Whether it matters which of the data's answers the teacher gives itself."""
    return args.vary_prompts != 0 and bool(data.completions and _suited_share(data))


def choose_variation_beside_answers(choices: Choices, data: Scan, agreed: int) -> None:
    """`agreed` is how many answers the teacher gives too, or 0 if that is too few or not known.

    A teacher with other answers would drown the data's in its own.
    """
    if not choices.is_open("vary_prompts"):
        return
    if agreed:
        reason = f"the teacher gives {agreed:,} of the answers itself, and {_about_variation(data)}"
        choices.choose("recipe", reason, vary_prompts=_suited_share(data))
    else:
        reason = "prompts are varied only if the loaded teacher gives most of their answers itself"
        choices.choose("recipe", reason, vary_prompts=0.0)


def _about_variation(data: Scan) -> str:
    prompts = len(data.variable_prompts)
    return f"{prompts:,} prompts are few, so it also answers variations of them, made anew for each step"


def _suited_share(data: Scan) -> float:
    """The share of the rows to vary, which falls as their prompts become plentiful."""
    rows, prompts = len(data.usable), len(data.variable_prompts)
    if (
        prompts < _FEWEST_TO_VARY
        or rows > MOST_ROWS_TO_VARY
        or 2 * data.variable <= rows
        or data.num_image_rows
    ):
        return 0.0
    lack = (_PLENTY_OF_PROMPTS - prompts) / (_PLENTY_OF_PROMPTS - _FEW_PROMPTS)
    least = (
        _LEAST_SHARE_OF_BARE_PROMPTS if prompts < _PLENTY_OF_BARE_PROMPTS and not data.completions else 0.0
    )
    return max(round(_MOST_VARIED_SHARE * min(lack, 1), 2), least)


def _has_many_epochs(args: GOLDConfig, rows: int) -> bool:
    """Whether the run reads its rows often enough to gain from variety.

    It does if gold chooses its length.
    """
    if args.max_steps <= 0:
        return args.num_train_epochs is None or args.num_train_epochs >= _FEWEST_EPOCHS_TO_VARY
    rows_a_step = (args.per_device_train_batch_size or ROWS_A_STEP) * (args.gradient_accumulation_steps or 1)
    return args.max_steps >= _FEWEST_EPOCHS_TO_VARY * math.ceil(rows / rows_a_step)


def _sampling(choices: Choices, data: Scan, means: Means) -> tuple[float, float, str]:
    """`lmbda`, the share of the run before it applies, and the reason."""
    args = choices.args
    if means.has_rewards:
        return 1.0, 0, "rewards are for the student's own samples"
    # A store's scores, the teacher's answers and cross-entropy all need steps on which it does not sample.
    has_fixed_answers = data.scored or args.seq_kd or (data.completions and args.uld_crossentropy_weight)
    if means.is_own_teacher and means.has_teacher_context and not has_fixed_answers:
        return 1.0, 0, "the student can write already, so it is corrected on its own samples"
    if data.unanswered and (args.seq_kd is False or not means.teacher_can_write):
        return 1.0, 0, "some rows have no answer and seq_kd is off, so the student samples"
    if means.has_environments and data.completions and not (data.several_answers or args.seq_kd):
        return 1.0, 0, "the data's answers lack what the environment adds to a prompt, so the student samples"
    if means.has_tools or args.use_vllm or args.num_generations > 1 or args.lmbda_warmup_steps:
        return 1.0, _WARM_START, "the run is set up for sampling, which the student starts once it is warm"
    return 0.0, 0, "the student does not sample, since fixed answers teach it more in as many steps"


def choose_empty_reasoning(choices: Choices, pairings: Sequence[Pairing], has_own_collator: bool) -> None:
    """A student that only ever read its empty think block would not write it when it is asked."""
    args, is_unwritten = choices.args, pairings[0].criterion.aligner.student.must_write_empty_block
    # Tokens that are paired by position would all be shifted by the block.
    can_teach = (
        all(pairing.criterion.options.use_extended_uld for pairing in pairings) and not has_own_collator
    )
    if is_unwritten and can_teach and args.has_off_policy_steps:
        reason = "the student learns to write the empty think block that its template has before an answer"
        choices.choose("prompts", reason, teach_empty_reasoning=True)
    choices.fill(teach_empty_reasoning=False)
    if args.teach_empty_reasoning and not (is_unwritten and can_teach):
        raise ValueError(
            "teach_empty_reasoning needs a student whose template puts an empty think block before an "
            "answer and not all of it in the prompt, use_extended_uld, and gold's own collator"
        )


def _about_unanswered(data: Scan) -> str:
    words = f"the teacher answers the {data.unanswered:,} rows that have no answer, once (--seq_kd)"
    if (others := data.other_columns - _OF_OTHER_USE) and not data.completions:
        names = ", ".join(map(repr, sorted(others)))
        words += f". If answers are in {names}, name that with --dataset_completion_field"
    return words


def describe_reading(choices: Choices, data: Scan) -> None:
    """Notes how the prompts are read where the user has not said, and which columns are not."""
    args = choices.args
    if args.defaults == "trl":
        return
    if data.turned_prompts and args.prompt_rules.is_chat and args.chat_prompts is None:
        reason = "each is a user's turn, since a model has a template"
        choices.note("prompts", f"{reason}. For raw text, set --chat_prompts false")
    if data.raw_prompts and args.chat_prompts is None:
        cause = "they are written in a template" if args.prompt_rules.is_chat else "no model has a template"
        reason = f"{data.raw_prompts:,} are raw text, since {cause}"
        choices.note("prompts", f"{reason}. For a user's turn, set --chat_prompts")
    if data.stored_raw_prompts and args.prompt_rules.is_chat:
        reason = (
            f"the store holds {data.stored_raw_prompts:,} as raw text, so they are taught with no template"
        )
        choices.note("prompts", f"{reason}. For users' turns, make it with gold generate --chat_prompts")
    unread = data.other_columns - _OF_OTHER_USE
    if unread and data.completions:
        reason = f"no model reads the columns {', '.join(map(repr, sorted(unread))):.200}"
        if data.longest_document:
            column = "label" if "label" in data.other_columns else "COLUMN"
            flags = f"--dataset_prompt_field {args.dataset_text_field} --dataset_completion_field {column}"
            reason = (
                f"the texts are taught as documents, and {reason}. To teach labels or answers, set {flags}"
            )
        choices.note("prompts", reason)
