"""What a GPU would move and hold, counted on `meta` tensors. The same rules hold for everyone.

    launch   a dispatched operation that is no view, allocation or empty; each Triton launch
    bytes    its inputs and outputs, each element once; of a scatter's target, what is written
    upload   a host array or scalar is copied to the device
    kept     the storages that autograd saves, less the parameters
    peak     the most bytes alive at once, of those allocated while counting

`meta` tensors have no values, so a model of any size is counted at once, and code that would make
the host wait for a value raises. Such code is counted on the tests' mock device instead.
"""

import collections
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry


def _names(text: str) -> set[str]:
    return set(text.split())


# `x[a:b] = 1` makes a scalar_tensor on `meta`, and none on CUDA.
_FREE = _names(
    "empty empty_like empty_strided new_empty new_empty_strided _unsafe_view unsafe_split "
    "unsafe_split_with_sizes set_ resize_ unsqueeze_ squeeze_ transpose_ t_ detach_ "
    "scalar_tensor"
)
_READS_NO_SELF = _names(
    "copy_ fill_ zero_ uniform_ normal_ bernoulli_ new_zeros new_ones new_full zeros_like "
    "ones_like full_like rand_like randn_like"
)
_SCATTERS = _names("index_put_ index_copy_ index_add_ index_fill_ scatter_ scatter_add_")
# CUDA's autocast, for the functions that these models call.
_IN_HALF = _names("linear conv1d conv2d conv_transpose2d matmul __matmul__ mm bmm addmm einsum")
_IN_FLOAT = _names(
    "layer_norm group_norm softmax log_softmax cumsum exp log pow rsqrt norm normalize "
    "cross_entropy binary_cross_entropy_with_logits interpolate"
)


@dataclass(frozen=True)
class Gpu:
    """The maker's peak figures, for the SXM models with 80 GB. Float32 is without TF32."""

    bytes_per_second: float
    float_flops: float
    half_flops: float


GPUS = {"A100": Gpu(2.039e12, 19.5e12, 312e12), "H100": Gpu(3.35e12, 67e12, 989e12)}
SHORTEST_LAUNCH = 3e-6  # seconds, by rule of thumb


@dataclass(frozen=True)
class Launch:
    name: str
    bytes: int
    flops: int
    half: bool


@dataclass
class Counts:
    log: list[Launch] = field(default_factory=list, repr=False)
    uploads: int = 0
    kept: int = 0
    peak: int = 0

    @property
    def launches(self) -> int:
        return len(self.log)

    @property
    def bytes(self) -> int:
        return sum(launch.bytes for launch in self.log)

    def estimate(self, gpu: Gpu) -> float:
        """Seconds on the device by the roofline: each launch at its bandwidth or FLOP limit."""
        return sum(
            max(
                launch.bytes / gpu.bytes_per_second,
                launch.flops / (gpu.half_flops if launch.half else gpu.float_flops),
                SHORTEST_LAUNCH,
            )
            for launch in self.log
        )

    def by_operation(self) -> list[tuple[str, int, int]]:
        """Each operation's name, launches and bytes, the heaviest first."""
        launches = collections.Counter(launch.name for launch in self.log)
        moved: collections.Counter[str] = collections.Counter()
        for launch in self.log:
            moved[launch.name] += launch.bytes
        return [(name, launches[name], size) for name, size in moved.most_common()]


