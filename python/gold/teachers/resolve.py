"""From a run's options to its teachers. This is the one place that picks a teacher's kind.

A teacher is first chosen from the options, then found, which loads its tokenizer or reaches its server, and
loaded only after the rows have been checked.
"""

import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from gold.config import GOLDConfig
from gold.data.example import Example
from gold.data.rewriting import own_template
from gold.data.routing import Router
from gold.data.stored import TOKENIZER, TeacherInfo, read_manifest, vocabulary_fingerprint
from gold.loss.projections import LogitBuffer
from gold.models import setup
from gold.models.adapter_checks import check_adapter
from gold.models.backbone import Backbones
from gold.models.collectives import as_on_main_process, on_all_processes
from gold.models.loading import base_of, is_name
from gold.models.objects import refuse_shared_base
from gold.models.origin import describe, trained_tokenizer, weights_fingerprint
from gold.models.precision.weights import share_frozen_weights
from gold.models.profile import Profile, check_fit
from gold.models.sharding import is_sharded
from gold.options.data import CONTEXT_OPTIONS, ContextOptions
from gold.options.fields import changed, refuse_without
from gold.options.models import ModelOptions
from gold.options.teachers import NAME, about_teacher, by_id, own_options
from gold.teachers.base import ExternalTeacher, NullTeacher, Teacher
from gold.teachers.local import LocalTeacher
from gold.teachers.self_teaching import AveragedTeacher, SelfTeacher, leaves_base_alone
from gold.teachers.served import ServedTeacher
from gold.teachers.stored import StoredTeacher, check_example
from gold.tokens.vocabulary import Vocabulary, load_tokenizer
from gold.types import ModelSource

if TYPE_CHECKING:
    from peft import PeftConfig

EXTERNAL_TEACHERS: list[type[ExternalTeacher]] = [ServedTeacher]

_OF_A_MODEL = (*CONTEXT_OPTIONS, "teacher_model_init_kwargs", "teacher_processor_kwargs", "shard_teacher")
"""The options that only a teacher which runs can use."""


@dataclass(frozen=True)
class TeacherSpec:
    """All that is known of a teacher before its weights are loaded."""

    id: str | None
    """None if the run has one teacher, which then needs no name."""
    args: GOLDConfig
    """The run's options, with this teacher's own."""
    source: Any
    """A model, a name or an `ExternalTeacher`. None for a store alone, or for a copy of the student."""
    store: TeacherInfo | None = None
    """Who scored the rows that a store holds."""
    tokenizer: Any = None
    """None until the teacher is found."""

    @property
    def follows_student(self) -> bool:
        return self.args.teacher_model_kind in ("live", "ema")

    @property
    def is_bare_store(self) -> bool:
        """Whether it is a store with no model beside it, and so can score no other text."""
        return self.store is not None and self.source is None

    @property
    def is_absent(self) -> bool:
        """Whether the run names no teacher, and needs none."""
        is_named = self.source is not None or self.store or self.args.teacher_model_kind
        # With a context, a copy of the student is the teacher.
        needs_none = self.args.is_fine_tuning and not self.args.has_teacher_context
        return not is_named and (needs_none or self.args.distillation_weight == 0)

    def is_the_model_of(self, student: ModelSource) -> bool:
        """Whether it begins with the student's weights, as one that is left out or named twice does."""
        if self.source is None:
            return not self.is_bare_store
        if not (is_name(self.source) and is_name(student)):
            return self.source is student
        return _place(self.source, self.args.teacher_options) == _place(student, self.args.student_options)

    def is_a_copy_of(self, student: ModelSource) -> bool:
        """Whether the student teaches itself, by a `teacher_model_kind` or by a context."""
        args = self.args
        return bool(args.teacher_model_kind) or (args.has_teacher_context and self.is_the_model_of(student))


def _place(name: str | os.PathLike[str], options: Mapping[str, Any]) -> tuple[object, ...]:
    """Where a model's weights come from, however its name is written and whatever their precision."""
    revision, subfolder = options.get("revision") or "main", options.get("subfolder") or ""
    return Path(name).expanduser().resolve(), revision, subfolder


