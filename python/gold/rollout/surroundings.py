"""Keeps what users' functions do to the whole process away from the run.

A tool may change the working folder, redirect the output or draw random numbers. The run's relative paths,
its messages and exact resuming all depend on those.
"""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TextIO

import numpy as np
import torch

from gold.generation.base import seeded


class Surroundings(NamedTuple):
    folder: str
    stdout: TextIO
    stderr: TextIO

    @classmethod
    def now(cls) -> "Surroundings":
        return cls(os.getcwd(), sys.stdout, sys.stderr)

    def restore(self) -> None:
        os.chdir(self.folder)
        sys.stdout, sys.stderr = self.stdout, self.stderr


class _UsersFolder:
    """Lets users' functions go on in a folder that they have changed to, and gives the run its own back."""

    def __init__(self) -> None:
        self._after_imports: dict[str, str] = {}
        self._after_calls: dict[str, str] = {}
        """Both are by the run's own folder."""
        self._is_entered = False

    def begin_run(self) -> None:
        """Forgets where an earlier run's calls went. A file is imported only once, so its change stays."""
        self._after_calls = dict(self._after_imports)

    @contextmanager
    def entered(self, is_import: bool = False) -> Iterator[None]:
        """Around work that starts threads, it covers those too."""
        if self._is_entered:
            yield
            return
        own, self._is_entered = os.getcwd(), True
        try:
            # Theirs may have been a temporary one.
            with suppress(FileNotFoundError):
                os.chdir(self._after_calls.get(own, own))
            yield
        finally:
            self._is_entered = False
            with suppress(FileNotFoundError):
                self._after_calls[own] = os.getcwd()
            if is_import:
                self._after_imports = dict(self._after_calls)
            os.chdir(own)


USERS_FOLDER = _UsersFolder()


@contextmanager
def all_seeded(*key: int) -> Iterator[None]:
    """Seeds `random`, NumPy and torch from `key`, and leaves their global states as they were."""
    pythons, numpys = random.getstate(), np.random.get_state()
    random.seed(repr(key))
    np.random.seed(key)
    try:
        with seeded(torch.device("cpu"), *key):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
