import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import TrainerCallback

from gold.models import cpu_matmul
from gold.models.cpu_matmul import lacks_bfloat16
from support import ONE_SGD_STEP, weights

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs x86"
)


@pytest.fixture
def calls(monkeypatch):
    """Has even small products go through oneDNN, and in blocks."""
    seen, linear = [], cpu_matmul._linear
    monkeypatch.setattr(cpu_matmul, "_linear", lambda *given: seen.append(1) or linear(*given))
    for name, value in (("_FEWEST_OPERATIONS", 1), ("_SHORTEST_SIDE", 2), ("_BLOCK", 4096)):
        monkeypatch.setattr(cpu_matmul, name, value)
    return seen


@pytest.mark.parametrize("seed", range(20))
def test_every_form_of_product_keeps_its_result(calls, seed):
    generator = random.Random(seed)
    rows, inner, columns = (generator.choice([2, 33, 700, 1100]) for _ in range(3))

    def matrix(height, width):
        forms = (
            torch.randn(height, width),
            torch.randn(width, height).T,
            torch.randn(height, 2 * width)[:, ::2],
        )
        return generator.choice(forms)

    left, right, total = matrix(rows, inner), matrix(inner, columns), matrix(rows, columns)
    forms = [
        lambda: left @ right,
        lambda: torch.mm(left, right, out=torch.empty(rows, columns)),
        lambda: torch.addmm(total[0], left, right),
        lambda: torch.addmm(total, left, right, out=torch.empty(rows, columns)),
        lambda: total.clone().addmm_(left, right),
        lambda: torch.addmm(total, left, right, alpha=2),
        lambda: left.double() @ right.double(),
    ]
    for number, form in enumerate(forms):
        calls.clear()
        with cpu_matmul.onednn_products():
            result = form()
        made = len(calls)
        torch.testing.assert_close(result, form(), atol=1e-3, rtol=1e-4)
        assert (made > 0, len(calls)) == (number < 5, made)


def test_a_step_is_the_same_through_onednn(make_trainer, calls, monkeypatch):
    trained = []
    for prefers in (False, True):
        monkeypatch.setattr(cpu_matmul, "prefers_onednn", lambda prefers=prefers: prefers)
        trainer = make_trainer(**ONE_SGD_STEP)
        trainer.train()
        trained.append(weights(trainer.model))
        assert bool(calls) == prefers
    torch.testing.assert_close(*trained, atol=1e-4, rtol=1e-4)


def test_callbacks_and_rewards_multiply_with_torchs_own_kernels(make_trainer, calls, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "prefers_onednn", lambda: True)
    replaced = []

    def multiply():
        before = len(calls)
        torch.ones(256, 256) @ torch.ones(256, 256)
        replaced.append(len(calls) > before)

    class Multiplying(TrainerCallback):
        def on_step_end(self, *_, **__):
            multiply()

    def reward(completions, **_):
        multiply()
        return list(map(float, range(len(completions))))

    make_trainer(callbacks=[Multiplying()], reward_funcs=reward, lmbda=1.0, num_generations=2).train()
    assert calls
    assert len(replaced) >= 4
    assert not any(replaced)


@pytest.mark.parametrize(
    ("name", "capability", "limit", "expected"),
    [
        ("AMD EPYC 9B45", "AVX512", "AVX512", True),
        ("AMD EPYC 7B13", "AVX2", "AVX512", False),
        ("Intel Xeon", "AVX512", "AVX512_E1", False),
        ("Intel Xeon", "AVX512", "AVX2", True),
    ],
)
def test_onednn_is_chosen_where_only_it_uses_avx512(monkeypatch, name, capability, limit, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setenv("MKL_ENABLE_INSTRUCTIONS", limit)
    assert cpu_matmul.prefers_onednn() == expected


@pytest.mark.parametrize(
    ("features", "expected"), [("avx avx512_f", True), ("avx avx512_bf16", False), ("neon", False)]
)
def test_bfloat16_is_emulated_without_its_instructions(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    assert lacks_bfloat16() == expected


def test_an_evaluation_inside_a_run_leaves_the_products_in_place(monkeypatch):
    calls = []
    monkeypatch.setattr("gold.models.cpu_matmul._multiply", lambda left, *_: calls.append(1) or left)
    with cpu_matmul.onednn_products():
        with cpu_matmul.onednn_products():
            torch.ones(256, 256) @ torch.ones(256, 256)
        torch.ones(256, 256) @ torch.ones(256, 256)
    torch.ones(256, 256) @ torch.ones(256, 256)
    assert len(calls) == 2


def test_another_thread_can_multiply_while_the_products_are_swapped():
    def multiply():
        while not is_done.is_set():
            torch.testing.assert_close(layer(inputs), wanted)

    layer, inputs, is_done = torch.nn.Linear(8, 8), torch.ones(2, 8), threading.Event()
    wanted = layer(inputs)
    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(multiply) for _ in range(2)]
        for _ in range(500):
            with cpu_matmul.onednn_products():
                time.sleep(0.0005)
        is_done.set()
    assert [each.exception() for each in others] == [None, None]