def choose_teachers(
    student: ModelSource, given: object, args: GOLDConfig, store: TeacherInfo | None
) -> list[TeacherSpec]:
    """`given` is the trainer's `teacher_model`, and `store` the teacher that wrote the data, if one did."""
    if isinstance(given, list | tuple):
        raise TypeError("several teachers are a mapping from their ids, not a list")
    models = by_id(given, "teacher_model")
    if models is None and args.teacher_entries is None:
        return [_choose_unnamed(student, given, args, store)]
    has_one_model = models is None and given is not None
    has_one_name = not args.teacher_entries and args.teacher_model_name_or_path is not None
    if has_one_model or has_one_name:
        raise ValueError(f"one of teacher_model and {NAME} is a mapping of teachers, but the other is not")
    return _choose_named(student, models or {}, args)


def named_stores(args: GOLDConfig) -> dict[str, Path]:
    """Returns the folders of those of several teachers that are stores from `gold generate`, by id."""
    names = {id: own_options(entry).get(NAME) for id, entry in (args.teacher_entries or {}).items()}
    folders = {id: Path(name).expanduser() for id, name in names.items() if name}
    return {id: folder for id, folder in folders.items() if read_manifest(folder)}


def _choose_unnamed(
    student: ModelSource, given: object, args: GOLDConfig, store: TeacherInfo | None
) -> TeacherSpec:
    refuse_without(args, "several teachers", ["teacher_weights"])
    name = given if given is not None else args.teacher_model_name_or_path
    if is_name(name) and read_manifest(Path(str(name)).expanduser()):
        raise ValueError(f"{name} is a store and no model. Give it as the data, with no teacher")
    is_live = given is not None or args.teacher_model_name_or_path or args.teacher_model_server_url
    if is_live and store and store.context:
        args.adopt_teacher_context(store.context)
        args.check_context_options()
    return _spec(student, None, args, given, None if args.teacher_model_kind else store)


def _choose_named(student: ModelSource, models: dict[str, Any], args: GOLDConfig) -> list[TeacherSpec]:
    entries = dict(args.teacher_entries or {})
    for id, model in models.items():
        entries.setdefault(id, model if isinstance(model, str | Mapping) else {})
    args.teacher_model_name_or_path = entries
    args.check()
    stores, specs = named_stores(args), []
    for id, entry in entries.items():
        own, model = args._for_teacher(id, entry), models.get(id)
        with about_teacher(id):
            if id in stores:
                specs.append(_spec(student, id, own, None, _open_store(stores[id], own, own_options(entry))))
            elif model is None and not changed(own, [NAME, "teacher_model_server_url", "teacher_model_kind"]):
                raise ValueError(f"it needs a {NAME}, a teacher_model_server_url or a teacher_model_kind")
            else:
                specs.append(_spec(student, id, own, None if model == entry else model, None))
    unknown = sorted(args.weights_by_teacher.keys() - set(entries))
    if unknown:
        raise ValueError(f"teacher_weights has {unknown[0]!r}, but the teachers are {list(entries)}")
    return specs


def _spec(
    student: ModelSource, id: str | None, args: GOLDConfig, model: Any, store: TeacherInfo | None
) -> TeacherSpec:
    if hasattr(student, "active_peft_config") and model is base_of(student) and not args.teacher_model_kind:
        # peft has put the adapter's layers into that very object, so as it is, it would follow the student.
        names = {args.teacher_model_name_or_path, args.teacher_tokenizer_name_or_path}
        if not names <= {None, model.name_or_path}:
            raise ValueError(
                "the teacher is the student's own base, which has its adapter's layers and reads its "
                "tokenizer. For another tokenizer, load the base a second time"
            )
        args.teacher_model_name_or_path = args.teacher_tokenizer_name_or_path = None
        args.teacher_model_kind, model, store = "base", None, None
    source = setup.choose_teacher(student, model, args, store is not None)
    if args.teacher_model_kind and source is not None:
        raise ValueError("teacher_model_kind makes the student its own teacher, so leave out teacher_model")
    return TeacherSpec(id, args, source, store)


