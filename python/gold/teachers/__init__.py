"""Teachers, one kind a file. This is the one place that picks a kind."""

from collections.abc import Callable
from typing import Any, NamedTuple

from accelerate.utils import gather_object

from gold.data.stored import TeacherInfo, vocabulary_fingerprint
from gold.loss.projections import LogitBuffer
from gold.models import setup
from gold.models.backbone import Backbones
from gold.models.collectives import on_all_processes
from gold.models.identity import describe, weights_fingerprint
from gold.models.loading import hub_options, is_name
from gold.models.profile import Profile
from gold.options.fields import changed
from gold.options.models import ModelOptions
from gold.teachers.averaged import AveragedTeacher
from gold.teachers.local import LocalTeacher
from gold.teachers.own import OwnTeacher, leaves_base_alone
from gold.teachers.protocol import Teacher
from gold.teachers.served import ServedTeacher
from gold.teachers.stored import StoredTeacher
from gold.tokens.vocabulary import load_tokenizer
from gold.vllm.client import TeacherClient


class Found(NamedTuple):
    """A teacher whose weights, if it has any here, are not loaded yet."""

    source: Any
    """A model, a name, a `ServedTeacher`, or None for the store, or else for a copy of the student."""
    tokenizer: Any
    store: TeacherInfo | None = None


def find_teacher(
    student: Any,
    teacher: Any,
    student_tokenizer: Any,
    store: TeacherInfo | None,
    args: ModelOptions,
    k: int | None,
) -> Found:
    if args.teacher_model_server_url:
        teacher = on_all_processes(lambda: _connect(teacher, args, k))
        tokenizer = teacher.tokenizer
    elif teacher is None and store is not None:
        tokenizer = _stored_tokenizer(store, args) if store.top_k else student_tokenizer
    else:
        tokenizer = setup.teacher_tokenizer(student, teacher, student_tokenizer, args)
    if store is None or store.top_k is None:
        return Found(teacher, tokenizer, store if teacher is None else None)
    if vocabulary_fingerprint(tokenizer) != store.vocabulary:
        raise ValueError(
            f"the store was scored by {store.name!r}, whose tokenizer is not that of "
            f"{tokenizer.name_or_path!r}. For another teacher, score the rows again with `gold generate`"
        )
    return Found(teacher, tokenizer, store)


def load_teacher(
    found: Found, student: Any, student_name: Any, args: ModelOptions, weights: bool, sees: bool = False
) -> Teacher:
    """Without `weights`, it will not be asked to score."""
    live, store = found.source, found.store
    if not (isinstance(live, ServedTeacher) or (live is None and store)):
        live = LocalTeacher.load(live, student, student_name, args, weights, sees)
    if store is None:
        return live
    profile = Profile(store.head_width, list(store.stop_ids), None) if store.top_k else Profile.of(student)
    return StoredTeacher(store, profile, live)


def begin_own_teacher(
    student: Any, student_name: Any, peft_config: Any, args: ModelOptions, weights: bool, sees: bool
) -> Callable[[Any], Teacher]:
    """Takes `student` as it is loaded. The result takes it again once it is ready to train."""
    kind = args.teacher_model_kind
    if kind == "ema":
        return AveragedTeacher.begin(student, student_name, peft_config, args, weights, sees)
    if kind == "base" and (args.shard_teacher or not leaves_base_alone(peft_config)):
        teacher = LocalTeacher.load(None, student, student_name, args, weights, sees)
        return lambda _: teacher
    if args.shard_teacher is not None and kind == "live":
        raise ValueError("shard_teacher does nothing: a live teacher is the student itself")
    # Under FSDP, only the first process may have the weights yet.
    fingerprint = gather_object([weights_fingerprint(student.parameters()) if kind == "base" else kind])[0]
    parts = Backbones(args.pad_to_multiple_of), LogitBuffer()
    identity = {**describe(student, args.student_options), "fingerprint": fingerprint}
    return lambda trainable: OwnTeacher(trainable, *parts, identity, without_adapter=kind == "base")


def _connect(name: Any, args: ModelOptions, k: int | None) -> ServedTeacher:
    options = hub_options(args.teacher_options)
    if not (name is None or is_name(name)):
        raise ValueError("teacher_model_server_url is set, so give the teacher's name and not its weights")
    for unused in [*args.teacher_options.keys() - options.keys(), *changed(args, ["shard_teacher"])]:
        raise ValueError(
            f"the teacher's {unused} does nothing: a server takes its settings from `vllm serve`"
        )
    client = TeacherClient(args.teacher_server_root, args.teacher_server_timeout)
    return ServedTeacher(client, name and str(name), args.teacher_tokenizer_name_or_path, options, k)


def _stored_tokenizer(store: TeacherInfo, args: ModelOptions) -> Any:
    if args.teacher_tokenizer_name_or_path:
        return load_tokenizer(args.teacher_tokenizer_name_or_path, trust_remote_code=args.trust_remote_code)
    try:
        # The name comes from the data, so it may run no code.
        return load_tokenizer(store.tokenizer_name, revision=store.commit, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"the rows need the tokenizer of {store.name!r}. Set teacher_tokenizer_name_or_path to the "
            "store's `tokenizer` folder"
        ) from error
