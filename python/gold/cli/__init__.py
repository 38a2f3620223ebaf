"""The `gold` command."""

import argparse
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

import gold
from gold.cli.help import COMMANDS, short_help
from gold.quiet import without_unasked_messages

_TO_SAVE_MEMORY = {
    "train": "gold check with the same flags shows what takes the memory. --use_peft saves the most, or else "
    "training on a store that gold generate has written",
    "eval": "Lower --batch_size, or set --dtype bfloat16",
    "generate": "Repeat the command with a lower --batch_size. It keeps the rows that it has",
}
# Any other command may have been stopped before it saved its work.
_ONLY_PRINTING = ("align", "check", "eval")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="gold", description=gold.__doc__)
    parser.add_argument("--version", action="version", version=f"gold {gold.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    # Each command parses its own flags, so that only the one in use is imported.
    command = parser.parse_args(argv[:1]).command
    if {"-h", "--help"} & set(argv):
        print(short_help(command), end="")
        raise SystemExit(0)
    flags = ["--help" if word in ("--help_all", "--help-all") else word for word in argv[1:]]
    try:
        with _messages_of(command), without_unasked_messages():
            _import_command(command).main(flags)
        _leave_process_group()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would try to flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if command not in _ONLY_PRINTING:
            print(f"gold {command}: error: a pipe was closed before the command had ended", file=sys.stderr)
            return 1
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        if os.environ.get("GOLD_TRACEBACK"):
            raise
        print(f"gold {command}: error: {error}", file=sys.stderr)
        return 1
    except RuntimeError as error:
        # By its name, since `gold align` does not import torch.
        if type(error).__name__ != "OutOfMemoryError" or os.environ.get("GOLD_TRACEBACK"):
            raise
        print(f"gold {command}: error: {error}\n{_TO_SAVE_MEMORY.get(command, '')}".strip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _leave_process_group() -> None:
    """A process aborts, and so fails a finished run, if gloo's threads are still busy as Python exits."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
        # The trainer is garbage by now, but would keep the group and its threads alive.
        gc.collect()
        distributed.destroy_process_group()


def _import_command(command: str) -> ModuleType:
    """Collecting garbage while torch and transformers load would take a quarter of that time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module(f"gold.cli.{command}")
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _messages_of(command: str) -> Iterator[None]:
    """Begins warnings and gold's logged news with the command's name, in place of a line of source."""
    usual_format, news = warnings.formatwarning, logging.StreamHandler()
    warnings.formatwarning = lambda message, *_, **__: f"gold {command}: warning: {message}\n"
    news.setFormatter(logging.Formatter(f"gold {command}: %(message)s"))
    logging.getLogger("gold").addHandler(news)
    try:
        yield
    finally:
        warnings.formatwarning = usual_format
        logging.getLogger("gold").removeHandler(news)
