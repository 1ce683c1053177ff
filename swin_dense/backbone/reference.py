"""Shifted-window attention as the paper has it: pad, roll, partition, mask.

This is the oracle for every faster form. No branch depends on the size of the map, so an export
of it holds for all sizes. There, one gather replaces the copies that pad, roll and partition.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ..ops.modes import is_exporting
from .indices import slots_of_tokens, tokens_of_slots, windows_along

MASKED = -100.0  # not -inf: the released weights were trained with this
COSINE_EPS = 1e-12


def to_windows(x: Tensor, window: int, shift: int) -> Tensor:
    """(B, H, W, C) -> (B, windows, window * window, C), padded with zeros and shifted.

    Padding is not masked later: real tokens attend to it, and its key and value are the qkv bias.
    """
    batch, height, width, channels = x.shape
    if is_exporting():
        tokens = torch.cat([x.flatten(1, 2), x.new_zeros(batch, 1, channels)], 1)
        slots = tokens.index_select(1, tokens_of_slots(height, width, window, shift, x.device))
        count = windows_along(height, window) * windows_along(width, window)
        return slots.reshape(batch, count, window * window, channels)
    x = F.pad(x, (0, 0, 0, round_up(width, window) - width, 0, round_up(height, window) - height))
    return partition(x.roll((-shift, -shift), (1, 2)) if shift else x, window)


def from_windows(windows: Tensor, height: int, width: int, window: int, shift: int) -> Tensor:
    """Undoes `to_windows`."""
    if is_exporting():
        slots = slots_of_tokens(height, width, window, shift, windows.device)
        tokens = windows.flatten(1, 2).index_select(1, slots)
        return tokens.reshape(windows.shape[0], height, width, windows.shape[3])
    x = unpartition(windows, window, round_up(height, window), round_up(width, window))
    return (x.roll((shift, shift), (1, 2)) if shift else x)[:, :height, :width]


def attend(
    qkv: Tensor,
    bias: Tensor,
    mask: Tensor | None,
    scale: float | Tensor,
    dropout: Callable[[Tensor], Tensor],
) -> Tensor:
    """(B, windows, tokens, 3C) -> (B, windows, tokens, C)

    A number as `scale` multiplies the product of query and key; a (heads,) tensor, their cosine.
    """
    batch, windows, tokens, channels = qkv.shape
    heads = bias.shape[0]
    qkv = qkv.reshape(batch, windows, tokens, 3, heads, channels // (3 * heads))
    q, k, v = qkv.permute(3, 0, 1, 4, 2, 5).unbind(0)  # (B, windows, heads, tokens, C / heads)
    if isinstance(scale, Tensor):
        q, k = cosine_pair(q, k, scale)
    else:
        q = q * scale
    scores = q @ k.transpose(-2, -1) + bias
    if mask is not None:
        scores = scores + mask[:, None].to(scores.dtype)
    return (dropout(scores.softmax(-1)) @ v).transpose(2, 3).flatten(3)


def cosine_pair(q: Tensor, k: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """(..., heads, tokens, C / heads) twice, whose product is the cosine times `scales`."""
    factors = inverse_length(q) * scales[:, None, None], inverse_length(k)
    return (q * factors[0]).to(q.dtype), (k * factors[1]).to(k.dtype)


def inverse_length(x: Tensor) -> Tensor:
    """Of each row, in float32 at least, and 0 for a row of zeros such as a padded key.

    `F.normalize` would multiply that row's gradient by 1 / eps, which is infinite in float16.
    """
    x = x if x.dtype == torch.float64 else x.float()
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (length > 0).to(x.dtype) / length.clamp(min=COSINE_EPS)


def round_up(size: int, multiple: int) -> int:
    return windows_along(size, multiple) * multiple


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


def relative_index(window: int, device: torch.device, full: int | None = None) -> Tensor:
    """(tokens, tokens): the row for each query and key in the table of a `full` window."""
    full = window if full is None else full
    side = torch.arange(window, device=device)
    place = (side[:, None] * (2 * full - 1) + side).flatten()
    return place[:, None] - place + 2 * full * (full - 1)


def position_bias(table: Tensor, index: Tensor) -> Tensor:
    """((2 * window - 1) ** 2, heads) -> (heads, tokens, tokens)"""
    return table.t().index_select(1, index.flatten()).reshape(table.shape[1], *index.shape)


def shift_mask(height: int, width: int, window: int, shift: int, device: torch.device) -> Tensor:
    """(windows, tokens, tokens): keeps apart the tokens that only the roll brought together."""
    rows, columns = windows_along(height, window), windows_along(width, window)
    below = torch.arange(rows * window, device=device) >= rows * window - shift
    beside = torch.arange(columns * window, device=device) >= columns * window - shift
    regions = 2 * below.long().reshape(rows, 1, window, 1) + beside.long().reshape(
        columns, 1, window
    )
    regions = regions.reshape(rows * columns, window * window)
    return (regions[:, :, None] != regions[:, None]) * MASKED
