"""SwinDense as ONNX nodes. Padding, shift and partition are one gather; undoing them, another."""

from dataclasses import dataclass
from typing import Any

from ..backbone.reference import MASKED
from .graph import FLOAT, INT, Value
from .layers import apply, pad_to, require, resize


@dataclass(frozen=True)
class _Windows:
    """How a map's H * W tokens are dealt into windows. Shared by the blocks of a stage."""

    sources: Value  # (windows, slots): each slot's token; H * W for padding
    slots: Value  # (H * W,): each token's slot, counted through all windows
    table_rows: Value  # (slots, slots)
    mask: Value | None  # (windows, 1, slots, slots)


def pyramid(net: Any, images: Value) -> list[Value]:
    """`net(images)`"""
    require("backbone", net, "SwinDense")
    stem = net.patch_embed
    rows, columns = (images.size(axis).round_up(stem.patch_size) for axis in (2, 3))
    x = apply(stem.proj, pad_to(images, rows, columns))
    batch, height, width = x.size(0), x.size(2), x.size(3)
    tokens = apply(stem.norm, _as_tokens(x, net.embed_dims))
    if net.absolute_pos_embed is not None:
        positions = resize(x.graph.constant(net.absolute_pos_embed), x, "cubic")
        tokens = tokens + _as_tokens(positions, net.embed_dims)

    levels = []
    for i, stage in enumerate(net.stages[: net.out_indices[-1] + 1]):
        channels = net.num_features[i]
        dealings = [_deal(block.attn, height, width) for block in stage.blocks[:2]]
        for j, block in enumerate(stage.blocks):
            tokens = tokens + _attention(block.attn, apply(block.norm1, tokens), dealings[j % 2])
            tokens = tokens + apply(
                [block.norm2, block.mlp.fc1, block.mlp.act, block.mlp.fc2], tokens
            )
        if i in net.out_indices:
            level = apply(getattr(net, f"norm{i}"), tokens).permute(0, 2, 1)
            levels.append(level.reshape(batch, channels, height, width))
        if i < net.out_indices[-1]:
            x = tokens.reshape(batch, height, width, channels)
            x = x.op("Pad", [0, 0, 0, 0, 0, height % 2, width % 2, 0])
            height, width = (height + 1) // 2, (width + 1) // 2
            x = x.reshape(-1, 2, width, 2, channels).permute(0, 2, 3, 1, 4)  # column, then row
            merging = [stage.downsample.norm, stage.downsample.reduction]
            tokens = apply(merging, x.reshape(batch, -1, 4 * channels))
    return levels


def _as_tokens(x: Value, channels: int) -> Value:
    return x.reshape(x.size(0), channels, -1).permute(0, 2, 1)


def _deal(layer: Any, height: Value, width: Value) -> _Windows:
    full = layer.window_size
    window, shift = height.graph.constant([full]), height.graph.constant([layer.shift_size])
    if not layer.shift_small_maps:
        shorter = height.op("Min", width)
        window, shift = window.op("Min", shorter), (shorter > full).where(shift, 0)
    bottom, right = height.round_up(window), width.round_up(window)

    def partition(grid: Value) -> Value:
        grid = grid.reshape(-1, window, right // window, window).permute(0, 2, 1, 3)
        return grid.reshape(-1, window * window)

    # From the rolled map to the plain one...
    y, x = (bottom.arange() + shift).unsqueeze(1), right.arange() + shift
    real = (y % bottom < height) & (x % right < width)
    sources = partition(real.where(y % bottom * width + x % right, height * width))
    mask = None
    if layer.shift_size:
        regions = partition((y >= bottom).to(INT) * 2 + (x >= right).to(INT))
        together = regions.unsqueeze(1, 2).op("Equal", regions.unsqueeze(1, 3))
        mask = together.op("Not").to(FLOAT) * MASKED
    # ...and back.
    y = ((height.arange() + bottom - shift) % bottom).unsqueeze(1)
    x = (width.arange() + right - shift) % right
    slots = (y // window * right + x // window * window + y % window) * window + x % window

    side = window.arange()
    places = (side.unsqueeze(1) * (2 * full - 1) + side).reshape(-1)
    table_rows = places.unsqueeze(1) - places + 2 * full * (full - 1)
    return _Windows(sources, slots.reshape(-1), table_rows, mask)


def _attention(layer: Any, tokens: Value, windows: _Windows) -> Value:
    """(B, H * W, C) -> (B, H * W, C)"""
    heads, channels = layer.num_heads, layer.proj.in_features
    x = tokens.op("Pad", [0, 0, 0, 0, 1, 0]).take(windows.sources, axis=1)  # padding reads zeros
    by_head = x.graph.op("Concat", x.op("Shape", end=3), [heads, channels // heads], axis=0)

    def project(part: int, scale: float = 1.0) -> Value:
        rows = slice(part * channels, (part + 1) * channels)
        y = x @ (layer.qkv.weight[rows].T * scale)
        y = y if layer.qkv.bias is None else y + layer.qkv.bias[rows] * scale
        return y.reshape(by_head).permute(0, 1, 3, 2, 4)  # (B, windows, heads, slots, C / heads)

    scores = project(0, layer.scale) @ project(1).permute(0, 1, 2, 4, 3)
    table = x.graph.constant(layer.relative_position_bias_table.T)
    scores = scores + table.take(windows.table_rows, axis=1)
    if windows.mask is not None:
        scores = scores + windows.mask
    mixed = (scores.op("Softmax", axis=-1) @ project(2)).permute(0, 1, 3, 2, 4)
    return apply(layer.proj, mixed.reshape(x.size(0), -1, channels).take(windows.slots, axis=1))
