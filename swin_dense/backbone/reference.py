"""Shifted-window attention as the paper has it: pad, roll, partition, mask.

This is the oracle for every faster form. No branch depends on the size of the map, so a trace
of it holds for all sizes.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

MASKED = -100.0  # not -inf: the released weights were trained with this
COSINE_EPS = 1e-12


def to_windows(x: Tensor, window: int, shift: int) -> Tensor:
    """(B, H, W, C) -> (B, windows, window * window, C), padded with zeros and shifted.

    Padding is not masked later: real tokens attend to it, and its key and value are the qkv bias.
    """
    _, height, width, _ = x.shape
    x = F.pad(x, (0, 0, 0, round_up(width, window) - width, 0, round_up(height, window) - height))
    return partition(x.roll((-shift, -shift), (1, 2)) if shift else x, window)


def from_windows(windows: Tensor, height: int, width: int, window: int, shift: int) -> Tensor:
    """Undoes `to_windows`."""
    x = unpartition(windows, window, round_up(height, window), round_up(width, window))
    return (x.roll((shift, shift), (1, 2)) if shift else x)[:, :height, :width]


def attend(
    qkv: Tensor,
    table: Tensor,
    window: int,
    mask: Tensor | None,
    scale: float | Tensor,
    dropout: Callable[[Tensor], Tensor],
) -> Tensor:
    """(B, windows, tokens, 3C) -> (B, windows, tokens, C)

    A number as `scale` multiplies the product of query and key; a (heads,) tensor, their cosine.
    """
    _, windows, tokens, channels = qkv.shape
    heads = table.shape[1]
    qkv = qkv.reshape(-1, windows, tokens, 3, heads, channels // (3 * heads))
    q, k, v = qkv.permute(3, 0, 1, 4, 2, 5).unbind(0)  # (B, windows, heads, tokens, C / heads)
    if isinstance(scale, Tensor):
        q, k = (unit_length(q) * scale[:, None, None]).to(v.dtype), unit_length(k).to(v.dtype)
    else:
        q = q * scale
    scores = q @ k.transpose(-2, -1) + position_bias(table, relative_index(window, qkv.device))
    if mask is not None:
        scores = scores + mask[:, None].to(scores.dtype)
    return (dropout(scores.softmax(-1)) @ v).transpose(2, 3).flatten(3)


def unit_length(x: Tensor) -> Tensor:
    """In float32 at least: a padded key is zero, which float16 would normalise to NaN."""
    return F.normalize(x.to(torch.promote_types(x.dtype, torch.float32)), dim=-1, eps=COSINE_EPS)


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def partition(x: Tensor, window: int) -> Tensor:
    """(B, H, W, C) -> (B, windows, window * window, C)"""
    _, height, width, channels = x.shape
    rows, columns = height // window, width // window
    x = x.reshape(-1, rows, window, columns, window, channels).transpose(2, 3)
    return x.reshape(-1, rows * columns, window * window, channels)


def unpartition(windows: Tensor, window: int, height: int, width: int) -> Tensor:
    """(B, windows, window * window, C) -> (B, H, W, C)"""
    channels = windows.shape[-1]
    x = windows.reshape(-1, height // window, width // window, window, window, channels)
    return x.transpose(2, 3).reshape(-1, height, width, channels)


def relative_index(window: int, device: torch.device) -> Tensor:
    """(tokens, tokens): the bias table's row for each query and key, by query minus key."""
    side = torch.arange(window, device=device)
    place = (side[:, None] * (2 * window - 1) + side).flatten()
    return place[:, None] - place + 2 * window * (window - 1)


def position_bias(table: Tensor, index: Tensor) -> Tensor:
    """((2 * window - 1) ** 2, heads) -> (heads, tokens, tokens)"""
    return table.t().index_select(1, index.flatten()).reshape(-1, *index.shape)


def shift_mask(height: int, width: int, window: int, shift: int, device: torch.device) -> Tensor:
    """(windows, tokens, tokens): keeps apart the tokens that only the roll brought together."""
    height, width = round_up(height, window), round_up(width, window)
    wrapped_rows = torch.arange(height, device=device) >= height - shift
    wrapped_columns = torch.arange(width, device=device) >= width - shift
    regions = 2 * wrapped_rows[:, None].long() + wrapped_columns.long()
    regions = partition(regions[None, :, :, None], window)[0]  # (windows, tokens, 1)
    return (regions != regions.transpose(1, 2)) * MASKED
