"""The checks before step 1: a run that would ignore an option, or lose its rows, does not start."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from gold.config import GOLDConfig
from gold.data.collator import COLLATOR_OPTIONS, Padding, example_fields
from gold.data.example import Example
from gold.data.images import without_images
from gold.data.layout import refuse_mixed_splits
from gold.data.order import UsableRows
from gold.data.scan import Scan, check_completion_field, check_contexts, has_reasoning
from gold.data.tokenize import STUDENT, TEACHER, PairTokenizer, TokenizedPair
from gold.data.validators import NOTHING_TO_SAMPLE
from gold.loss.criterion import Criterion
from gold.options.fields import refuse_without
from gold.options.loss import LossOptions
from gold.options.models import ModelOptions
from gold.rollout.rewards import Rewards
from gold.rollout.teacher_answers import LEAST_ANSWER_ROOM
from gold.rollout.tools import Toolbox
from gold.teachers.resolve import Teachers, TeacherSpec
from gold.training.defaults.choices import Choices
from gold.training.defaults.recipe import Means
from gold.training.unfinished_reasoning import check_stored_answers
from gold.types import RowSource

_TRIED_ROWS, _BATCH = 1000, 32
_ALSO_FIXED = (
    "top_p",
    "top_k",
    "num_generations",
    "vary_prompts",
    "sharpen_teacher",
    "teach_empty_reasoning",
    "hidden_state_weight",
    "new_prompts",
    "prompt_writer",
    "task_description",
    "distillation_weight",
    "reward_weights",
    "dataset_test_size",
    "use_vllm",
    "vllm_mode",
    "max_staleness",
    "bf16",
    "fp16",
)


def fixed_options(args: GOLDConfig, teachers: Teachers, choices: Choices) -> dict[str, Any]:
    """Returns the options that a run's losses, tokenizers and generators have been built with."""
    names = [entry.name for entry in fields(LossOptions)] + [*COLLATOR_OPTIONS, *_ALSO_FIXED]
    names += [entry.name for entry in fields(ModelOptions) if entry.name.startswith("teacher_")]
    # A store cannot score samples, and cross-entropy that was chosen for answers would reinforce them.
    has_chosen_cross_entropy = args.uld_crossentropy_weight and "uld_crossentropy_weight" in choices.replaced
    if has_chosen_cross_entropy or not teachers.has_live_teacher:
        names.append("lmbda")
    return {name: copy.copy(getattr(args, name)) for name in names}


def check_unchanged(args: GOLDConfig, fixed: Mapping[str, Any]) -> None:
    """Refuses an assignment to one of the `fixed_options`, which would do nothing."""
    for name, value in fixed.items():
        if getattr(args, name) != value:
            raise ValueError(
                f"{name} was {value!r} when the trainer was made, and cannot become {getattr(args, name)!r}. "
                "Make a new trainer, which can resume this run"
            )


def check_can_be_read_again(datasets: Mapping[str, Any]) -> None:
    """Refuses a stream that would lose the rows which are looked at before training."""
    for name, rows in datasets.items():
        # A data set that is its own iterator may well start anew in `__iter__`.
        if isinstance(rows, IterableDataset) and iter(rows) is iter(rows) is not rows:
            raise ValueError(
                f"{name} can be read only once, but gold checks its first rows before it trains on them. "
                "Have its __iter__ start anew at each call"
            )


def check_rows(found: Scan, rows: RowSource, args: GOLDConfig) -> None:
    """Refuses training `rows` that, by what the scan has `found`, this run cannot learn from."""
    is_stream, has_more = isinstance(rows, IterableDataset), found.has_unread_rows
    if not (found.instructive or (found.weighted and args.can_sample) or has_more):
        raise ValueError(
            "train_dataset has nothing to learn from: every completion is empty or has a weight of 0"
        )
    if found.unusable - found.rejected > len(found.usable) + found.held_out and args.defaults != "trl":
        raise ValueError(f"{found.report()}\nThat is most of them. Mend these rows, or remove them")
    if args.defaults != "trl":
        refuse_mixed_splits(found.split_marks, "train_dataset")
    check_completion_field(args, bool(found.completions or not found.unanswered), found.other_columns)
    if args.defaults != "trl":
        _check_stored_rows(found, args)
    if found.unanswered and not (args.can_sample or args.teacher_fills_in):
        raise ValueError(f"a row of train_dataset {NOTHING_TO_SAMPLE}")
    if is_stream and args.max_steps <= 0:
        raise ValueError("a stream has no length, so set max_steps")
    are_all_documents = found.longest_document and not found.longest_prompts.indices
    if are_all_documents and not (args.teaches_data or has_more or args.defaults == "trl"):
        raise ValueError(
            "a model writes the text of every step, so the documents would never be read. If they are "
            f"prompts, set dataset_prompt_field={args.dataset_text_field!r}. To teach them, set lmbda=0 "
            "and leave out seq_kd"
        )
    check_contexts(found, args)


