"""RoIAlign over a feature pyramid, in the form that suits the device.

An accelerator runs torchvision's kernel. On the CPU that kernel reads one channel at a time, so
there each bin is an embedding bag: a weighted sum of whole pixels of a channels-last map.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from .deformable import table_gradient
from .modes import is_recording, on_accelerator, without_autocast

_OUTSIDE = -1e4  # a box with this for every coordinate pools to zeros
_VALUES_IN_CACHE = 2**20
_copies = WeakTensorKeyDictionary()


class Pooling(NamedTuple):
    """The settings of one level, under the names that mmcv and torchvision give them."""

    output_size: tuple[int, int]
    spatial_scale: float = 1.0
    sampling_ratio: int = 0
    aligned: bool = True


def readable(level: Tensor) -> Tensor:
    """A map in the dtype and the layout from which its device pools.

    A copy is kept as long as the map lives, since a cascade pools from it six times.
    """
    dtype = torch.promote_types(level.dtype, torch.float32)
    if is_recording():
        return level.to(dtype)
    layout = torch.contiguous_format if on_accelerator(level) else torch.channels_last
    if level.dtype == dtype and level.is_contiguous(memory_format=layout):
        return level
    if level.is_leaf and level.requires_grad:  # the copy's graph would keep the map alive
        return level.to(dtype, memory_format=layout)
    state = torch.is_grad_enabled(), level.is_inference() or level._version
    if level not in _copies or _copies[level][0] != state:
        _copies[level] = state, level.to(dtype, copy=True, memory_format=layout)
    return _copies[level][1]


def roi_align(features: Tensor, rois: Tensor, pooling: Pooling) -> Tensor:
    """Pools each (image, x1, y1, x2, y2) row of `rois` from one float32 or float64 map."""
    if _needs_deterministic_gradient(features):
        return _pool_by_bags([features], [pooling], rois, torch.zeros_like(rois[:, 0]).long())
    import torchvision  # noqa: F401  (registers the kernel; on first use, since it takes a second)

    # Not `torchvision.ops.roi_align`: in deterministic mode it compiles a form that can take 30 GB.
    (height, width), scale, ratio, aligned = pooling
    return torch.ops.torchvision.roi_align(features, rois, scale, height, width, ratio, aligned)


def roi_align_pyramid(
    levels: Sequence[Tensor], poolings: Sequence[Pooling], rois: Tensor, homes: Tensor
) -> Tensor:
    """Pools each row of `rois` from its level in `homes`. The levels differ only in scale.

    A box that is not finite, as in a diverged step, gives zeros.
    """
    rois = rois.detach().to(levels[0].dtype)
    if not on_accelerator(rois) or _needs_deterministic_gradient(levels[0]):
        return _pool_by_bags(levels, poolings, rois, homes)
    # Picking each level's boxes would make the host wait. So every level gets every box, with
    # those of other levels moved out of the map, where they cost nothing.
    at_home = homes == torch.arange(len(levels), device=rois.device)[:, None]
    moved = _moved_outside(rois, unless=at_home & (rois.sum(1).abs() < torch.inf))
    first, *others = map(roi_align, levels, moved, poolings)
    return sum(others, first)


def _needs_deterministic_gradient(features: Tensor) -> bool:
    """torchvision's backward kernel adds atomically, in any order."""
    differentiated = features.requires_grad and torch.is_grad_enabled()
    return (
        differentiated and on_accelerator(features) and torch.are_deterministic_algorithms_enabled()
    )


def _moved_outside(rois: Tensor, unless: Tensor) -> Tensor:
    return rois.where(unless[..., None], F.pad(rois[:, :1], (0, 4), value=_OUTSIDE))


class _Taps(NamedTuple):
    """The pixels that each bin of each box reads along one axis."""

    pixels: Tensor  # (boxes, bins, taps)
    weights: Tensor  # the same shape
    counts: Tensor  # (boxes,): the taps after these have no weight


def _axis_taps(start: Tensor, stop: Tensor, size: Tensor, bins: int, pooling: Pooling) -> _Taps:
    """From each box's two edges and the size of its map, all in pixels of that map."""
    step = (stop - start if pooling.aligned else (stop - start).clamp(min=1)) / bins
    ratio = pooling.sampling_ratio
    wanted = torch.full_like(step, ratio) if ratio > 0 else step.ceil()
    samples = wanted.clamp(min=1).long()  # in each bin of a box
    ends = samples.cumsum(0)
    box = torch.repeat_interleave(samples)  # from here on, rows are samples and columns are bins
    number = torch.arange(len(box), device=box.device) - (ends - samples)[box]
    each_bin = torch.arange(bins, device=box.device)
    places = (start[:, None] + each_bin * step[:, None]).index_select(0, box)
    places += ((number + 0.5) * step[box] / samples[box])[:, None]
    limit = size[box, None].to(places.dtype)
    shares = ((places >= -1) & (places <= limit)) * ((wanted > 0) / samples.to(step))[box, None]
    places = torch.minimum(places.clamp_(min=0), limit - 1)
    before = places.long()
    after_shares = (places - before).mul_(shares)

    extremes = before[ends - samples], before[ends - 1]
    first = torch.minimum(*extremes)
    counts = (torch.maximum(*extremes) - first).amax(1) + 2
    taps = int(counts.max())
    rows = torch.arange(first.numel(), device=box.device).view_as(first)
    slots = before.add_((rows * taps - first).index_select(0, box)).flatten()
    weights = shares.new_zeros(first.numel() * taps)
    weights.index_add_(0, slots, (shares - after_shares).flatten())
    weights[1:].index_add_(0, slots, after_shares.flatten())
    pixels = first.int()[..., None] + torch.arange(taps, dtype=torch.int32, device=box.device)
    pixels = pixels.clamp_(max=size.int()[:, None, None] - 1)
    return _Taps(pixels, weights.view_as(pixels), counts)


