"""`mock`: a torch device that is not the CPU, and computes real values.

It is torch's PrivateUse1 backend with Python kernels, which run the CPU's kernels on host memory.
It follows CUDA's rules: its tensors do not mix with the CPU's or convert to NumPy, and autocast
casts the same operators. It counts launches, and the points at which CUDA would make the host
wait. It says nothing about speed, streams or NCCL.

    @on_device
    def test_something():
        model, images = Model().to(DEVICE), torch.rand(2, 3, 64, 64).to(DEVICE)
        with counting() as counts:
            model(images)
        assert counts.waits.total() <= 1, counts.waits

A command that the `cli` fixture runs gets the device if its arguments have `--device mock`.
"""

# ruff: noqa: SIM905

import multiprocessing
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from pathlib import Path

import pytest
import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration

DEVICE = "mock"

aten = torch.ops.aten
_CPU_KERNEL = DispatchKeySet(DispatchKey.CPU)
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastPrivateUse1)
_TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"

# CUDA must finish these before the host knows their result, or its size.
_READ_BY_HOST = set(
    "_local_scalar_dense equal nonzero masked_select bincount repeat_interleave nms "
    "_unique _unique2 unique_dim unique_consecutive".split()
)
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# CUDA's autocast runs these in half precision, these in their widest input's, and its other
# operators in fp32.
_HALF = set(
    "_convolution convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d prelu addmm "
    "addmv addr matmul einsum mm mv linear addbmm baddbmm bmm scaled_dot_product_attention".split()
)
_WIDEST = set(
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot "
    "scatter_add".split()
)


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)  # by operator
    waits: Counter = field(default_factory=Counter)  # by "file:line cause"
    doubles: Counter = field(default_factory=Counter)  # operators on float64, which MPS lacks


_open_counts = []
_libraries = []  # kernels are unregistered when their library is collected


@contextmanager
def counting():
    """Yield the `Counts` of what runs on the device within the block."""
    _open_counts.append(Counts())
    try:
        yield _open_counts[-1]
    finally:
        _open_counts.pop()


def on_device(test):
    """Run a test in a forked child that has the device, which cannot be uninstalled."""

    def child(pipe, args, kwargs):
        try:
            install()
            sys.modules["hotcoco"] = None  # its threads do not survive a fork; pycocotools scores
            test(*args, **kwargs)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())

    @wraps(test)
    def parent(*args, **kwargs):
        if torch.cuda.is_available():
            pytest.skip("CUDA does not survive a fork")
        forks = multiprocessing.get_context("fork")
        reader, writer = forks.Pipe(duplex=False)
        process = forks.Process(target=child, args=(writer, args, kwargs))
        process.start()
        writer.close()
        try:
            failure = reader.recv() if reader.poll(900) else "The test's process hangs."
        except EOFError:
            failure = "The test's process crashed."
        process.kill()
        process.join()
        if failure:
            pytest.fail(failure, pytrace=False)

    return parent


@cache
def install():
    """Add the device to this process, for good."""
    import torchvision  # noqa: F401  (registers its operators)

    backend_registration._setup_privateuseone_for_python_backend(DEVICE, _DeviceModule())
    for name in ("backward", "grad"):  # autograd has no thread for a device that comes this late
        setattr(torch.autograd, name, partial(_in_this_thread, getattr(torch.autograd, name)))
    libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "torchvision", "_")}
    _libraries.append(libraries)
    libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    special = {
        "aten::_copy_from": _copy,
        "aten::resize_": _resize,
        "aten::convolution_overrideable": partial(_compute, aten.convolution.default),
        "aten::convolution_backward_overrideable": _convolution_backward,
    }
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, name = full_name.split("::")
        if space not in libraries:
            continue
        # On CUDA, an operator on a list of tensors is one launch or a few.
        computes = has_kernel(full_name, "CPU") or name.startswith("_foreach_")
        casts = has_kernel(full_name, "AutocastCUDA")
        if not (computes or casts or full_name in special):
            continue
        packet, _, overload = name.partition(".")
        op = getattr(getattr(getattr(torch.ops, space), packet), overload or "default")
        if casts:
            libraries[space].impl(name, partial(_autocast, op), "AutocastPrivateUse1")
        if full_name in special:
            libraries[space].impl(name, special[full_name], "PrivateUse1")
        elif computes and (op.is_view or packet == "set_"):  # these touch no memory
            libraries[space].impl(name, partial(op.redispatch, _CPU_KERNEL), "PrivateUse1")
        elif computes and not has_kernel(full_name, "PrivateUse1"):
            libraries[space].impl(name, partial(_compute, op), "PrivateUse1")

    # `deepcopy` clones storages, which would need an allocator written in C++.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _device_storage(clone(storage.host)) if storage.device.type == DEVICE else clone(storage)
    )


