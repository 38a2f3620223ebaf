"""The Triton kernels against the dense definition: on a GPU if there is one, else in the interpreter."""

import dataclasses
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from loss.cases import OBJECTIVES, PLAIN, WARM, assert_matches_dense, awkward_logits, crossing, setup
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gold.loss import backends, criterion, cuda, reference
from gold.loss.chunks import split
from gold.loss.objective import resolve
from gold.loss.plan import make_plan
from gold.loss.projections import HeadDistributions, LogitBuffer, project
from oracle import dense_loss
from support import chat, random_logits

triton = pytest.importorskip("triton")

pytestmark = [
    pytest.mark.slow,
    # A silent fall back to torch would pass every comparison.
    pytest.mark.filterwarnings("error:gold cannot use its Triton kernels"),
    # The interpreter computes masked lanes too.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# The interpreter takes tens of milliseconds a token, so the texts are short and dense in hard cases.
ROWS = [{**chat("Q", "204 é"), "weight": 0.5}, chat("Q"), {**chat("Q", "the"), "weight": 2.0}]
SHORT = [chat("Q", "20")]


def select_positions(logits, tokens):
    return logits.flatten(0, 1)[tokens.positions]


@pytest.fixture(autouse=True)
def _cuda_backend(monkeypatch):
    monkeypatch.setattr(backends.CudaBackend, "has_failed", False)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(criterion, "backend_for", lambda _, goal: backends.backend_for("cuda", goal))


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """The interpreter patches all of `triton.language` anew at each inner call. Once a launch will do."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        # gold's kernels see `triton.language`, and Triton's own see its `core`.
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched[package] = patch_language(function)
        return patched[package]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def launches(monkeypatch):
    """Every launch so far. The kernel named in `launches.broken` fails instead."""

    class Launches(list):
        broken = None

    seen, bind = Launches(), triton.KernelInterface.__getitem__

    def recording(kernel, grid):
        def run(*arguments, **options):
            if kernel.__name__ == seen.broken:
                raise RuntimeError("ptxas failed")
            seen.append((kernel, arguments, options))
            bind(kernel, grid)(*arguments, **options)

        return run

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", recording)
    return seen


def on_device(loss, student, teacher, batch):
    return loss(student.to(DEVICE), teacher.to(DEVICE), batch).cpu()


def check(loss, student, teacher, batch, tolerance=1e-4):
    expected = dense_loss(loss, student, teacher, batch)
    assert_matches_dense(on_device(loss, student, teacher, batch), expected, [student], tolerance)


@pytest.mark.parametrize("options", OBJECTIVES, ids=str)
def test_value_and_gradient_match_the_definition(options):
    pair, batch, loss = setup(options, ROWS, chunk_size=3)
    check(loss, *random_logits(pair, batch, dtype=torch.float32, padding=(11, 3)), batch)


@pytest.mark.parametrize("options", PLAIN, ids=str)
@pytest.mark.parametrize(("dtype", "chunk_size"), [(torch.float16, 1), (torch.bfloat16, None)])
def test_half_precision_rounds_only_the_gradient(options, dtype, chunk_size):
    pair, batch, loss = setup(
        {**options, "uld_crossentropy_weight": 0.1}, SHORT, ("pieces", "bytes"), chunk_size=chunk_size
    )
    student, teacher = random_logits(pair, batch, dtype=dtype, padding=(0, 5))
    actual, expected = on_device(loss, student, teacher, batch), dense_loss(loss, student, teacher, batch)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_matches_dense(actual, expected, [student], 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("options", PLAIN, ids=str)
@pytest.mark.parametrize("case", ["constant", "near-identical", "peaked", "offset", "masked"])
def test_awkward_logits_stay_exact(options, case):
    pair, batch, loss = setup(options, SHORT, ("bytes", "bytes"))
    check(loss, *(side.float() for side in awkward_logits(pair, batch, case)), batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_are_contested_throughout_are_sorted_across_blocks(dtype):
    pair, batch, loss = setup({"objective": "uld"}, [chat("Q", "a")], ("bytes", "bytes"))
    student, _ = random_logits(pair, batch, spread=0.5, dtype=dtype, padding=(4001, 0))
    noise = torch.randn(student.shape, generator=torch.Generator().manual_seed(1))
    teacher = (student.detach() + 0.01 * noise).flip(-1)
    check(loss, student, teacher, batch, 1e-3 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("options", PLAIN, ids=str)
def test_equal_models_score_zero_and_stay_put(options):
    pair, batch, loss = setup(options, [chat("Q", "a")], ("bytes", "bytes"))
    student, _ = random_logits(pair, batch, dtype=torch.float32, padding=(9, 0))
    value = on_device(loss, student, student, batch)
    assert value.item() == pytest.approx(0, abs=1e-6)
    assert torch.autograd.grad(value, student)[0].abs().max() < 1e-6


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_prefix_compares_classes_that_underflow(beta):
    pair, batch, loss = setup({"objective": "prefix", "beta": beta}, ROWS)
    student, teacher = (side.detach() for side in random_logits(pair, batch, dtype=torch.float32))
    # All of this side's mass is on the first id, and so every other class is 1,000 nats down.
    (student, teacher)[int(beta)][..., 0] += 1000
    check(loss, student.requires_grad_(), teacher, batch, 1e-3)


@pytest.mark.parametrize("options", PLAIN, ids=str)
@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_is_not_hidden(options, side):
    pair, batch, loss = setup(options, [chat("Q", "a")])
    logits = [side.detach() for side in random_logits(pair, batch, dtype=torch.float32)]
    logits[side][..., 699] = torch.nan
    assert on_device(loss, *logits, batch).isnan()


def test_a_long_group_merges_all_its_tokens():
    pair, batch, loss = setup({"objective": "hybrid"}, [chat("Q", "7" * 35)])
    logits = [side.detach() for side in random_logits(pair, batch, dtype=torch.float32)]
    targets = make_plan(batch, pair, "hybrid", loss.options)
    one_group = np.array([[1, len(targets.student.ids), 0, 3]])
    (chunk,) = split(dataclasses.replace(targets, groups=one_group), 10**9, 1.0, 0.0, look_back=0)
    student, teacher = map(select_positions, logits, (targets.student, targets.teacher))
    objective = resolve("hybrid", loss.options, pair, (student.shape[1], teacher.shape[1]))
    _, expected = backends.TorchBackend(objective)(student.double(), teacher.double(), chunk, True)
    backend = backends.CudaBackend(objective)
    backend.prepare([chunk], student.to(DEVICE).device)
    _, gradient = backend(student.to(DEVICE), teacher.to(DEVICE), chunk, True)
    assert len(student) > 34
    assert (gradient.cpu() - expected).norm() < 1e-4 * expected.norm()


def test_prefix_pools_differing_atoms_and_walks_inside_both_tokens():
    pair, batch, loss = setup({"objective": "prefix"}, [chat("Q", "colorful"), chat("Q", "distils")])
    check(loss, *random_logits(pair, batch, dtype=torch.float32), batch)


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_prefix_shares_a_row_among_programs(beta, launches, monkeypatch):
    from gold.loss.cuda import first_atoms, prefix

    for module in (first_atoms, prefix):
        monkeypatch.setattr(module, "slices_of", lambda _: 3)
    pair, batch, loss = setup({"objective": "prefix", "beta": beta}, [chat("Q", "204 colorful")])
    check(loss, *random_logits(pair, batch, dtype=torch.float32, padding=(2500, 1500)), batch)
    assert launches[-1][1][0].slices == 3


@pytest.mark.parametrize("side", [0, 1])
def test_prefix_compares_the_little_that_a_singled_out_atom_leaves(side):
    """The ids that pad a head are singled out, and here one minus their mass would cancel."""
    pair, batch, loss = setup({"objective": "prefix", "beta": float(side)}, [chat("Q", "204 colorful")])
    logits = [each.detach() for each in random_logits(pair, batch, dtype=torch.float32, padding=(3, 3))]
    logits[side][..., -1] = 40
    check(loss, logits[0].requires_grad_(), logits[1], batch)


@pytest.mark.parametrize(("seed", "beta"), [(0, 0.0), (4, 1.0)])
def test_prefix_follows_tokens_through_several_rows(seed, beta):
    pair, batch, loss = crossing(seed, 2, beta=beta)
    check(loss, *random_logits(pair, batch, spread=1.0, dtype=torch.float32), batch)


@pytest.mark.ci_only
def test_prefix_follows_indents_in_real_vocabularies():
    rows = [{"prompt": "if a:", "completion": "\n    x"}]
    pair, batch, loss = setup({"objective": "prefix"}, rows, ("pythia", "smollm2"))
    check(loss, *random_logits(pair, batch, dtype=torch.float32, padding=(27, 0)), batch)


@pytest.mark.parametrize("objective", ["jsd", "hybrid"])
def test_scores_match_the_definition_over_several_blocks(objective):
    pair, batch, loss = setup({"objective": objective}, SHORT)
    student, teacher = (
        side.detach() for side in random_logits(pair, batch, dtype=torch.float32, padding=(4001, 2000))
    )
    # Under jsd the peak is then an id that the softmax drops. Of two equal peaks, the first counts.
    student[..., [3000, 4500]] = 500
    teacher[..., :2048] = -torch.inf
    teacher.scatter_(-1, batch["teacher_labels"].roll(-1, 1).clamp(min=0)[..., None], 9.0)
    plan = loss.plan(batch)
    distributions = HeadDistributions(teacher.to(DEVICE), plan.teacher.positions, project(None, None, False))
    (result,) = loss.score(student.to(DEVICE), None, distributions, plan).results
    (whole,) = split(plan, 10**9, 1.0, 1.0, look_back=0)
    logits = (
        select_positions(student, plan.student),
        select_positions(teacher, plan.teacher),
    )
    expected = reference.scores(*(side.double() for side in logits), whole, result.objective)
    for ours, exact in zip(result.scores, expected, strict=True):
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("options", PLAIN, ids=str)
def test_nothing_to_supervise_gives_zero_and_a_gradient(options):
    pair, batch, loss = setup({**options, "uld_crossentropy_weight": 1.0}, [chat("Q")])
    student, teacher = random_logits(pair, batch, dtype=torch.float32)
    value = on_device(loss, student, teacher, batch)
    assert (value.item(), torch.autograd.grad(value, student)[0].abs().sum().item()) == (0, 0)


def test_tiny_weights_do_not_underflow_in_float16():
    pair, batch, loss = setup({"objective": "jsd"}, [{**SHORT[0], "weight": 1e-6}])
    student, teacher = random_logits(pair, batch, dtype=torch.float16)
    actual, expected = on_device(loss, student, teacher, batch), dense_loss(loss, student, teacher, batch)
    # As under a gradient scaler.
    assert_matches_dense(2**20 * actual, 2**20 * expected, [student], 2e-3)


@pytest.mark.parametrize("options", PLAIN, ids=str)
@pytest.mark.parametrize(("dtype", "k"), [(torch.float32, 3), (torch.bfloat16, 130)])
def test_a_top_k_is_filled_in_as_the_definition_does(options, dtype, k):
    warm = {} if options["objective"] == "jsd" else WARM
    pair, batch, loss = setup(options | warm, [chat("Q", "204 é")], teacher_top_k=k)
    student, teacher = random_logits(pair, batch, dtype=dtype, padding=(11, 4099))
    # float64 stays with the definition.
    expected = on_device(loss, student.double(), teacher.double(), batch)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    assert_matches_dense(on_device(loss, student, teacher, batch), expected, [student], tolerance)


def test_a_students_nan_does_not_spread_to_a_top_k():
    pair, batch, loss = setup({"objective": "prefix"}, SHORT, teacher_top_k=3)
    student, teacher = (side.detach().to(DEVICE) for side in random_logits(pair, batch, dtype=torch.float32))
    plan = loss.plan(batch)
    distributions = HeadDistributions(teacher, plan.teacher.positions, project(None, None, False))
    (result,) = loss.score(student * torch.nan, None, distributions, plan).results
    assert result.scores.student[:, 0].isnan().all()
    assert result.scores.teacher.isfinite().all()


def test_a_frozen_head_with_a_large_common_part_keeps_its_digits():
    head = nn.Linear(64, 512, bias=False, device=DEVICE, dtype=torch.bfloat16).requires_grad_(False)
    head.weight.normal_(std=0.25).add_(8)
    states = torch.rand(40, 64, device=DEVICE).bfloat16()
    logits = project(head, LogitBuffer(), False).forward(states).double()
    exact = states.double() @ head.weight.double().T
    # They lie near 256, where bfloat16 steps by 2.
    assert (logits.log_softmax(-1) - exact.log_softmax(-1)).abs().max() < 0.1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.widest_float32 = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.add(function.overloadpacket.__name__)
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and result.ndim == 2:
            self.widest_float32 = max(self.widest_float32, result.shape[1])
        return result


@pytest.mark.parametrize("objective", ["hybrid", "prefix"])
def test_a_batch_makes_one_upload_and_no_sync_sort_or_float32_logits(objective, monkeypatch):
    from gold.loss.cuda import backend

    _, batch, loss = setup({"objective": objective}, SHORT, chunk_size=2)
    student, teacher = (
        torch.randn(*batch[key].shape, 2).to(DEVICE, torch.float16) for key in ("labels", "teacher_labels")
    )
    head, uploads, upload = nn.Linear(2, 810, bias=False).to(student), [], backend.upload
    monkeypatch.setattr(backend, "upload", lambda *given: uploads.append(len(given[0])) or upload(*given))
    with Operations() as operations:
        loss(student, teacher, batch, student_head=head, teacher_head=head)
    tables, chunks = uploads
    assert (tables, chunks > 1) == (1, True)
    assert not operations.names & {"_local_scalar_dense", "nonzero", "sort", "topk", "_unique2"}
    assert operations.widest_float32 < 810


def test_uploaded_arrays_keep_their_values_and_are_aligned():
    from gold.loss.cuda.launch import ALIGNMENT, upload

    arrays = {str(size): torch.arange(size, dtype=torch.int32) for size in (3, 0, 4, 2**18 + 1, 5)}
    bundle = {"size": 7, **{name: array.numpy() for name, array in arrays.items()}}
    for placed in upload([bundle, bundle], torch.device(DEVICE)):
        assert placed.pop("size") == 7
        for name, tensor in placed.items():
            assert torch.equal(tensor.cpu(), arrays[name])
            assert tensor.data_ptr() % ALIGNMENT == 0


def test_float64_stays_with_torch(launches):
    pair, batch, loss = setup({"objective": "hybrid"}, SHORT)
    check(loss, *random_logits(pair, batch), batch, 1e-10)
    assert not launches


def test_only_the_kernels_get_large_chunks():
    places = ("cuda", torch.bfloat16), ("cuda", torch.float64), ("cpu", torch.bfloat16)
    assert [backends.chunk_size_for(*place, 500_000) for place in places] == [1024, 256, 256]


@pytest.mark.parametrize(
    ("objective", "broken"), [("jsd", None), ("hybrid", "merged_gradient"), ("prefix", "prefix_gradient")]
)
def test_without_a_working_triton_torch_takes_over_with_one_warning(objective, broken, launches, monkeypatch):
    launches.broken = broken
    if broken is None:
        monkeypatch.setitem(sys.modules, "triton", None)
        for name in [name for name in sys.modules if name.startswith("gold.loss.cuda.")]:
            monkeypatch.delitem(sys.modules, name)
    with pytest.warns(UserWarning, match="gold cannot use its Triton kernels") as caught:  # noqa: PT031
        for _ in range(2):
            pair, batch, loss = setup({"objective": objective}, SHORT, chunk_size=2)
            check(loss, *random_logits(pair, batch, dtype=torch.float32), batch)
    assert sum("Triton" in str(warning.message) for warning in caught) == 1
    assert backends.chunk_size_for("cuda", torch.bfloat16, 500_000) == 256


@pytest.mark.ci_only
def test_every_kernel_compiles_for_ampere_and_hopper(launches, tmp_path):
    distinct = {}
    for dtype in DTYPES:
        for objective in ("hybrid", "prefix"):
            top_k = {"teacher_top_k": 3} if objective == "hybrid" else {}
            pair, batch, loss = setup({"objective": objective, **top_k}, [chat("Q", "a")])
            # Triton vectorises loads for widths like those of real heads.
            padding = [-len(side.core) % 16 for side in (pair.student, pair.teacher)]
            on_device(loss, *random_logits(pair, batch, dtype=dtype, padding=padding), batch)
        for kernel, *call in launches:
            distinct[kernel.fn.__module__, kernel.__name__, str(dtype)] = call
        launches.clear()
    (tmp_path / "launches").write_bytes(pickle.dumps([(*key, *call) for key, call in distinct.items()]))

    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), tmp_path / "launches"]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    result = subprocess.run([*command, "80", "90"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    source = "".join(path.read_text("utf-8") for path in Path(cuda.__file__).parent.glob("*.py"))
    kernels = re.findall(r"(?<!def )launch\(\s*(\w+),", source)
    expected = {f"{name} {dtype} {target}" for name in kernels for dtype in DTYPES for target in (80, 90)}
    assert set(result.stdout.splitlines()) == expected
