"""The user's own functions: loading them by name, and calling them whether or not they are async."""

import asyncio
import importlib
import inspect
import os
import runpy
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

Function = Callable[..., Any]


def load_function(name: str, kind: str) -> Function:
    """From `file.py:function` or `module:function`."""
    source, _, function = name.rpartition(":")
    if not (source and function.isidentifier()):
        raise ValueError(f"a {kind} is named as file.py:function or module:function, got {name!r}")
    try:
        if source.endswith(".py"):
            # As when Python runs it, it can import the files beside it.
            sys.path.append(os.path.dirname(source := os.path.abspath(os.path.expanduser(source))))
            found = runpy.run_path(source).get(function)
        else:
            found = getattr(importlib.import_module(source), function, None)
    except Exception as error:
        raise ValueError(f"cannot load the {kind} {name}: {error!r}") from error
    if not callable(found):
        raise ValueError(f"{source} has no function {function!r}")
    return found


def as_functions(given: Any, kind: str) -> list[Function]:
    """From one, or from a list. Each is a function or its name."""
    listed = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    found = [
        load_function(each, kind) if isinstance(each, str) else each for each in listed if each is not None
    ]
    for each in (each for each in found if not callable(each) or hasattr(each, "forward")):
        raise TypeError(f"each {kind} must be a function, or the name of one, got {type(each).__name__}")
    return found


def name_of(function: Any) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def call(function: Function, /, **arguments: Any) -> Any:
    result = function(**arguments)
    return (
        asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        if inspect.iscoroutine(result)
        else result
    )


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since async clients are bound to theirs."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
