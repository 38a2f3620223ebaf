"""Declares options, checks the bounds that stand in their annotations, and lists those that gold chooses."""

import inspect
import math
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

UNSET_LENGTH = -1
"""An unset `max_length`. None is taken: it means no limit."""

TRL_DEFAULTS: dict[str, Any] = {
    "learning_rate": 1e-7,
    "new_token_rate_factor": 1.0,
    "warmup_steps": 0,
    "max_grad_norm": 1.0,
    "num_train_epochs": 3.0,
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "gradient_checkpointing": True,
    "lmbda": 0.5,
    "lmbda_warmup_steps": 0,
    "seq_kd": False,
    "vary_prompts": 0.0,
    "sharpen_teacher": False,
    "teach_empty_reasoning": False,
    "hidden_state_weight": 0.0,
    "uld_crossentropy_weight": 0.0,
    "max_length": 1024,
    "max_completion_length": 128,
    "truncation_mode": "keep_start",
    "dataset_test_size": 0,
    "eval_strategy": "no",
    "eval_steps": None,
    "eval_on_start": False,
    "save_strategy": "steps",
    "save_steps": 500,
    "save_total_limit": None,
    "load_best_model_at_end": False,
    "metric_for_best_model": None,
    "greater_is_better": None,
}


def is_greater_better(metric: str) -> bool:
    """transformers takes every metric but a loss to be better when it is higher."""
    return not metric.endswith(("loss", "bits_per_byte", "cross_entropy", "truncation_rate"))


def is_unset(options: object, name: str) -> bool:
    """Whether the user has left the option `name` for gold to choose."""
    value = getattr(options, name)
    return value == UNSET_LENGTH if name == "max_length" else value is None


# Declaring and checking options.


def option(default: object, help: str) -> Any:
    """A dataclass field that is also a command-line flag."""
    return field(default=default, metadata={"help": help})


def switch(help: str) -> Any:
    """A flag that is unset by default, and on when given without a value."""
    return field(default=None, metadata={"help": help, "nargs": "?", "const": True})


def chosen(help: str) -> Any:
    """An option that is None until the trainer chooses it. Its annotation is the type that it then has."""
    return option(None, help)


def refused_option(default: object) -> Any:
    return option(default, "Not supported: setting it is an error that says why.")


def changed(options: Any, names: Iterable[str]) -> list[str]:
    """Those of `names` that differ from their defaults in the dataclass `options`."""
    defaults = {entry.name: entry.default for entry in fields(options) if entry.default is not MISSING}
    return [name for name in names if getattr(options, name) != defaults[name]]


def refuse_without(options: object, needed: str, names: Iterable[str]) -> None:
    dependent = changed(options, names)
    if dependent:
        raise ValueError(f"{dependent[0]} needs {needed}")


def unwrap_numpy(options: object) -> None:
    """Makes Python's numbers of NumPy's, as a sweep gives them. torch and JSON take only the first."""
    for name, value in vars(options).items():
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            setattr(options, name, value.tolist())


@dataclass(frozen=True)
class Range:
    """Finite numbers between two limits. None passes too, since it means that the option is unset."""

    least: float = -math.inf
    most: float = math.inf
    allows_least: bool = True

    def check(self, name: str, value: Any) -> None:
        if value is None:
            return
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ValueError(f"{name} must be a finite number, got {value!r}")
        if not self.allows_least and float(value) <= self.least:
            raise ValueError(f"{name} must be above {self.least}, got {value!r}")
        if not self.least <= float(value) <= self.most:
            wanted = (
                f"between {self.least} and {self.most}" if self.most < math.inf else f"at least {self.least}"
            )
            raise ValueError(f"{name} must be {wanted}, got {value!r}")


class OneOf:
    def __init__(self, *choices: str | None) -> None:
        self._choices = list(choices)

    def check(self, name: str, value: object) -> None:
        if value not in self._choices:
            raise ValueError(f"{name} must be one of {self._choices}, got {value!r}")


Finite = Annotated[float, Range()]
NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, allows_least=False)]
Share = Annotated[float, Range(0, 1)]
PositiveShare = Annotated[float, Range(0, 1, allows_least=False)]
NonNegativeInt = Annotated[int, Range(0)]
PositiveInt = Annotated[int, Range(1)]
Port = Annotated[int, Range(1, 65535)]
# One token to read, and one to predict.
LENGTHS = Range(2)
Length = Annotated[int, LENGTHS]

_DTYPES = "auto", "float32", "bfloat16", "float16"
OptionalDtype = Annotated[str | None, OneOf(None, *_DTYPES)]
Reasoning = Annotated[str | None, OneOf(None, "keep", "keep_unfinished", "drop")]


def check_bounds(options: object) -> None:
    """Raises for an attribute of `options` whose value its annotation does not allow.

    A field's metadata cannot hold the bounds, since transformers' parser hands all of that to argparse.
    """
    for cls in type(options).__mro__:
        for name, annotation in inspect.get_annotations(cls).items():
            for bound in _bounds_in(annotation):
                bound.check(name, getattr(options, name))
            _check_type(name, getattr(options, name, None), _types_in(annotation) - {NoneType}, cls)


def _check_type(name: str, value: object, types: set[object], declared_in: type) -> None:
    """Refuses what Python would take in silence, such as the text "false", which counts as true."""
    if types == {bool} and isinstance(value, str):
        raise ValueError(f"{name} must be true or false, got {value!r:.80}")
    # transformers takes more than its annotations say, such as max_steps=1e4, and so may a user's subclass.
    is_golds = declared_in.__module__.startswith("gold.")
    if types == {int} and is_golds and not isinstance(value, Integral | None):
        raise ValueError(f"{name} must be a whole number, got {value!r:.80}")


def _types_in(annotation: object) -> set[object]:
    if get_origin(annotation) is Annotated:
        return _types_in(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return {each for part in get_args(annotation) for each in _types_in(part)}
    return {annotation}


def _bounds_in(annotation: object) -> Iterator[Range | OneOf]:
    for part in get_args(annotation):
        if isinstance(part, Range | OneOf):
            yield part
        else:
            yield from _bounds_in(part)
