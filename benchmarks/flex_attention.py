"""A peer for the Triton kernel: the same Swin, with FlexAttention on partitioned windows."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

from swin_dense.backbone.attention import WindowAttention
from swin_dense.backbone.reference import (
    MASKED,
    partition,
    position_bias,
    relative_index,
    round_up,
    unpartition,
)


def flex_swin(net: nn.Module) -> nn.Module:
    """FlexAttention is only fused under `torch.compile`, so the caller compiles the result."""
    for layer in net.modules():
        if isinstance(layer, WindowAttention):
            vars(layer)["forward"] = partial(_attend, layer)
    return net


def _attend(layer: WindowAttention, x: Tensor) -> Tensor:
    _, height, width, channels = x.shape
    window, shift, heads = layer.window_size, layer.shift_size, layer.num_heads
    bottom, right = round_up(height, window), round_up(width, window)
    x = F.pad(x, (0, 0, 0, right - width, 0, bottom - height)).roll((-shift, -shift), (1, 2))
    qkv = layer.qkv(partition(x, window)).reshape(-1, window**2, 3, heads, channels // heads)
    bias = position_bias(layer.position_table(), relative_index(window, x.device))
    rows, columns = bottom // window, right // window

    def region(index: Tensor, slot: Tensor) -> Tensor:
        below = (index // columns % rows == rows - 1) & (slot // window >= window - shift)
        beside = (index % columns == columns - 1) & (slot % window >= window - shift)
        return 2 * below + beside

    def modified(score: Tensor, index: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        mask = torch.where(region(index, query) == region(index, key), 0, MASKED)
        return score + bias[head, query, key] + mask

    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    attended = flex_attention(q, k, v, modified, scale=layer.scale)
    assert isinstance(attended, Tensor)
    x = unpartition(layer.proj(attended.transpose(1, 2).flatten(2)), window, bottom, right)
    return x.roll((shift, shift), (1, 2))[:, :height, :width]
