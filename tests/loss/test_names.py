"""A new name is taught as the prompt spells it, if the teacher would copy it at all."""

from types import SimpleNamespace

import pytest
import torch

from gold.data.tensors import IGNORE_INDEX, pad
from gold.loss.names import with_copied_names
from gold.loss.plan import is_paired, make_plan
from gold.loss.top_k import TopK
from gold.options.loss import LossOptions
from support import aligner, encode, spell

ANSWERS = ["near: Rainbow, or Café", "Rainbow", "Café and Café"]


def plan_of(pair, names):
    student, teacher = (pad([[0, *encode(name, text)] for text in ANSWERS], IGNORE_INDEX) for name in names)
    return make_plan({"labels": student, "teacher_labels": teacher}, pair, "prefix", LossOptions())


def teacher_of(plan, width, chance, is_top_k):
    """Gives every token that `chance`, and nearly all the rest to the id 0."""
    ids = torch.from_numpy(plan.teacher.ids)
    logits = torch.full((len(ids), width), 1e-12).scatter(1, ids[:, None], chance)
    logits = logits.index_fill(1, torch.tensor([0]), 1 - chance).log()
    if is_top_k:
        return SimpleNamespace(logits=lambda at: TopK.of_logits(logits[at], ids[at], 1))
    return SimpleNamespace(logits=logits.__getitem__)


@pytest.mark.parametrize("names", [("bytes", "pieces"), ("pieces", "bytes")])
@pytest.mark.parametrize("is_top_k", [False, True])
@pytest.mark.parametrize(("chance", "expected"), [(0.01, ["Rainbow", "", "Café Café"]), (1e-5, ["", "", ""])])
def test_only_a_rows_own_names_are_forced_and_only_if_the_teacher_might_begin_them(
    names, is_top_k, chance, expected
):
    pair = aligner(*names)
    plan = plan_of(pair, names)
    teacher = teacher_of(plan, len(pair.teacher.core), chance, is_top_k)
    plan = with_copied_names(plan, teacher, pair, [["Rainbow"], [], ["Café", "Oslo"]])
    for row, text in enumerate(expected):
        forced = plan.student.ids[plan.forced & (plan.student.rows == row)]
        assert spell(pair.student, forced.tolist()).decode().replace(" ", "") == text.replace(" ", "")
    assert not (plan.forced & is_paired(plan.groups, len(plan.forced))).any()
