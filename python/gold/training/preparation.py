"""Everything before the first step, in the order that finds mistakes soonest: tokenizers, data, models."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset
from transformers import GenerationConfig, set_seed

from gold.config import GOLDConfig
from gold.data.collator import GOLDCollator, Run
from gold.data.multi_teacher import MultiTeacherCollator
from gold.data.scan import STREAM_PREVIEW, RowValidator, Scan, check_contexts, first_row
from gold.data.stored import SCORE_COLUMNS, TEACHER_COLUMN, TeacherInfo, is_stored, read_teacher
from gold.models import setup
from gold.models.collectives import on_main_process
from gold.models.loading import load_model
from gold.models.profile import Profile, usable_length
from gold.options.fields import refuse_without
from gold.options.several import about_teacher
from gold.rollout.rewards import Rewards
from gold.rollout.tools import Toolbox
from gold.tokens.chat import plain_template
from gold.training.advice import advise_on_run, advise_on_tools
from gold.training.choosing import choose_teachers
from gold.training.distiller import Pairing
from gold.training.loaders import Datasets
from gold.training.own_collator import adopt_settings, check_tokenizers
from gold.training.pairing import make_collator, make_pairing, sampling_configs
from gold.training.rewarding import check_rewards
from gold.training.roster import Roster
from gold.training.seeing import find_processors, refuse_image_options
from gold.training.trial import Trial, try_rows


class Parts(NamedTuple):
    student: Any
    pairings: list[Pairing]
    roster: Roster
    collator: GOLDCollator
    sampling: dict[str, GenerationConfig]
    """By the collator's name for each writer."""
    datasets: Datasets
    training: Scan | None
    trials: dict[str | None, Trial]
    """By teacher. There are none without training rows, or if a user's collator reads them."""
    rewards: Rewards
    toolbox: Toolbox

    def collator_of(self, id: str | None) -> GOLDCollator:
        """For that teacher alone."""
        return (
            self.collator.pairs[str(id)] if isinstance(self.collator, MultiTeacherCollator) else self.collator
        )


