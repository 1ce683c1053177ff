"""Window attention in the form that is exported. The reference form traces too, but runs slower.

Padding, shifting, partitioning and splitting the heads are one gather for each of query, key and
value, and undoing them is one more. The linear layers never see the padding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..backbone import reference
from ..backbone.attention import WindowAttention
from ..backbone.indices import slots_of_tokens, tokens_of_slots


@contextmanager
def gathering_attention(model: nn.Module) -> Iterator[None]:
    layers: list[Any] = [x for x in model.modules() if type(x).forward is WindowAttention.forward]
    for layer in layers:
        vars(layer)["forward"] = partial(_attend, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _attend(layer: WindowAttention, x: Tensor) -> Tensor:
    (batch, height, width, _), heads, depth = x.shape, layer.num_heads, layer.head_dim
    window, shift = layer.geometry(height, width)
    area, grid, head = (
        window * window,
        (height, width, window, shift, x.device),
        torch.arange(heads),
    )

    def gathered(values: Tensor, rows: Tensor) -> Tensor:
        return values.reshape(batch, -1, depth).index_select(1, rows.flatten())

    padding = x.new_zeros(batch, 1, heads * depth)
    qkv = layer.qkv(torch.cat([x.flatten(1, 2), padding], dim=1))
    if (added := layer.added_qkv_bias()) is not None:
        qkv = qkv + added
    rows = tokens_of_slots(*grid).reshape(-1, 1, area) * (3 * heads) + head[:, None]
    q, k, v = (  # (B, windows, heads, area, depth)
        gathered(qkv, rows + part * heads).reshape(batch, -1, heads, area, depth)
        for part in range(3)
    )
    per_head = layer.logit_scale_per_head()
    q, k = (q * layer.scale, k) if per_head is None else reference.cosine_pair(q, k, per_head)
    index = reference.relative_index(window, x.device, layer.window_size)
    scores = q @ k.transpose(-2, -1) + reference.position_bias(layer.position_table(), index)
    if layer.shift_size:
        scores = scores + reference.shift_mask(*grid)[:, None]
    slots = slots_of_tokens(*grid)[:, None]
    mixed = gathered(
        scores.softmax(-1) @ v, slots + slots // area * area * (heads - 1) + head * area
    )
    return layer.proj(mixed.reshape(x.shape))
