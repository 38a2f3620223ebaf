import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gold.models.cpu_matmul import WideProducts


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "mm" in func.__name__:
            self.dtypes.append(args[0].dtype)
        return func(*args, **kwargs or {})


def test_products_and_their_gradients_are_widened_and_then_rounded():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(64, 32).bfloat16(), torch.randn(8, 64).bfloat16().requires_grad_()
    with Products() as seen, WideProducts():
        outputs = layer(inputs)
        outputs.sum().backward()
    assert seen.dtypes == [torch.float32] * 3
    exact = torch.addmm(layer.bias.float(), inputs.float(), layer.weight.float().T)
    assert torch.equal(outputs, exact.bfloat16())
    torch.testing.assert_close(inputs.grad[0], layer.weight.float().sum(dim=0).bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_product_lands_in_the_buffer_that_it_is_given(dtype):
    left, out = torch.ones(2, 3, dtype=dtype), torch.zeros(4, 2, dtype=dtype)
    with WideProducts():
        torch.mm(left, left.T, out=out[2:])
    assert out.tolist() == [[0, 0], [0, 0], [3, 3], [3, 3]]
