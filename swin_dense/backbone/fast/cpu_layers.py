"""A block's norms and linear layers outside autograd, each with its own backward step."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...ops import matmul

Backward = Callable[[Tensor], Tensor]  # from the gradient of an output to that of its input


class GradientSum:
    """A parameter, and its gradient as it adds up over tiles, in float32 at least."""

    def __init__(self, parameter: Tensor | None) -> None:
        self.parameter = parameter
        self.wanted = parameter is not None and parameter.requires_grad
        self.value: Tensor | None = None

    def add(self, term: Tensor) -> None:
        if self.value is not None:
            self.value += term
        elif self.wanted:
            self.value = term.to(torch.promote_types(term.dtype, torch.float32))

    def result(self) -> Tensor | None:
        """The gradient is zeros if drop path has dropped the parameter's branch for all images."""
        if self.value is None and self.wanted and self.parameter is not None:
            return torch.zeros_like(self.parameter)
        return self.value


class Linear:
    """Computes in `dtype`, whatever it is given."""

    def __init__(self, weight: GradientSum, bias: GradientSum, dtype: torch.dtype) -> None:
        assert weight.parameter is not None
        self.grad_weight, self.grad_bias, self.dtype = weight, bias, dtype
        self.weight = weight.parameter.to(dtype)
        self.bias = None if bias.parameter is None else bias.parameter.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return matmul.linear(x.to(self.dtype), self.weight, self.bias)

    def with_gelu(self, x: Tensor) -> Tensor:
        return matmul.linear_gelu(x.to(self.dtype), self.weight, self.bias)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        grad = grad.to(self.dtype)
        total = self.grad_weight.value
        if total is not None and total.dtype == self.dtype and not matmul.suits_onednn(grad):
            total.addmm_(grad.t(), x.to(self.dtype))
        elif self.grad_weight.wanted:
            self.grad_weight.add(matmul.weight_gradient(grad, x.to(self.dtype)))
        if self.grad_bias.wanted:
            self.grad_bias.add(grad.sum(0))
        return matmul.linear(grad, self.weight.t())


class Norm:
    def __init__(self, weight: GradientSum, bias: GradientSum, eps: float) -> None:
        assert weight.parameter is not None
        self.grad_weight, self.grad_bias, self.eps = weight, bias, eps
        self.weight, self.bias = weight.parameter, bias.parameter

    def __call__(self, x: Tensor) -> tuple[Tensor, Backward]:
        """The output, and a function from its gradient to that of `x`."""
        weight, bias = self.weight, self.bias
        out, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, bias, self.eps)

        def backward(grad: Tensor) -> Tensor:
            # Given half precision, torch would also add up the weight's gradient in it.
            inputs = grad.to(weight.dtype), x.to(weight.dtype)
            wanted = [True, self.grad_weight.wanted, self.grad_bias.wanted]
            grad, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward(
                *inputs, weight.shape, mean, rstd, weight, bias, wanted
            )
            self.grad_weight.add(grad_weight)
            self.grad_bias.add(grad_bias)
            return grad

        return out, backward
