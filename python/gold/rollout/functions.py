"""The user's own functions: loading them by name, and calling them whether or not they are async."""

import asyncio
import importlib
import inspect
import os
import runpy
import sys
import threading
from collections.abc import Callable, Coroutine, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

Function = Callable[..., Any]
_BLOCKED_SECONDS = 1


def load_function(name: str, kind: str) -> Function:
    """From `file.py:function` or `module:function`."""
    source, _, function = name.rpartition(":")
    if not (source and function.isidentifier()):
        raise ValueError(f"a {kind} is named as file.py:function or module:function, got {name!r}")
    try:
        if source.endswith(".py"):
            # As when Python runs it, it can import the files beside it.
            sys.path.append(os.path.dirname(source := os.path.abspath(os.path.expanduser(source))))
            found = _run_file(source, Path(source).read_bytes()).get(function)
        else:
            found = getattr(importlib.import_module(source), function, None)
    except Exception as error:
        raise ValueError(f"cannot load the {kind} {name}: {error!r}") from error
    if not callable(found):
        raise ValueError(f"{source} has no function {function!r}")
    return found


@cache
def _run_file(path: str, content: bytes) -> dict[str, Any]:
    """Once until its `content` changes, so that its functions share their state."""
    return runpy.run_path(path)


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
    return EVENT_LOOP.run(result) if inspect.iscoroutine(result) else result


class _EventLoop:
    """One for the whole run, since async clients are bound to theirs."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        async def outcome() -> tuple[Any, BaseException | None]:
            try:
                return await coroutine, None
            # `sys.exit` would otherwise stop the loop.
            except BaseException as error:
                return None, error

        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, daemon=True).start()
            running = asyncio.run_coroutine_threadsafe(outcome(), self._loop)
        result, error = running.result()
        if error is not None:
            raise error
        return result

    def leave_if_blocked(self) -> None:
        """Later calls get a new loop if a coroutine never yields this one."""
        with self._lock:
            if self._loop is not None:
                answered = threading.Event()
                self._loop.call_soon_threadsafe(answered.set)
                self._loop = self._loop if answered.wait(_BLOCKED_SECONDS) else None


EVENT_LOOP = _EventLoop()
