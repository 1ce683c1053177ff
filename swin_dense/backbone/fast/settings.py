"""What a block hands to its fast forms."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True)
class Settings:
    shape: tuple[int, int, int]  # (B, H, W)
    heads: int
    window: int
    shift: int
    scale: float
    post_norm: bool
    eps: tuple[float, float]  # of the two norms
    dtype: torch.dtype  # of the matmuls


class Weights(NamedTuple):
    """Tensors, or their gradients. A bias may be None."""

    table: Any  # ((2 * window - 1) ** 2, heads)
    logit_scales: Any  # (heads,) for cosine attention, else None
    norm1: Any
    norm1_bias: Any
    qkv: Any
    qkv_bias: Any
    proj: Any
    proj_bias: Any
    norm2: Any
    norm2_bias: Any
    fc1: Any
    fc1_bias: Any
    fc2: Any
    fc2_bias: Any
