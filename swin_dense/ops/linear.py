"""`matmul`'s float32 products on the CPU as a linear layer with gradients."""

from typing import Any

import torch
from torch import Tensor

from . import matmul
from .modes import matmul_dtype, suits_cpu_form

_MIN_MULTIPLICATIONS = 2**20  # a smaller product ends before oneDNN has chosen its kernel


def in_float32_on_cpu(x: Tensor) -> bool:
    """Whether the CPU's float32 forms apply, which autocast rules out."""
    return suits_cpu_form(x) and x.dtype == torch.float32 == matmul_dtype(x)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias` for two matrices, outside autograd."""
    if not matmul.suits_onednn(a) or a.numel() * b.shape[1] < _MIN_MULTIPLICATIONS:
        return a @ b if bias is None else torch.addmm(bias, a, b)
    return matmul.linear(a.contiguous(), b.T if b.T.is_contiguous() else b.contiguous().T, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = ctx.needs_input_grad
        with torch.autocast("cpu", enabled=False):
            return (
                product(grad, weight) if of_x else None,
                matmul.weight_gradient(grad.contiguous(), x.contiguous()) if of_weight else None,
                grad.sum(0) if of_bias else None,
            )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, which is quicker in float32 on the CPU."""
    if not in_float32_on_cpu(x):
        return torch.nn.functional.linear(x, weight, bias)
    return _Linear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
