"""RoIAlign as two small matrix products per box, for the CPU.

Bilinear sampling and the average over a bin both act on rows and columns separately, so a box's
output is `down @ crop @ across.T`. On a channels-last map that reads each pixel of the crop once,
with all its channels together.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

# One box: its number, its crop's place in an NHWC map, (bins, rows) and (bins, columns) weights.
_Box = tuple[int, tuple[int, slice, slice], Tensor, Tensor]


class RoIAlign(Protocol):
    """A level's settings, as mmcv's and torchvision's layers hold them."""

    output_size: tuple[int, int]
    spatial_scale: float
    sampling_ratio: int
    aligned: bool


def _axis_weights(
    start: Tensor, stop: Tensor, bins: int, size: int, layer: RoIAlign
) -> list[tuple[slice, Tensor]]:
    """For each box, the pixels it reads along one axis and their (bins, pixels) weights."""
    shift = 0.5 if layer.aligned else 0.0
    start, stop = start * layer.spatial_scale - shift, stop * layer.spatial_scale - shift
    length = stop - start if layer.aligned else (stop - start).clamp(min=1)
    step = (length / bins)[:, None, None]
    samples = torch.full_like(step, layer.sampling_ratio) if layer.sampling_ratio > 0 else step
    samples = samples.ceil()
    sample = torch.arange(max(int(samples.max()), 1))
    exists = sample < samples
    samples = samples.clamp(min=1)
    first_in_bin = start[:, None, None] + torch.arange(bins)[:, None] * step
    place = first_in_bin + (torch.minimum(sample, samples - 1) + 0.5) * step / samples
    share = (exists & (place >= -1) & (place <= size)) / samples  # (boxes, bins, samples)
    place = place.clamp(0, size - 1)
    before = place.long()
    after = (before + 1).clamp(max=size - 1)
    fraction = place - before
    first = before.amin((1, 2), keepdim=True)
    counts = after.amax((1, 2)) + 1 - first.flatten()
    weights = share.new_zeros(len(start), bins, int(counts.max()))
    weights.scatter_add_(2, before - first, share * (1 - fraction))
    weights.scatter_add_(2, after - first, share * fraction)
    spans = zip(first.flatten().tolist(), counts.tolist(), weights, strict=True)
    return [(slice(at, at + count), matrix[:, :count]) for at, count, matrix in spans]


def _boxes_on(level: Tensor, layer: RoIAlign, rois: Tensor, numbers: Tensor) -> Iterator[_Box]:
    if len(numbers) == 0:
        return
    images, x1, y1, x2, y2 = rois[numbers].T
    down = _axis_weights(y1, y2, layer.output_size[0], level.shape[2], layer)
    across = _axis_weights(x1, x2, layer.output_size[1], level.shape[3], layer)
    for number, image, (rows, row_weights), (columns, column_weights) in zip(
        numbers.tolist(), images.long().tolist(), down, across, strict=True
    ):
        yield number, (image, rows, columns), row_weights, column_weights


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxes: list[list[_Box]], shape: torch.Size, *levels: Tensor) -> Tensor:
        ctx.boxes, ctx.shapes = boxes, [level.shape for level in levels]
        out = torch.empty(shape, dtype=levels[0].dtype, memory_format=torch.channels_last).zero_()
        pooled = out.permute(0, 2, 3, 1)
        for level, its_boxes in zip(levels, boxes, strict=True):
            pixels = level.permute(0, 2, 3, 1).contiguous() if its_boxes else level
            for number, place, down, across in its_boxes:
                rows = (down @ pixels[place].flatten(1)).view(len(down), -1, shape[1])
                torch.bmm(across.expand(len(down), -1, -1), rows, out=pooled[number])
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.permute(0, 2, 3, 1).contiguous()
        grads = []
        with torch.autocast("cpu", enabled=False):
            for (count, channels, height, width), boxes in zip(ctx.shapes, ctx.boxes, strict=True):
                pixels = grad.new_zeros(count, height, width, channels)
                for number, place, down, across in boxes:
                    rows = torch.bmm(across.T.expand(len(down), -1, -1), grad[number])
                    pixels[place].flatten(1).addmm_(down.T, rows.flatten(1))
                grads.append(pixels.permute(0, 3, 1, 2))
        return None, None, *grads


def roi_align_pyramid(
    levels: Sequence[Tensor], layers: Sequence[RoIAlign], rois: Tensor, homes: Tensor
) -> Tensor:
    """Pools each (image, x1, y1, x2, y2) row of `rois` from its level in `homes`, channels-last."""
    dtype = torch.promote_types(levels[0].dtype, torch.float32)
    rois = rois.detach().to(dtype)
    finite = rois.isfinite().all(dim=1)  # a diverged step's boxes give zeros
    boxes = [
        list(_boxes_on(level, layers[i], rois, torch.where(finite & (homes == i))[0]))
        for i, level in enumerate(levels)
    ]
    shape = torch.Size([len(rois), levels[0].shape[1], *layers[0].output_size])
    with torch.autocast("cpu", enabled=False):
        return _Pool.apply(boxes, shape, *(level.to(dtype) for level in levels)).to(levels[0].dtype)