@contextmanager
def counting(model: nn.Module) -> Iterator[Counts]:
    """Counts all that runs inside. The model is named so that its weights do not count as kept."""
    counts = Counts()
    seen = weakref.WeakSet(t.untyped_storage() for t in (*model.parameters(), *model.buffers()))

    def keep(tensor: Tensor) -> Tensor:
        in_backward = torch._C._current_graph_task_id() != -1  # what is recomputed is not kept
        if not in_backward and (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            counts.kept += storage.nbytes()
        return tensor.detach()

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", _cuda_attention))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor))
        stack.enter_context(_Operations(counts))
        yield counts


@contextmanager
def autocast(dtype: torch.dtype) -> Iterator[None]:
    """Applies the rules of CUDA's autocast, since `meta` has none. It is off for float32."""
    if dtype == torch.float32:
        yield
        return
    torch.set_autocast_enabled("cuda", True)
    try:
        with _CudaAutocast(dtype):
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts, self.alive = counts, 0
        self.storages: weakref.WeakSet = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name.startswith("window_attention"):  # count what the op launches
            from swin_dense.backbone.kernels import launch

            with self:
                (launch.backward if name.endswith("backward") else launch.forward)(*args)
            return func(*args)
        out = func(*args, **kwargs)
        inputs, outputs = _tensors((args, kwargs)), _tensors(out)
        if not any(tensor.is_meta for tensor in inputs + outputs):
            return out  # the host's own work
        given = [value for key, value in kwargs.items() if key not in ("out", "grad_input")]
        read = _tensors((args, given))
        self._note_memory(inputs, outputs)
        self.counts.uploads += any(t.is_cpu and (t.ndim or "index_put" in name) for t in inputs)
        if name == "triton_launch":
            self.counts.log.append(Launch(args[0], _size(inputs), args[2], _is_half(inputs)))
        elif not (func.is_view or name in _FREE) and _size(outputs or inputs):
            formula = flop_registry.get(func.overloadpacket)
            flops = formula(*args, **kwargs, out_val=out) if formula else 0
            half = _is_half(inputs)
            self.counts.log.append(Launch(name, _moved(name, read, outputs), flops, half))
        return out

    def _note_memory(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.storages.update(tensor.untyped_storage() for tensor in inputs)
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage not in self.storages:
                self.storages.add(storage)
                self._grow(storage.nbytes())
                weakref.finalize(storage, self._grow, -storage.nbytes())

    def _grow(self, size: int) -> None:
        self.alive += size
        self.counts.peak = max(self.counts.peak, self.alive)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided]


def _is_half(inputs: list[Tensor]) -> bool:
    return bool(inputs) and inputs[0].element_size() == 2


def _size(tensors: list[Tensor]) -> int:
    """In bytes. An expanded dimension is read once."""
    total = 0
    for tensor in tensors:
        shape = [n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not n]
        total += torch.Size(shape).numel() * tensor.element_size()
    return total


def _moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _SCATTERS:
        target, *others = inputs
        if name == "index_fill_":
            return _size(others) + others[0].numel() * _size([target]) // len(target)
        return _size(others) + _size(others[-1:])
    return _size(inputs[name in _READS_NO_SELF :]) + _size(outputs)


class _CudaAutocast(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.weights: dict[int, Tensor] = {}  # autocast casts a parameter once

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if torch.is_autocast_enabled("cuda") and (name in _IN_HALF or name in _IN_FLOAT):
            cast: Callable = self._to_half if name in _IN_HALF else _to_float
            args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        return func(*args, **kwargs)

    def _to_half(self, x: Tensor) -> Tensor:
        if not isinstance(x, nn.Parameter):
            return x.to(self.dtype) if x.is_floating_point() else x
        if id(x) not in self.weights:
            self.weights[id(x)] = x.to(self.dtype)
        return self.weights[id(x)]


def _to_float(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _cuda_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, *rest: Any, **named: Any
) -> Any:
    """`meta` would take SDPA apart. CUDA would pad an unaligned bias and run one kernel."""
    if attn_mask is not None:
        if any(step % 8 for step in attn_mask.stride()[:-1]):
            keys = attn_mask.shape[-1]
            attn_mask = F.pad(attn_mask, (0, 8 - keys % 8))[..., :keys]
        attn_mask = attn_mask.to(q.dtype).expand(*q.shape[:3], k.shape[2])
    fused = torch.ops.aten._scaled_dot_product_efficient_attention
    return fused(q, k, v, attn_mask, q.requires_grad, scale=named.get("scale"))[0]
