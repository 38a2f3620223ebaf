"""A run's teachers, one or several: first found and checked against the rows, and only then loaded."""

import warnings
from collections.abc import Callable, Mapping
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from gold.config import GOLDConfig
from gold.data.episode import Episode
from gold.data.routing import Router
from gold.data.scan import Scan
from gold.data.store import TOKENIZER, read_manifest
from gold.data.stored import TeacherInfo
from gold.models import setup
from gold.models.loading import is_name
from gold.models.profile import Profile
from gold.models.sharing import share_frozen_weights
from gold.options.context import CONTEXT_OPTIONS
from gold.options.fields import changed, refuse_without
from gold.options.several import NAME, about_teacher, by_id, own_options
from gold.teachers import Found, begin_own_teacher, find_teacher, load_teacher
from gold.teachers.absent import AbsentTeacher
from gold.teachers.protocol import Teacher
from gold.teachers.stored import check_episode


class Member(NamedTuple):
    id: str | None
    """None for a run's only teacher."""
    args: GOLDConfig
    """As if it were the only one."""
    found: Found

    @property
    def is_only_a_store(self) -> bool:
        return self.found.store is not None and self.found.source is None


def named_stores(args: GOLDConfig) -> dict[str, Path]:
    """Those of several teachers that are folders from `gold generate`."""
    names = {id: own_options(entry).get(NAME) for id, entry in (args.teacher_entries or {}).items()}
    folders = {id: Path(name).expanduser() for id, name in names.items() if name}
    return {id: folder for id, folder in folders.items() if read_manifest(folder)}


