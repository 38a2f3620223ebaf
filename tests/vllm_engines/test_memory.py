import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from gold import GOLDConfig
from gold.vllm.colocate import spare_share

GB = 10**9


def share(monkeypatch, free, **settings):
    """For a student of 1.24 billion weights, on a device of 80 GB."""
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_key_value_heads": 8,
    }
    with torch.device("meta"):
        config = LlamaConfig(vocab_size=128256, **sizes, tie_word_embeddings=True)
        student = AutoModelForCausalLM.from_config(config)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GB, 80 * GB))
    return spare_share(student, torch.bfloat16, GOLDConfig("unused", use_cpu=True, use_vllm=True, **settings))


def test_the_default_share_leaves_room_for_the_optimizer_and_the_activations(monkeypatch):
    assert 80 * share(monkeypatch, 66) == pytest.approx((66 - 14.83) / 2, abs=0.01)
    assert 80 * share(monkeypatch, 66, vllm_enable_sleep_mode=True) == pytest.approx(0.8 * 51.17, abs=0.01)


def test_a_device_that_is_too_full_says_so(monkeypatch):
    with pytest.raises(ValueError, match=r"needs 2\.5 GB, but the device can spare only 1\.6 GB"):
        share(monkeypatch, 18)
