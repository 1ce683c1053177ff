"""Window attention on the CPU, a tile of windows at a time, and its gradients.

Padding, shift and partition are worked out once for each size, as indices. A window has
window ** 2 *slots*, each of which holds a token of the map or padding.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

from ..indices import tokens_of_slots
from ..reference import inverse_length, position_bias, relative_index, shift_mask, windows_along
from . import Settings
from .cpu_layers import Backward, GradientSum, Linear

CACHED_PLANS = 128  # an input size takes two for each stage, and more where drop path drops images
# The softmax needs no shift by its row's maximum while the row's sum stays in this range, in which
# float32 and bfloat16 lose no digits.
SAFE_SUMS = 2.0**-40, 2.0**100
_NEGLIGIBLE_EXPONENT = -90.0
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Tile:
    """Whole windows that are computed together."""

    rows: Tensor | slice  # each token's row in the flattened batch
    mask_kinds: Tensor  # for each window: 0 inside the map, 1 right edge, 2 bottom edge, 3 corner
    masked: bool  # whether any of these is not 0
    # These three are None where the tokens fill the slots in order.
    tokens: Tensor | None = None  # each slot's token, or any token for padding
    slots: Tensor | None = None  # each token's slot
    padding: Tensor | None = None  # the slots without a token


@lru_cache(maxsize=CACHED_PLANS)
def plan_tiles(shape: tuple[int, int, int], window: int, shift: int, size: int) -> list[Tile]:
    """Cuts a (B, H, W) batch into tiles of about `size` tokens."""
    batch, height, width = shape
    tokens = tokens_of_slots(height, width, window, shift, _CPU)
    first_rows = torch.arange(batch, device=_CPU)[:, None, None] * (height * width)
    rows = torch.where(tokens < height * width, first_rows + tokens, -1).flatten(0, 1)
    kinds = rows.new_zeros(batch, windows_along(height, window), windows_along(width, window))
    if shift:
        kinds[:, :, -1] += 1
        kinds[:, -1, :] += 2
    kinds = kinds.flatten()

    count = min(windows_along(batch * height * width, size), len(rows))
    if count == 1:  # the tokens stay in the map's order, and only attention gathers them
        rows = rows.flatten()
        slots = rows.new_empty(batch * height * width + 1)  # the spare entry takes the padding's -1
        slots[rows] = torch.arange(len(rows), device=_CPU)
        padding = (rows < 0).nonzero()[:, 0]
        return [Tile(slice(None), kinds, shift > 0, rows.clamp_min(0), slots[:-1], padding)]
    # The windows at the edges come last, so that most tiles have neither padding nor a mask.
    order = (2 * (kinds > 0) + (rows.amin(1) < 0)).argsort(stable=True)
    return [_tile(rows[part].flatten(), kinds[part]) for part in order.tensor_split(count)]


def _tile(rows: Tensor, kinds: Tensor) -> Tile:
    """`rows` has each slot's row in the batch, or -1 for padding."""
    real, masked = rows >= 0, bool(kinds.any())
    if real.all():
        return Tile(rows, kinds, masked)
    tokens = (real.cumsum(0) - 1).clamp_min(0)
    return Tile(rows[real], kinds, masked, tokens, real.nonzero()[:, 0], (~real).nonzero()[:, 0])


@cache
def _index_and_masks(window: int, shift: int) -> tuple[Tensor, Tensor]:
    """The bias table's row for each pair of slots, and the mask of each kind of window."""
    masks = shift_mask(2 * window, 2 * window, window, shift, _CPU)
    return relative_index(window, _CPU), masks[:, None] if shift else masks[:1, None]


