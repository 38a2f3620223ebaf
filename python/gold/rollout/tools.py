"""The user's tools and environments: what the models are told of them, and running their calls."""

import contextvars
import inspect
import json
import re
import threading
import traceback
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from transformers.image_utils import is_pil_image
from transformers.utils import get_json_schema

from gold.data.example import Example
from gold.data.messages import RefusedRowError
from gold.data.scan import stable_text
from gold.models.collectives import in_background
from gold.rollout.functions import (
    EVENT_LOOP,
    USER_ERRORS,
    Function,
    FunctionError,
    as_functions,
    call,
    code_fingerprint,
    name_of,
    own_copy,
)
from gold.rollout.surroundings import USERS_FOLDER, Surroundings, all_seeded
from gold.tokens.calls import RESULT
from gold.tokens.chat import IMAGE, Message

ENVIRONMENT = "environment"
FAILURES = ("malformed", "unknown", "raised", "timed_out")
"""How a call can end, besides "answered"."""
# As sqlite3, signal and greenlet say it.
_NEEDS_ITS_THREAD = re.compile("that same thread|only works in main thread|switch to a different thread")
_LONGEST_ERROR = 300
_NOT_TOOLS = ("reset", "get_reward")
_CALLS_OF_A_BROKEN_TOOL = 32
# A student that has yet to learn a tool may get one of these for every call.
_OF_WRONG_ARGUMENTS = ("TypeError", "ValueError", "SyntaxError")


@dataclass(frozen=True)
class Schemas:
    """Shows an example its tools. It holds no function, so a loader's workers can be given it."""

    by_environment: Mapping[str | None, list[dict[str, Any]]]

    def __call__(self, example: Example) -> Example:
        if not example.conversational:
            raise RefusedRowError(
                "tools need conversations, and this row is plain text. Set chat_prompts=True"
            )
        tools = self.by_environment[self.environment(example)]
        return (
            replace(example, template_options={**example.template_options, "tools": tools})
            if tools
            else example
        )

    def environment(self, example: Example) -> str | None:
        if None in self.by_environment:
            return None
        name = example.row.get(ENVIRONMENT)
        if not isinstance(name, str) or name not in self.by_environment:
            known = list(self.by_environment)
            raise RefusedRowError(f"its {ENVIRONMENT} is {name!r:.80}, but environment_factory has {known}")
        return name


class BrokenTools:
    """Stops a run with a tool that raises one error whatever it is given, as for a missing key or module."""

    def __init__(self) -> None:
        self._working: set[str] = set()
        self._arguments: dict[tuple[str, str], set[str]] = defaultdict(set)
        """By a tool's name and an error of its, the different arguments that it raised that for."""

    def note_result(self, name: str) -> None:
        self._working.add(name)

    def note_error(self, name: str, arguments: Mapping[str, Any], error: str) -> None:
        if name in self._working:
            return
        tried = self._arguments[name, error]
        tried.add(repr(arguments))
        if len(tried) < _CALLS_OF_A_BROKEN_TOOL:
            return
        message = (
            f"the tool {name} has never given a result, and {_CALLS_OF_A_BROKEN_TOOL} different calls all "
            f"raised {error:.200}"
        )
        if not error.startswith(_OF_WRONG_ARGUMENTS):
            raise FunctionError(message)
        warnings.warn(f"{message}. The run goes on, since the student's arguments may be wrong", stacklevel=1)


@dataclass
class Session:
    """One sample's tools."""

    functions: Mapping[str, Function]
    environment: Any
    timeout: float
    broken: BrokenTools = field(default_factory=BrokenTools)
    """The run's."""
    outcomes: list[str] = field(default_factory=list)

    @property
    def can_overlap(self) -> bool:
        """Whether its calls may run beside other samples'. Plain functions would share stdout, for one."""
        return bool(self.timeout) and all(map(inspect.iscoroutinefunction, self.functions.values()))

    def answer(self, calls: Sequence[Mapping[str, Any]]) -> list[Message]:
        """In order, since they may share an environment. Whatever goes wrong becomes the result."""
        return [
            {
                "role": "tool",
                "name": each["function"]["name"],
                "tool_call_id": each["id"],
                "content": self._run(**each["function"]),
            }
            for each in calls
        ]

    def refuse_malformed(self) -> list[Message]:
        content = self._fail("malformed", "The tool call could not be parsed.")
        return [{"role": "tool", "tool_call_id": RESULT["tool_call_id"], "content": content}]

    def _run(self, name: str, arguments: dict[str, Any]) -> str:
        function = self.functions.get(name)
        if function is None:
            return self._fail(
                "unknown", f"There is no tool {name}. The tools are: {', '.join(self.functions)}."
            )
        run: Callable[[], tuple[BaseException | None, str]] = partial(_as_text, function, own_copy(arguments))
        if self.timeout:
            # The context has such settings as the precision of `decimal`.
            before, running = Surroundings.now(), in_background(partial(contextvars.copy_context().run, run))
            if not futures.wait([running], self.timeout).done:
                # A thread cannot be killed, so it is left behind, and never undoes its changes.
                before.restore()
                EVENT_LOOP.leave_if_blocked()
                return self._fail("timed_out", f"{name} gave no result within {self.timeout:g} seconds.")
            run = running.result
        error, text = run()
        self._check_thread_suits(name, error, text)
        if error is not None:
            self.broken.note_error(name, arguments, text)
            return self._fail("raised", text)
        self.broken.note_result(name)
        self.outcomes.append("answered")
        return text

    def _check_thread_suits(self, name: str, error: BaseException | None, text: str) -> None:
        """Raises if a call that gave `text` has failed only for the thread that it ran in."""
        is_async = inspect.iscoroutinefunction(self.functions[name])
        # A tool may wrap the error in another, or return its message. A longer text only speaks of it.
        said = text if len(text) <= _LONGEST_ERROR else ""
        if error is not None:
            said = "".join(traceback.format_exception(error, limit=0))
        if (self.timeout or is_async) and _NEEDS_ITS_THREAD.search(said):
            advice = "Make it a plain function, and set" if is_async else "Set"
            raise FunctionError(
                f"the tool {name} cannot run in another thread ({text:.200}). {advice} tool_timeout=0, which "
                "runs calls in the trainer's own"
            )

    def _fail(self, outcome: str, message: str) -> str:
        self.outcomes.append(outcome)
        return json.dumps({"error": message}, ensure_ascii=False)