def _check_stored_rows(found: Scan, args: GOLDConfig) -> None:
    column = args.dataset_completion_field
    if found.stored == len(found.usable) and column and column.strip().lower() in found.other_columns:
        raise ValueError(
            f"a store teaches the answers that it was written with, and not its column {column!r}. To teach "
            "that, train on the store's source, or give the flag to `gold generate`"
        )
    check_stored_answers(found, args)


def check_teachers_rows(specs: Sequence[TeacherSpec], found: Scan, means: Means) -> None:
    """Checks that each teacher has rows that it can teach. Of a stream, only the first are known."""
    is_stream = means.is_stream
    are_all_stored = all(spec.is_bare_store for spec in specs if spec.id in found.by_teacher)
    if (means.has_rewards or means.has_tools) and found.by_teacher and are_all_stored and not is_stream:
        raise ValueError("every training row is a store's, so none would be sampled for the rewards or tools")
    for spec in specs:
        if spec.store and spec.store.top_k and found.reasoned and spec.args.reasoning == "drop":
            raise ValueError(
                "the store's scores were made with the reasoning in view, so reasoning='drop' cannot use "
                "them. Give the store to `gold generate --reasoning drop`"
            )
        if spec.id is not None and spec.id not in found.by_teacher and not is_stream:
            remedy = ": add its store's rows to them" if spec.store else ""
            warnings.warn(f"none of the training rows learns from teacher {spec.id!r}{remedy}", stacklevel=4)


def check_variation(args: GOLDConfig, found: Scan, means: Means) -> None:
    """Refuses `vary_prompts` where nobody could answer a varied prompt, or no prompt would be varied."""
    if found.added and (means.has_rewards or means.has_environments):
        raise ValueError(
            f"{found.added:,} rows of the store have written or varied prompts, and lack the columns that "
            "rewards and environments read. Train on the store's source, or leave out the rows that have a "
            "prompt_source"
        )
    if args.new_prompts and not args.vary_prompts:
        raise ValueError("new_prompts take the place of a share of the rows, so vary_prompts must be above 0")
    if not args.vary_prompts:
        return
    if means.is_stream:
        raise ValueError(
            "vary_prompts needs all the prompts at hand, and a stream has only some. Set it to 0"
        )
    if means.has_rewards or means.has_tools:
        raise ValueError(
            "vary_prompts cannot be used with rewards or tools: the columns that they read belong to a "
            "row's own prompt. Set it to 0"
        )
    if not (means.teacher_can_write and (args.can_sample or args.teacher_fills_in)):
        raise ValueError(
            "vary_prompts needs a teacher that answers the varied prompts, which a store alone cannot, nor "
            "any teacher with seq_kd=False and lmbda=0"
        )
    if not found.variable:
        raise ValueError(
            "vary_prompts finds no prompt to vary. It leaves out documents, rows with a privileged context, "
            "conversations whose earlier answers are taught, prompts that are written in a template, and "
            "those of over 8,000 characters"
        )


def check_tools(toolbox: Toolbox, args: GOLDConfig) -> None:
    if not toolbox:
        refuse_without(
            args, "tools or an environment_factory", ["max_tool_calling_iterations", "tool_timeout"]
        )
    elif not args.can_sample:
        raise ValueError("with lmbda=0 and no seq_kd, no model would call the tools")
    elif args.max_staleness:
        raise ValueError("max_staleness cannot be used with tools: a server cannot run their loop ahead")


def check_rewards(rewards: Rewards, args: GOLDConfig) -> None:
    if not rewards:
        refuse_without(args, "reward_funcs", ["reward_weights", "distillation_weight"])
        return
    if args.is_fine_tuning:
        raise ValueError("objective='sft' learns from answers, and cannot use rewards")
    if args.lmbda == 0:
        raise ValueError(
            "rewards are for the student's own samples, so lmbda must be above 0. A store then needs a "
            "teacher beside it"
        )
    if args.teachers_share < 1 and args.num_generations < 2:
        raise ValueError(
            "rewards are compared between samples of one prompt, so num_generations must be at least 2"
        )
    if args.teachers_share < 1 and not rewards.can_count:
        raise ValueError("every one of the reward_weights is 0, so the rewards would teach nothing")
    if args.teachers_share == 0 and args.has_off_policy_steps and not args.uld_crossentropy_weight:
        raise ValueError("with distillation_weight=0, off-policy steps would teach nothing: set lmbda=1")


@dataclass
class DryRun:
    """What came of tokenizing and aligning rows from all over the training data, for one teacher."""

    first_pair: TokenizedPair
    student_lengths: list[int] = field(default_factory=list)
    teacher_lengths: list[int] = field(default_factory=list)
    truncated_rows: int = 0
    cut_thoughts: int = 0
    """Those of them that lose the end of their reasoning, and with it their answer."""
    groups: int = 0
    completion_tokens: int = 0
    """The student's, of which the `supervised_tokens` are taught."""
    supervised_tokens: int = 0
    unread_tokens: int = 0
    """Those of the assistant's turns that the student's template leaves out."""