def _open_store(folder: Path, args: GOLDConfig, entry: Mapping[str, Any]) -> TeacherInfo:
    """Returns who wrote the store in `folder`. `args` then name no model, but the store's tokenizer."""
    unused = [name for name in entry if name in _OF_A_MODEL]
    if unused:
        raise ValueError(
            f"{unused[0]} does nothing, since the store's scores are made. Give it to `gold generate`"
        )
    args.teacher_model_name_or_path = args.teacher_model_init_kwargs = None
    if (folder / TOKENIZER).is_dir() and not args.teacher_tokenizer_name_or_path:
        args.teacher_tokenizer_name_or_path = str(folder / TOKENIZER)
    manifest = read_manifest(folder) or {}
    read = ContextOptions(
        **{name: value for name, value in manifest["settings"].items() if name in CONTEXT_OPTIONS}
    )
    return TeacherInfo(**manifest["teacher"] | {"context": read.teacher_context})


def find_teacher(
    spec: TeacherSpec, student: ModelSource, student_tokenizer: PreTrainedTokenizerBase
) -> TeacherSpec:
    """Returns `spec` with its tokenizer, and with an external teacher opened in place of its name."""
    args, source, store = spec.args, spec.source, spec.store
    kind = next((kind for kind in EXTERNAL_TEACHERS if kind.is_chosen(source, args)), None)
    if kind is not None:
        source = on_all_processes(lambda: kind.open(spec.source, args))
        tokenizer = source.tokenizer
    elif store is not None and source is None:
        tokenizer = _stored_tokenizer(store, args) if store.top_k else student_tokenizer
    else:
        tokenizer = setup.teacher_tokenizer(student, source, student_tokenizer, args)

    if store is not None and store.top_k is None:
        if source is not None:
            # Beside a teacher, a store of text is data like any other.
            store = None
        elif not args.is_fine_tuning:
            warnings.warn(
                "the store has text but no scores, so on its rows this run is fine-tuning", stacklevel=4
            )
            if args.objective == "auto" and not args.use_uld_loss:
                args.objective = "prefix"
    elif store is not None and vocabulary_fingerprint(tokenizer) != store.vocabulary:
        raise ValueError(
            f"the store was scored by {store.name!r}, whose tokenizer is not that of "
            f"{tokenizer.name_or_path!r}. For another teacher, score the rows again with `gold generate`"
        )
    return replace(spec, source=source, store=store, tokenizer=tokenizer)


def _stored_tokenizer(store: TeacherInfo, args: GOLDConfig) -> Any:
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


def load_teacher(
    spec: TeacherSpec,
    student: PreTrainedModel,
    student_name: str | os.PathLike[str] | None,
    weights: bool,
    use_vision: bool,
) -> Teacher:
    """Loads a teacher that does not follow the student. Without `weights`, it will not be asked to score."""
    live, store = spec.source, spec.store
    if spec.is_absent:
        name = "the data alone" if spec.args.is_fine_tuning else "rewards alone"
        return NullTeacher.named(name, Profile.of(student))
    if not (isinstance(live, ExternalTeacher) or spec.is_bare_store):
        live = LocalTeacher.load(live, student, student_name, spec.args, weights, use_vision)
    if store is None:
        return live
    profile = Profile(store.head_width, list(store.stop_ids), None) if store.top_k else Profile.of(student)
    return StoredTeacher(store, profile, live)


