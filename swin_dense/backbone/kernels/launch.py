"""Launching a kernel, and the attention kernels' tiles, grids and buffers. This imports Triton.

What is compiled depends on the model and the dtypes alone. There is no autotuning.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from ..reference import windows_along
from .backward import backward_kernel
from .forward import forward_kernel
from .support import uses_tf32

# Enough to fill the GPU, and few enough that each program's bias serves many windows.
PROGRAMS_PER_PROCESSOR = 4
PROCESSORS = {"cpu": 4, "meta": 132}  # the interpreter, and an H100

# How Triton picks a build, and which arguments a build takes, is no public interface. `run` repeats
# both as this release has them, and tests/backbone/kernels/test_launch.py compares the two.
DIRECT = triton.__version__.startswith("3.8.") and not triton.knobs.runtime.interpret

_builds: dict[tuple | None, Any] = {}


def run(kernel: Any, grid: tuple, tensors: tuple, arguments: dict, flops: int = 0) -> None:
    """Launches `kernel(*tensors, **arguments)` on a grid of three numbers.

    Triton's search for the right build takes the host longer than the launch, so a build that has
    run once is launched directly.
    """
    if tensors[0].is_meta:
        return _announce(kernel, grid, tensors, arguments, flops)
    key = _build_key(kernel, tensors, arguments) if DIRECT else None
    with torch.cuda.device_of(tensors[0]):  # Triton would launch on the current device
        if (build := _builds.get(key)) is not None:
            build[grid](*tensors, *[arguments[name] for name in kernel.arg_names[len(tensors) :]])
        elif key:
            _builds[key] = kernel[grid](*tensors, **arguments)
        else:
            kernel[grid](*tensors, **arguments)


def _build_key(kernel: Any, tensors: tuple, arguments: dict) -> tuple:
    """All that Triton specialises on. Of a size, that is only whether it needs 64 bits."""
    sizes = kernel.do_not_specialize
    return (
        kernel.__name__,
        tensors[0].device,
        *[t if t is None else (t.dtype, t.data_ptr() % 16) for t in tensors],
        *[value >> 31 if name in sizes else value for name, value in arguments.items()],
    )


def _announce(kernel: Any, grid: tuple, tensors: tuple, arguments: dict, flops: int) -> None:
    """Shows a dispatch mode the launch, with all that it reads and writes."""
    given = [tensor for tensor in tensors if tensor is not None]
    torch.ops.swin_dense.triton_launch(kernel.__name__, given, flops)


def threads(warps: int) -> dict[str, int]:
    """Unless it is given a limit, ptxas spills a few registers to fit more programs at once."""
    return dict(num_warps=warps, maxnreg=min(255, 2048 // warps))


def most_programs(device: torch.device) -> int:
    return PROGRAMS_PER_PROCESSOR * (PROCESSORS.get(device.type) or _processors(device))


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@dataclass(frozen=True)
class Plan:
    """How one call of attention is divided among programs."""

    heads: int
    tiles: int  # per window
    windows: int
    programs: int  # the most that a launch should have
    flops: int  # of one product of tiles, over all windows
    arguments: dict[str, Any]  # those that both kernels take

    def grid(self, tiles: int) -> tuple[int, int, int]:
        runs = max(1, min(self.windows, self.programs // (self.heads * tiles)))
        return self.heads, tiles, runs


def tile_and_warps(window: int, head_dim: int, dtype: torch.dtype) -> tuple[int, int]:
    """The largest tile whose backward pass fits in registers, and the warps that compute it.

    A warp's tensor cores take 16 rows, so 4 warps cover the largest tile, and two programs then fit
    on one processor. In float32 that tile needs the registers of 8: with 4 it spills 2 KB a thread.
    """
    tile = min(64 if head_dim <= 32 else 32, max(16, 1 << (window * window - 1).bit_length()))
    if dtype != torch.float32:
        return tile, 4
    return (32, 4) if tile < window * window else (tile, 8 if tile == 64 else 4)


def make_plan(qkv: Tensor, heads: int, window: int, shift: int, scale: float) -> Plan:
    batch, height, width, channels = qkv.shape
    head_dim = channels // (3 * heads)
    tile, warps = tile_and_warps(window, head_dim, qkv.dtype)
    tiles = windows_along(window * window, tile)
    windows = batch * windows_along(height, window) * windows_along(width, window)
    arguments = dict(
        windows=windows,
        height=height,
        width=width,
        shift=shift,
        scale=float(scale),
        WINDOW=window,
        HEAD_DIM=head_dim,
        TILE=tile,
        TILES=tiles,
        PRECISION="tf32" if uses_tf32(qkv.dtype) else "ieee",
        num_stages=1,
        **threads(warps),
    )
    flops = 2 * windows * heads * (tiles * tile) ** 2 * head_dim
    return Plan(heads, tiles, windows, most_programs(qkv.device), flops, arguments)


def _inputs(qkv: Tensor, qkv_bias: Tensor | None, table: Tensor, logit_scales: Any) -> tuple:
    if qkv_bias is None:
        qkv_bias = table.new_zeros(qkv.shape[-1])
    scales = None if logit_scales is None else logit_scales.contiguous()
    return qkv.contiguous(), qkv_bias.contiguous(), table.contiguous(), scales


def forward(
    qkv: Tensor,
    qkv_bias: Tensor | None,
    table: Tensor,
    heads: int,
    window: int,
    shift: int,
    scale: float,
    logit_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    plan = make_plan(qkv, heads, window, shift, scale)
    out = qkv.new_empty((*qkv.shape[:3], qkv.shape[3] // 3))
    log_sums = qkv.new_empty((*qkv.shape[:3], heads), dtype=torch.float32)
    tensors = *_inputs(qkv, qkv_bias, table, logit_scales), out, log_sums
    run(forward_kernel, plan.grid(plan.tiles), tensors, plan.arguments, 2 * plan.flops)
    return out, log_sums


def backward(
    grad_out: Tensor,
    out: Tensor,
    log_sums: Tensor,
    qkv: Tensor,
    qkv_bias: Tensor | None,
    table: Tensor,
    heads: int,
    window: int,
    shift: int,
    scale: float,
    logit_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of qkv, and in fp32 of the table and the scales."""
    plan = make_plan(qkv, heads, window, shift, scale)
    side = plan.tiles * plan.arguments["TILE"]
    by_tile, by_pair = plan.grid(plan.tiles), plan.grid(plan.tiles**2)
    grad_qkv = qkv.new_empty(qkv.shape)
    cosine = logit_scales is not None
    scale_sums = log_sums.new_empty((by_tile[2] * plan.tiles, heads)) if cosine else None
    score_sums = log_sums.new_empty((by_pair[2], heads, side, side))
    inputs = (
        *_inputs(qkv, qkv_bias, table, logit_scales),
        out.contiguous() if plan.tiles > 1 else None,
        log_sums.contiguous(),
        grad_out.to(qkv.dtype).contiguous(),
    )

    launches = [(True, False, False), (False, True, False), (False, False, True)]
    for q, kv, of_table in launches if plan.tiles > 1 else [(True, True, True)]:
        written = grad_qkv, scale_sums, score_sums
        arguments = dict(plan.arguments, FOR_Q=q, FOR_KV=kv, FOR_TABLE=of_table)
        grid, flops = by_pair if of_table else by_tile, (2 + q + 2 * kv) * plan.flops
        run(backward_kernel, grid, inputs + written, arguments, flops)

    grad_table = sum_by_offset(score_sums.sum(0), window)
    return grad_qkv, grad_table, None if scale_sums is None else scale_sums.sum(0)


def sum_by_offset(pairs: Tensor, window: int) -> Tensor:
    """(heads, queries, keys) -> (offsets, heads). `index_add_` would add in no fixed order.

    Queries and keys may be followed by the unused slots of a tile.
    """
    (heads, side, _), span = pairs.shape, 2 * window - 1
    grid = pairs.as_strided((heads, *[window] * 4), (side * side, window * side, side, window, 1))
    padded = torch.constant_pad_nd(grid, (0, 0, 0, 0, *[window - 1] * 4))
    head, query_y, query_x, key_y, key_x = padded.stride()
    # At a fixed offset, a step of the key is also a step of the query.
    by_offset = padded.as_strided(
        (span, span, heads, window, window),
        (query_y, query_x, head, key_y + query_y, key_x + query_x),
    )
    return by_offset.sum((3, 4)).reshape(span * span, heads).contiguous()
