import pytest
import torch
from torch.nn import functional as F

from swin_dense.ops.linear import linear


@pytest.mark.parametrize("rows", [0, 1, 300])
@pytest.mark.parametrize("widths", [(48, 96), (96, 48), (96, 1)], ids=str)
def test_linear_equals_torchs_with_gradients(matmul_library, rows, widths):
    torch.manual_seed(0)
    shapes = (rows, widths[0]), widths[::-1], widths[1:]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grad = torch.randn(widths[1], rows).t()
    ours, torchs = (
        (out := function(*inputs), *torch.autograd.grad(out, inputs, grad))
        for function in (linear, F.linear)
    )
    torch.testing.assert_close(ours, torchs, rtol=1e-4, atol=1e-4)
