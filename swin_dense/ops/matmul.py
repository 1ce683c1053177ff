"""The three matrix products of a linear layer, by the fastest library that torch carries.

For float32 torch calls MKL, which runs at half speed on AMD processors with AVX-512. oneDNN does
not, and it can also apply GELU while the result is still in registers. With AVX2 alone MKL is the
faster, and so it is on Intel's processors, but for the product with GELU.
"""

import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(n, in), (out, in) -> (n, out). Like all of this module's products, it has no gradient."""
    if suits_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _has_onednn(x):  # the last argument is GELU's approximation
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], "none")
    return torch.ops.aten.gelu_(F.linear(x, weight, bias))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    if x.dtype != torch.float32 or not suits_onednn(x) or not len(x):  # oneDNN refuses empty sums
        return grad.t() @ x
    # oneDNN copies a transposed left operand, so that had better be the narrower one. But the other
    # order gives a transposed result, and autograd copies that four times as slowly.
    (rows, outputs), inputs = grad.shape, x.shape[1]
    if rows * (outputs - inputs) <= 4 * outputs * inputs:
        return linear(grad.t(), x.t())
    return linear(x.t(), grad.t()).t()


def suits_onednn(x: Tensor) -> bool:
    return not (x.dtype == torch.float32 and _is_intel()) and _has_onednn(x)


def _has_onednn(x: Tensor) -> bool:
    return bool(torch.backends.mkldnn.enabled) and x.is_cpu and x.dtype in _onednn_dtypes()


@cache
def _is_intel() -> bool:
    linux = Path("/proc/cpuinfo")
    return "GenuineIntel" in (linux.read_text() if linux.exists() else platform.processor())


@cache
def _onednn_dtypes() -> tuple[torch.dtype, ...]:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    needed = "_linear_pointwise", "_is_mkldnn_bf16_supported"  # private: without them, F.linear
    if not has_avx512 or not all(hasattr(torch.ops.mkldnn, name) for name in needed):
        return ()
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return torch.float32, torch.bfloat16
    return (torch.float32,)
