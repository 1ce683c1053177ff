"""Swin V1 (arXiv 2103.14030): pre-norm blocks, and a learned table of position biases."""

import torch
from torch import Tensor, nn

from ..attention import WindowAttention
from ..block import Block
from ..options import BlockOptions


class V1Attention(WindowAttention):
    def __init__(self, width: int, num_heads: int, shifted: bool, options: BlockOptions) -> None:
        super().__init__(width, num_heads, shifted, options)
        offsets = (2 * options.window_size - 1) ** 2
        self.relative_position_bias_table = nn.Parameter(torch.zeros(offsets, num_heads))

    def position_table(self) -> Tensor:
        return self.relative_position_bias_table


class V1Block(Block):
    mixer_type = V1Attention
