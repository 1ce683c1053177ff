"""Window attention on one tile, between the qkv and the output projection, and its gradients."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import kernels
from ..reference import position_bias
from .plan import Plan, Tile

# The output's gradient -> those of qkv, of its bias (the padding's share alone) and of the table.
Backward = Callable[[Tensor], tuple[Tensor, Tensor | None, Tensor]]


@dataclass(frozen=True)
class Geometry:
    shape: tuple[int, int, int]  # (B, H, W)
    heads: int
    window: int
    shift: int
    scale: float


class PlannedAttention:
    """(tokens, 3C) -> (tokens, C), by PyTorch's own operations and an index plan."""

    def __init__(
        self, geometry: Geometry, plan: Plan, table: Tensor, qkv_bias: Tensor | None
    ) -> None:
        self.geometry, self.plan, self.qkv_bias = geometry, plan, qkv_bias
        self.bias = position_bias(table, plan.relative_index)[None]  # (1, heads, slots, slots)
        self.masked_biases = self.bias + plan.masks.to(table.dtype)

    def __call__(self, qkv: Tensor, tile: Tile) -> Tensor:
        windows = self._windows(qkv, tile, self.qkv_bias, 3)
        biases = self.bias, self.masked_biases[tile.mask_kinds]
        parts = [
            F.scaled_dot_product_attention(q, k, v, bias, scale=self.geometry.scale).transpose(1, 2)
            for (q, k, v), bias in zip(
                windows.tensor_split([tile.unmasked], 1), biases, strict=True
            )
            if len(q)
        ]
        return _tokens(parts[0] if len(parts) == 1 else torch.cat(parts), tile)

    def replay(self, qkv: Tensor, tile: Tile) -> tuple[Tensor, Backward]:
        """The output again, and a function that differentiates it."""
        scale = self.geometry.scale
        q, k, v = self._windows(qkv, tile, self.qkv_bias, 3).contiguous()
        scores = (q * scale) @ k.mT
        scores[: tile.unmasked] += self.bias
        scores[tile.unmasked :] += self.masked_biases[tile.mask_kinds]
        weights = scores.softmax(-1)

        def backward(grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
            grad = self._windows(grad, tile, None, 1)[0].contiguous()
            grad_scores = torch._softmax_backward_data(grad @ v.mT, weights, -1, weights.dtype)
            parts = (
                (grad_scores @ k).mul_(scale),
                (grad_scores.mT @ q).mul_(scale),
                weights.mT @ grad,
            )
            slots = torch.stack([part.transpose(1, 2) for part in parts], 2).flatten(2)
            padded = None if tile.padding is None else slots.flatten(0, 1)[tile.padding].sum(0)
            return _tokens(slots, tile), padded, self._table_gradient(grad_scores)

        return _tokens((weights @ v).transpose(1, 2), tile), backward

    def _windows(self, tokens: Tensor, tile: Tile, filler: Tensor | None, parts: int) -> Tensor:
        """(tokens, parts * C) -> (parts, windows, heads, slots, C / heads)"""
        if tile.sources is not None:
            tokens = tokens.index_select(0, tile.sources)
            tokens[tile.padding] = 0 if filler is None else filler
        heads, slots = self.geometry.heads, self.geometry.window**2
        head_width = tokens.shape[1] // parts // heads
        return tokens.view(-1, slots, parts, heads, head_width).permute(2, 0, 3, 1, 4)

    def _table_gradient(self, grad_scores: Tensor) -> Tensor:
        grad_bias = grad_scores.sum(0).flatten(1)
        grad_bias = grad_bias.to(torch.promote_types(grad_bias.dtype, torch.float32))
        table = grad_bias.new_zeros(self.geometry.heads, (2 * self.geometry.window - 1) ** 2)
        return table.index_add_(1, self.plan.relative_index.flatten(), grad_bias).t()


def _tokens(windows: Tensor, tile: Tile) -> Tensor:
    """(windows, slots, ...) -> (tokens, channels), without the padding."""
    slots = windows.flatten(2).flatten(0, 1)
    return slots if tile.slots is None else slots.index_select(0, tile.slots)


class KernelAttention:
    """The same by the Triton kernels, which find the windows themselves in the whole batch."""

    def __init__(self, geometry: Geometry, table: Tensor, qkv_bias: Tensor | None) -> None:
        g = geometry
        self.shape = g.shape
        self.arguments = qkv_bias, table, g.heads, g.window, g.shift, g.scale

    def __call__(self, qkv: Tensor, tile: Tile) -> Tensor:
        return self.replay(qkv, tile)[0]

    def replay(self, qkv: Tensor, tile: Tile) -> tuple[Tensor, Backward]:
        qkv = qkv.unflatten(0, self.shape)
        out, log_sums = kernels.attention_forward(qkv, *self.arguments)

        def backward(grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
            grad_qkv, grad_bias, grad_table = kernels.attention_backward(
                grad.view(out.shape), out, log_sums, qkv, *self.arguments
            )
            return grad_qkv.flatten(0, 2), grad_bias, grad_table

        return out.flatten(0, 2), backward