def _in_this_thread(differentiate, *args, **kwargs):
    with torch.autograd.set_multithreading_enabled(False):
        return differentiate(*args, **kwargs)


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.mock`. The device draws from the CPU's generator, so seeded results agree."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def set_device(self, device):
        pass

    def synchronize(self, device=None):
        _count_wait("synchronize")


def _is_on_device(tensor):
    return not tensor.is_cpu


def _map_tensors(function, value):
    """torch's pytree would take most of an operator's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return [_map_tensors(function, item) for item in value]
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    return value


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device(DEVICE, 0), host.nbytes()
    )
    storage.host = host  # owns the memory
    return storage


def _host_view(tensor):
    """A CPU tensor that shares a device tensor's memory."""
    if not _is_on_device(tensor):
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *layout)


def _device_view(host, target=None):
    """A device tensor, which is `target` if given, that shares a CPU tensor's memory."""
    if target is None:
        target = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = host.storage_offset(), host.shape, host.stride()
    storage = _device_storage(host.untyped_storage())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, target, storage, *layout)
    return target


def _count_launch(name):
    for counts in _open_counts:
        counts.launches[name] += 1


def _count_wait(cause):
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith((__file__, _TORCH_FOLDER)):
        frame = frame.f_back
    file = "/".join(Path(frame.f_code.co_filename).parts[-3:])
    for counts in _open_counts:
        counts.waits[f"{file}:{frame.f_lineno} {cause}"] += 1


def _copy(source, target, non_blocking=False):
    if not _is_on_device(target):
        _count_wait("download")  # even a non-blocking one is waited for before it is read
    elif not _is_on_device(source) and source.ndim and not non_blocking:
        _count_wait("blocking upload")
    _count_launch("copy")
    _host_view(target).copy_(_host_view(source))
    return target


def _resize(tensor, *args, **kwargs):
    return _device_view(_host_view(tensor).clone().resize_(*args, **kwargs), tensor)


def _convolution_backward(grad, inputs, weight, *settings):
    return _compute(aten.convolution_backward.default, grad, inputs, weight, None, *settings)


def _apply_cuda_rules(name, args, kwargs, tensors):
    """Refuse what CUDA refuses, and count what it would wait for."""
    indices = []
    if name in _INDEXING and _is_on_device(args[0]):
        indices = [index for index in args[1] if index is not None]
        if not all(map(_is_on_device, indices)):
            _count_wait("index on the host")
        elif any(index.dtype == torch.bool for index in indices):
            is_masked_fill = name != "index" and len(indices) == 1 and args[2].ndim == 0
            if not is_masked_fill:
                _count_wait("boolean index")
    for tensor in tensors:
        if tensor.is_cpu and tensor.ndim and not any(tensor is index for index in indices):
            raise RuntimeError(f"{name}: expected all tensors on one device, found mock and cpu")
    if name in _READ_BY_HOST and kwargs.get("output_size") is None:
        _count_wait(name)


def _compute(op, *args, **kwargs):
    """The device's kernel for any operator: the CPU's, on views of the same memory."""
    name, originals = op.overloadpacket.__name__, {}

    def to_host(tensor):
        view = _host_view(tensor)
        originals[id(view)] = tensor
        return view

    def to_device(result):
        original = originals.get(id(result))
        if original is None:
            return _device_view(result)
        if original.shape != result.shape:  # an `out=` tensor that the operator has resized
            _device_view(result, original)
        return original

    host_args, host_kwargs = _map_tensors(to_host, (args, kwargs))
    _apply_cuda_rules(name, args, kwargs, originals.values())
    if not name.startswith("empty"):
        _count_launch(name)
    if any(x.dtype == torch.float64 and _is_on_device(x) for x in originals.values()):
        for counts in _open_counts:
            counts.doubles[name] += 1
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    # A number that torch wrapped as a tensor arrives as a number, which needs another overload.
    if any(isinstance(args[place], (int, float)) for place in _tensor_places(op, len(args))):
        op = op if name.rstrip("_") in ("add", "sub", "mul", "div") else op.overloadpacket
    results = op(*host_args, **host_kwargs)
    moved = _map_tensors(to_device, results)
    return tuple(moved) if isinstance(results, tuple) else moved


@cache
def _tensor_places(op, count):
    arguments = op._schema.arguments[:count]
    return [place for place, argument in enumerate(arguments) if str(argument.type) == "Tensor"]


def _autocast(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if name == "binary_cross_entropy":
        raise RuntimeError("binary_cross_entropy is unsafe to autocast")
    dtypes = set()
    _map_tensors(lambda tensor: dtypes.add(tensor.dtype), (args, kwargs))
    half = name in _HALF or (name in _WIDEST and torch.float32 not in dtypes)
    dtype = torch.get_autocast_dtype(DEVICE) if half else torch.float32

    def cast(tensor):
        is_float = tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)
        return tensor.to(dtype) if is_float and _is_on_device(tensor) else tensor

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        args, kwargs = _map_tensors(cast, (args, kwargs))
        return op(*args, **kwargs)
