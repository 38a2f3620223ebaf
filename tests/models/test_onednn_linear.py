import pytest
import torch

from gold.models.onednn_linear import fast_linear_layers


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