def prepare(
    args: GOLDConfig,
    student: Any,
    teacher: Any,
    train_dataset: Any,
    eval_dataset: Any,
    *,
    tokenizer: Any = None,
    peft_config: Any = None,
    own_collator: GOLDCollator | None = None,
    weights: bool = True,
    reward_funcs: Any = None,
    tools: Any = None,
    environment_factory: Any = None,
) -> Parts:
    """Without `weights`, named models are built empty from their configurations."""
    if own_collator is not None:
        adopt_settings(own_collator, args)
    args.check()
    _check_tools(toolbox := Toolbox(tools, environment_factory, args.tool_timeout), args)
    check_rewards(rewards := Rewards(reward_funcs, args.reward_weights, toolbox.rewarding), args)
    if (rewards or toolbox) and own_collator is not None and type(own_collator) is not GOLDCollator:
        raise ValueError(
            "rewards and tools need gold's reading of the rows, so they take no GOLDCollator subclass"
        )
    named = {"train_dataset": train_dataset} | (
        {f"eval_dataset[{name!r}]": rows for name, rows in eval_dataset.items()}
        if isinstance(eval_dataset, Mapping)
        else {"eval_dataset": eval_dataset}
    )
    named = {name: rows for name, rows in named.items() if rows is not None}
    store = next((find_store(rows, name) for name, rows in named.items()), None)
    wanted = choose_teachers(student, teacher, args, store)
    given, tokenizer = tokenizer, setup.student_tokenizer(student, tokenizer, args)
    roster = Roster(student, tokenizer, wanted, args)
    if roster.router and own_collator is not None:
        raise ValueError("a GOLDCollator knows one teacher. With several, pass an ordinary collator or none")

    tokenizers = [tokenizer, *(member.found.tokenizer for member in roster.members)]
    schemas = toolbox.schemas if toolbox else None
    validator = RowValidator(args, args.can_sample, tokenizers, roster.check_episode, roster.router, schemas)
    datasets = Datasets(args, validator, own_collator is not None)
    training = None if train_dataset is None else _scan_training(datasets, train_dataset, args)
    if training is not None:
        roster.check_rows(training, not isinstance(train_dataset, IterableDataset))
    held_out = [datasets.scan(rows, name) for name, rows in named.items() if name != "train_dataset"]
    processors: list[Any] = [None] * len(tokenizers)
    if sees := any(scan.pictured for scan in filter(None, [training, *held_out])):
        processors = find_processors(student, given, tokenizer, roster.members, args)
    else:
        refuse_image_options(args)
        validator.refusal_of_images = (
            "it has an image, but none of the rows that the run began by reading had"
        )
    conversational = (
        sum(scan.conversations - scan.texts for scan in ([training] if training else held_out)) >= 0
    )
    if conversational and not tokenizer.chat_template:
        # Saved with the student, so that it is later prompted the way it was trained.
        tokenizer.chat_template = plain_template(tokenizer)

    # Adapters and new heads are initialised before Trainer seeds anything.
    set_seed(args.seed)
    model = load_model(student, "student", setup.student_options(args), weights, sees)
    model, teachers = roster.load(model, peft_config, weights, sees)
    profile = Profile.of(model)
    pairings = [
        make_pairing(
            member,
            teacher,
            (processors[0] or tokenizer, processor or member.found.tokenizer),
            profile,
            conversational,
            args.teachers_share if rewards else 1,
        )
        for member, teacher, processor in zip(roster.members, teachers, processors[1:], strict=True)
    ]
    aligner, profiles = pairings[0].criterion.aligner, [teacher.profile for teacher in teachers]
    max_length = usable_length(
        args.max_length, args.max_completion_length * args.can_sample, profile, *profiles
    )
    if own_collator is not None:
        check_tokenizers(own_collator.aligner, aligner, args)
        own_collator.max_length = max_length
        own_collator._run = Run((profile.context_length, profiles[0].context_length), schemas)
    changes: dict[str, Any] = {"max_length": max_length}
    if args.reasoning is None and (args.seq_kd or (training and training.reasoned)):
        # Or else the student's own samples would teach it not to reason, while other steps teach it to.
        changes["reasoning"] = "keep"
    # The saved student must stop at the token that it is trained to end with.
    if not set(aligner.student.stop_ids[:1]) <= set(profile.stop_ids):
        model.generation_config.eos_token_id = list(aligner.student.stop_ids)
    collator = make_collator(roster, pairings, profile, args, changes, schemas)
    sampling = sampling_configs(pairings, model, args, sees)
    parts = Parts(model, pairings, roster, collator, sampling, datasets, training, {}, rewards, toolbox)
    advice = advise_on_run(roster.members, pairings, model, training, bool(rewards))
    for message in advice + advise_on_tools(pairings, toolbox):
        warnings.warn(message, stacklevel=3)
    if training is not None and own_collator is None:
        parts.trials.update(on_main_process(lambda: _try_each(parts, train_dataset, training)))
    return parts


def _try_each(parts: Parts, dataset: Any, scan: Scan) -> dict[str | None, Trial]:
    trials = {}
    for criterion, _, id in parts.pairings:
        if rows := scan.usable if id is None else scan.by_teacher.get(id):
            with about_teacher(id):
                trials[id] = try_rows(dataset, rows, parts.collator_of(id), criterion)
    return trials


def find_store(rows: Any, name: str) -> TeacherInfo | None:
    row = first_row(rows, name)
    if isinstance(row, Mapping) and set(SCORE_COLUMNS) <= set(row) and not is_stored(row):
        raise ValueError(
            f"{name} has a store's scores but not its {TEACHER_COLUMN!r}, without which they mean nothing"
        )
    return read_teacher(row[TEACHER_COLUMN]) if is_stored(row) else None


def _scan_training(datasets: Datasets, rows: Any, args: GOLDConfig) -> Scan:
    found, is_stream = datasets.scan(rows, "train_dataset"), isinstance(rows, IterableDataset)
    if not (found.instructive or (is_stream and len(found.usable) + found.unusable == STREAM_PREVIEW)):
        raise ValueError(
            "train_dataset has nothing to learn from: every completion is empty or has a weight of 0"
        )
    if is_stream and args.max_steps <= 0:
        raise ValueError("a stream has no length, so set max_steps")
    check_contexts(found, args)
    return found


def _check_tools(toolbox: Toolbox, args: GOLDConfig) -> None:
    if not toolbox:
        refuse_without(
            args, "tools or an environment_factory", ["max_tool_calling_iterations", "tool_timeout"]
        )
    elif not args.can_sample:
        raise ValueError("with lmbda=0 and no seq_kd, no model would call the tools")
    elif args.max_staleness:
        raise ValueError("max_staleness cannot be used with tools: a server cannot run their loop ahead")
