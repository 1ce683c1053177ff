"""Builds the kernels for a GPU that is not there, by the path that a real launch takes."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks.backbone_counts import count
from swin_dense import SwinDense


@contextmanager
def building_for(capability):
    """Launches inside compile and do not run. Yields the list of what each would have run."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one cache per device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    kernels = []

    def compile_only(kernel, grid, tensors, arguments, flops):
        kernels.append(kernel.run(*tensors, grid=grid, warmup=True, **arguments))

    with (
        mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)),
        mock.patch("swin_dense.backbone.kernels.launch._announce", compile_only),
    ):
        yield kernels


def build(capability, dtype, window, head_dim, heads=3, shift=1):
    """Attention's forward kernel, then its backward ones."""
    from swin_dense.backbone.kernels import launch

    channels = 3 * heads * head_dim
    qkv = torch.empty(2, 20, 30, channels, dtype=dtype, device="meta")
    table = torch.empty((2 * window - 1) ** 2, heads, device="meta")
    arguments = qkv, qkv.new_empty(channels), table, heads, window, shift, head_dim**-0.5
    with building_for(capability) as kernels:
        out, log_sums = launch.forward(*arguments)
        launch.backward(out, out, log_sums, *arguments)
    return kernels


def build_network(capability, dtype, size=(2, 40, 60), **options):
    """Every kernel that a training step of a SwinDense launches, each once."""
    net = SwinDense(backend="triton", drop_path_rate=0.2, **options).to("meta")
    with building_for(capability) as kernels:
        count(net, size, dtype)
    return list(dict.fromkeys(kernels))


def spilled(kernel):
    """Bytes of registers that each thread keeps in memory."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])
