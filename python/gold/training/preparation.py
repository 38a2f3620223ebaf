"""Everything before the first step, in the order that finds mistakes soonest: tokenizers, data, models."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset
from transformers import GenerationConfig, set_seed

from gold.config import GOLDConfig
from gold.data.collator import GOLDCollator
from gold.data.scan import STREAM_PREVIEW, RowValidator, Scan, first_row
from gold.data.stored import SCORE_COLUMNS, TEACHER_COLUMN, TeacherInfo, is_stored, read_teacher
from gold.loss.criterion import Criterion
from gold.models import setup
from gold.models.collectives import on_main_process
from gold.models.generation import sampling_config
from gold.models.loading import is_name, load_model
from gold.models.profile import Profile, check_fit, usable_length
from gold.options.data import ColumnOptions
from gold.options.fields import changed
from gold.options.loss import LossOptions
from gold.teachers import find_teacher, load_teacher
from gold.teachers.protocol import Teacher
from gold.teachers.stored import check_episode
from gold.tokens.aligner import Aligner
from gold.tokens.chat import plain_template
from gold.training.advice import advise, advise_on_teacher
from gold.training.loaders import Datasets
from gold.training.trial import Trial, try_rows

_COLLATOR_OPTIONS = (
    *("max_length", "max_completion_length", "truncation_mode", "pad_to_multiple_of", "completion_only_loss"),
    "reasoning",
    *(entry.name for entry in fields(ColumnOptions)),
)


class Parts(NamedTuple):
    student: Any
    teacher: Teacher
    collator: GOLDCollator
    criterion: Criterion
    sampling: dict[str, GenerationConfig]
    """By role."""
    datasets: Datasets
    training: Scan | None
    trial: Trial | None
    """None if there are no training rows, or a user's collator reads them."""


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
) -> Parts:
    """Without `weights`, named models are built empty from their configurations."""
    if own_collator is not None:
        _adopt_settings(own_collator, args)
    args.check()
    named = {"train_dataset": train_dataset} | (
        {f"eval_dataset[{name!r}]": rows for name, rows in eval_dataset.items()}
        if isinstance(eval_dataset, Mapping)
        else {"eval_dataset": eval_dataset}
    )
    named = {name: rows for name, rows in named.items() if rows is not None}
    store = next((find_store(rows, name) for name, rows in named.items()), None)
    teacher = setup.choose_teacher(student, teacher, args, store is not None)
    tokenizer = setup.student_tokenizer(student, tokenizer, args)
    found = find_teacher(student, teacher, tokenizer, store, args, args.teacher_top_k)
    tokenizers, has_teacher = (tokenizer, found.tokenizer), found.source is not None
    if found.store and not has_teacher:
        _learn_from_store_alone(found.store, args)

    check = found.store and partial(check_episode, found.store, has_teacher)
    datasets = Datasets(
        args, RowValidator(args, args.can_sample, tokenizers, check), own_collator is not None
    )
    training = None if train_dataset is None else _scan_training(datasets, train_dataset, args)
    if found.store and found.store.top_k and training and training.reasoned and args.reasoning == "drop":
        raise ValueError(
            "the store's scores were made with the reasoning in view, so reasoning='drop' cannot use them. "
            "Give the store to `gold generate --reasoning drop`"
        )
    held_out = [datasets.scan(rows, name) for name, rows in named.items() if name != "train_dataset"]
    conversational = (
        sum(scan.conversations - scan.texts for scan in ([training] if training else held_out)) >= 0
    )
    if conversational and not tokenizer.chat_template:
        # Saved with the student, so that it is later prompted the way it was trained.
        tokenizer.chat_template = plain_template(tokenizer)

    # Adapters and new heads are initialised before Trainer seeds anything.
    set_seed(args.seed)
    model = load_model(student, "student", setup.student_options(args), weights)
    teacher = load_teacher(found, model, student if is_name(student) else None, args, weights)
    model = setup.make_trainable(model, peft_config, args)
    profiles = Profile.of(model), teacher.profile
    aligner = Aligner(
        *tokenizers,
        student_stop_ids=profiles[0].stop_ids,
        teacher_stop_ids=profiles[1].stop_ids,
        student_head_width=profiles[0].head_width,
        teacher_head_width=profiles[1].head_width,
        conversational=conversational,
    )
    max_length = usable_length(args.max_length, args.max_completion_length * args.can_sample, *profiles)
    options: dict[str, Any] = {name: getattr(args, name) for name in _COLLATOR_OPTIONS}
    if own_collator is not None:
        _check_tokenizers(own_collator.aligner, aligner, args)
        own_collator.max_length = max_length
    options["max_length"] = max_length
    if args.reasoning is None and (args.seq_kd or (training and training.reasoned)):
        # Or else the student's own samples would teach it not to reason, while other steps teach it to.
        options["reasoning"] = "keep"
    criterion, sampling = Criterion(aligner, LossOptions.of(args)), _sampling(aligner, profiles, args)
    # The saved student must stop at the token that it is trained to end with.
    if not set(aligner.student.stop_ids[:1]) <= set(profiles[0].stop_ids):
        model.generation_config.eos_token_id = list(aligner.student.stop_ids)
    advice = advise(args, criterion, model, training) if training else []
    for message in advice + advise_on_teacher(args, criterion, teacher, store):
        warnings.warn(message, stacklevel=3)
    collator, trial = GOLDCollator(aligner, **options), None
    if training is not None and own_collator is None:
        trial = on_main_process(lambda: try_rows(train_dataset, training, collator, criterion))
    return Parts(model, teacher, collator, criterion, sampling, datasets, training, trial)


