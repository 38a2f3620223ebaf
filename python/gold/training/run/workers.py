"""Lets a loader's workers finish the step when every process of a job is signalled."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.util import Finalize
from typing import Any


def shield_workers(loader: Any) -> None:
    if loader.num_workers:
        loader.worker_init_fn = partial(_start, loader.worker_init_fn, _exit_flag(os.getpid()))


@cache
def _exit_flag(process: int) -> Any:
    """Set as this process exits, just before it sends SIGTERM to the workers that are left and waits."""
    flag = multiprocessing.RawValue("b", 0)
    Finalize(None, setattr, (flag, "value", 1), exitpriority=0)
    return flag


def _start(seed_worker: Callable[[int], None] | None, exit_flag: Any, worker: int) -> None:
    # A terminal's Ctrl-C goes to the process group, and SLURM's SIGTERM to each process.
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if exit_flag.value else None)
    if seed_worker is not None:
        seed_worker(worker)