class TiledAttention:
    """All that lies between a block's qkv layer and its output projection."""

    def __init__(
        self, settings: Settings, table: GradientSum, logit_scales: GradientSum, qkv: Linear
    ) -> None:
        assert table.parameter is not None
        self.settings, self.table, self.logit_scales, self.qkv = settings, table, logit_scales, qkv
        self.index, masks = _index_and_masks(settings.window, settings.shift)
        # (kinds of window, heads, slots, slots)
        self.biases = (position_bias(table.parameter, self.index) + masks).to(settings.dtype)
        self.needs_softmax = settings.dtype == torch.float16  # its exponentials overflow at 11

    def __call__(self, qkv: Tensor, tile: Tile) -> tuple[Tensor, Backward]:
        """(tokens, 3C) -> (tokens, C), and a function from its gradient to that of `qkv`."""
        q, k, v = self._to_windows(qkv, tile, self.qkv.bias, parts=3)
        scale, scales = self.settings.scale, self.logit_scales.parameter
        if scales is not None:
            scale, scales = 1.0, scales.repeat(len(tile.mask_kinds))[:, None, None]
            inverse_q, inverse_k = inverse_length(q), inverse_length(k)
            q, k = (q * (inverse_q * scales)).to(v.dtype), (k * inverse_k).to(v.dtype)
        weights, sums = self._unnormalised_weights(q, k, scale, tile)

        def backward(grad: Tensor) -> Tensor:
            (grad,) = self._to_windows(grad, tile, None, parts=1)
            weights.div_(sums)
            grad_scores = torch._softmax_backward_data(grad @ v.mT, weights, -1, weights.dtype)
            self._add_table_gradient(grad_scores)
            grad_q, grad_k, grad_v = grads = v.new_empty(3, *v.shape)
            grad_q.baddbmm_(grad_scores, k, beta=0, alpha=scale)
            grad_k.baddbmm_(grad_scores.mT, q, beta=0, alpha=scale)
            torch.bmm(weights.mT, grad, out=grad_v)
            if scales is not None:
                along = _through_unit_length(grad_q, q / scales, inverse_q * scales)
                self.logit_scales.add(along.view(len(tile.mask_kinds), -1, q.shape[1]).sum((0, 2)))
                _through_unit_length(grad_k, k, inverse_k)
            slots = self._to_slots(grads)
            if tile.padding is not None:
                self.qkv.grad_bias.add(slots.index_select(0, tile.padding).sum(0))
            return _to_tokens(slots, tile)

        return _to_tokens(self._to_slots((weights @ v).div_(sums)[None]), tile), backward

    def _unnormalised_weights(
        self, q: Tensor, k: Tensor, scale: float, tile: Tile
    ) -> tuple[Tensor, Tensor]:
        """The attention weights, each row times some factor, and the rows' sums.

        On rows this short, torch's softmax and SDPA take several times as long as the matmuls.
        `exp2` runs over the whole tile at once, and is tried first.
        """

        def scores(unit: float) -> Tensor:
            biases = self.biases.index_select(0, tile.mask_kinds).flatten(0, 1)
            return biases.baddbmm_(q, k.mT, beta=unit, alpha=unit * scale)

        if not self.needs_softmax:
            weights = scores(math.log2(math.e))
            if tile.masked:  # the mask would leave subnormal weights, which many CPUs are slow on
                torch.threshold_(weights, _NEGLIGIBLE_EXPONENT, -math.inf)
            sums = weights.exp2_().sum(-1, keepdim=True)
            lowest, highest = map(float, sums.aminmax())
            if SAFE_SUMS[0] < lowest and highest < SAFE_SUMS[1]:
                return weights, sums
            self.needs_softmax = True  # the block's other tiles would probably fail as well
        weights = scores(1.0).softmax(-1, torch.promote_types(q.dtype, torch.float32))
        return weights.to(q.dtype), q.new_ones(())

    def _to_windows(self, tokens: Tensor, tile: Tile, filler: Tensor | None, parts: int) -> Tensor:
        """(tokens, parts * C) -> (parts, windows * heads, slots, C / heads)"""
        if tile.tokens is not None and tile.padding is not None:
            tokens = tokens.index_select(0, tile.tokens)
            filler = tokens.new_zeros(tokens.shape[1]) if filler is None else filler
            tokens.index_copy_(0, tile.padding, filler.expand(len(tile.padding), -1))
        shape = len(tile.mask_kinds), self.settings.window**2, parts, self.settings.heads, -1
        return tokens.view(shape).permute(2, 0, 3, 1, 4).contiguous().flatten(1, 2)

    def _to_slots(self, windows: Tensor) -> Tensor:
        """(parts, windows * heads, slots, C / heads) -> (windows * slots, parts * C)"""
        by_slot = windows.unflatten(1, (-1, self.settings.heads)).permute(1, 3, 0, 2, 4)
        return by_slot.contiguous().flatten(2).flatten(0, 1)

    def _add_table_gradient(self, grad_scores: Tensor) -> None:
        if self.table.wanted and self.table.parameter is not None:
            grad_bias = grad_scores.view(-1, self.settings.heads, self.index.numel()).sum(0)
            grad_bias = grad_bias.to(torch.promote_types(grad_bias.dtype, torch.float32))
            table = grad_bias.new_zeros(self.table.parameter.shape[::-1])
            index = self.index.view(1, -1).expand_as(grad_bias)
            self.table.add(table.scatter_add_(1, index, grad_bias).t())


def _to_tokens(slots: Tensor, tile: Tile) -> Tensor:
    return slots if tile.slots is None else slots.index_select(0, tile.slots)


def _through_unit_length(grad: Tensor, unit: Tensor, factor: Tensor) -> Tensor:
    """Turns the gradient of unit rows into that of the rows. Returns its part along them."""
    along = (grad * unit).sum(-1, keepdim=True, dtype=factor.dtype)
    grad.addcmul_(unit, along, value=-1).mul_(factor)
    return along
