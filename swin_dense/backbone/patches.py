"""The layers between blocks: the stem, patch merging and the output norms.

In inference on the CPU they run on a strip of rows at a time. Their intermediate maps then stay in
the cache, and are never allocated whole.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.linear import linear
from ..ops.modes import is_exporting, is_recording, is_stock, on_accelerator, suits_cpu_form
from .reference import round_up, windows_along

STRIP_NUMBERS = 2**19  # how many of the input's numbers make one strip


class PatchEmbed(nn.Module):
    """(B, channels, H, W) -> (B, ceil(H / patch), ceil(W / patch), C)"""

    def __init__(
        self, in_channels: int, width: int, patch_size: int, norm: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = nn.Conv2d(in_channels, width, patch_size, stride=patch_size)
        self.norm = norm(width)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 2, 3, 1)
        return in_strips(self._embed, pixels, self.children(), self.patch_size)

    def _embed(self, pixels: Tensor) -> Tensor:
        images = pixels.permute(0, 3, 1, 2)
        height, width = images.shape[2:]
        bottom, right = round_up(height, self.patch_size), round_up(width, self.patch_size)
        images = _pad(images, (0, right - width, 0, bottom - height))
        if not is_exporting():
            images = images.contiguous(memory_format=torch.channels_last)
        return self.norm(self.proj(images).permute(0, 2, 3, 1))


class PatchMerging(nn.Module):
    """(B, H, W, C) -> (B, ceil(H / 2), ceil(W / 2), 2C)"""

    def __init__(self, width: int, norm: Callable[[int], nn.Module], backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.norm = norm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return in_strips(self._merge, x, self.children(), stride=2)

    def _merge(self, x: Tensor) -> Tensor:
        batch, height, width, channels = x.shape
        rows, columns = windows_along(height, 2), windows_along(width, 2)
        x = _pad(x, (0, 0, 0, 2 * columns - width, 0, 2 * rows - height))
        x = x.reshape(batch, rows, 2, columns, 2, channels)
        # The official order: cell (row, column) of a patch comes at place row + 2 * column.
        return self.project(x.permute(0, 1, 3, 4, 2, 5).flatten(3))

    def project(self, patches: Tensor) -> Tensor:
        """(..., 4C) -> (..., 2C)"""
        return self.reduce(self.norm(patches))

    def reduce(self, patches: Tensor) -> Tensor:
        if self.backend == "reference" or not is_stock(self.reduction, nn.Linear):
            return self.reduction(patches)
        return linear(patches, self.reduction.weight, self.reduction.bias)


def output_map(norm: nn.Module, x: Tensor) -> Tensor:
    """(B, H, W, C) -> (B, C, H, W), normalised.

    On an accelerator it stays channels-last in memory, which spares this copy and those that cuDNN
    would make around each of the neck's convolutions. On the CPU it is contiguous.
    """
    if on_accelerator(x) and not is_exporting():
        return norm(x).permute(0, 3, 1, 2)
    return in_strips(norm, x, [norm], channels_first=True)


def _pad(x: Tensor, margins: tuple[int, ...]) -> Tensor:
    """`F.pad` copies even where it adds nothing."""
    return F.pad(x, margins) if is_recording() or any(margins) else x


def in_strips(
    step: Callable[[Tensor], Tensor],
    x: Tensor,
    layers: Iterable[nn.Module],
    stride: int = 1,
    channels_first: bool = False,
) -> Tensor:
    """`step(x)` for (B, H, W, C) maps, where each `stride` rows give one row of the result.

    With `channels_first`, the result is a contiguous (B, C, H, W). `layers` are those that `step`
    calls: if one is hooked, or may read across rows, it gets the whole map.
    """
    rows = _rows_in_a_strip(x, layers, stride)
    if rows is None:
        if channels_first:  # `contiguous` would ask an exporter whether the map is one token wide
            return step(x).permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
        return step(x)

    strips = x.split(rows * stride, 1)
    first = step(strips[0])
    (batch, _, width, channels), height = first.shape, -(-x.shape[1] // stride)
    if channels_first:
        out = first.new_empty(batch, channels, height, width)
        targets = out.permute(0, 2, 3, 1).split(rows, 1)
    else:
        out = first.new_empty(batch, height, width, channels)
        targets = out.split(rows, 1)
    for i, target in enumerate(targets):
        target.copy_(step(strips[i]) if i else first)
    return out


def _rows_in_a_strip(x: Tensor, layers: Iterable[nn.Module], stride: int) -> int | None:
    """How many rows of the result a strip gives, or None if the map has to stay whole."""
    if torch.is_grad_enabled() or not suits_cpu_form(x):
        return None
    if x.numel() <= STRIP_NUMBERS:
        return None
    if not all(_keeps_rows_apart(layer, stride) for layer in layers):
        return None
    return max(STRIP_NUMBERS * x.shape[1] // (x.numel() * stride), 1)


def _keeps_rows_apart(layer: Any, stride: int) -> bool:
    if is_stock(layer, nn.Conv2d):
        along_height = layer.kernel_size[0], layer.stride[0], layer.padding[0], layer.dilation[0]
        return along_height == (stride, stride, 0, 1)
    if is_stock(layer, nn.LayerNorm):
        return len(layer.normalized_shape) == 1
    return is_stock(layer, nn.Linear) or is_stock(layer, nn.Identity)
