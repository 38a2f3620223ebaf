"""Finds the base model of an adapter, whether the adapter is in a folder or on the hub."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

BASE = "_base"
"""Where an adapter's folder may hold its base."""
EARLIER = "_earlier"
"""Where a run sets aside what its folder held before."""
RECORD = "gold_run.json"

_FILE_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


class Adapter(NamedTuple):
    folder: Path
    """On this machine. Of an adapter on the hub, it has only the files that have been fetched."""
    base_name: str
    """What the adapter calls its base."""
    base_source: str
    """The name or folder to load the base from."""
    base_options: dict[str, Any]
    """The `from_pretrained` arguments for `base_source`."""
    base_fingerprint: str | None
    """Of the files of the base that the adapter was trained on, if gold recorded it."""
    loaded_fingerprint: str | None
    """Of that base in memory, for a record that lacks the other. It holds only for unquantised weights."""
    base_config: Mapping[str, Any]
    """The settings in the base's config that the adapter was trained with, if gold recorded them."""


def find_file(name: str, file: str, options: Mapping[str, Any]) -> Path | None:
    """The path of a model's `file`, which is fetched if `name` is on the hub. None if it has no such file."""
    from transformers.utils import cached_file

    where = {key: options[key] for key in _FILE_OPTIONS if key in options}
    # Whoever loads the model next reports a wrong name or a hub that is down.
    with suppress(OSError, ValueError):
        path = cached_file(os.path.expanduser(name), file, **where)
        if path:
            return Path(path)
    return None


def find_adapter(name: Any, options: Mapping[str, Any]) -> Adapter | None:
    """The adapter that the folder or hub name holds, or None. `options` are those of `from_pretrained`."""
    name = os.path.expanduser(name)
    path = find_file(name, "adapter_config.json", options)
    if path is None:
        return None
    config = json.loads(path.read_bytes())
    base_name = config.get("base_model_name_or_path") or ""
    run = record_of(name, options)
    of_files = run.get("base_files")
    known = of_files, None if of_files else _loaded_fingerprint(run), run.get("student", {}).get("config", {})
    is_folder = os.path.isdir(name)

    base_options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    if (path.parent / BASE).is_dir():
        return Adapter(path.parent, base_name, str(path.parent / BASE), base_options, *known)
    # A checkpoint may name its base by a relative path. The run's own folder holds that base.
    above = path.parent.resolve().parent
    if of_files and (above / BASE).is_dir() and record_of(above, {}).get("base_files") == of_files:
        return Adapter(path.parent, base_name, str(above / BASE), base_options, *known)
    if not base_name:
        raise ValueError(f"the adapter in {name!r} names no base: set base_model_name_or_path in {path}")
    # A base that the run set aside in its own folder moves with that folder.
    _, earlier, rest = base_name.rpartition(f"/{EARLIER}/")
    # The adapter may be a checkpoint, or have been set aside too, or both.
    runs_folders = [path.parent, above, *above.parents[:2]]
    for folder in runs_folders if earlier and not os.path.isdir(base_name) else ():
        if (folder / EARLIER / rest).is_dir():
            return Adapter(path.parent, base_name, str(folder / EARLIER / rest), base_options, *known)
    student = run.get("student", {})
    recorded = student if student.get("name") == base_name else {}
    if of_files and recorded and not (recorded.get("commit") or os.path.isdir(base_name)):
        # The path is relative to where the run was started, which mostly lies above its folder.
        for start in path.parent.resolve().parents:
            if (start / base_name).is_dir():
                base_options |= {"subfolder": recorded.get("subfolder", "")}
                return Adapter(path.parent, base_name, str(start / base_name), base_options, *known)
    # A folder has no revisions, so one that is given with it can only mean its base's.
    asked = options.get("revision") if is_folder else None
    revision = asked or config.get("revision") or recorded.get("commit") or recorded.get("revision")
    if revision:
        base_options["revision"] = revision
    subfolder = recorded.get("subfolder")
    if subfolder:
        base_options["subfolder"] = subfolder
    return Adapter(path.parent, base_name, base_name, base_options, *known)


def without_adapter(name: Any, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name and the options that load the model `name`, or its base if it is an adapter."""
    adapter = find_adapter(name, options)
    if adapter is None:
        return os.path.expanduser(name), dict(options)
    return adapter.base_source, adapter.base_options


def tokenizer_home(name: Any, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name and the options that load the tokenizer of `name`. An adapter with none uses its base's."""
    if find_file(name, "tokenizer_config.json", options):
        return os.path.expanduser(name), dict(options)
    return without_adapter(name, options)


def _loaded_fingerprint(run: Mapping[str, Any]) -> str | None:
    """The record's fingerprint of the base in memory, if the base was surely loaded as it was saved."""
    # `gold train` always fills these in. Without them the base may have been an object, in any state.
    keywords = run.get("settings", {}).get("model_init_kwargs")
    if keywords is None or run.get("reads_images") or keywords.get("dtype") == "float16":
        return None
    is_plain = keywords.keys() <= {"dtype", "revision", "attn_implementation"}
    return run.get("fingerprints", {}).get("base_model") if is_plain else None


def record_of(name: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The record of the run that made the model `name`. Empty if it has none."""
    path = find_file(os.fspath(name), RECORD, options) if name else None
    if path is None:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise ValueError(
            f"{path} is damaged, so what its model was trained on cannot be checked. Delete it to go without"
        ) from None


def last_record(name: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The record of the last run that trained the model `name`, which may be that of an adapter's base."""
    own = record_of(name, options)
    return own if own or not name else record_of(*without_adapter(name, options))
