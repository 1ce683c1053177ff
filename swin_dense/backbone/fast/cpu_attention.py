"""Window attention on one tile, between the qkv and the output projection, and its gradients."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..reference import cosine_pair, inverse_length, position_bias
from .cpu_layers import Backward, Linear, Sum
from .cpu_plan import Plan, Tile
from .settings import Settings


class PlannedAttention:
    """(tokens, 3C) -> (tokens, C), by PyTorch's own operations and an index plan."""

    def __init__(
        self, settings: Settings, plan: Plan, table: Sum, logit_scales: Sum, qkv: Linear
    ) -> None:
        assert table.parameter is not None
        self.settings, self.plan, self.qkv = settings, plan, qkv
        self.table, self.logit_scales = table, logit_scales
        # (1, heads, slots, slots)
        self.bias = position_bias(table.parameter.to(settings.dtype), plan.relative_index)[None]
        self.masked_biases = (
            self.bias + plan.masks.to(settings.dtype) if settings.shift else self.bias
        )

    def __call__(self, qkv: Tensor, tile: Tile) -> Tensor:
        (q, k, v), scale = self._windows(qkv, tile, self.qkv.bias, 3), self.settings.scale
        if self.logit_scales.parameter is not None:
            (q, k), scale = cosine_pair(q, k, self.logit_scales.parameter), 1.0
        biases = self.bias, self.masked_biases[tile.mask_kinds]
        groups = zip(
            *(part.tensor_split([tile.unmasked]) for part in (q, k, v)), biases, strict=True
        )
        parts = [
            F.scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(1, 2)
            for q, k, v, bias in groups
            if len(q)
        ]
        return _tokens(parts[0] if len(parts) == 1 else torch.cat(parts), tile)

    def replay(self, qkv: Tensor, tile: Tile) -> tuple[Tensor, Backward]:
        """The output again, and a function from its gradient to that of `qkv`."""
        q, k, v = self._windows(qkv, tile, self.qkv.bias, 3).contiguous()
        scale: float | Tensor = self.settings.scale
        if (scales := self.logit_scales.parameter) is not None:
            scale, factors = scales[:, None, None], (inverse_length(q), inverse_length(k))
            q, k = (q * factors[0]).to(v.dtype), (k * factors[1]).to(v.dtype)
        scores = (q * scale).to(v.dtype) @ k.mT
        scores[: tile.unmasked] += self.bias
        scores[tile.unmasked :] += self.masked_biases[tile.mask_kinds]
        weights = scores.softmax(-1)

        def backward(grad: Tensor) -> Tensor:
            grad = self._windows(grad, tile, None, 1)[0].contiguous()
            grad_scores = (grad @ v.mT).mul_(weights)  # the softmax's backward step
            grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
            self.table.add(self._table_gradient(grad_scores))
            grad_q, grad_k = grad_scores @ k, grad_scores.mT @ q
            if scales is not None:
                self.logit_scales.add(_through_unit_length(grad_q, q, factors[0]).sum((0, 2, 3)))
                _through_unit_length(grad_k, k, factors[1])
            parts = grad_q.mul_(scale), grad_k.mul_(scale), weights.mT @ grad
            slots = torch.stack([part.transpose(1, 2) for part in parts], 2).flatten(2)
            if tile.padding is not None:
                self.qkv.grad_bias.add(slots.flatten(0, 1)[tile.padding].sum(0))
            return _tokens(slots, tile)

        return _tokens((weights @ v).transpose(1, 2), tile), backward

    def _windows(self, tokens: Tensor, tile: Tile, filler: Tensor | None, parts: int) -> Tensor:
        """(tokens, parts * C) -> (parts, windows, heads, slots, C / heads)"""
        if tile.sources is not None:
            tokens = tokens.index_select(0, tile.sources)
            tokens[tile.padding] = 0 if filler is None else filler
        heads, slots = self.settings.heads, self.settings.window**2
        head_width = tokens.shape[1] // parts // heads
        return tokens.view(-1, slots, parts, heads, head_width).permute(2, 0, 3, 1, 4)

    def _table_gradient(self, grad_scores: Tensor) -> Tensor:
        grad_bias = grad_scores.sum(0).flatten(1)
        grad_bias = grad_bias.to(torch.promote_types(grad_bias.dtype, torch.float32))
        table = grad_bias.new_zeros(self.settings.heads, (2 * self.settings.window - 1) ** 2)
        return table.index_add_(1, self.plan.relative_index.flatten(), grad_bias).t()


def _tokens(windows: Tensor, tile: Tile) -> Tensor:
    """(windows, slots, ...) -> (tokens, channels), without the padding."""
    slots = windows.flatten(2).flatten(0, 1)
    return slots if tile.slots is None else slots.index_select(0, tile.slots)


def _through_unit_length(grad: Tensor, unit: Tensor, factor: Tensor) -> Tensor:
    """Turns the gradient of unit rows into that of the rows. Returns its part along them."""
    along = (grad * unit).sum(-1, keepdim=True, dtype=factor.dtype)
    grad.addcmul_(unit, along, value=-1).mul_(factor)
    return along
