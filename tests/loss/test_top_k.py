"""The loss on a teacher's likeliest tokens."""

import numpy as np
import pytest
import torch

from gold import DistillationLoss, GOLDCollator
from gold.loss import reference, top_k
from gold.loss.backends import RustBackend
from gold.loss.chunks import split
from gold.loss.objective import resolve
from gold.loss.top_k import TopK
from support import TEXTS, aligner, chat, random_logits, random_pair

OBJECTIVES = ["jsd", "prefix", "hybrid", "uld"]
pytestmark = pytest.mark.filterwarnings("ignore:the uld objective does not use")


def case(objective, **shape):
    pair = aligner("bytes", "bytes" if objective == "jsd" else "pieces")
    batch = GOLDCollator(pair)([chat("Q", text) for text in TEXTS[:5]])
    return pair, batch, *random_logits(pair, batch, padding=(3, 3), **shape)


def loss_and_gradient(pair, batch, student, teacher, **options):
    loss = DistillationLoss(pair, chunk_size=40, **options)(student, teacher, batch)
    return loss.detach(), torch.autograd.grad(loss, student)[0]


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_whole_vocabulary_gives_the_dense_loss(objective, beta):
    arguments, options = case(objective), {"objective": objective, "beta": beta}
    torch.testing.assert_close(
        loss_and_gradient(*arguments, **options, teacher_top_k=10**6),
        loss_and_gradient(*arguments, **options),
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("objective", OBJECTIVES[1:])
def test_any_top_k_gives_a_bounded_loss(objective, seed):
    pair, texts = random_pair(seed) if seed % 2 else (aligner("pieces", "bytes"), TEXTS[:6])
    batch = GOLDCollator(pair)([{"text": text} for text in texts])
    logits = random_logits(pair, batch, spread=[1.0, 30.0, 300.0][seed % 3], dtype=torch.float32)
    for beta in (0.0, 0.3, 1.0):
        options = {"objective": objective, "beta": beta, "teacher_top_k": 1 + seed}
        loss, gradient = loss_and_gradient(pair, batch, *logits, **options)
        assert 0 <= loss < 1e5
        assert gradient.isfinite().all()


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("objective", ["jsd", "prefix"])
def test_with_one_tokenizer_the_tail_is_one_class(objective, beta):
    pair, _ = random_pair(0)
    pair = type(pair)(pair.student.tokenizer, pair.student.tokenizer)
    batch = GOLDCollator(pair)([{"text": "ab 12 cab ba\n21"}])
    student, teacher = random_logits(pair, batch)
    realised = batch["labels"][0, 1:, None]
    listed = torch.cat([teacher[0, :-1].topk(4).indices, realised], dim=1)
    is_listed = torch.zeros_like(teacher[0, :-1], dtype=torch.bool).scatter(1, listed, True)

    def coarse(logits):
        logs = logits[0, :-1].log_softmax(-1)
        rest = logs.masked_fill(is_listed, -torch.inf).logsumexp(-1, keepdim=True)
        return torch.cat([logs.masked_fill(~is_listed, -1e4), rest], dim=1)

    expected = reference.divergence(coarse(student), coarse(teacher), beta).mean()
    options = {"objective": objective, "beta": beta, "temperature": 1.0, "teacher_top_k": 4}
    torch.testing.assert_close(
        loss_and_gradient(pair, batch, student, teacher, **options),
        (expected.detach(), torch.autograd.grad(expected, student)[0]),
        atol=1e-4,
        rtol=1e-3,
    )


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_equal_models_score_nothing_at_any_temperature(beta):
    pair, batch, student, _ = case("jsd")
    options = {"beta": beta, "temperature": 0.7, "teacher_top_k": 2}
    assert loss_and_gradient(pair, batch, student, student, **options)[0] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_kernel_fills_rows_as_the_definition_does(name, dtype):
    pair, batch, student, teacher = case(name, dtype=dtype)
    temperatures = {"uld_student_temperature": 1.3, "uld_teacher_temperature": 0.8} if name != "jsd" else {}
    criterion = DistillationLoss(pair, objective=name, **temperatures)
    plan = criterion.plan(batch)
    (chunk,) = split(plan, 10**6, 1.0, 0.0, 0)
    student = student.detach().flatten(0, 1)[plan.student.positions]
    student[3] = torch.nan
    top = TopK.of_logits(teacher.flatten(0, 1)[plan.teacher.positions], plan.teacher.ids, 5)
    objective = resolve(name, criterion.options, pair, (student.shape[1], top.width))
    rows = torch.as_tensor(top_k.student_rows(chunk))
    tables = list(map(torch.as_tensor, top_k.classes(objective)))
    defined = top_k.fill(top, student, rows, tables, objective.temperatures)
    filled = RustBackend(objective).fill(top, student, chunk)
    torch.testing.assert_close(filled, defined, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(filled.exp().sum(dim=1), torch.ones_like(top.tails))


def test_lists_are_sorted_narrowed_and_cut_to_the_width():
    masses = [[0.1, 0.5, 0.2, 0.05], [], [0.9]]
    top = TopK.of_lists([3, 1, 2], [[3, 0, 99, 4], [], [2]], [np.log(row) for row in masses], 5)
    assert top.ids.tolist() == [[3, 0, 3, 4, 3], [1] * 5, [2] * 5]
    assert top.tails.tolist() == pytest.approx([0.35, np.nan, 0.1], nan_ok=True, rel=1e-5)
    assert top.narrowed(1).tails.tolist() == pytest.approx([0.4, np.nan, 0.1], nan_ok=True, rel=1e-5)
    with pytest.raises(ValueError, match="leave out a token"):
        TopK.of_lists([1], [[2]], [[-1.0]], 5)
