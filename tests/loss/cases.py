"""The options, batches and logits on which every back end is compared with the definition."""

import pytest
import torch

from gold import DistillationLoss, GOLDCollator
from support import TEXTS, aligner, chat, random_logits, random_pair

WITH_STOP = {"uld_skip_student_eos": False, "uld_skip_teacher_eos": False}
WARM = {"uld_student_temperature": 1.7, "uld_teacher_temperature": 0.6}
OBJECTIVES = [
    *({"objective": "jsd", "beta": beta} for beta in (0.0, 0.3, 1.0)),
    {"objective": "jsd", "temperature": 1.0, "uld_crossentropy_weight": 0.4},
    {"objective": "uld"},
    {"objective": "uld", "use_extended_uld": False, "uld_crossentropy_weight": 2.0},
    {"objective": "uld", "uld_token_merge_strategy": "bayesian", **WARM, **WITH_STOP},
    *({"objective": "hybrid", "beta": beta, **WITH_STOP} for beta in (0.0, 0.3, 1.0)),
    {"objective": "hybrid", "uld_token_merge_strategy": "bayesian", "uld_crossentropy_weight": 0.4, **WARM},
    {"objective": "hybrid", "uld_hybrid_matched_weight": 0.2, "uld_hybrid_unmatched_weight": 3.0},
    {"objective": "hybrid", "use_extended_uld": False, "uld_distillation_weight": 0.3},
    *({"objective": "prefix", "beta": beta} for beta in (0.0, 0.3, 1.0)),
    {"objective": "prefix", "uld_crossentropy_weight": 0.4, **WARM},
]
PLAIN = [{"objective": name} for name in ("jsd", "uld", "hybrid", "prefix")]
ROWS = [
    *({**chat("Q", text), "weight": 0.5 * row} for row, text in enumerate(TEXTS[:9], 1)),
    chat("Q"),
    chat("Q", ""),
]


def setup(options, rows=ROWS, names=("bytes", "pieces"), **more):
    pair = aligner(names[0], names[0] if options["objective"] == "jsd" else names[1])
    return pair, GOLDCollator(pair)(rows), DistillationLoss(pair, **options, **more)


def crossing(seed, rows, **options):
    """`prefix` where spellings cross all the time. The last row is a sample that no encoder would write."""
    pair, texts = random_pair(seed)
    collator = GOLDCollator(pair)
    batch = collator([{"prompt": "a", "completion": text} for text in texts[:rows]])
    sample = torch.randint(256, len(pair.student.core), (12,), generator=torch.Generator().manual_seed(seed))
    batch = collator.with_completions(batch, [*[None] * (rows - 1), sample.tolist()])
    return pair, batch, DistillationLoss(pair, **WARM, **options)


def assert_matches_dense(actual, expected, inputs, tolerance):
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance, abs=tolerance * 1e-2)
    for ours, exact in zip(
        *(torch.autograd.grad(3 * loss, inputs) for loss in (actual, expected)), strict=True
    ):
        assert (ours - exact).norm() <= tolerance * (exact.norm() + 1e-2)


def awkward_logits(pair, batch, case):
    student, teacher = (side.detach() for side in random_logits(pair, batch, dtype=torch.float32))
    masked = torch.arange(600, 620)
    student, teacher = {
        "constant": (student * 0, teacher * 0 + torch.arange(teacher.shape[-1]) % 2),
        "near-identical": (student.double(), student.double() + 1e-4 * teacher),
        "peaked": (student * 300, teacher * 300),
        "offset": (student + 2000, teacher - 2000),
        "masked": (student, teacher.index_fill(-1, masked, -torch.inf)),
        "bfloat16": (student.bfloat16(), teacher.bfloat16()),
    }[case]
    return student.requires_grad_(), teacher
