"""What a teacher is asked for a store, the key that knows a row by its content, and what comes back."""

import json
import re
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from gold.data.example import Example
from gold.data.stored import write_text
from gold.models.collectives import in_background
from gold.models.origin import digest

# Knows a row by its content, so that its answer is found again after the data has been edited.


def checksum(value: object) -> str:
    """Of nested lists and mappings. It is the same in every process."""
    return digest([json.dumps(value, sort_keys=True, default=_as_text).encode()])


def _as_text(value: object) -> str:
    # Many objects print their address in memory.
    return re.sub(r" at 0x\w+", "", str(value))


class RowKeys:
    """Gives each row a key. Equal rows are counted, so that each has its own key and its own answer."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def of_example(self, example: Example) -> str:
        return self.of_text(write_text(example), example.completion is None, example.privileged_context)

    def of_text(self, row: Mapping[str, Any], is_question: bool, context: str | None) -> str:
        """From a store's columns of text. If `is_question`, the answer is the teacher's, and does not count.

        Stores hold the result, so what it covers is fixed.
        """
        *prompt, answer = row.get("messages") or [row["prompt"], row["completion"]]
        given = None if is_question else [answer, row["is_cut_off"]]
        content = checksum([prompt, given, row.get("chat_template_kwargs"), row.get("prompt_turns"), context])
        self._seen[content] += 1
        return checksum([content, self._seen[content]])


# What a teacher is asked for a store, what comes back, and how a batch goes to a server.


T = TypeVar("T")
Row = dict[str, Any]


class Task(NamedTuple):
    """A row of the data that is to be stored."""

    example: Example
    key: str
    """Stands for the row's content, wherever in the data it is."""
    place: str
    """Names the row in messages."""


class LeftOut(NamedTuple):
    """Why a row has no place in the store."""

    cause: str
    is_final: bool = False
    """Whether the teacher was paid for it, so that the same command does not ask again."""
    is_server_error: bool = False
    is_at_limit: bool = False
    """Whether a higher `max_completion_length` might give it one."""
    is_rejected: bool = False
    """Whether the server objected to the request's form or size, and so would again."""


def used_up_its_tokens(part: str) -> LeftOut:
    """For an answer that has nothing to teach, since the limit fell within that `part` of it."""
    return LeftOut(f"{part} used up max_completion_length", is_final=True, is_at_limit=True)


def run_all(requests: Sequence[Callable[[], T]]) -> list[T]:
    """Runs `requests` at once. All are paid for, so a failure or an interrupt waits for the others."""
    futures = list(map(in_background, requests))
    try:
        with _sigterm_as_exit():
            wait(futures)
    except (KeyboardInterrupt, SystemExit):
        print("\nWaiting for the answers that are on their way. Ctrl-C again drops them.", file=sys.stderr)
        wait(futures)
        raise
    return [future.result() for future in futures]


@contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    """A scheduler's SIGTERM would end the process at once. A program's own handler is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL):
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
