"""Times the CPU loss kernels on the inputs that are hardest for them."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from common import make_rows, print_table
from step_time import OBJECTIVES

from gold import Aligner, GOLDCollator
from gold.loss.backends import RustBackend
from gold.loss.chunks import split
from gold.loss.objective import resolve
from gold.loss.plan import Tokens, make_plan
from gold.options.loss import LossOptions

ROWS = 200
CASES = ("usual", "near-identical", "constant", "one long group")


def make_logits(case: str, tokens: Tokens, width: int, seed: int) -> torch.Tensor:
    """Each realised token is likely, as it is for a real model."""
    if case == "constant":
        return torch.zeros(len(tokens.ids), width)
    shared, own = (
        torch.randn(len(tokens.ids), width, generator=torch.Generator().manual_seed(n)) for n in (0, seed)
    )
    logits = 3 * (shared + 1e-4 * own if case == "near-identical" else own)
    return logits.scatter_(1, torch.from_numpy(tokens.ids)[:, None], logits.logsumexp(1, keepdim=True) + 3)


def seconds_per_row(aligner: Aligner, objective: str, case: str, repeats: int) -> float:
    batch = GOLDCollator(aligner)(make_rows(aligner.student.tokenizer, [ROWS + 1]))
    options, widths = LossOptions(), (len(aligner.student.core), len(aligner.teacher.core))
    targets = make_plan(batch, aligner, objective, options)
    if case == "one long group":
        whole = targets.groups[:1].copy()
        whole[0, 1::2] = targets.groups[-1, 1::2]
        targets = replace(targets, groups=whole)
    (chunk,) = split(targets, 10 * ROWS, 1.0, 0.0, look_back=0)
    backend = RustBackend(resolve(objective, options, aligner, widths))
    student = make_logits(case, targets.student, widths[0], 1)
    teacher = make_logits(case, targets.teacher, widths[1], 2)
    buffer, seconds = student.clone(), []
    for _ in range(repeats):
        buffer.copy_(student)
        start = time.perf_counter()
        backend(buffer, teacher, chunk, True)
        seconds.append(time.perf_counter() - start)
    return min(seconds) / len(student)


def run(tokenizers: Sequence[str], repeats: int) -> None:
    # Only one tokenizer on both sides lets two models be nearly the same.
    pair, same = Aligner(*tokenizers), Aligner(tokenizers[0], tokenizers[0])
    table = []
    for objective in OBJECTIVES:
        usual, *others = (
            seconds_per_row(same if case == "near-identical" else pair, objective, case, repeats)
            for case in CASES
        )
        table.append(
            [f"`{objective}`", f"{1000 * usual:.2f} ms", *(f"{time / usual:.2f}×" for time in others)]
        )
    print_table("The loss kernel with its metrics, for each token", ["objective", *CASES], table)