def _as_text(function: Function, arguments: dict[str, Any]) -> tuple[BaseException | None, str]:
    """What it raised, if anything, and its result."""
    try:
        raised, text = None, _written(call(function, **arguments))
    # Even `sys.exit` in a tool is only that call's failure.
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        raised, text = error, f"{type(error).__name__}: {error}"
    return raised, text.replace(IMAGE, "\ufffd").encode(errors="replace").decode()


def _written(result: object) -> str:
    if isinstance(result, Iterator):
        result = list(result)
    if isinstance(result, dict | list):
        # JSON has no keys such as tuples.
        with suppress(TypeError):
            return json.dumps(result, ensure_ascii=False, default=_as_json)
    return _as_json(result) if is_pil_image(result) else str(result)


def _as_json(value: object) -> Any:
    if is_pil_image(value):
        warnings.warn(
            "a tool returned an image, but results are text, so the call counts as raised", stacklevel=1
        )
        raise ValueError("a result cannot hold an image")
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Toolbox:
    """A run's tools and environments. As in TRL, an environment serves one sample after another."""

    def __init__(self, tools: Any, environment_factory: Any, timeout: float) -> None:
        self._tools, self.timeout = as_functions(tools, "tool"), timeout
        named = (
            environment_factory if isinstance(environment_factory, Mapping) else {None: environment_factory}
        )
        self._factories: dict[str | None, Callable[[], Any]] = {
            name: factory
            for name, given in named.items()
            for factory in as_functions(given, "environment factory")
        }
        self.code_fingerprint = code_fingerprint([*self._tools, *self._factories.values()])
        self._idle: dict[str | None, list[Any]] = defaultdict(list)
        """By name, the environments that no sample is using."""
        self._broken = BrokenTools()
        self._sessions: list[tuple[str | None, Session]] = []
        environments = {name: _make(factory) for name, factory in self._factories.items()}
        for each in environments.values():
            if not callable(getattr(each, "reset", None)):
                raise ValueError(f"the environment {type(each).__name__} needs a method reset(**row)")
        self.rewarding = list(
            dict.fromkeys(
                type(each).__name__ for each in environments.values() if hasattr(each, "get_reward")
            )
        )
        """The names of the environments that give rewards."""
        tables = {name: self._functions(each) for name, each in (environments or {None: None}).items()}
        self.names = sorted({name for table in tables.values() for name in table})
        self.schemas = Schemas({name: list(map(_schema, table.values())) for name, table in tables.items()})
        for name, environment in environments.items():
            # One that must be closed is not left open, since the run may never start.
            if _can_close(environment):
                _close(environment)
            else:
                self._idle[name].append(environment)

    def __bool__(self) -> bool:
        return bool(self._tools or self._factories)

    @property
    def has_environments(self) -> bool:
        return bool(self._factories)

    def start(self, example: Example, seed: Sequence[int] = ()) -> tuple[Example, Session]:
        """The example's prompt, with what its environment adds to the last user's turn, and its tools.

        An environment that draws its task gives one row the same task under the same `seed`.
        """
        name, environment = self.schemas.environment(example), None
        if name in self._factories:
            environment = self._idle[name].pop() if self._idle[name] else _make(self._factories[name])
        session = Session(self._functions(environment), environment, self.timeout, self._broken)
        if environment is not None:
            if any(environment is other.environment for _, other in self._sessions):
                raise ValueError(
                    "environment_factory returns the same object each time, so samples would share its "
                    "state. Have it make a new one"
                )
            if hasattr(environment, "get_reward") and type(environment).__name__ not in self.rewarding:
                raise ValueError(
                    f"environment_factory now returns the class {type(environment).__name__}, and at first "
                    "another, so its reward would not count. Give each class a factory and a name of its own"
                )
            self._sessions.append((name, session))
            # The column that picks an environment is not meant for it.
            row = {key: value for key, value in example.row.items() if name is None or key != ENVIRONMENT}
            number = example.number
            if number is None:
                number = zlib.crc32(stable_text(row).encode(errors="replace"))
            with all_seeded(*seed, number):
                example = _with_observation(example, _reset(environment, row))
        asked = replace(
            example, prompt_turns=len(example.prompt), completion=None, last_turn=None, stored=None
        )
        return asked, session

    def release(self) -> None:
        """Lets later samples have the environments of those started so far, which have had their rewards."""
        for name, session in self._sessions:
            # A call that timed out may still be changing its environment.
            if "timed_out" not in session.outcomes:
                self._idle[name].append(session.environment)
            elif _can_close(session.environment):
                self._close_in_time(session.environment)
        self._sessions = []

    def close(self) -> None:
        """Closes the environments that can be closed. Later samples get new ones in their place."""
        self.release()
        for name, environments in self._idle.items():
            self._idle[name] = [each for each in environments if not _can_close(each)]
            for environment in filter(_can_close, environments):
                _close(environment)

    def _close_in_time(self, environment: object) -> None:
        """Closing may wait for the call that hangs, so it is left behind after the same time."""
        with USERS_FOLDER.entered():
            futures.wait([in_background(partial(_close, environment))], self.timeout)

    def _functions(self, environment: object) -> dict[str, Function]:
        # Found on the class, so that no property is run. An attribute may be another object's method.
        members = inspect.getmembers(
            type(environment), lambda each: callable(each) and not inspect.isclass(each)
        )
        members += [
            each for each in getattr(environment, "__dict__", {}).items() if inspect.ismethod(each[1])
        ]
        own = [
            getattr(environment, name)
            for name in dict(members)
            if not (
                name.startswith("_") or name in _NOT_TOOLS or (name == "close" and _can_close(environment))
            )
        ]
        table = {name_of(function): function for function in [*self._tools, *own]}
        if len(table) < len(self._tools) + len(own):
            raise ValueError(
                f"two tools have one name, among {[name_of(each) for each in [*self._tools, *own]]}"
            )
        return table


