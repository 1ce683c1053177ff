"""The fast paths, which give the reference form's values with less work, a whole block at a time.

`cpu_block` works tile by tile, within the CPU's caches. `accelerator` makes few launches over the
whole batch, by the steps of `torch_steps` or of `triton_steps`. A block hands either of them its
`Settings` and its `Weights`.
"""

from typing import Any, NamedTuple

import torch


class Settings(NamedTuple):
    shape: tuple[int, int, int]  # (B, H, W)
    heads: int
    window: int
    shift: int
    scale: float
    post_norm: bool
    eps: tuple[float, float]  # of the two norms
    dtype: torch.dtype  # of the matmuls


class Weights(NamedTuple):
    """A block's tensors, or their gradients. A bias may be None."""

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
