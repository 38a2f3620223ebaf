"""Times all that the host does to plan `prefix` for the CUDA kernels, on one core."""

import argparse
import inspect
from collections.abc import Sequence
from functools import partial
from unittest.mock import patch

import torch
from common import make_rows, median_seconds, print_table

from gold import Aligner, GOLDCollator
from gold._core import Atoms
from gold.loss.chunks import split
from gold.loss.objective import resolve
from gold.loss.plan import make_plan
from gold.options.loss import LossOptions
from gold.tokens import aligner as aligning

ROWS, CHUNK_SIZE = 8, 1024


def run(tokenizers: Sequence[str], tokens: int, repeats: int) -> dict[str, float]:
    """Milliseconds for each kind of text, from the labels to the arrays that are uploaded."""
    from gold.loss.cuda.backend import TritonBackend

    aligner, options = Aligner(*tokenizers), LossOptions()
    widths = len(aligner.student.core), len(aligner.teacher.core)
    backend = TritonBackend(resolve("prefix", options, aligner, widths))

    def plan(batch: dict[str, torch.Tensor]) -> None:
        chunks = split(make_plan(batch, aligner, "prefix", options), CHUNK_SIZE, 1.0, 0.0, Atoms.LOOK_BACK)
        backend.prepare(list(chunks), torch.device("cpu"))

    collate, lengths = GOLDCollator(aligner), [tokens // ROWS] * ROWS
    steps = {
        name: partial(plan, collate(make_rows(aligner.student.tokenizer, lengths, text)))
        for name, text in {"prose": None, "code": inspect.getsource(argparse)}.items()
    }
    with patch.object(aligning, "_usable_cores", lambda: 1):
        times = {name: 1000 * time for name, time in median_seconds(steps, 10 * repeats).items()}
    table = [[name, f"{time:.1f}"] for name, time in times.items()]
    print_table(f"Planning {tokens:,} tokens for the CUDA kernels", ["text", "ms"], table)
    return times
