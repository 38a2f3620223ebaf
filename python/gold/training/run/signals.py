"""Ends a run between two steps, on all processes together: on a signal, or on a loss that is not finite."""

import multiprocessing
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing.util import Finalize
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gold.loss.criterion import CAUSES
from gold.models.transfer import fetch_early, to_device

# Lets a loader's workers finish the step when every process of a job is signalled.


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


_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
if hasattr(signal, "SIGHUP"):
    _DEFAULT_HANDLERS[signal.SIGHUP] = signal.SIG_DFL
_MILLISECONDS_FOR_A_READER_TO_END = 100


def _let_children_end() -> None:
    """A forked process, as in a reward function's pool, would inherit the handler and outlive `terminate`."""
    for number in _DEFAULT_HANDLERS.keys() - {signal.SIGINT}:
        if isinstance(getattr(signal.getsignal(number), "__self__", None), Guard):
            signal.signal(number, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_children_end)


class Guard(TrainerCallback):
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._watched: list[tuple[torch.Tensor, Callable[[int], str]]] = []
        self._received = self._agreed = 0
        self._counts: torch.Tensor
        """Of the watched rows, how many have each fault."""
        self._read_counts: Callable[[], torch.Tensor]

    def watch(self, faults: torch.Tensor, describe_row: Callable[[int], str]) -> None:
        """Keeps a batch's `row_faults` until the step ends, so that the device is not read before."""
        counts = faults.sum(dim=0).to(self._accelerator.device)
        self._counts = self._counts + counts if self._watched else counts
        # Fetched ahead of the backward pass, during which the host can then prepare the next batch.
        self._read_counts = fetch_early(self._counts)
        self._watched.append((faults, describe_row))

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Leaves alone a signal that the program handles itself."""
        self._watched, self._received, self._agreed = [], 0, 0
        is_main = threading.current_thread() is threading.main_thread()
        taken = [number for number, usual in _DEFAULT_HANDLERS.items() if signal.getsignal(number) is usual]
        for number in taken * is_main:
            signal.signal(number, self._receive)
        try:
            yield
        finally:
            for number in taken * is_main:
                signal.signal(number, _DEFAULT_HANDLERS[number])
        _leave(self._agreed or self._received)

    def _receive(self, number: int, frame: object) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        _discard_unread_output()
        print(
            "\nSaving a checkpoint after this step, then stopping. Ctrl-C again stops now.", file=sys.stderr
        )

    def check_losses(self, when: str) -> int:
        """Raises if any process has seen a fault. Returns the signal that any has received, or 0."""
        watched, self._watched = self._watched, []
        counts = self._read_counts().tolist() if watched else [0] * len(CAUSES)
        counts += [int(self._received == number) for number in _DEFAULT_HANDLERS]
        if self._accelerator.num_processes > 1:
            own = to_device(counts, self._accelerator.device)
            counts = self._accelerator.reduce(own, reduction="sum").tolist()
        for column in range(len(CAUSES)):
            if counts[column]:
                rows = [
                    describe(row)
                    for faults, describe in watched
                    for row in faults[:, column].nonzero()[:, 0].tolist()
                ]
                listed = "\n  ".join(gather_object(rows)[:8])
                raise FloatingPointError(f"the loss is not finite {when}, in:\n  {listed}\n{CAUSES[column]}")
        signals = zip(_DEFAULT_HANDLERS, counts[len(CAUSES) :], strict=True)
        return max(number * bool(count) for number, count in signals)

    def agree_to_stop(self, when: str) -> bool:
        self._agreed = self.check_losses(when)
        return bool(self._agreed)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.agree_to_stop(f"at step {state.global_step + 1}")

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._agreed:
            control.should_save, control.should_evaluate = True, False

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._agreed and state.is_world_process_zero:
            print(
                f"Stopped after step {state.global_step}. Go on with resume_from_checkpoint.", file=sys.stderr
            )
        _leave(self._agreed)


def _discard_unread_output() -> None:
    """The same signal may end `tee` or close the terminal. A print would then fail, and lose the step."""
    for descriptor in (1, 2) if hasattr(select, "poll") else ():
        # With no event to wait for, it reports only that the other end has gone.
        watch = select.poll()
        watch.register(descriptor, 0)
        if watch.poll(_MILLISECONDS_FOR_A_READER_TO_END):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _leave(number: int) -> None:
    """As the signal would have, so that no caller takes the run for finished."""
    if number:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
