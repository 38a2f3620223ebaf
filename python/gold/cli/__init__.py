"""The `gold` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

import gold

_COMMANDS = {
    "align": "show which tokens of two tokenizers spell the same text",
    "check": "show what a training run would do, and what is wrong with it",
    "eval": "score models side by side on held-out rows",
    "export": "save a student as plain weights, with any adapter merged in",
    "generate": "run a teacher once, and store its answers and scores",
    "train": "distil a teacher into a student",
}
# Any other command may have been stopped before it saved its work.
_ONLY_PRINTING = ("align", "check", "eval")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="gold", description=gold.__doc__)
    parser.add_argument("--version", action="version", version=f"gold {gold.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    # Each command parses its own flags, so that only the one in use is imported.
    command = parser.parse_args(argv[:1]).command
    usual_format = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"gold {command}: warning: {message}\n"
    try:
        import_module(f"gold.cli.{command}").main(argv[1:])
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
    except KeyboardInterrupt:
        return 130
    finally:
        warnings.formatwarning = usual_format
    return 0
