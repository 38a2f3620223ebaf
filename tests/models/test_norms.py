"""Fused RMS norms give what the model's own give, and other norms are left alone."""

import pytest
import torch

from gold.models import norms
from gold.models.norms import fused_norms
from support import tiny_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IDS = torch.arange(5, 25, device=DEVICE).view(2, 10)


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    """The dtype of each call to the fused kernel. They are made on any device."""
    calls = []

    def rms_norm(states, *others):
        calls.append(states.dtype)
        return torch.nn.functional.rms_norm(states, *others)

    monkeypatch.setattr(norms, "_gains", lambda _: True)
    monkeypatch.setattr(norms, "rms_norm", rms_norm)
    return calls


def trained(kind, dtype=torch.float32):
    model = tiny_model("bytes", kind).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 2)
    return model.to(DEVICE, dtype)


@pytest.mark.parametrize(
    ("kind", "count"), [("llama", 3), ("qwen3", 5), ("olmo2", 5), ("gemma2", 0), ("gpt_neox", 0)]
)
def test_plain_norms_are_fused_and_the_logits_stay(kind, count, fused):
    model = trained(kind)
    expected = model(IDS).logits
    with fused_norms(model):
        fused.clear()
        torch.testing.assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    model(IDS)
    assert len(fused) == count


def test_half_precision_is_no_further_from_float32(fused):
    model = trained("qwen3", torch.bfloat16)
    own = model(IDS).logits
    with fused_norms(model), torch.autocast(DEVICE.type, torch.bfloat16):
        fused.clear()
        ours = model(IDS).logits
    exact = model.float()(IDS).logits
    assert fused == [torch.bfloat16] * 5
    assert (ours - exact).norm() < 1.2 * (own - exact).norm()


def test_states_of_another_dtype_than_the_weight_keep_the_models_own_norm(fused):
    model = trained("qwen3")
    with torch.autocast(DEVICE.type, torch.bfloat16), fused_norms(model):
        fused.clear()
        model(IDS)
    # The queries and the keys come from linear layers, and so in half precision.
    assert fused == [torch.float32] * 3


def test_a_norm_with_another_formula_is_found_out(fused):
    model = trained("llama")

    class ShiftedRMSNorm(type(model.model.norm)):
        def forward(self, states):
            return super().forward(states) + 0.01

    model.model.norm.__class__ = ShiftedRMSNorm
    expected = model(IDS).logits
    with fused_norms(model):
        torch.testing.assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4)