def replace_model(
    teacher: Teacher,
    model: PreTrainedModel,
    vocabulary: Vocabulary,
    student: PreTrainedModel,
    args: GOLDConfig,
) -> None:
    """Has `model` score and write in the place of the teacher's own. It must read the same `vocabulary`."""
    if not isinstance(teacher, LocalTeacher):
        raise ValueError("this trainer runs no teacher of its own, so it has none to replace")
    _check_shares_nothing_trained(model, student)
    check_fit(vocabulary, Profile.of(model).head_width)
    own = other = vocabulary.tokenizer
    # A model that was made in memory has no tokenizer to compare.
    trained = trained_tokenizer(model)
    if trained is not None:
        other = trained
    elif model.name_or_path:
        with suppress(OSError, ValueError):
            other = load_tokenizer(model.name_or_path, trust_remote_code=False)
    has_other_template = bool(other.chat_template) and own_template(other) != own_template(own)
    if has_other_template or vocabulary_fingerprint(other) != vocabulary_fingerprint(own):
        raise ValueError(
            f"{model.name_or_path} has another tokenizer or chat template than this run's teacher: make a "
            "new trainer"
        )
    # What says how to load the first teacher is not about this one.
    args = copy.copy(args)
    args.teacher_model_init_kwargs = args.teacher_model_revision = None
    loaded = LocalTeacher.load(
        model, student, None, args, weights=True, use_vision=vocabulary.vision is not None
    )
    teacher.model, teacher.identity = loaded.model, loaded.identity


def begin_self_teacher(
    student: PreTrainedModel,
    student_name: str | os.PathLike[str] | None,
    peft_config: "PeftConfig | None",
    args: ModelOptions,
    weights: bool,
    use_vision: bool,
) -> Callable[[Any], Teacher]:
    """Begins a teacher from `student` as it is loaded. The result finishes it, from the trainable student."""
    kind = args.teacher_model_kind
    if kind == "ema":
        return AveragedTeacher.begin(student, student_name, peft_config, args, weights, use_vision)
    if kind == "base" and (args.shard_teacher or not leaves_base_alone(peft_config)):
        teacher = LocalTeacher.load(None, student, student_name, args, weights, use_vision)
        return lambda _: teacher
    if args.shard_teacher is not None and kind == "live":
        raise ValueError("shard_teacher does nothing: a live teacher is the student itself")
    # Under FSDP, only the first process may have the weights yet.
    fingerprint = as_on_main_process(weights_fingerprint(student.parameters()) if kind == "base" else kind)
    parts = Backbones(args.pad_to_multiple_of), LogitBuffer()
    identity = {**describe(student, args.student_options), "fingerprint": fingerprint}
    return lambda trainable: SelfTeacher(trainable, *parts, identity, without_adapter=kind == "base")