def dry_run(usable: UsableRows, tokenizer: PairTokenizer, criterion: Criterion, teaches_data: bool) -> DryRun:
    """Without `teaches_data` every step samples, so it does not matter what the data's answers lose."""
    positions = range(0, len(usable), math.ceil(len(usable) / _TRIED_ROWS))
    found, late_tokens = None, 0
    asked: list[TokenizedPair] = []
    for first in range(0, len(positions), _BATCH):
        examples = [tokenizer.read(usable[position]) for position in positions[first : first + _BATCH]]
        pairs = list(map(tokenizer.tokenize, examples))
        plan = criterion.plan(Padding(tokenizer).pad(pairs) | example_fields(examples))
        found = found or DryRun(pairs[0])
        found.student_lengths += [len(pair.student.ids) for pair in pairs]
        found.teacher_lengths += [len(pair.teacher.ids) for pair in pairs]
        found.truncated_rows += sum(pair.truncated for pair in pairs)
        asked += [pair for pair in pairs if not (teaches_data and pair.has_completion)]
        found.cut_thoughts += sum(map(partial(_is_cut_in_reasoning, tokenizer), pairs, examples))
        found.groups += len(plan.groups)
        found.completion_tokens += len(plan.student.ids)
        found.supervised_tokens += int(plan.taught_tokens.sum())
        found.unread_tokens += sum(pair.unread_tokens for pair in pairs)
        if teaches_data and tokenizer.options.has_teacher_context:
            late_tokens += sum(tokenizer.lost_tokens(without_images(example))[1] for example in examples)
    assert found is not None
    if found.completion_tokens and not (found.groups or criterion.options.uld_crossentropy_weight):
        raise ValueError("the two models read no text in common, so there is nothing to learn from")
    _warn_of_long_prompts(asked, len(positions), tokenizer)
    if teaches_data:
        _warn_of_lost_tokens(found, late_tokens, tokenizer.options.max_length)
    return found


def _warn_of_long_prompts(asked: list[TokenizedPair], tried: int, tokenizer: PairTokenizer) -> None:
    """`asked` are those of the `tried` rows that a model will answer."""

    def with_less_room(side: int, wanted: int) -> int:
        rooms = (tokenizer.room_after((pair.student, pair.teacher)[side].prompt, side) for pair in asked)
        return sum(room < wanted for room in rooms if room)

    cut = sum(pair.prompt_truncated for pair in asked)
    if cut:
        warnings.warn(
            f"{cut:,} of {tried:,} prompts that were tried leave no room for an answer, "
            "and so lose their start. Lower max_completion_length, raise max_length, or shorten them",
            stacklevel=3,
        )
    tight = with_less_room(STUDENT, min(LEAST_ANSWER_ROOM, tokenizer.completion_room))
    if tight:
        warnings.warn(
            f"{tight:,} of {tried:,} prompts that were tried leave the student under "
            f"{LEAST_ANSWER_ROOM} tokens for an answer. Shorten them, or use models that can read more",
            stacklevel=3,
        )
    wanted = tokenizer.completion_room
    if tokenizer.options.has_teacher_context and 2 * with_less_room(TEACHER, wanted) > tried:
        warnings.warn(
            f"beside its own context, the teacher has room for under {wanted:,} tokens of most answers, so "
            "only the start of a longer one is taught. Shorten that context",
            stacklevel=3,
        )


def _is_cut_in_reasoning(tokenizer: PairTokenizer, pair: TokenizedPair, example: Example) -> bool:
    if not (pair.truncated and has_reasoning(example)) or tokenizer.options.truncation_mode == "keep_end":
        return False
    student = tokenizer.aligner.student
    taught = student.markup.decode(id for turn in pair.student.turns for id in turn.completion)
    return student.turn.reasoning.end_tag not in taught


def _warn_of_lost_tokens(found: DryRun, late_tokens: int, max_length: int | None) -> None:
    if found.unread_tokens:
        share = found.unread_tokens / (found.completion_tokens + found.unread_tokens)
        warnings.warn(
            f"the student's chat template has no place for {share:.0%} of the "
            "assistant's tokens, such as the text beside a call or the reasoning of a stored row's earlier "
            "turns, so they are not taught. Set chat_template_path to a template that keeps them",
            stacklevel=3,
        )
    if late_tokens:
        # These conversations had to stay whole, as in a run with rewards.
        warnings.warn(
            f"{late_tokens:,} supervised tokens are in earlier turns, which the teacher scores before it has "
            "read its own context. Give each turn a row of its own, or set completion_only_loss",
            stacklevel=3,
        )
    if found.truncated_rows > len(found.student_lengths) / 2:
        warnings.warn(f"most rows are cut at max_length={max_length}, and so never stop", stacklevel=3)
