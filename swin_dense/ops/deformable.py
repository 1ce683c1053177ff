"""Multi-scale deformable attention (arXiv 2010.04159) as one weighted sum of rows of a table.

mmcv's PyTorch form samples each level with `grid_sample`, and so writes and reads all channels of
every sampled point several times. An embedding bag sums the points' four neighbours as it reads.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .modes import on_accelerator

_BAGS_IN_CACHE = 128


def table_gradient(rows: Tensor, sums: Tensor, weights: Tensor, grad: Tensor, size: int) -> Tensor:
    """The gradient of an embedding bag's table, from each term's row, sum and weight.

    A row's gradient is a bag too: that of the gradients of the sums which read it.
    """
    read, order = rows.sort(stable=True)
    starts = torch.searchsorted(read, torch.arange(size, dtype=read.dtype, device=read.device))
    sums, weights = sums.index_select(0, order), weights.index_select(0, order)
    return F.embedding_bag(sums, grad, starts.to(sums), per_sample_weights=weights, mode="sum")


class _WeightedSums(torch.autograd.Function):
    """`F.embedding_bag`, whose own backward pass on the CPU calls BLAS once for each row read."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor, shares: Tensor) -> Tensor:
        ctx.save_for_backward(rows, table, shares)
        return F.embedding_bag(rows, table.detach(), per_sample_weights=shares.detach(), mode="sum")

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        rows, table, shares = ctx.saved_tensors
        grad = grad.contiguous()
        sums = torch.arange(len(rows), dtype=rows.dtype).repeat_interleave(rows.shape[1])
        of_table = table_gradient(rows.flatten(), sums, shares.detach().flatten(), grad, len(table))
        of_shares = torch.empty_like(shares)
        parts = (x.split(_BAGS_IN_CACHE) for x in (rows, grad[:, None], of_shares))
        for some_rows, some_grad, out in zip(*parts, strict=True):
            torch.sum(F.embedding(some_rows, table).mul_(some_grad), dim=2, out=out)
        return None, of_table, of_shares


def _bordered(value: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    """(B, pixels, heads, D) with zeros around each level: one before each axis, and two after."""
    levels = value.split([height * width for height, width in shapes], dim=1)
    maps = (level.unflatten(1, shape) for level, shape in zip(levels, shapes, strict=True))
    return torch.cat([F.pad(x, (0, 0, 0, 0, 1, 2, 1, 2)).flatten(1, 2) for x in maps], dim=1)


def deformable_attention(
    value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    """Takes and gives what mmcv's `multi_scale_deformable_attn_pytorch` does.

    value (B, pixels of all levels, heads, D), shapes (levels, 2) as height and width, locations
    (B, queries, heads, levels, points, 2) as x and y from 0 to 1, and their weights. With
    `shapes` on the CPU, the host does not wait for the device.
    """
    if not (on_accelerator(value) and torch.is_grad_enabled()):
        return _attend(value, shapes, locations, weights)
    # An embedding bag's backward pass sorts millions of indices. That of `grid_sample` does not,
    # but it adds in any order, and MPS lacks it.
    sorts = value.is_mps or torch.are_deterministic_algorithms_enabled()
    inputs = (value, shapes, locations, weights)  # only these are kept, as by mmcv's kernel
    form = _attend if sorts else _attend_by_sampling
    return checkpoint(form, *inputs, use_reentrant=False, preserve_rng_state=False)


def _attend_by_sampling(
    value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    count, queries = locations.shape[:2]
    dtype, sizes = torch.promote_types(value.dtype, torch.float32), shapes.tolist()
    planes = value.permute(0, 2, 3, 1).flatten(0, 1).to(dtype)  # (B * heads, D, pixels)
    levels = planes.split([height * width for height, width in sizes], dim=2)
    grids = (locations.to(dtype) * 2 - 1).permute(3, 0, 2, 1, 4, 5).flatten(1, 2)
    shares = weights.permute(3, 0, 2, 1, 4).flatten(1, 2)[:, :, None]
    first, *others = (
        (F.grid_sample(level.unflatten(2, size), grid, align_corners=False) * share).sum(3)
        for level, size, grid, share in zip(levels, sizes, grids, shares, strict=True)
    )
    return sum(others, first).reshape(count, -1, queries).mT.to(value.dtype)


def _attend(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    count, queries, heads, _, points, _ = locations.shape
    dtype = torch.promote_types(value.dtype, torch.float32)
    table = _bordered(value.to(dtype), shapes.tolist())
    shapes = shapes.to(value.device, non_blocking=True)
    height, width = shapes.repeat_interleave(points, dim=0).T.int()  # of each point's level
    areas = (shapes + 3).prod(dim=1)
    starts = (areas.cumsum(0) - areas).repeat_interleave(points)

    # In pixels of the bordered map. A point outside its level ends on the border, and reads 0.
    x, y = locations.to(dtype).flatten(3, 4).nan_to_num().unbind(-1)
    x = (x * width).add_(0.5).clamp(torch.zeros_like(width), width + 1)
    y = (y * height).add_(0.5).clamp(torch.zeros_like(height), height + 1)
    left, top = x.detach().int(), y.detach().int()
    weights = weights.to(dtype).flatten(3)
    lower = weights * (y - top)
    upper = weights - lower
    across = x - left
    upper_right, lower_right = upper * across, lower * across
    shares = torch.cat([upper - upper_right, upper_right, lower - lower_right, lower_right], dim=3)

    pitch = width + 3
    first_rows = torch.arange(count, device=x.device).view(-1, 1, 1, 1) * table.shape[1] + starts
    first_rows = first_rows * heads + torch.arange(heads, device=x.device)[:, None]
    corner = first_rows.int().add(left.addcmul(top, pitch), alpha=heads)
    below = corner + pitch * heads
    rows = torch.cat([corner, corner + heads, below, below + heads], dim=3)
    rows, table, shares = (x.flatten(0, 2) for x in (rows, table, shares))
    if on_accelerator(value):
        sums = F.embedding_bag(rows, table, per_sample_weights=shares, mode="sum")
    else:
        sums = _WeightedSums.apply(rows, table, shares)
    return sums.view(count, queries, -1).to(value.dtype)
