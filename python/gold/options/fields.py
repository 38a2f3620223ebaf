"""Declaring and checking options."""

import math
from collections.abc import Iterable
from dataclasses import MISSING, field, fields
from numbers import Real
from typing import Any


def option(default: Any, help: str, kw_only: bool = False) -> Any:
    """A dataclass field that is also a command-line flag. `kw_only` keeps released arguments in place."""
    return field(default=default, metadata={"help": help}, kw_only=kw_only)


def switch(help: str, kw_only: bool = False) -> Any:
    """A flag that is unset by default, and on when given without a value."""
    return field(default=None, metadata={"help": help, "nargs": "?", "const": True}, kw_only=kw_only)


def chosen(help: str, kw_only: bool = False) -> Any:
    """An option that is None until the trainer chooses it. Its annotation is the type that it then has."""
    return option(None, help, kw_only)


def refused_option(default: Any) -> Any:
    return option(default, "Not supported: setting it is an error that says why.")


def changed(options: Any, names: Iterable[str]) -> list[str]:
    """Those of `names` that differ from their defaults in the dataclass `options`."""
    defaults = {entry.name: entry.default for entry in fields(options) if entry.default is not MISSING}
    return [name for name in names if getattr(options, name) != defaults[name]]


def refuse_without(options: Any, needed: str, names: Iterable[str]) -> None:
    if dependent := changed(options, names):
        raise ValueError(f"{dependent[0]} needs {needed}")


def require_one_of(options: Any, name: str, *choices: Any) -> None:
    if getattr(options, name) not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {getattr(options, name)!r}")


def require_at_least(options: Any, least: int, *names: str) -> None:
    for name, value in _numbers(options, names):
        if value < least:
            raise ValueError(f"{name} must be at least {least}, got {value!r}")


def require_positive(options: Any, *names: str) -> None:
    for name, value in _numbers(options, names):
        if value <= 0:
            raise ValueError(f"{name} must be above 0, got {value!r}")


def require_share(options: Any, *names: str) -> None:
    for name, value in _numbers(options, names):
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be between 0 and 1, got {value!r}")


def _numbers(options: Any, names: Iterable[str]) -> Iterable[tuple[str, Any]]:
    """The values that are set, each checked to be a finite number."""
    for name in names:
        value = getattr(options, name)
        if value is None:
            continue
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ValueError(f"{name} must be a finite number, got {value!r}")
        yield name, value
