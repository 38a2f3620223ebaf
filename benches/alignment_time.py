"""Times alignment against the encoding of the same text."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from common import demo_answers, median_seconds, print_table
from transformers import AutoTokenizer

from gold import Aligner
from gold.tokens import aligner as aligning


def run(names: Sequence[str], repeats: int) -> None:
    tokenizers = [AutoTokenizer.from_pretrained(name) for name in names]
    start = time.perf_counter()
    aligner = Aligner(*tokenizers)
    table = [["building the Aligner", f"{time.perf_counter() - start:.2f} s"]]

    answers = demo_answers()
    texts = [" ".join(answers[(7 * row + part) % len(answers)] for part in range(10)) for row in range(4096)]

    def encode() -> list[list[list[int]]]:
        backends = (tokenizer.backend_tokenizer for tokenizer in tokenizers)
        return [
            [row.ids for row in side.encode_batch_fast(texts, add_special_tokens=False)] for side in backends
        ]

    def on_one_core(sides: Any) -> None:
        with patch.object(aligning, "_usable_cores", lambda: 1):
            aligner.align(*sides)

    ids = encode()
    steps = {"encode": encode, "align": partial(aligner.align, *ids)}
    # Encoding leaves the caches cold, so the cores are compared apart from it.
    arrays = [list(map(np.array, side)) for side in ids]
    rivals = {"lists": steps["align"], "arrays": partial(aligner.align, *arrays)}
    rivals |= {"lists, one core": partial(on_one_core, ids), "arrays, one core": partial(on_one_core, arrays)}
    cores = median_seconds(rivals, 4 * repeats)
    # The student reads the text, and the teacher reads the same tokens backwards.
    student, teacher = ([id for row in side for id in row] for side in ids)
    for length in (20_000, 200_000):
        steps[length] = partial(aligner.align, [student[:length]], [teacher[:length][::-1]])
    seconds = median_seconds(steps, repeats)
    table += [
        [
            f"aligning {len(student):,} tokens, against encoding them",
            f"{seconds['align'] / seconds['encode']:.1%}",
        ],
        ["arrays against lists", f"{cores['lists'] / cores['arrays']:.2f}× as fast"],
        *(
            [f"all cores against one, {kind}", f"{cores[f'{kind}, one core'] / cores[kind]:.2f}× as fast"]
            for kind in ("lists", "arrays")
        ),
        ["10× the length, when the sides never agree", f"{seconds[200_000] / seconds[20_000]:.1f}× the time"],
    ]
    print_table("Alignment", ["measure", "result"], table)
