"""What changes for a student that `gold derive` made: it only has to find its way back to its source."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from gold.models.derived import Derived, shape_of
from gold.models.loading import hub_options, is_name
from gold.models.sharding import asked_sharding
from gold.teachers.resolve import TeacherSpec
from gold.tokens.adapters import find_file, without_adapter
from gold.training.defaults.choices import Choices

# Of the rate that suits a student which has all to learn. At higher ones, the noise does more harm than good.
_RATE_AFTER_A_CUT, _RATE_WITH_OTHER_TOKENS = 0.3, 0.15
_NEW_TOKEN_FACTOR = 10.0


def is_healing(derived: Derived | None, specs: Sequence[TeacherSpec], defaults: str | None) -> bool:
    """Whether the student is derived, and no teacher is known to be of another kind or size than its source.

    A draft model is not healed: it has to learn what another model writes.
    """
    if derived is None or defaults == "trl":
        return False
    return all(_shape(spec) in (None, derived.source["shape"]) for spec in specs)


def _shape(spec: TeacherSpec) -> Mapping[str, Any] | None:
    teacher = spec.source or (spec.store and spec.store.name)
    if teacher is None:
        return None
    if not is_name(teacher):
        return shape_of(teacher.config.to_dict()) if hasattr(teacher, "config") else None
    name, options = without_adapter(os.fspath(teacher), hub_options(spec.args.teacher_options))
    path = find_file(name, "config.json", options)
    return None if path is None else shape_of(json.loads(path.read_bytes()))


def rate_factor(derived: Derived) -> float:
    return _RATE_AFTER_A_CUT if derived.is_cut else _RATE_WITH_OTHER_TOKENS


def choose_new_token_rate(choices: Choices, derived: Derived | None) -> None:
    args = choices.args
    count = len(derived.new_ids) if derived else 0
    if count and not asked_sharding(args):
        reason = f"the rows of its {count:,} new tokens have the furthest to go"
        choices.choose("rate", reason, new_token_rate_factor=_NEW_TOKEN_FACTOR)
    choices.fill(new_token_rate_factor=1.0)
    if args.new_token_rate_factor != 1 and not count:
        raise ValueError(
            "new_token_rate_factor needs a student that `gold derive` gave new tokens. To resume the run of "
            "one, name the derived student, and not a checkpoint"
        )
    if args.new_token_rate_factor != 1 and asked_sharding(args):
        raise ValueError("a sharded run has one rate for all tokens: set new_token_rate_factor to 1")