class _Bags(NamedTuple):
    """Boxes of one level that read the same number of pixels for each bin."""

    level: int
    boxes: Tensor
    pixels: Tensor  # (boxes * bins, terms): rows of the level's (images * height * width) table
    weights: Tensor


def _bags(
    levels: Sequence[Tensor], poolings: Sequence[Pooling], rois: Tensor, homes: Tensor
) -> Iterator[_Bags]:
    pooling, (rows, columns) = poolings[0], poolings[0].output_size
    rois = _moved_outside(rois, unless=rois.isfinite().all(1))
    scales = rois.new_tensor([one.spatial_scale for one in poolings])[homes, None]
    x1, y1, x2, y2 = (rois[:, 1:] * scales - 0.5 * pooling.aligned).T
    height, width = homes.new_tensor([level.shape[2:] for level in levels])[homes].T
    down = _axis_taps(y1, y2, height, rows, pooling)
    across = _axis_taps(x1, x2, width, columns, pooling)
    down.pixels.add_((rois[:, 0].long() * height).int()[:, None, None])
    down.pixels.mul_(width.int()[:, None, None])

    keys, order = ((homes << 40) + (down.counts << 20) + across.counts).sort(stable=True)
    keys, sizes = keys.unique_consecutive(return_counts=True)
    at_once = max(1, _VALUES_IN_CACHE // (rows * columns * levels[0].shape[1]))
    for key, alike in zip(keys.tolist(), order.split(sizes.tolist()), strict=True):
        level, tall, wide = key >> 40, key >> 20 & 0xFFFFF, key & 0xFFFFF
        for boxes in alike.split(at_once):
            pixels = torch.add(*_paired(down.pixels, across.pixels, boxes, tall, wide))
            weights = torch.mul(*_paired(down.weights, across.weights, boxes, tall, wide))
            yield _Bags(level, boxes, pixels.flatten(0, 2), weights.flatten(0, 2))


def _paired(
    down: Tensor, across: Tensor, boxes: Tensor, tall: int, wide: int
) -> tuple[Tensor, Tensor]:
    """Both axes' values for each pair of taps, ready to broadcast to (boxes, rows, columns, pairs).

    Broadcasting the taps too would leave torch an innermost loop of two or three values.
    """
    down = down[:, :, :tall].index_select(0, boxes)[:, :, None, :, None]
    across = across[:, :, :wide].index_select(0, boxes)[:, None, :, None]
    return (
        down.expand(-1, -1, 1, tall, wide).flatten(3),
        across.expand(-1, 1, -1, tall, wide).flatten(3),
    )


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bags: Iterator[_Bags], shape: torch.Size, *levels: Tensor) -> Tensor:
        ctx.bags, ctx.shapes = [], [level.shape for level in levels]
        tables = [level.detach().permute(0, 2, 3, 1).flatten(0, 2).contiguous() for level in levels]
        out = levels[0].new_empty(shape[0], *shape[2:], shape[1])
        for bag in bags:
            sums = F.embedding_bag(
                bag.pixels, tables[bag.level], per_sample_weights=bag.weights, mode="sum"
            )
            out.index_copy_(0, bag.boxes, sums.view(-1, *out.shape[1:]))
            if any(ctx.needs_input_grad):
                ctx.bags.append(bag)
        # Detached, so that autograd does not take it for a view and forbid changing it in place.
        return out.permute(0, 3, 1, 2).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bins = torch.arange(grad.shape[2] * grad.shape[3], dtype=torch.int32, device=grad.device)
        grad = grad.permute(0, 2, 3, 1).flatten(0, 2).contiguous()
        grads = []
        for level, (count, channels, height, width) in enumerate(ctx.shapes):
            terms = [
                (
                    bag.pixels.flatten(),
                    (bag.boxes.int()[:, None] * len(bins) + bins).view(-1, 1).expand_as(bag.pixels),
                    bag.weights.flatten(),
                )
                for bag in ctx.bags
                if bag.level == level
            ]
            if terms:
                pixels, sums, weights = (
                    torch.cat([x.flatten() for x in part]) for part in zip(*terms, strict=True)
                )
                table = table_gradient(pixels, sums, weights, grad, count * height * width)
            else:
                table = grad.new_zeros(count * height * width, channels)
            grads.append(table.view(count, height, width, channels).permute(0, 3, 1, 2))
        return None, None, *grads


def _pool_by_bags(
    levels: Sequence[Tensor], poolings: Sequence[Pooling], rois: Tensor, homes: Tensor
) -> Tensor:
    shape = torch.Size([len(rois), levels[0].shape[1], *poolings[0].output_size])
    bags = _bags(levels, poolings, rois.detach(), homes) if len(rois) else iter(())
    with without_autocast(rois):
        return _Pool.apply(bags, shape, *levels)
