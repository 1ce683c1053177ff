"""What torch is doing with the model just now, asked in ways that hold from torch 2.1 on."""

import torch
from torch import Tensor, nn

_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def is_recording() -> bool:
    """Whether a compiler, an exporter or a `torch.func` transform has to see every step."""
    return _is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def is_stock(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the layer's work may be done without calling it.

    Not so once it is hooked, pruned, quantised or wrapped in an adapter.
    """
    return (
        type(layer) is kind
        and "forward" not in vars(layer)
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and not (layer._backward_hooks or layer._backward_pre_hooks)
        and type(layer._parameters.get("weight")) in (nn.Parameter, Tensor, type(None))
    )


def matmul_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which a linear layer with this weight would compute."""
    # Autocast itself answers; the functions that report its state have changed between releases.
    empty = weight.new_empty(0, 0)
    return (empty @ empty).dtype
