"""Padding, shift and partition as arithmetic on the device, so that each is one gather.

A *token* numbers the places of the unpadded, unshifted map, and a *slot* those of its windows.
No size is compared or read here, so each may be an exporter's symbol or traced tensor.
"""

from typing import Any

import torch
from torch import Tensor


def windows_along(size: int, window: int) -> int:
    return (size + window - 1) // window


def shrunk(window: int, shift: int, height: int, width: int) -> tuple[int, int]:
    """The classifier's rule: a window that covers the map shrinks to fit, and is not shifted."""
    side = _smaller(_smaller(height, width), window + 1)
    return _smaller(side, window), side // (window + 1) * shift


def _smaller(a: Any, b: Any) -> Any:
    return a.clamp(max=b) if isinstance(a, Tensor) else torch.sym_min(a, b)


def slots_of_tokens(
    height: int, width: int, window: int, shift: int, device: torch.device
) -> Tensor:
    """(H * W,)"""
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
    """(windows * window * window,), with H * W for padding."""
    rows, columns = windows_along(height, window), windows_along(width, window)
    y = (torch.arange(rows * window, device=device) + shift) % (rows * window)
    x = (torch.arange(columns * window, device=device) + shift) % (columns * window)
    y, x = y.reshape(rows, 1, window, 1), x.reshape(1, columns, 1, window)
    return torch.where((y < height) & (x < width), y * width + x, height * width).flatten()
