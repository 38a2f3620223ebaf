"""Which teachers a run's arguments ask for, checked before anything is loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gold.config import GOLDConfig
from gold.data.manifest import TOKENIZER, read_manifest
from gold.data.stored import TeacherInfo
from gold.models import setup
from gold.models.loading import is_name
from gold.options.fields import changed, refuse_without
from gold.options.several import NAME, about_teacher, by_id, own_options


class Wanted(NamedTuple):
    id: str | None
    """None for a run's only teacher."""
    args: GOLDConfig
    """As if it were the only one."""
    source: Any
    store: TeacherInfo | None


def named_stores(args: GOLDConfig) -> dict[str, Path]:
    """Those of several teachers that are folders from `gold generate`."""
    names = {id: own_options(entry).get(NAME) for id, entry in (args.teacher_entries or {}).items()}
    folders = {id: Path(name).expanduser() for id, name in names.items() if name}
    return {id: folder for id, folder in folders.items() if read_manifest(folder)}


def choose_teachers(student: Any, given: Any, args: GOLDConfig, store: TeacherInfo | None) -> list[Wanted]:
    """`given` is the trainer's `teacher_model`, and `store` what wrote the first row."""
    if isinstance(given, list | tuple):
        raise TypeError("several teachers are a mapping from their ids, not a list")
    objects, entries = by_id(given, "teacher_model"), args.teacher_entries
    if objects is None and entries is None:
        refuse_without(args, "several teachers", ["teacher_weights"])
        name = given if given is not None else args.teacher_model_name_or_path
        if is_name(name) and read_manifest(Path(str(name)).expanduser()):
            raise ValueError(f"{name} is a store and no model. Give it as the data, with no teacher")
        is_live = given is not None or args.teacher_model_name_or_path or args.teacher_model_server_url
        if is_live and store and store.context:
            args.adopt_teacher_context(store.context)
            args.check_context_options()
        return [_wanted(student, None, args, given, None if args.teacher_model_kind else store)]
    has_one_object = objects is None and given is not None
    has_one_name = not entries and objects is not None and args.teacher_model_name_or_path is not None
    if has_one_object or has_one_name:
        raise ValueError(f"one of teacher_model and {NAME} is a mapping of teachers, but the other is not")
    objects, entries = objects or {}, dict(entries or {})
    for id, model in objects.items():
        entries.setdefault(id, model if isinstance(model, str | Mapping) else {})
    args.teacher_model_name_or_path = entries
    args.check()
    stores, wanted = named_stores(args), []
    for id, entry in entries.items():
        own, model = args._for_teacher(id, entry), objects.get(id)
        with about_teacher(id):
            if id in stores:
                wanted.append(_wanted(student, id, own, None, _open_store(stores[id], own)))
            elif model is None and not changed(own, [NAME, "teacher_model_server_url", "teacher_model_kind"]):
                raise ValueError(f"it needs a {NAME}, a teacher_model_server_url or a teacher_model_kind")
            else:
                wanted.append(_wanted(student, id, own, None if model == entry else model, None))
    for id in args.weights_by_teacher.keys() - set(entries):
        raise ValueError(f"teacher_weights has {id!r}, but the teachers are {list(entries)}")
    return wanted


def _wanted(student: Any, id: str | None, args: GOLDConfig, model: Any, store: TeacherInfo | None) -> Wanted:
    source = setup.choose_teacher(student, model, args, store is not None)
    if args.teacher_model_kind and source is not None:
        raise ValueError("teacher_model_kind makes the student its own teacher, so leave out teacher_model")
    return Wanted(id, args, source, store)


def _open_store(folder: Path, args: GOLDConfig) -> TeacherInfo:
    """Its `args` then name no model, but the store's tokenizer."""
    args.teacher_model_name_or_path = args.teacher_model_init_kwargs = None
    if (folder / TOKENIZER).is_dir() and not args.teacher_tokenizer_name_or_path:
        args.teacher_tokenizer_name_or_path = str(folder / TOKENIZER)
    return TeacherInfo(**(read_manifest(folder) or {})["teacher"])
