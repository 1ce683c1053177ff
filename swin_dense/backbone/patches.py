"""The layers that change resolution. Both give (B, H, W, C) and pad at the bottom and right."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.modes import is_exporting, is_recording
from .fast.strips import in_strips
from .indices import windows_along
from .reference import round_up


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

    def __init__(self, width: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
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
        return self.reduction(self.norm(patches))


def _pad(x: Tensor, margins: tuple[int, ...]) -> Tensor:
    """`F.pad` copies even where it adds nothing."""
    return F.pad(x, margins) if is_recording() or any(margins) else x
