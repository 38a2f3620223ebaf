"""Runs Python programs in processes of their own, which are forked from one that has imported torch."""

import gc
import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["gold.cli.train", "peft"])
_TWO = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
_TWO |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def exit_codes(program, arguments, environments=({},)):
    """Runs `program` at once in each of the `environments`, as `python -c` would."""
    argv = ["-c", *map(str, arguments)]
    processes = [
        _CONTEXT.Process(target=_run, args=(program, argv, {**os.environ, **own})) for own in environments
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(timeout=600)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def run_in_two(program, *arguments):
    ranks = [_TWO | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    assert exit_codes(program, arguments, ranks) == [0, 0]


def _run(program, argv, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    # The program's own workers start as they would for a user.
    multiprocessing.set_start_method(None, force=True)
    # Trainer collects garbage as it starts, and need not go through all that is imported.
    gc.freeze()
    exec(program, {"__name__": "__main__"})
