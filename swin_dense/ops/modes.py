"""What torch is doing with a model just now, and which form of a layer suits its device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling  # < 2.3
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # 2.7
# No public name tells of vmap and grad. Without this one they would raise, and not mislead.
_is_transformed = getattr(torch._C, "_are_functorch_transforms_active", lambda: False)
# A shortcut alone: it is several times quicker than entering autocast, or asking it.
_may_autocast = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)


def is_recording() -> bool:
    """Whether a compiler, an exporter or a `torch.func` transform has to see every step."""
    return _is_compiling() or torch.jit.is_tracing() or _is_transformed()


def is_exporting() -> bool:
    """Whether the recorded graph has to hold at every size, in another runtime too."""
    return torch.jit.is_tracing() or _is_exporting()


def any_size() -> AbstractContextManager:
    """Within it, `torch.export` does not assume that a map or a count of windows is above 1.

    `torch.onnx.export` sets the same flag. Without it, the smallest sizes fail a guard, loudly.
    """
    if not _is_exporting() or torch.compiler.is_dynamo_compiling():
        return nullcontext()
    try:
        from torch.fx.experimental import _config

        _config.backed_size_oblivious  # noqa: B018
    except (ImportError, AttributeError):
        return nullcontext()
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def on_accelerator(x: Tensor) -> bool:
    """Whether launches and memory traffic decide the speed: on every device but the CPU.

    That includes `meta`, so that what a GPU would do can be counted without one.
    """
    return not x.is_cpu


def suits_cpu_form(x: Tensor) -> bool:
    """Whether a form tuned for the CPU's caches may run, which may also read tensors' values."""
    # Fake tensors, which have shapes alone, are of a subclass.
    return not (is_recording() or on_accelerator(x)) and type(x) in (Tensor, nn.Parameter)


def _may_autocast_on(x: Tensor) -> bool:
    return _may_autocast() or not (x.is_cuda or x.is_cpu)  # the shortcut overlooks MPS


def without_autocast(x: Tensor) -> AbstractContextManager:
    """`meta` has no autocast of its own, and stands for a GPU."""
    if not _may_autocast_on(x):
        return nullcontext()
    return torch.autocast("cuda" if x.is_meta else x.device.type, enabled=False)


def is_stock(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the layer's work may be done without calling it.

    Not so once it is hooked, pruned, quantised or wrapped in an adapter.
    """
    state = vars(layer)
    try:  # torch lists hooks under private names alone: without those, the layer is called
        return (
            type(layer) is kind
            and "forward" not in state
            and not (state["_forward_hooks"] or state["_forward_pre_hooks"])
            and not (state["_backward_hooks"] or state["_backward_pre_hooks"])
            and type(state["_parameters"].get("weight")) in (nn.Parameter, Tensor, type(None))
        )
    except KeyError:
        return False


def matmul_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which a linear layer with this weight would compute."""
    if not _may_autocast_on(weight):
        return weight.dtype
    # Autocast itself answers; the functions that report its state have changed between releases.
    empty = weight.new_empty(0, 0)
    return (empty @ empty).dtype


class PrivateGenerator(TorchFunctionMode):
    """Within it, layers that this thread builds draw their weights from a generator of their own.

    `torch.random.fork_rng` would rewind the draws that other threads have made meanwhile.
    """

    _DRAWS = (Tensor.uniform_, Tensor.normal_, torch.rand, torch.randn, torch.randperm)

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        draws = "generator" in kwargs or function in self._DRAWS  # `nn.init` passes the keyword
        if draws and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self._generator}
        return function(*args, **kwargs)
