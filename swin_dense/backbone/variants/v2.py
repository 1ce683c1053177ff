"""Swin V2 (arXiv 2111.09883): post-norm blocks, cosine attention and a continuous position bias."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..attention import WindowAttention
from ..block import Block
from ..options import BlockOptions, refuse
from ..patches import PatchMerging
from ..weights.pretrained_windows import coordinates


class V2Attention(WindowAttention):
    relative_coords_table: Tensor

    def __init__(self, width: int, num_heads: int, shifted: bool, options: BlockOptions) -> None:
        if options.qk_scale is not None:
            refuse("qk_scale", options.qk_scale, "V2 learns the scale of its logits")
        super().__init__(width, num_heads, shifted, replace(options, qkv_bias=False))
        self.q_bias = nn.Parameter(torch.zeros(width)) if options.qkv_bias else None
        self.v_bias = nn.Parameter(torch.zeros(width)) if options.qkv_bias else None
        self.logit_scale = nn.Parameter(torch.full((num_heads, 1, 1), math.log(10)))
        self.cpb_mlp = nn.Sequential(
            nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, num_heads, bias=False)
        )
        # Saved with the weights, so that every checkpoint keeps its pretrained window.
        pretrained_window = options.pretrained_window_size or options.window_size
        table = coordinates(options.window_size, pretrained_window)
        self.register_buffer("relative_coords_table", table)

    def position_table(self) -> Tensor:
        return 16 * self.cpb_mlp(self.relative_coords_table.flatten(0, 2)).sigmoid()

    def logit_scale_per_head(self) -> Tensor:
        return self.logit_scale.flatten().clamp(max=math.log(100)).exp()

    def added_qkv_bias(self) -> Tensor | None:
        if self.q_bias is None or self.v_bias is None:
            return None
        return torch.cat([self.q_bias, torch.zeros_like(self.v_bias), self.v_bias])


class V2Block(Block):
    mixer_type = V2Attention
    post_norm = True

    def adjust_initial_weights(self) -> None:
        """Zeroes both norms' weights, so that each block starts as the identity."""
        for norm in (self.norm1, self.norm2):
            nn.init.zeros_(norm.weight)


class V2Merging(PatchMerging):
    """Reduces first, and then normalises the 2C channels."""

    def __init__(self, width: int, norm: Callable[[int], nn.Module], backend: str) -> None:
        super().__init__(width, lambda _: norm(2 * width), backend)

    def project(self, patches: Tensor) -> Tensor:
        return self.norm(self.reduce(patches))
