"""Time per token and peak memory of a step as it grows, each measured in a process of its own."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from common import make_rows, print_table, two_layer_models
from step_time import Contest, gold_step


def measure(tokenizers: list[str], batches: list[list[int]], objective: str, repeats: int) -> list[list[str]]:
    """The batches must grow, since a process's peak never falls."""
    contest, table = Contest("", two_layer_models(tokenizers), tokenizers, with_trl=False), []
    trainer = contest.trainer(objective, make_rows(contest.tokenizer, batches[0]))
    for lengths in batches:
        rows, seconds = make_rows(contest.tokenizer, lengths), []
        for _ in range(repeats):
            trainer.model.zero_grad()
            start = time.perf_counter()
            gold_step(trainer, rows)
            seconds.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        per_token = 1000 * min(seconds) / sum(lengths)
        table.append([f"`{objective}`", f"{sum(lengths):,}", f"{per_token:.2f}", f"{peak / 1e6:,.0f}"])
    return table


def run(tokenizers: list[str], batches: list[list[int]], objectives: Sequence[str], repeats: int) -> None:
    table = []
    for objective in objectives:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            table += pool.submit(measure, tokenizers, batches, objective, repeats).result()
    print_table("Two layers, 256 wide, by length", ["objective", "tokens", "ms a token", "peak MB"], table)
