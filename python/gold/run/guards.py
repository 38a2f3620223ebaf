"""Ends a run between two steps, on all processes together: on a signal, or on a loss that is not finite."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Guard(TrainerCallback):
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._watched: list[tuple[torch.Tensor, Callable[[int], str]]] = []
        self._received = self._agreed = 0

    def watch(self, row_losses: torch.Tensor, describe_row: Callable[[int], str]) -> None:
        """Keeps a batch's losses until the step ends, so that nothing is read from the device before."""
        self._watched.append((~row_losses.isfinite(), describe_row))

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
        _leave(self._received)

    def _receive(self, number: int, frame: object) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        print(
            "\nSaving a checkpoint after this step, then stopping. Ctrl-C again stops now.", file=sys.stderr
        )

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        watched, self._watched = self._watched, []
        flags = torch.tensor(
            [0, *(self._received == number for number in _DEFAULT_HANDLERS)], device=args.device
        )
        for is_bad, _describe in watched:
            flags[0] += is_bad.sum().to(args.device)
        bad_rows, *signals = self._accelerator.reduce(flags, reduction="sum").tolist()
        self._agreed = max(
            number * bool(count) for number, count in zip(_DEFAULT_HANDLERS, signals, strict=True)
        )
        if bad_rows:
            rows = [describe(row) for is_bad, describe in watched for row in is_bad.nonzero()[:, 0].tolist()]
            listed = "\n  ".join(gather_object(rows)[:8])
            raise FloatingPointError(
                f"the loss is not finite at step {state.global_step + 1}, in:\n  {listed}\n"
                "Nothing of this step was saved. Try a lower learning rate, or bfloat16 in place of float16"
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._agreed:
            control.should_save, control.should_evaluate = True, False

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._agreed and state.is_world_process_zero:
            print(
                f"Stopped after step {state.global_step}. Go on with resume_from_checkpoint.", file=sys.stderr
            )
        _leave(self._agreed)


def _leave(number: int) -> None:
    """As the signal would have, so that no caller takes the run for finished."""
    if number:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def outside_process_group(seed_worker: Callable[[int], None] | None, worker: int) -> None:
    """Starts a loader's worker so that a signal to the whole group leaves it to finish the step."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    if seed_worker is not None:
        seed_worker(worker)