class Teachers:
    """A run's teachers, one or several, from when they are found until they are loaded."""

    def __init__(
        self,
        specs: Sequence[TeacherSpec],
        student: ModelSource,
        tokenizer: PreTrainedTokenizerBase,
        args: GOLDConfig,
    ) -> None:
        """Finds each of `specs`. `student` is a name or a model, and `tokenizer` is its own."""
        self.student, self._args = student, args
        self.specs = []
        for spec in specs:
            with about_teacher(spec.id):
                self.specs.append(find_teacher(spec, student, tokenizer))
        _check_teachers_share_no_base(self.specs)
        self.has_bare_store = any(spec.is_bare_store for spec in self.specs)
        self.has_live_teacher = not all(spec.is_bare_store for spec in self.specs)
        """Whether some teacher can score a text that no store holds."""
        self.can_write = self.has_live_teacher and not any(
            spec.is_absent or (isinstance(spec.source, ExternalTeacher) and spec.source.generator is None)
            for spec in self.specs
        )
        self.is_self_teaching = all(spec.is_a_copy_of(student) for spec in self.specs)
        if not self.has_live_teacher:
            _check_stores_alone(args)
        self.router = Router(
            {spec.id: args.weights_by_teacher.get(str(spec.id), 1.0) for spec in self.specs},
            {spec.id: spec.store for spec in self.specs if spec.is_bare_store and spec.store},
        )
        self.student_fingerprint: str | None = None
        """Of the student's weights as they were loaded."""
        self._fingerprints: dict[str | None, str] = {}
        self._own_models: list[Any] = []
        """Those that gold has loaded, and may therefore rearrange."""

    def check_example(self, example: Example) -> None:
        """Raises for an example that one of its teachers cannot score."""
        for spec in compress(self.specs, self.router.shares(example)):
            if spec.store:
                check_example(spec.store, not spec.is_bare_store, example)

    def load(
        self, student: PreTrainedModel, peft_config: "PeftConfig | None", weights: bool, use_vision: bool
    ) -> tuple[Any, list[Teacher]]:
        """Returns the student, ready to train, and the teachers, which may be made from it."""
        name = self.student if is_name(self.student) else None
        # Under FSDP, only the first process may have the weights yet.
        fingerprint = weights_fingerprint(student.parameters()) if weights else None
        self.student_fingerprint = as_on_main_process(fingerprint)
        loaded: dict[int, Teacher] = {}
        begun: dict[int, Callable[[Any], Teacher]] = {}
        for index, spec in enumerate(self.specs):
            with about_teacher(spec.id):
                if spec.args.teacher_model_kind:
                    begun[index] = begin_self_teacher(
                        student, name, peft_config, spec.args, weights, use_vision
                    )
                    continue
                loaded[index] = teacher = load_teacher(spec, student, name, weights, use_vision)
                if is_name(spec.source) and teacher.model is not None:
                    share_frozen_weights(teacher.model, self._own_models)
                    self._own_models.append(teacher.model)
        check_adapter(student, peft_config, is_strict=self._args.defaults != "trl")
        student = setup.make_trainable(student, peft_config, self._args, use_vision)
        for spec in self.specs:
            with about_teacher(spec.id):
                _check_shares_nothing_trained(spec.source, student)
        for index, finish in begun.items():
            loaded[index] = teacher = finish(student)
            if teacher.model is not student:
                self._own_models.append(teacher.model)
        teachers = [loaded[index] for index in range(len(self.specs))]
        self.note_objects()
        return student, list(
            map(NullTeacher.only_writing, teachers)
        ) if self._args.is_fine_tuning else teachers

    def note_objects(self) -> None:
        """Remembers the weights of the teachers that are the user's objects, of which gold runs copies."""
        self._fingerprints = self._fingerprints_now()

    def changed_objects(self) -> list[TeacherSpec]:
        """Those whose weights have changed since `note_objects`. All processes call this together."""
        now = self._fingerprints_now()
        return [spec for spec in self.specs if now.get(spec.id) != self._fingerprints.get(spec.id)]

    def _fingerprints_now(self) -> dict[str | None, str]:
        models = {spec.id: spec.source for spec in self.specs if isinstance(spec.source, nn.Module)}
        own = {
            id: weights_fingerprint(each.parameters()) for id, each in models.items() if not is_sharded(each)
        }
        return as_on_main_process(own)

    def share_weights_with(self, student: PreTrainedModel) -> None:
        """An adapter's base, once it is rounded and placed, may be a teacher's too."""
        if self.router.reads_teacher_id or self._args.teacher_model_kind:
            for model in self._own_models:
                share_frozen_weights(model, [student])


def _check_shares_nothing_trained(teacher: object, student: PreTrainedModel) -> None:
    """Refuses a teacher that would drift, as when the student was put together from its layers."""
    if not isinstance(teacher, nn.Module):
        return
    refuse_shared_base(teacher, student, "the student")
    teachers_weights = set(teacher.parameters())
    shared = [
        name
        for name, weight in student.named_parameters()
        if weight.requires_grad and weight in teachers_weights
    ]
    if shared:
        raise ValueError(
            f"training the student would change the teacher, since they share {len(shared)} weights, such as "
            f"{shared[0]}. Give the student its own with copy.deepcopy, or freeze them"
        )


def _check_teachers_share_no_base(specs: Sequence[TeacherSpec]) -> None:
    objects = [spec for spec in specs if isinstance(spec.source, nn.Module)]
    for first, second in combinations(objects, 2):
        with about_teacher(second.id):
            refuse_shared_base(second.source, first.source, f"teacher {first.id!r}")


def _check_stores_alone(args: GOLDConfig) -> None:
    for name in changed(args, ["lmbda", "lmbda_warmup_steps", "seq_kd", "use_vllm", "shard_teacher"]):
        if getattr(args, name):
            raise ValueError(
                f"{name}={getattr(args, name)!r} needs a teacher beside the store: name it, "
                "or give its server"
            )
    unused = changed(args, CONTEXT_OPTIONS)
    if unused:
        raise ValueError(
            f"{unused[0]} does nothing, since the store's scores are made. Give it to `gold generate`"
        )
