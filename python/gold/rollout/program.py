"""Finds what a function in the user's running program or notebook is made of, so that an edit is noticed."""

import dis
import inspect
import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

_PLAIN = (str, int, float, re.Pattern)


def texts_used_by(function: Any) -> list[str]:
    """Returns the source of `function` and of the program's helpers that it uses, and their constants."""
    texts, found, seen = [], [function], {id(function)}
    for value in found:
        if isinstance(value, _PLAIN):
            texts.append(repr(value.pattern if isinstance(value, re.Pattern) else value))
        elif _is_programs_code(value) or value is function:
            # Python keeps no source of a class in a notebook, but only of its methods.
            with suppress(OSError, TypeError):
                texts.append(inspect.getsource(value))
        for part in _parts_of(value):
            if isinstance(part, _PLAIN) or id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return texts


def _parts_of(value: Any) -> list[Any]:
    if type(value) in (list, tuple, set, frozenset):
        # A set has another order in each launch, and so has a list that was made from one.
        texts = sorted(each for each in value if isinstance(each, str))
        return texts + [each for each in value if not isinstance(each, str)]
    if type(value) is dict:
        return [part for key in sorted(value, key=str) for part in (key, value[key])]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value) and _is_programs_code(value):
        return _named_by(value)
    if inspect.isclass(value) and _is_programs_code(value):
        return [*filter(inspect.isroutine, vars(value).values()), *value.__bases__]
    if _is_programs_code(type(value)):
        # Only what it was made with. Its other attributes may be a clock, a counter or a scratch folder.
        given = inspect.signature(type(value).__init__).parameters
        attributes = getattr(value, "__dict__", {})
        return [type(value), *(each for name, each in attributes.items() if name.lstrip("_") in given)]
    # As under `functools.cache`.
    return [inspect.getattr_static(value, "__wrapped__", None)] if callable(value) else []


def _named_by(function: FunctionType) -> list[Any]:
    """Returns its defaults, and the helpers and constants around it. Counters and logs are left out."""
    # A comprehension or a lambda has code of its own.
    blocks = [function.__code__]
    for block in blocks:
        blocks += filter(inspect.iscode, block.co_consts)
    steps = [step for block in blocks for step in dis.get_instructions(block)]
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            values += [] if name in written else [cell.cell_contents]
    values = list(filter(_is_setting, values))
    for name in (step.argval for step in steps if step.opname == "LOAD_GLOBAL"):
        value = function.__globals__.get(name)
        if name not in written and (name.isupper() or _is_helper(value)):
            values.append(value)
    return values


def _is_setting(value: object) -> bool:
    """A list or a dict that is not named as a constant is more often a log or a cache."""
    return isinstance(value, (*_PLAIN, tuple)) or _is_helper(value)


def _is_helper(value: object) -> bool:
    """Whether `value` is code, or an object or a list that holds some."""
    if type(value) is list:
        return all(map(callable, value))
    return callable(value) or inspect.ismodule(value) or _is_programs_code(type(value))


def _is_programs_code(value: object) -> bool:
    """Whether `value` is a function, class or module of the running program, or of a file beside it."""
    if not (inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value)):
        return False
    module = value if inspect.ismodule(value) else sys.modules.get(value.__module__)
    program, file = sys.modules["__main__"], getattr(module, "__file__", None)
    # A notebook has no file, and imports from the working folder.
    folder = Path(vars(program)["__file__"]).absolute().parent if "__file__" in vars(program) else Path.cwd()
    return module is program or (file is not None and Path(file).parent == folder)
