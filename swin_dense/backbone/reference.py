"""Shifted-window attention as the paper has it: pad, roll, partition, mask.

This is the oracle against which every other form is tested.
"""

from collections.abc import Callable
from typing import Any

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
    bias: Tensor,
    mask: Tensor | None,
    scale: float | Tensor,
    dropout: Callable[[Tensor], Tensor],
) -> Tensor:
    """(B, windows, tokens, 3C) -> (B, windows, tokens, C)"""
    batch, windows, tokens, channels = qkv.shape
    heads = bias.shape[0]
    qkv = qkv.reshape(batch, windows, tokens, 3, heads, channels // (3 * heads))
    q, k, v = qkv.permute(3, 0, 1, 4, 2, 5).unbind(0)
    return (dropout(attention_weights(q, k, bias, mask, scale)) @ v).transpose(2, 3).flatten(3)


def attention_weights(
    q: Tensor, k: Tensor, bias: Tensor, mask: Tensor | None, scale: float | Tensor
) -> Tensor:
    """(B, windows, heads, tokens, C / heads) twice -> (B, windows, heads, tokens, tokens)

    A number as `scale` multiplies the product of query and key; a (heads,) tensor, their cosine.
    """
    if isinstance(scale, Tensor):
        q, k = cosine_pair(q, k, scale)
    else:
        q = q * scale
    scores = q @ k.transpose(-2, -1) + bias
    if mask is not None:
        scores = scores + mask[:, None].to(scores.dtype)
    return scores.softmax(-1)


def cosine_pair(q: Tensor, k: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Rescales q and k, (..., heads, tokens, C / heads), so that q @ k.T is scales * cosine."""
    factors = inverse_length(q) * scales[:, None, None], inverse_length(k)
    return (q * factors[0]).to(q.dtype), (k * factors[1]).to(k.dtype)


def inverse_length(x: Tensor) -> Tensor:
    """1 / each row's length, in float32 at least. It is 0 for a row of zeros, as a padded key is.

    `F.normalize` would multiply that row's gradient by 1 / eps, which is infinite in float16.
    """
    x = x if x.dtype == torch.float64 else x.float()
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (length > 0).to(x.dtype) / length.clamp(min=COSINE_EPS)


def windows_along(size: int, window: int) -> int:
    return (size + window - 1) // window


def fit_window(window: int, shift: int, height: int, width: int) -> tuple[int, int]:
    """The classifier's rule: a window that covers the map shrinks to fit, and is not shifted.

    It has no branch, so that it also holds for an exporter's symbolic sizes.
    """
    side = _smaller(_smaller(height, width), window + 1)
    return _smaller(side, window), side // (window + 1) * shift


def _smaller(a: Any, b: Any) -> Any:
    return a.clamp(max=b) if isinstance(a, Tensor) else torch.sym_min(a, b)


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
