"""Inference on the CPU, for the layers between blocks: a strip of rows at a time.

Their intermediate maps then stay in the cache, and are never allocated whole.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.modes import is_stock, suits_cpu_form

STRIP_NUMBERS = 2**19  # of the input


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
    """Of the result; None where the map has to stay whole."""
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
