"""The chunked path that training uses, against the dense definition."""

import copy
import pickle

import pytest
import torch
from loss.cases import (
    OBJECTIVES,
    PLAIN,
    ROWS,
    WITH_STOP,
    assert_matches_dense,
    awkward_logits,
    crossing,
    setup,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gold import Aligner, DistillationLoss, GOLDCollator
from gold.loss import backends, criterion
from oracle import dense_loss
from support import TEXTS, chat, random_logits, tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(params=["rust", "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(criterion, "backend_for", lambda _, objective: backends.TorchBackend(objective))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("options", OBJECTIVES, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@pytest.mark.parametrize("chunk_size", [1, 7, 256])
def test_value_and_gradient_match_the_definition(options, dtype, tolerance, chunk_size):
    pair, batch, loss = setup(options, chunk_size=chunk_size)
    student, teacher = random_logits(pair, batch, dtype=dtype, padding=(11, 3))
    expected = dense_loss(loss, student, teacher, batch)
    assert expected > 0.01
    assert_matches_dense(loss(student, teacher, batch), expected, [student], tolerance)
    with torch.no_grad():
        assert loss(student, teacher, batch).item() == pytest.approx(expected.item(), rel=tolerance)


@pytest.mark.parametrize(
    ("seed", "beta", "chunk_size"), [(0, 0.0, 1), (1, 0.3, 5), (2, 1.0, 256), (3, 0.0, 2)]
)
def test_prefix_matches_the_definition_where_spellings_cross(seed, beta, chunk_size):
    pair, batch, loss = crossing(seed, 8, beta=beta, chunk_size=chunk_size)
    student, teacher = random_logits(pair, batch, spread=1.0)
    expected = dense_loss(loss, student, teacher, batch)
    assert_matches_dense(loss(student, teacher, batch), expected, [student], 1e-10)


@pytest.mark.parametrize("options", PLAIN, ids=str)
def test_real_vocabularies_and_a_very_long_group(options):
    pair, batch, loss = setup(
        options, [chat("Q", TEXTS[0] + "=>" * 100)], ("pythia", "smollm2"), chunk_size=32
    )
    student, teacher = random_logits(pair, batch, dtype=torch.float32, padding=(27, 0))
    assert_matches_dense(
        loss(student, teacher, batch), dense_loss(loss, student, teacher, batch), [student], 1e-4
    )


@pytest.mark.parametrize("options", PLAIN, ids=str)
@pytest.mark.parametrize("case", ["constant", "near-identical", "peaked", "offset", "masked", "bfloat16"])
def test_awkward_logits_stay_exact(options, case):
    pair, batch, loss = setup(options, names=("bytes", "bytes"))
    student, teacher = awkward_logits(pair, batch, case)
    expected = dense_loss(loss, student, teacher, batch)
    assert_matches_dense(
        loss(student, teacher, batch), expected, [student], 1e-2 if case == "bfloat16" else 1e-3
    )


@pytest.mark.usefixtures("backend")
def test_under_jsd_different_main_stops_meet_each_other():
    base = copy.deepcopy(tokenizer("bytes"))
    base.chat_template = None
    pair = Aligner(base, tokenizer("bytes"))
    batch = GOLDCollator(pair)([{"prompt": "Say", "completion": " this"}])
    student, _ = random_logits(pair, batch)
    teacher = student.detach()[..., [2, 1, 0, *range(3, student.shape[-1])]]
    assert DistillationLoss(pair)(student, teacher, batch).item() == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("options", PLAIN, ids=str)
def test_a_nan_is_not_hidden(options):
    pair, batch, loss = setup(options)
    student, teacher = random_logits(pair, batch, dtype=torch.float32)
    assert loss(student.detach().index_fill(-1, torch.tensor(699), torch.nan), teacher, batch).isnan()


@pytest.mark.parametrize("options", PLAIN, ids=str)
def test_equal_models_score_zero(options):
    pair, batch, loss = setup(options, names=("bytes", "bytes"))
    student, _ = random_logits(pair, batch)
    assert loss(student, student, batch).item() == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("options", PLAIN, ids=str)
@pytest.mark.parametrize("kind", ["linear", "bias", "frozen", "module"])
def test_heads_get_the_gradients_of_the_definition(options, kind):
    pair, batch, loss = setup({**options, "uld_crossentropy_weight": 0.5}, chunk_size=40)
    torch.manual_seed(0)
    heads = [
        nn.Linear(8, len(side.core), bias=kind == "bias").double() for side in (pair.student, pair.teacher)
    ]
    heads[0].requires_grad_(kind != "frozen")
    if kind == "module":
        heads[0] = nn.Sequential(heads[0], nn.Tanh())
    student, teacher = (
        3 * torch.randn(*batch[key].shape, 8).double() for key in ("labels", "teacher_labels")
    )
    inputs = [student.requires_grad_(), *(p for p in heads[0].parameters() if p.requires_grad)]
    actual = loss(student, teacher, batch, student_head=heads[0], teacher_head=heads[1])
    assert_matches_dense(actual, dense_loss(loss, heads[0](student), heads[1](teacher), batch), inputs, 1e-10)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        # Raw bytes are counted when they are viewed as numbers.
        if isinstance(result, torch.Tensor) and result.dtype != torch.uint8:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.usefixtures("backend")
def test_only_one_chunk_of_logits_exists():
    _, batch, loss = setup({"objective": "hybrid"}, chunk_size=16)
    student, teacher = (torch.randn(*batch[key].shape, 2) for key in ("labels", "teacher_labels"))
    with LargestTensor() as largest:
        loss(
            student, teacher, batch, student_head=nn.Linear(2, 810), teacher_head=nn.Linear(2, 810)
        ).backward()
    assert 810 <= largest.size <= 16 * 810


@pytest.mark.parametrize("options", PLAIN, ids=str)
def test_shares_of_a_step_add_up(options):
    pair, batch, loss = setup({**options, "uld_crossentropy_weight": 0.5})
    student, teacher = random_logits(pair, batch)
    rows = [slice(row, row + 1) for row in range(len(ROWS))]
    parts = [{key: values[row] for key, values in batch.items()} for row in rows]
    counts = sum(map(loss.count, parts))
    total = sum(
        loss(student[row], teacher[row], part, counts=counts) for row, part in zip(rows, parts, strict=True)
    )
    assert_matches_dense(total, dense_loss(loss, student, teacher, batch), [student], 1e-10)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("options", PLAIN, ids=str)
def test_nothing_to_supervise_gives_zero_and_a_gradient(options):
    _, batch, loss = setup({**options, "uld_crossentropy_weight": 1.0}, [chat("Q")])
    head, states = (
        nn.Linear(2, 810),
        [torch.randn(*batch[key].shape, 2) for key in ("labels", "teacher_labels")],
    )
    value = loss(*states, batch, student_head=head, teacher_head=head)
    value.backward()
    assert (value.item(), head.weight.grad.abs().sum().item()) == (0, 0)


def test_the_stop_group_needs_both_flags():
    def groups(**options):
        _, batch, loss = setup({"objective": "uld", **options}, [chat("Q", "a")])
        return loss.count(batch).tolist()

    assert (groups(), groups(**WITH_STOP)) == ([1, 2], [2, 2])
    with pytest.warns(UserWarning, match="needs both sides"):
        assert groups(uld_skip_student_eos=False) == [1, 2]


def test_a_retained_graph_and_a_pickled_loss_give_the_same_again():
    pair, batch, loss = setup({"objective": "hybrid"})
    student, teacher = random_logits(pair, batch)
    value = loss(student, teacher, batch)
    first = torch.autograd.grad(2 * value, student, retain_graph=True)
    assert torch.equal(first[0], torch.autograd.grad(2 * value, student)[0])
    assert pickle.loads(pickle.dumps(loss))(student, teacher, batch) == value


def test_mistakes_are_explained():
    pair, batch, loss = setup({"objective": "uld"})
    student, teacher = random_logits(pair, batch)
    with pytest.raises(ValueError, match="pass student_head"):
        loss(student[..., :8], teacher, batch)
    with pytest.raises(ValueError, match="teacher_labels has shape"):
        loss(student, teacher[:, :-1], batch)
    with pytest.raises(ValueError, match="no teacher_labels"):
        loss(student, teacher, {"labels": batch["labels"]})
    with pytest.raises(ValueError, match="different bytes"):
        DistillationLoss(pair, objective="jsd")
    with pytest.raises(TypeError, match="betta"):
        DistillationLoss(pair, betta=0)
    with pytest.warns(UserWarning, match="uld objective does not use beta"):
        DistillationLoss(pair, use_uld_loss=True, beta=0.2)
