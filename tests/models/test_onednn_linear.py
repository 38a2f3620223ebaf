import pytest
import torch
from transformers import GenerationConfig

from gold.generation.local import generate, sample
from gold.models.cpu_matmul import fast_linear_layers, lacks_bfloat16
from gold.models.precision.check import set_float32_attention
from gold.models.precision.dtypes import in_float32
from support import tiny_model


@pytest.mark.parametrize("steps", [1, 100])
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (3, 0), (3, 40)])
@torch.no_grad()
def test_layers_give_the_same_results_and_are_put_back(shape, steps):
    model = torch.nn.Sequential(torch.nn.Linear(259, 301), torch.nn.Linear(301, 257, bias=False))
    inputs = torch.randn(*shape, 518)[..., ::2]
    with fast_linear_layers(model, shape[0], steps):
        outputs = model(inputs)
    torch.testing.assert_close(outputs, model(inputs))
    assert not any("forward" in vars(layer) for layer in model)


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs an x86 CPU")
@pytest.mark.parametrize(("rows", "steps", "calls", "copies"), [(2, 3, 4, 0), (2, 32, 33, 1), (65, 3, 0, 0)])
def test_sampling_few_rows_goes_through_onednn(rows, steps, calls, copies):
    # Only the head is large enough. It runs once for the prompts, and once for each step.
    model, config = tiny_model("bytes", hidden_size=96), GenerationConfig(max_new_tokens=steps)
    # The first call tries the model out.
    generate(model, {"prompts": torch.full((rows, 1), 7)}, GenerationConfig(max_new_tokens=1))
    with torch.profiler.profile() as profile:
        generate(model, {"prompts": torch.full((rows, 1), 7)}, config)
    names = [event.name for event in profile.events()]
    assert (names.count("mkldnn::_linear_pointwise"), names.count("mkldnn::_reorder_linear_weight")) == (
        calls,
        copies,
    )


@pytest.mark.skipif(lacks_bfloat16(), reason="needs bfloat16 instructions")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_each_layer_keeps_its_precision_under_autocast(dtype):
    model = tiny_model("bytes", "gpt_neox", hidden_size=256, intermediate_size=256).to(dtype)
    set_float32_attention(model, True)
    layer, outputs = model.gpt_neox.layers[0], {}
    parts = layer.attention.query_key_value, layer.mlp.dense_h_to_4h
    for part in parts:
        part.register_forward_hook(lambda part, _, output: outputs.setdefault(part, []).append(output))
    with torch.autocast("cpu", torch.bfloat16):
        model(torch.tensor([[5], [9]]))
        with fast_linear_layers(model, 2, 100):
            assert all("forward" in vars(part) for part in parts)
            model(torch.tensor([[5], [9]]))
    assert [outputs[part][1].dtype for part in parts] == [torch.float32, torch.bfloat16]
    for usual, fast in outputs.values():
        assert (fast - usual).norm() < 4 * torch.finfo(usual.dtype).eps * usual.norm()


@torch.no_grad()
def test_a_long_sample_in_bfloat16_keeps_the_digits_of_an_off_centre_head():
    model = tiny_model("bytes", hidden_size=96)
    model.lm_head.weight += 30
    with torch.autocast("cpu", torch.bfloat16):
        (ids,) = sample(model, [[5, 9]], GenerationConfig(max_new_tokens=40)).ids
    logits = model(torch.tensor([[5, 9, *ids]])).logits[0, 1:-1]
    assert (logits.amax(dim=1) - logits[range(40), ids]).max() < 0.5


@torch.no_grad()
def test_a_trial_in_float32_is_not_rounded_meanwhile():
    model, inputs = torch.nn.Sequential(torch.nn.Linear(259, 301)), torch.randn(2, 259)
    with torch.autocast("cpu", torch.bfloat16), fast_linear_layers(model, 2, 100), in_float32():
        outputs = model(inputs)
    torch.testing.assert_close(outputs, model(inputs))
