"""Convolutions that keep a map's size, in the CPU's best forms. Results are channels-last."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .linear import in_float32_on_cpu, linear
from .winograd import tiles_along, winograd_conv3x3

# Below these, transforming the tiles or the weights costs more than Winograd's form saves.
_MIN_CHANNELS = 96
_MIN_TILES = 128


def same_size_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding="same")`, for a 1x1 or 3x3 kernel."""
    kernel = weight.shape[-1]
    if in_float32_on_cpu(x):
        if kernel == 1:
            return linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        tiles = len(x) * tiles_along(x.shape[2]) * tiles_along(x.shape[3])
        if tiles >= _MIN_TILES and min(weight.shape[:2]) >= _MIN_CHANNELS:
            return winograd_conv3x3(x, weight, bias)
    x = x.contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, weight, bias, padding=kernel // 2)


def _sources(size: int, new_size: int, align_corners: bool, like: Tensor) -> tuple[Tensor, Tensor]:
    """What each output position reads along one axis, through each tap.

    Returns positions and weights, both (new_size, 3 taps, 2 neighbours).
    """
    upsampled = torch.arange(-1, new_size + 1, device=like.device).unfold(0, 3, 1)
    inside = (upsampled >= 0) & (upsampled < new_size)  # the rest is the convolution's padding
    if align_corners:
        place = upsampled.to(like.dtype) * ((size - 1) / max(new_size - 1, 1))
    else:
        place = (upsampled.to(like.dtype) + 0.5) * (size / new_size) - 0.5
    place = place.clamp(0, size - 1)
    before = place.long()
    fraction = place - before
    positions = torch.stack([before, (before + 1).clamp(max=size - 1)], dim=-1)
    return positions, torch.stack([1 - fraction, fraction], dim=-1) * inside[..., None]


def _upsample_and_sum_taps(taps: Tensor, new_size: int, align_corners: bool) -> Tensor:
    """(outer, size, inner, 3 taps, D) to (outer, new_size, inner, D)."""
    outer, size, inner, _, depth = taps.shape
    positions, weights = _sources(size, new_size, align_corners, taps)
    numbers = torch.arange(outer * size * inner * 3, device=taps.device).view(outer, size, inner, 3)
    offsets = positions * (inner * 3) + torch.arange(3, device=taps.device)[:, None]
    rows = numbers[:, :1, :, :1] + offsets.view(new_size, 1, 6)  # (outer, new_size, inner, 6)
    weights = weights.view(new_size, 1, 6).expand(rows.shape)
    # Each output is a weighted sum of six rows of a table, which is what an embedding bag is.
    sums = F.embedding_bag(
        rows.reshape(-1, 6),
        taps.reshape(-1, depth),
        per_sample_weights=weights.reshape(-1, 6),
        mode="sum",
    )
    return sums.view(outer, new_size, inner, depth)


def conv3x3_of_upsampled(
    x: Tensor, weight: Tensor, size: tuple[int, int], align_corners: bool
) -> Tensor:
    """`F.conv2d(F.interpolate(x, size, mode="bilinear"), weight, padding=1)`.

    Both steps are linear, and only the convolution mixes channels. So each of the nine taps is
    applied to the map at its own size, and the results are upsampled, shifted and summed. A map at
    a quarter of the size needs a sixteenth of the multiplications.
    """
    count, _, height, width = x.shape
    c_out = len(weight)
    # `weight.permute(3, 2, 0, 1)`, as a product, which is several times quicker than that copy.
    column_first = (
        torch.eye(9, dtype=weight.dtype, device=weight.device).view(3, 3, 9).transpose(0, 1)
    )
    by_tap = (column_first.flatten(0, 1) @ weight.reshape(-1, 9).T).view(9 * c_out, -1)
    taps = linear(x.permute(0, 2, 3, 1), by_tap)  # (N, h, w, [column tap, row tap, C])
    taps = taps.to(torch.promote_types(taps.dtype, torch.float32))
    wide = _upsample_and_sum_taps(
        taps.view(count * height, width, 1, 3, 3 * c_out), size[1], align_corners
    )
    out = _upsample_and_sum_taps(
        wide.view(count, height, size[1], 3, c_out), size[0], align_corners
    )
    return out.permute(0, 3, 1, 2)