class Roster:
    def __init__(self, student: Any, given: Any, args: GOLDConfig, store: TeacherInfo | None) -> None:
        """`given` is the trainer's `teacher_model`, and `store` what wrote the first row."""
        self._student, self._args = student, args
        self._named_models: list[Any] = []
        """Those that gold has loaded, and may therefore rearrange."""
        if isinstance(given, list | tuple):
            raise TypeError("several teachers are a mapping from their ids, not a list")
        objects, entries = by_id(given, "teacher_model"), args.teacher_entries
        self._wanted: list[tuple[str | None, GOLDConfig, Any, TeacherInfo | None]] = []
        if objects is None and entries is None:
            refuse_without(args, "several teachers", ["teacher_weights"])
            self._want(None, args, given, None if args.teacher_model_kind else store)
            return
        if (given if objects is None else None if entries else args.teacher_model_name_or_path) is not None:
            raise ValueError(
                f"one of teacher_model and {NAME} is a mapping of teachers, but the other is not"
            )
        for id, model in (objects or {}).items():
            entries = {**(entries or {})}
            entries.setdefault(id, model if isinstance(model, str | Mapping) else {})
        args.teacher_model_name_or_path = entries
        args.check()
        stores = named_stores(args)
        for id, entry in (entries or {}).items():
            own, model = args._for_teacher(id, entry), (objects or {}).get(id)
            with about_teacher(id):
                if id in stores:
                    self._want_store(id, own, stores[id])
                elif model is None and not changed(
                    own, [NAME, "teacher_model_server_url", "teacher_model_kind"]
                ):
                    raise ValueError(f"it needs a {NAME}, a teacher_model_server_url or a teacher_model_kind")
                else:
                    self._want(id, own, None if model == entry else model, None)
        for id in args.weights_by_teacher.keys() - set(entries or ()):
            raise ValueError(f"teacher_weights has {id!r}, but the teachers are {list(entries or ())}")

    def _want(self, id: str | None, args: GOLDConfig, model: Any, store: TeacherInfo | None) -> None:
        source = setup.choose_teacher(self._student, model, args, store is not None)
        if args.teacher_model_kind and source is not None:
            raise ValueError(
                "teacher_model_kind makes the student its own teacher, so leave out teacher_model"
            )
        self._wanted.append((id, args, source, store))

    def _want_store(self, id: str, args: GOLDConfig, folder: Path) -> None:
        info = TeacherInfo(**(read_manifest(folder) or {})["teacher"])
        args.teacher_model_name_or_path = args.teacher_model_init_kwargs = None
        if (folder / TOKENIZER).is_dir():
            args.teacher_tokenizer_name_or_path = args.teacher_tokenizer_name_or_path or str(
                folder / TOKENIZER
            )
        self._want(id, args, None, info)

    def find(self, student_tokenizer: Any) -> None:
        """Loads the tokenizers and reaches the servers."""
        self.members = []
        for id, args, source, store in self._wanted:
            with about_teacher(id):
                found = find_teacher(
                    self._student, source, student_tokenizer, store, args, args.teacher_top_k
                )
                self.members.append(member := Member(id, args, found))
                if member.is_only_a_store and store and store.top_k is None:
                    warnings.warn(
                        "the store has text but no scores, so on its rows this run is fine-tuning",
                        stacklevel=4,
                    )
                    if args.objective == "auto" and not args.use_uld_loss:
                        args.objective = "prefix"
        if all(member.is_only_a_store for member in self.members):
            _learn_from_stores_alone(self._args)
        weights = {
            id: self._args.weights_by_teacher.get(id, 1.0) for id, *_ in self.members if id is not None
        }
        stores = {id: found.store for id, _, found in self.members if id is not None and found.store}
        self.router = Router(weights, stores) if weights else None

    def check_episode(self, episode: Episode) -> None:
        for member in compress(self.members, self.router.shares(episode) if self.router else [1]):
            if member.found.store:
                check_episode(member.found.store, not member.is_only_a_store, episode)

    def check_rows(self, training: Scan, is_whole: bool) -> None:
        """Of a stream, `training` is not the whole."""
        for id, args, found in self.members:
            if found.store and found.store.top_k and training.reasoned and args.reasoning == "drop":
                raise ValueError(
                    "the store's scores were made with the reasoning in view, so reasoning='drop' cannot use "
                    "them. Give the store to `gold generate --reasoning drop`"
                )
            if id is not None and id not in training.by_teacher and is_whole:
                remedy = ": add its store's rows to them" * bool(found.store)
                warnings.warn(f"none of the training rows learns from teacher {id!r}{remedy}", stacklevel=4)

    def load(self, model: Any, peft_config: Any, weights: bool) -> tuple[Any, list[Teacher]]:
        """The student, ready to train, and the teachers, which may copy it before or need it after."""
        name = self._student if is_name(self._student) else None
        loaded: list[Teacher] = []
        own: dict[int, Callable[[Any], Teacher]] = {}
        for index, (id, args, found) in enumerate(self.members):
            with about_teacher(id):
                if args.teacher_model_kind:
                    own[index] = begin_own_teacher(model, name, peft_config, args, weights)
                    continue
                if args.distillation_weight == 0 and found.source is None and found.store is None:
                    loaded.append(AbsentTeacher(Profile.of(model)))
                    continue
                loaded.append(teacher := load_teacher(found, model, name, args, weights))
                if is_name(found.source) and teacher.model is not None:
                    share_frozen_weights(teacher.model, self._named_models)
                    self._named_models.append(teacher.model)
        model = setup.make_trainable(model, peft_config, self._args)
        for index, finish in own.items():
            loaded.insert(index, teacher := finish(model))
            if teacher.model is not model:
                self._named_models.append(teacher.model)
        return model, loaded

    def share_with(self, student: Any) -> None:
        """An adapter's base, once it is rounded and placed, may be a teacher's too."""
        if self.router or self._args.teacher_model_kind:
            for model in self._named_models:
                share_frozen_weights(model, [student])


def _learn_from_stores_alone(args: GOLDConfig) -> None:
    for name in changed(args, ["lmbda", "lmbda_warmup_steps", "seq_kd", "use_vllm", "shard_teacher"]):
        if value := getattr(args, name):
            raise ValueError(
                f"{name}={value!r} needs a teacher beside the store: name it, or give its server"
            )
    for name in changed(args, CONTEXT_OPTIONS):
        raise ValueError(
            f"{name} does nothing, since the store's scores are made. Give it to `gold generate`"
        )
    if args.lmbda:
        warnings.warn("lmbda is 0, since a store alone cannot score the student's own samples", stacklevel=5)
        args.lmbda = 0.0