def find_store(rows: Any, name: str) -> TeacherInfo | None:
    row = first_row(rows, name)
    if isinstance(row, Mapping) and set(SCORE_COLUMNS) <= set(row) and not is_stored(row):
        raise ValueError(
            f"{name} has a store's scores but not its {TEACHER_COLUMN!r}, without which they mean nothing"
        )
    return read_teacher(row[TEACHER_COLUMN]) if is_stored(row) else None


def _learn_from_store_alone(store: TeacherInfo, args: GOLDConfig) -> None:
    for name in changed(args, ["lmbda", "lmbda_warmup_steps", "seq_kd", "use_vllm", "shard_teacher"]):
        if value := getattr(args, name):
            raise ValueError(
                f"{name}={value!r} needs a teacher beside the store: name it, or give its server"
            )
    if args.lmbda:
        warnings.warn("lmbda is 0, since a store alone cannot score the student's own samples", stacklevel=4)
        args.lmbda = 0.0
    if store.top_k is None:
        warnings.warn("the store has text but no scores, so this run is fine-tuning", stacklevel=4)
        if args.objective == "auto" and not args.use_uld_loss:
            args.objective = "prefix"


def _scan_training(datasets: Datasets, rows: Any, args: GOLDConfig) -> Scan:
    found, is_stream = datasets.scan(rows, "train_dataset"), isinstance(rows, IterableDataset)
    if not (found.instructive or (is_stream and len(found.usable) + found.unusable == STREAM_PREVIEW)):
        raise ValueError(
            "train_dataset has nothing to learn from: every completion is empty or has a weight of 0"
        )
    if is_stream and args.max_steps <= 0:
        raise ValueError("a stream has no length, so set max_steps")
    return found


def _sampling(
    aligner: Aligner, profiles: tuple[Profile, Profile], args: GOLDConfig
) -> dict[str, GenerationConfig]:
    options = {"temperature": float(args.temperature), "top_p": args.top_p, "top_k": args.top_k}
    configs, narrowest = {}, min(profile.head_width for profile in profiles)
    for vocabulary, profile in zip((aligner.student, aligner.teacher), profiles, strict=True):
        check_fit(vocabulary, profile.head_width)
        # With one tokenizer the other model reads the sampled ids, so it must have them.
        unreadable = range(narrowest, profile.head_width) if aligner.shares_vocabulary else ()
        configs[vocabulary.role] = sampling_config(
            vocabulary, args.max_completion_length, unreadable, **options
        )
    return configs


def _adopt_settings(collator: GOLDCollator, args: GOLDConfig) -> None:
    """Where `args` has its default, the run takes the collator's value."""
    settings = {name: getattr(collator, name) for name in _COLLATOR_OPTIONS}
    for name in (name for name in changed(args, settings) if getattr(args, name) != settings[name]):
        raise ValueError(f"{name} is {getattr(args, name)!r} in args but {settings[name]!r} in data_collator")
    if collator.max_length is not None and args.can_sample:
        settings["max_completion_length"] = collator.max_completion_length = collator._reserve(
            collator.max_length
        )
    for name, value in settings.items():
        setattr(args, name, value)


def _check_tokenizers(given: Aligner, aligner: Aligner, args: GOLDConfig) -> None:
    for vocabulary, expected in ((given.student, aligner.student), (given.teacher, aligner.teacher)):
        if not vocabulary.core.spells_like(expected.core):
            raise ValueError(f"data_collator's aligner has another tokenizer than the {expected.role}'s")
    for name, attribute in (("chat_template_path", "chat_template"), ("eos_token", "eos_token")):
        if (
            getattr(args, name)
            and len({getattr(side.student.tokenizer, attribute) for side in (given, aligner)}) > 1
        ):
            raise ValueError(f"{name} is set in args, but data_collator's tokenizer has another {attribute}")