def _make(factory: Callable[[], Any]) -> Any:
    try:
        return call(factory)
    except USER_ERRORS as error:
        raise ValueError(f"the environment factory {name_of(factory)} raised {error!r}") from error


def _with_observation(example: Example, observation: str) -> Example:
    """Adds what `reset` returned to the last user's turn. A prompt that has none gets one."""
    turns = example.prompt
    if observation and isinstance(turns, list) and all(turn["role"] != "user" for turn in turns):
        return replace(example, prompt=[*turns, {"role": "user", "content": observation}])
    return example.with_question(lambda question: question + observation)


def _reset(environment: Any, row: Mapping[str, Any]) -> str:
    """The text that `environment` adds to the prompt of `row`."""
    name = type(environment).__name__
    try:
        observation = call(environment.reset, **own_copy(dict(row)))
    except USER_ERRORS as error:
        raise ValueError(f"{name} raised {error!r} on being reset for {dict(row)!r:.200}") from error
    # TRL takes the parts of a message too.
    if isinstance(observation, list) and all(map(_is_text_part, observation)):
        return "".join(part["text"] for part in observation)
    if not isinstance(observation, str | None):
        raise ValueError(f"the reset of {name} must return text or None, got {observation!r:.80}")
    return observation or ""


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _can_close(environment: object) -> bool:
    """Whether it has a `close()`. One that takes arguments, as `close(door)` does, is a tool."""
    close = getattr(environment, "close", None)
    return callable(close) and not inspect.signature(close).parameters


def _close(environment: Any) -> None:
    try:
        call(environment.close)
    # The run's results do not depend on it, so they are not given up for it.
    except USER_ERRORS as error:
        warnings.warn(f"{type(environment).__name__} raised {error!r} on being closed", stacklevel=1)


def _schema(function: Function) -> dict[str, Any]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ValueError(
            f"the tool {name_of(function)} yields, but a call has one result. Have it return that"
        )
    if not hasattr(function, "__name__"):
        raise ValueError(
            f"the tool {name_of(function)} is a {type(function).__name__} object, which has no signature of "
            "its own to show the models. Call it from a function, or pass one of its methods"
        )
    try:
        return get_json_schema(function)
    # transformers has its own kinds for docstrings and for type hints.
    except Exception as error:
        raise ValueError(
            f"the tool {name_of(function)} needs type hints, and a docstring with each argument: {error}"
        ) from error
