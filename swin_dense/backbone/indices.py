"""The form that is exported: padding, shift and partition as index arithmetic and gathers.

A *token* numbers the places of the unpadded, unshifted map, and a *slot* those of its windows.
No size is compared or read here, so each may be an exporter's symbol or traced tensor, and one
exported graph holds at every size.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .reference import attention_weights, windows_along


def slots_of_tokens(
    height: int, width: int, window: int, shift: int, device: torch.device
) -> Tensor:
    """Each token's slot: (H * W,)."""
    rows, columns = windows_along(height, window), windows_along(width, window)
    y = torch.arange(rows * window - shift, rows * window - shift + height, device=device)
    x = torch.arange(columns * window - shift, columns * window - shift + width, device=device)
    y, x = y % (rows * window), x % (columns * window)  # the place after the roll
    y = (y // window * (columns * window) + y % window) * window
    x = x // window * (window * window) + x % window
    return (y[:, None] + x).flatten()


def tokens_of_slots(
    height: int, width: int, window: int, shift: int, device: torch.device
) -> Tensor:
    """Each slot's token: (windows, window * window). Padding has the number H * W."""
    rows, columns = windows_along(height, window), windows_along(width, window)
    y = (torch.arange(rows * window, device=device) + shift) % (rows * window)
    x = (torch.arange(columns * window, device=device) + shift) % (columns * window)
    y, x = y.reshape(rows, 1, window, 1), x.reshape(1, columns, 1, window)
    tokens = torch.where((y < height) & (x < width), y * width + x, height * width)
    return tokens.reshape(rows * columns, window * window)


def with_padding_token(x: Tensor) -> Tensor:
    """(B, H, W, C) -> (B, H * W + 1, C). The last token is zeros, and stands for all padding."""
    return torch.cat([x.flatten(1, 2), x.new_zeros(x.shape[0], 1, x.shape[3])], dim=1)


def attend_by_gathers(
    qkv: Tensor,
    grid: tuple[int, int, int, int],
    bias: Tensor,
    mask: Tensor | None,
    scale: float | Tensor,
    dropout: Callable[[Tensor], Tensor],
) -> Tensor:
    """Window attention from (B, H * W + 1, 3C), with the padding token, to (B, H, W, C).

    `grid` is the height, width, window and shift; the rest is as for `reference.attend`. Padding,
    shifting, partitioning and splitting the heads are one gather for each of query, key and value,
    and undoing them is one more. The linear layers therefore never see the padding.
    """
    (batch, _, channels), (height, width, window, _), heads = qkv.shape, grid, bias.shape[0]
    head_dim, area = channels // (3 * heads), window * window
    head = torch.arange(heads, device=qkv.device)

    def gather(values: Tensor, rows: Tensor) -> Tensor:
        return values.reshape(batch, -1, head_dim).index_select(1, rows.flatten())

    tokens = tokens_of_slots(*grid, qkv.device)
    rows = tokens[:, None] * (3 * heads) + head[:, None]
    q, k, v = (
        gather(qkv, rows + part * heads).reshape(batch, tokens.shape[0], heads, area, head_dim)
        for part in range(3)
    )
    attended = dropout(attention_weights(q, k, bias, mask, scale)) @ v
    slots = slots_of_tokens(*grid, qkv.device)[:, None]
    rows = slots + slots // area * area * (heads - 1) + head * area
    return gather(attended, rows).reshape(batch, height, width, heads * head_dim)
