"""The user's own functions: loading them by name, and calling them whether or not they are async."""

import ast
import asyncio
import copy
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, product
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from gold.data.scan import stable_text
from gold.models.collectives import on_all_processes
from gold.models.origin import digest
from gold.rollout.program import texts_used_by
from gold.rollout.surroundings import USERS_FOLDER

T = TypeVar("T")
Function = Callable[..., Any]
USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
"""What a user's function can fail with. Uncaught, its `sys.exit()` would end the run as if all went well."""
_BLOCKED_SECONDS = 1
_FILES: dict[Path, tuple[dict[Path, bytes], ModuleType]] = {}
"""The files that have been run, each with what it and the files that it imports held then."""
_NAMED: list[tuple[Function, ModuleType]] = []
"""The functions that were loaded by name, each with its module, which may have had it made elsewhere."""


class FunctionError(ValueError):
    """A reward function, an environment or a scorer has failed, and no step is half done."""


def load_function(name: str, kind: str) -> Function:
    """The function that `file.py:function` or `module:function` names."""
    source, _, function = name.rpartition(":")
    if not (source and function.isidentifier()):
        raise ValueError(f"a {kind} is named as file.py:function or module:function, got {name!r}")
    try:
        if source.endswith(".py"):
            module = _import_file(Path(os.path.abspath(os.path.expanduser(source))))
        else:
            with USERS_FOLDER.entered(is_import=True):
                module = importlib.import_module(source)
    except USER_ERRORS as error:
        raise ValueError(f"cannot load the {kind} {name}: {error!r}") from error
    found = getattr(module, function, None)
    if not callable(found):
        raise ValueError(f"{source} has no function {function!r}")
    _NAMED.append((found, module))
    return found


def _import_file(path: Path) -> ModuleType:
    """The file as a module. It is run once until it is edited, so its functions share their state."""
    contents = {each: each.read_bytes() for each in _with_local_imports(path)}
    content, (earlier_contents, earlier) = contents[path], _FILES.get(path, ({}, None))
    if earlier is not None and contents == earlier_contents:
        return earlier
    if any(contents.get(each, old) != old for each, old in earlier_contents.items() if each != path):
        _forget_modules(contents.keys() - {path})
    _check_neighbours(path, content)
    # As when Python runs it, it can import the files beside it.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = ModuleType(_module_name(path) if earlier is None else earlier.__name__)
    module.__file__ = str(path)
    # A process pool pickles a function by its module's name, and looks that up here.
    sys.modules[module.__name__] = module
    try:
        # Python's cached bytecode would miss an edit of the same size within one second.
        with USERS_FOLDER.entered(is_import=True):
            exec(compile(content, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[module.__name__]
        raise
    _FILES[path] = contents, module
    return module


def _forget_modules(files: Collection[Path]) -> None:
    """Has the next import of these `files` run them again, as a new process would."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if name != "__main__" and file and Path(file) in files:
            del sys.modules[name]
            Path(importlib.util.cache_from_source(file)).unlink(missing_ok=True)


def _check_neighbours(path: Path, content: bytes) -> None:
    """Refuses a file that imports one beside it, if Python would give it that of an earlier file's folder."""
    folders = {each.parent for each in _FILES} - {path.parent}
    for name in re.findall(r"^\s*(?:from|import) (\w+)", content.decode(errors="replace"), re.MULTILINE):
        other = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if other.parent in folders and other.exists() and (path.parent / other.name).exists():
            raise ImportError(f"it imports {name}, but {other} has that name already. Rename one of the two")


def _module_name(path: Path) -> str:
    """The file's own name, by which a new process can import it too, unless another module has that."""
    importlib.invalidate_caches()
    if "." not in path.stem and path.stem not in sys.modules:
        found = importlib.util.find_spec(path.stem)
        if found is not None and found.origin == str(path):
            return path.stem
    return f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def as_functions(given: Any, kind: str) -> list[Function]:
    """From one, or from a list. Each is a function or its name."""
    listed = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    found = [
        load_function(each, kind) if isinstance(each, str) else each for each in listed if each is not None
    ]
    for each in found:
        if not callable(each) or hasattr(each, "forward"):
            raise TypeError(f"each {kind} must be a function, or the name of one, got {type(each).__name__}")
    return found


def name_of(function: object) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def code_fingerprint(functions: Iterable[Function]) -> str:
    """A checksum that changes when one of the `functions` is edited.

    It covers the file that a function is named from or defined in, and what that imports from its folder. A
    program's own file also holds its settings, so in that only the function and what it uses count.
    """
    parts: list[bytes] = []
    for given in functions:
        function = given
        while isinstance(function, partial):
            parts.append(stable_text([function.args, function.keywords]).encode(errors="replace"))
            function = function.func
        named_from = (module for loaded, module in _NAMED if loaded is given)
        module = next(named_from, sys.modules.get(function.__module__))
        file = getattr(module, "__file__", None) or ""
        if module is not sys.modules["__main__"] and file.endswith(".py") and os.path.isfile(file):
            parts += (path.read_bytes() for path in _with_local_imports(Path(file)))
        else:
            parts += (text.encode(errors="replace") for text in texts_used_by(function))
    return digest(parts)


def _with_local_imports(file: Path) -> list[Path]:
    """Returns `file`, and the files of its folder or package that it imports, also inside a function."""
    files, roots = [file], [file.parent]
    while (roots[-1] / "__init__.py").exists():
        roots.append(roots[-1].parent)
    # The file may have put one of its subfolders on the path.
    roots += (folder for folder in map(Path, map(os.path.abspath, sys.path)) if file.parent in folder.parents)
    for path in files:
        for root, name in product([path.parent, *roots], _imported_names(path)):
            place = root.joinpath(*name.split("."))
            for found in (place.with_name(f"{place.name}.py"), place / "__init__.py"):
                if found.is_file() and found not in files and "site-packages" not in found.parts:
                    files.append(found)
    return files


def _imported_names(path: Path) -> list[str]:
    """The dotted names that may be modules which the file imports."""
    names = []
    # A file that does not parse fails when it is imported, with a better message.
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = getattr(node, "module", None) or ""
                names += [package, *(f"{package}.{alias.name}" for alias in node.names)]
    return [name for name in names if name]


def unused_name(name: str, taken: Collection[str]) -> str:
    """`name`, or if that is taken, the first of `name_2`, `name_3` and so on that is not."""
    numbered = (f"{name}_{number}" for number in count(2))
    return name if name not in taken else next(each for each in numbered if each not in taken)


def own_copy(value: object) -> Any:
    """A copy of a row or a cell for a function to change as it likes. What cannot be copied is shared."""
    if isinstance(value, str | int | float):
        return value
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    if type(value) is list:
        return [own_copy(item) for item in value]
    try:
        return copy.deepcopy(value)
    # A lock or a connection refuses with whatever its class chooses.
    except Exception:
        return value


def call(function: Function, /, **arguments: Any) -> Any:
    with USERS_FOLDER.entered():
        result = function(**arguments)
        while inspect.iscoroutine(result):
            result = EVENT_LOOP.run(result)
    return result


def fail_together(action: Callable[[], T]) -> T:
    """The result of `action`, which calls the user's functions on each process.

    If they fail on any process, all raise a `FunctionError`, so that they can save a checkpoint together.
    """
    try:
        return on_all_processes(action)
    except ValueError as error:
        raise FunctionError(str(error)) from error.__cause__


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
