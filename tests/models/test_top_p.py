import pytest
import torch
from transformers import GenerationConfig, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gold.generation.local import draw, draw_without_waiting, generate_arguments


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.9, 0, 0.95), (2.0, 6, 0.7), (1.0, 99, 0.01)]
)
@pytest.mark.parametrize("draw", [draw, draw_without_waiting])
def test_draws_follow_the_distribution_of_transformers(draw, temperature, top_k, top_p):
    torch.manual_seed(0)
    logits = torch.cat([torch.tensor([[-torch.inf]]), 1000 + 2 * torch.randn(1, 20)], dim=1)
    scores = TemperatureLogitsWarper(temperature)(None, logits)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 21)(None, scores))
    expected = scores.softmax(-1)[0]
    shares = draw(logits.expand(50_000, -1), temperature, top_k, top_p)[:, 0].bincount(minlength=21) / 5e4
    assert (shares - expected).abs().max() < 0.008
    assert not shares[expected == 0].any()


def test_other_sampling_options_are_left_to_transformers():
    settings = {"do_sample": True, "temperature": 0.9, "top_k": 0, "top_p": 0.9, "max_new_tokens": 3}
    assert "logits_processor" in generate_arguments(GenerationConfig(**settings))
    config = GenerationConfig(**settings, min_p=0.1)
    assert generate_arguments(config) == {"generation_config": config}


def test_broken_logits_are_not_sampled_from():
    with pytest.raises(FloatingPointError, match="not finite"):
        draw(torch.tensor([[0.0, torch.nan]]), 1.0, 0, 0.9)
    broken = torch.tensor([[0.0, torch.nan], [torch.inf, 0.0], [0.0, -torch.inf]])
    assert [draw_without_waiting(broken, 1.0, 0, top_p)[:, 0].tolist() for top_p in (0.9, 1)] == [
        [-1, -1, 0]
    ] * 2


@pytest.mark.parametrize("draw", [draw, draw_without_waiting])
def test_equally_likely_ids_are_kept_or_cut_together(draw):
    logits = torch.tensor([[0.2, 0.4, 0.2, 0.05, 0.15]]).log().expand(1000, -1)
    assert set(draw(logits, 1.0, 0, 0.5)[:, 0].tolist()) == {0, 1, 2}
