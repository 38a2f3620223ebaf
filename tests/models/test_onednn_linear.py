import pytest
import torch
from transformers import GenerationConfig

from gold.generation.local import generate
from gold.models.cpu_matmul import fast_linear_layers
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
