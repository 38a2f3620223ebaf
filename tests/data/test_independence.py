"""Whoever the student is, the teacher reads the same ids, or a start of them."""

import random

import pytest

from gold import GOLDCollator
from gold.data.tensors import unpad
from support import TEXTS, aligner, chat


def random_row(generator):
    text = lambda: generator.choice(TEXTS[:8])[: generator.randint(1, 40)]  # noqa: E731
    if generator.random() < 0.3:
        return {"prompt": text(), "completion": text()}
    return {
        "messages": [
            turn for _ in range(generator.randint(1, 3)) for turn in chat(text(), text())["messages"]
        ]
    }


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
@pytest.mark.parametrize("seed", range(6))
def test_a_teachers_ids_do_not_depend_on_the_student(mode, seed):
    generator = random.Random(seed)
    rows, limit = [random_row(generator) for _ in range(30)], [None, 24, 60][seed % 3]
    readings = []
    for student in ("bytes", "pieces", "gpt2"):
        options = {"max_length": limit, "max_completion_length": 8, "truncation_mode": mode}
        batch = GOLDCollator(aligner(student, "pieces"), **options)(rows)
        readings.append(unpad(batch["teacher_input_ids"], batch["teacher_attention_mask"]))
    for versions in zip(*readings, strict=True):
        longest = max(versions, key=len)
        assert all(
            ids == (longest[: len(ids)] if limit and mode == "keep_start" else longest) for ids in versions
        )
