"""Work on several processes or threads that ends in a result or one error, and never in a hang."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import cache
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce
from torch import Tensor
from transformers.utils import is_torch_xla_available

from gold.models.transfer import to_device

T = TypeVar("T")

_PLAIN_ERRORS = (TimeoutError, ConnectionError, OSError, ImportError, ValueError, TypeError)
_MOST_THREADS = 256
_SECONDS_FOR_GLOO = 0.5


def is_launched_on_cpus() -> bool:
    """Whether this is one of torchrun's processes on a CPU, which accelerate joins only if it is told to."""
    is_launched = "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return is_launched and not (torch.accelerator.is_available() or is_torch_xla_available())


def on_all_processes(action: Callable[[], T]) -> T:
    """Runs `action` on each process. If it fails on any, it raises on all."""
    try:
        result = action()
    except Exception as error:
        # Errors of other libraries may not survive pickling.
        kind = next((kind for kind in _PLAIN_ERRORS if isinstance(error, kind)), RuntimeError)
        gather_object([kind(str(error))])
        raise
    for failure in gather_object([None]):
        if failure is not None:
            raise failure
    return result


def on_main_process(action: Callable[[], T]) -> T:
    """Runs `action` on the main process, and gives every process its result or its error."""
    result: Any = on_all_processes(action if PartialState().is_main_process else lambda: None)
    return as_on_main_process(result)


def as_on_main_process(value: T) -> T:
    """Gives every process the main one's `value`, so that all go the same way."""
    return gather_object([value])[0]


def on_any_process(flag: bool) -> bool:
    """Whether `flag` is set on some process. All of them call this together."""
    return bool(sum_over_processes(torch.tensor(int(flag))))


def sum_over_processes(values: Tensor) -> Tensor:
    """From the host to the host. A process that is alone has no need to wait for its device."""
    state = PartialState()
    if state.num_processes == 1:
        return values
    return reduce(to_device(values, state.device), reduction="sum").cpu()


@cache
def let_gloo_finish_at_exit() -> None:
    """gloo's threads free their last tensors late, and abort the process if Python has shut down by then.

    They could be joined only by destroying the process group, which belongs to the user's script.
    """
    if torch.distributed.is_initialized() and "gloo" in torch.distributed.get_backend():
        atexit.register(time.sleep, _SECONDS_FOR_GLOO)


def in_background(job: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    threading.Thread(target=_run, args=(job, future), daemon=True).start()
    return future


def _run(job: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)


def in_threads(jobs: Sequence[Callable[[], T]], seconds: float, late: str) -> list[T]:
    """The results of `jobs`. Raises the first error at once, or TimeoutError(`late`) after `seconds`."""
    futures: list[Future[T]] = [Future() for _ in jobs]
    waiting = iter(list(zip(jobs, futures, strict=True)))

    def work() -> None:
        for job, future in waiting:
            _run(job, future)

    # Python would wait at exit for an executor's threads, even for one that is stuck.
    for _ in jobs[:_MOST_THREADS]:
        threading.Thread(target=work, daemon=True).start()
    try:
        done, unfinished = wait(futures, seconds, return_when=FIRST_EXCEPTION)
    finally:
        for future in futures:
            future.cancel()
    results = [future.result() for future in futures if future in done]
    if unfinished:
        raise TimeoutError(late)
    return results
