"""What a training step of Swin-T would cost on a GPU, beside mmdet's. Counted; needs no GPU.

python -m benchmarks.backbone_counts [--shape 2 768 1152] [--operations]
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import backbones, gpu_counter, measure
from swin_dense import SwinDense
from swin_dense.backbone.fast import torch_steps

CPU, META = torch.device("cpu"), torch.device("meta")
# The same operations in the same order as Swin-T's, on tensors too small to take any time.
TINY = dict(embed_dims=2, num_heads=(1, 2, 4, 8), window_size=3)


def contenders(device: torch.device, **options: Any) -> dict[str, nn.Module]:
    backends = ["torch", "triton"] if find_spec("triton") else ["torch"]
    options["drop_path_rate"] = backbones.DROP_PATH
    upstream = backbones.mmdet_swin()
    with device:  # not for mmdet, whose constructor reads a tensor
        ours = {backend: SwinDense(backend=backend, **options) for backend in backends}
    return {"mmdet": upstream(**options).to(device), **ours}


def count(net: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> gpu_counter.Counts:
    """A pass on `meta`, backwards too in training mode, with a first call's few constants."""
    images = torch.empty(shape[0], 3, *shape[1:], device=META)
    net.zero_grad()
    torch_steps._constants.cache_clear()
    torch_steps._plan.cache_clear()
    with torch.set_grad_enabled(net.training), gpu_counter.counting(net) as counts:
        with gpu_counter.autocast(dtype):
            maps = net(images)
        if net.training:
            maps = [maps] if isinstance(maps, torch.Tensor) else maps
            torch.autograd.backward(maps, [level.detach() for level in maps])
    return counts


def host_times(dtype: torch.dtype, rounds: int) -> dict[str, measure.Timing]:
    """On tiny CPU tensors that take an accelerator's path. No contender pays a driver.

    The tests' mock device would not do: its kernels are Python, and far slower than any launch.
    """
    images = torch.randn(2, 3, 16, 16)

    def step(net: nn.Module, parameters: list[nn.Parameter]) -> None:
        backbones.step(net, images, dtype, train=True)
        for parameter in parameters:
            parameter.grad = None

    with (
        mock.patch("swin_dense.backbone.block.on_accelerator", lambda x: True),
        mock.patch("swin_dense.backbone.patches.on_accelerator", lambda x: True),
        mock.patch("swin_dense.backbone.patches.linear", F.linear),
        mock.patch.object(F, "scaled_dot_product_attention", _fused_attention),
        mock.patch("swin_dense.backbone.fast.accelerator.NARROW", 4),  # two stages, as in Swin-T
        mock.patch("swin_dense.backbone.kernels.support.HEAD_DIMS", (2,)),  # nothing is built
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # a cost of the CPU alone
        idle_kernels() if find_spec("triton") else nullcontext(),
    ):
        nets = contenders(CPU, **TINY).items()
        work = {name: partial(step, net, list(net.parameters())) for name, net in nets}
        return measure.time_in_turn(work, CPU, rounds)


_attention = F.scaled_dot_product_attention


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """One kernel each way, as on CUDA. For a bias's gradient the CPU would take SDPA apart."""
    out = _attention(q, k, v, bias.detach(), scale=scale)
    return out + bias.sum() if bias.requires_grad else out


@contextmanager
def idle_kernels(on_launch: Callable[..., None] = lambda *arguments: None) -> Iterator[None]:
    """Triton does all that it does for a launch in Python, and then calls `on_launch`."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    def nothing(*arguments: Any) -> None:
        return None

    class Idle:
        __getitem__ = CompiledKernel.__getitem__
        _init_handles = launch_metadata = nothing
        run, packed_metadata = staticmethod(on_launch), None

        def __init__(self, source: Any, target: Any, options: dict, **others: Any) -> None:
            self.function = source.hash(), options["num_warps"]  # tells the builds apart

    driver = SimpleNamespace(
        get_current_device=lambda: Idle,  # Triton keeps one cache for each device
        get_current_stream=nothing,
        get_current_target=partial(GPUTarget, "cuda", 90, 32),
    )
    with (
        mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)),
        mock.patch("triton.compiler.compiler.driver", SimpleNamespace(active=driver)),
        mock.patch("triton.compiler.compile", Idle),
        mock.patch("swin_dense.backbone.kernels.launch._builds", {}),
        mock.patch("swin_dense.backbone.kernels.support.check_device", nothing),
    ):
        yield


def main() -> None:
    parser = measure.argument_parser(__doc__, rounds=15)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[2, 768, 1152], metavar=("B", "H", "W")
    )
    parser.add_argument("--operations", action="store_true", help="list each one's share")
    args = parser.parse_args()
    torch.set_num_threads(1)
    measure.print_header(CPU, ["mmdet", "triton"])
    nets = contenders(META)
    for label in ("fp32", "bf16"):
        dtype = measure.DTYPES[label]
        counts = {name: count(net, args.shape, dtype) for name, net in nets.items()}
        host = host_times(dtype, args.rounds)
        figures: dict[str, list[float]] = {
            "launches": [c.launches for c in counts.values()],
            "MB moved": [c.bytes / 1e6 for c in counts.values()],
            "uploads": [c.uploads for c in counts.values()],
            "MB kept": [c.kept / 1e6 for c in counts.values()],
            "MB at the peak": [c.peak / 1e6 for c in counts.values()],
            "host time, ms": [1000 * timing.median for timing in host.values()],
        }
        for name, gpu in gpu_counter.GPUS.items():
            figures[f"{name}, estimated ms"] = [1000 * c.estimate(gpu) for c in counts.values()]
        rows = [[name, *(_cell(x, row[0]) for x in row)] for name, row in figures.items()]
        measure.print_table([label, *nets], rows)
        for name in counts if args.operations else ():
            shares = [(op, n, f"{size / 1e6:,.0f}") for op, n, size in counts[name].by_operation()]
            measure.print_table([name, "launches", "MB"], shares)
    print("In brackets: of mmdet's. An estimate is the roofline's, and no measurement.")


def _cell(value: float, upstream: float) -> str:
    text = f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.1f}"
    return f"{text} ({value / upstream:.2f})" if upstream else text


if __name__ == "__main__":
    main()
