"""The definition, against numbers worked by hand and against TRL."""

import itertools
import math

import pytest
import torch

from gold import DistillationLoss, GOLDCollator
from gold.loss import reference
from oracle import dense_loss
from support import aligner, random_logits, tokenizer

pytestmark = pytest.mark.slow


def logs(*rows):
    return torch.tensor(rows, dtype=torch.float64).log()


def test_merge_multiplies_one_distribution_by_the_other_tokens():
    log_p, ids, span = logs([0.6, 0.3, 0.1], [0.05, 0.9, 0.05]), torch.tensor([0, 1]), torch.tensor([[0, 2]])
    assert reference.merge(log_p, ids, span, bayesian=False).exp()[0].tolist() == pytest.approx(
        [0.54, 0.27, 0.09]
    )
    assert reference.merge(log_p, ids, span, bayesian=True).exp()[0].tolist() == pytest.approx(
        [0.03, 0.54, 0.03]
    )


@pytest.mark.parametrize(
    ("beta", "expected"),
    [
        (0, 0.4 * math.log(4) - 0.4 + 0.1),
        (1, 0.1 * math.log(1 / 4) - 0.1 + 0.4),
        (0.25, 0.25 * 0.4 * math.log(0.4 / 0.175) + 0.75 * 0.1 * math.log(0.1 / 0.175)),
    ],
)
def test_divergence_of_partial_vectors(beta, expected):
    assert reference.divergence(logs([0.1, 0.2]), logs([0.4, 0.2]), beta).item() == pytest.approx(expected)


def test_sorted_l1_pads_the_shorter_side():
    assert reference.sorted_l1(logs([0.2, 0.8]), logs([0.1, 0.6, 0.3])).item() == pytest.approx(
        0.2 + 0.1 + 0.1
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("strategy", "grouped", "hybrid", "skip_eos"),
    list(itertools.product(["observed", "bayesian"], [True, False], [False, True], [True, False])),
)
def test_single_rows_match_trl(strategy, grouped, hybrid, skip_eos):
    trl = pytest.importorskip("trl.experimental.gold.gold_trainer")
    options = {
        "use_uld_loss": True,
        "uld_use_hybrid_loss": hybrid,
        "use_extended_uld": grouped,
        "uld_token_merge_strategy": strategy,
        "uld_skip_student_eos": skip_eos,
        "uld_skip_teacher_eos": skip_eos,
        "uld_student_temperature": 1.3,
        "uld_teacher_temperature": 0.8,
        "uld_distillation_weight": 0.7,
        "beta": 0.3,
    }
    pair = aligner("gpt2", "smollm2")
    batch = GOLDCollator(pair)([{"prompt": "Say:", "completion": "Hugging Face distils 20480 zebras."}])
    student, teacher = random_logits(pair, batch, spread=1.0)
    expected = dense_loss(DistillationLoss(pair, **options), student, teacher, batch)

    oracle = trl.ULDLoss(
        trl.GOLDConfig(use_cpu=True, bf16=False, **options), tokenizer("gpt2"), tokenizer("smollm2")
    )
    if hybrid:
        # TRL matches ids by spelling, so it is given gold's table.
        ours, theirs = torch.from_numpy(pair.matches).T
        oracle._student_matched_ids, oracle._teacher_matched_ids = set(ours.tolist()), set(theirs.tolist())
        oracle.mapping_tensor = torch.full([teacher.shape[-1]], -1).index_copy(0, theirs, ours)
    offsets = []
    for vocabulary, labels in ((pair.student, batch["labels"]), (pair.teacher, batch["teacher_labels"])):
        sizes = torch.tensor([0 if id < 0 else len(vocabulary.core.token_bytes(id)) or 1 for id in labels[0]])
        offsets.append(torch.stack([sizes.cumsum(0) - sizes, sizes.cumsum(0)], dim=1)[None])
    # TRL's "observed" reads each row one position late.
    shift = int(strategy == "observed")
    ids = [batch[key] for key in ("labels", "teacher_labels", "input_ids", "teacher_input_ids")]
    actual = oracle(student.roll(shift, 1), teacher.roll(shift, 1), *ids, *offsets)
    # TRL floors the probabilities inside its divergence, which only the hybrid loss has.
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5 if hybrid else 1e-12)
    gradients = [torch.autograd.grad(loss, student)[0] for loss in (actual, expected)]
    assert (gradients[0] - gradients[1]).norm() < (1e-4 if hybrid else 1e-12) * gradients[1].norm()
