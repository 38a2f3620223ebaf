"""What a teacher is asked for a store, what comes back, and how a batch goes to a server."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple, TypeVar

from gold.data.example import Example
from gold.models.collectives import in_background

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


def run_all(requests: Sequence[Callable[[], T]]) -> list[T]:
    """Runs `requests` at once. All are paid for, so a failure or an interrupt waits for the others."""
    futures = list(map(in_background, requests))
    try:
        wait(futures)
    except KeyboardInterrupt:
        print("\nWaiting for the answers that are on their way. Ctrl-C again drops them.", file=sys.stderr)
        wait(futures)
        raise
    return [future.result() for future in futures]
