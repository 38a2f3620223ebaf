"""The options that say where a teacher is, and those of a run with several."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from gold.options.fields import Positive, option, refuse_without
from gold.options.loss import LossOptions
from gold.options.vllm import is_http_url

# The options that say where the teacher is.


SERVED_TOP_K = 20
"""The most that a stock vLLM or OpenAI's API gives."""


@dataclass(kw_only=True)
class ServerOptions:
    teacher_model_server_url: str | None = option(
        None, "A `vllm serve` that runs the teacher, such as http://host:8000."
    )
    teacher_server_timeout: Positive = option(
        240.0, "Seconds to wait for that server's answer, retries included."
    )

    def check_server_options(self) -> None:
        url = self.teacher_model_server_url
        if url is None:
            refuse_without(self, "teacher_model_server_url", ["teacher_server_timeout"])
            return
        if "@" in url or "?" in url:
            raise ValueError(
                "teacher_model_server_url must hold no login or query: put its key in VLLM_API_KEY"
            )
        if not is_http_url(url):
            raise ValueError(f"teacher_model_server_url must look like http://host:8000, got {url!r}")

    @property
    def teacher_server_root(self) -> str:
        return (self.teacher_model_server_url or "").rstrip("/").removesuffix("/v1")


# The options of a run with several teachers.


NAME = "teacher_model_name_or_path"
OF_ONE_TEACHER = (
    *("teacher_model_server_url", "teacher_model_revision", "teacher_tokenizer_name_or_path"),
    *("teacher_model_kind", "teacher_update_rate", "teacher_sync_steps"),
)
"""These make no sense for all teachers at once."""
_OF_THE_RUN = ("temperature", "uld_distillation_weight", "uld_crossentropy_weight", "defaults")
OWN_OPTIONS = (
    NAME,
    *OF_ONE_TEACHER,
    *("teacher_model_init_kwargs", "teacher_processor_kwargs", "teacher_server_timeout", "shard_teacher"),
    *("teacher_system_prompt", "teacher_prompt_template"),
    *(entry.name for entry in fields(LossOptions) if entry.name not in _OF_THE_RUN),
)
_TEXTS = ("teacher_model_server_url", "teacher_model_revision", "teacher_tokenizer_name_or_path")


def by_id(value: object, name: str) -> dict[str, Any] | None:
    """A mapping, which a command line gives as JSON. None for any other value."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            pairs = json.loads(value, object_pairs_hook=_without_repeats)
        except ValueError as error:
            raise ValueError(f"{name} is not a valid JSON object: {error}") from None
        return by_id(pairs, name)
    if not isinstance(value, Mapping):
        return None
    found = {
        str(id).strip(): os.fspath(item) if isinstance(item, os.PathLike) else item
        for id, item in value.items()
    }
    if not found or "" in found or len(found) < len(value):
        raise ValueError(f"{name} needs at least one id, and none that is blank or repeated: {list(value)}")
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


def own_options(entry: object) -> dict[str, Any]:
    """What one teacher's entry sets: it is a name, a server's URL, or options."""
    if isinstance(entry, str) and entry.strip():
        return {"teacher_model_server_url" if "://" in entry else NAME: entry}
    if not isinstance(entry, Mapping):
        raise ValueError(f"it must be a name, a URL or a mapping of options, got {entry!r:.80}")
    for name in entry:
        if name not in OWN_OPTIONS:
            hint = (
                "Give weights in teacher_weights"
                if name == "weight"
                else f"Those that it can are {', '.join(OWN_OPTIONS)}"
            )
            raise ValueError(f"{name!r} is no option that one teacher can set. {hint}")
    if not isinstance(entry.get(NAME), str | os.PathLike | None):
        raise ValueError(f"its {NAME} must be one name, got {entry[NAME]!r:.80}")
    for name in _TEXTS:
        if not isinstance(entry.get(name), str | os.PathLike | None):
            raise ValueError(f"its {name} must be text, got {entry[name]!r:.80}")
    return dict(entry)


def teacher_name(id: str | None) -> str:
    """Returns what a message calls the teacher with that id."""
    return "the teacher" if id is None else f"teacher {id!r}"


@contextmanager
def about_teacher(id: str | None) -> Iterator[None]:
    """Names one of several teachers in an error."""
    try:
        yield
    except (ValueError, OSError) as error:
        if id is None:
            raise
        kinds = ConnectionError, TimeoutError, OSError, ValueError
        raise next(kind for kind in kinds if isinstance(error, kind))(f"teacher {id!r}: {error}") from error
