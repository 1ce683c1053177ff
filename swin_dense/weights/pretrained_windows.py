"""The window that a V2 stage's position bias was trained for.

It is no parameter, and weights load without complaint under a wrong one. Like the authors' files,
ours keep it in each block's `relative_coords_table`, which is the input of the bias network.
"""

import torch
from torch import Tensor


def coordinates(window: int, pretrained_window: int) -> Tensor:
    """(1, 2 * window - 1, 2 * window - 1, 2): each offset's row and column, spaced by their log."""
    offsets = torch.arange(1.0 - window, window) / max(pretrained_window - 1, 1) * 8
    spaced = offsets.sign() * torch.log2(1 + offsets.abs()) / 3
    return torch.stack(torch.meshgrid(spaced, spaced, indexing="ij"), dim=-1)[None]
