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
        self._by_runs_folder: dict[str, str] = {}
        self._is_entered = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Around work that starts threads, it covers those too."""
        if self._is_entered:
            yield
            return
        own, self._is_entered = Surroundings.now(), True
        try:
            # Theirs may have been a temporary one.
            with suppress(FileNotFoundError):
                os.chdir(self._by_runs_folder.pop(own.folder, own.folder))
            yield
        finally:
            self._is_entered = False
            with suppress(FileNotFoundError):
                self._by_runs_folder[own.folder] = os.getcwd()
            own.restore()


in_users_folder = _UsersFolder().entered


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
