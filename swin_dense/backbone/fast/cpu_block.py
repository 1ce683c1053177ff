"""A whole block as one step of autograd on the CPU, computed tile by tile.

Each of its two branches is a linear layer, attention or GELU, and another linear layer, with a norm
before or after them. A tile of tokens goes through a whole branch while it is in the cache, and an
image that drop path drops does not go through it at all.

Of each token, training keeps each branch's input (2C numbers), qkv (3C) and the MLP's
pre-activation (4C), and with post-norm each branch's output (2C). The backward pass recomputes the
norms, attention and GELU, and no linear layer but a narrow block's qkv.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ..reference import windows_along
from . import Settings, Weights
from .cpu_attention import TiledAttention, plan_tiles
from .cpu_layers import Backward, GradientSum, Linear, Norm

TILE_BYTES = 4096  # of one channel, for each thread: 1,024 tokens in float32
# Up to this width, qkv is computed again and not kept. That is the first stage, where it saves a
# tenth of a step's memory for a hundredth of its time.
NARROW = 128

Rows = Tensor | slice
Saved = list[Tensor | None]


def cpu_block(
    x: Tensor, drop_path_mask: Tensor | None, settings: Settings, weights: Weights, with_cp: bool
) -> Tensor:
    """(B, H, W, C) -> (B, H, W, C). `with_cp` keeps only `x` for the backward pass."""
    masks = [[1.0] * len(x)] * 2 if drop_path_mask is None else drop_path_mask.tolist()
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *weights)):
        return _Differentiable.apply(x, masks, settings, with_cp, *weights)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        attention, mlp, _ = _branches(masks, settings, weights, _tile_tokens(settings.dtype))
        return mlp.forward(attention.forward(x), in_place=True)


def _tile_tokens(dtype: torch.dtype) -> int:
    return TILE_BYTES * torch.get_num_threads() // dtype.itemsize


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, masks: list, settings: Settings, with_cp: bool, *weights: Any
    ) -> Tensor:
        ctx.masks, ctx.settings, ctx.tile_tokens = masks, settings, _tile_tokens(settings.dtype)
        of_attention: Saved | None = None if with_cp else []
        of_mlp: Saved | None = None if with_cp else []
        with torch.autocast("cpu", enabled=False):
            attention, mlp, _ = _branches(masks, settings, weights, ctx.tile_tokens)
            middle = attention.forward(x, of_attention)
            out = mlp.forward(middle, of_mlp, in_place=with_cp)
        saved = [] if with_cp else [*(of_mlp or ()), *(of_attention or ())]
        ctx.save_for_backward(x, None if with_cp else middle, *weights, *saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, middle, *rest = ctx.saved_tensors
        weights, saved = rest[: len(Weights._fields)], rest[len(Weights._fields) :]
        with torch.autocast("cpu", enabled=False):
            attention, mlp, sums = _branches(ctx.masks, ctx.settings, weights, ctx.tile_tokens)
            of_mlp = of_attention = iter(saved)
            if middle is None:
                middle, of_mlp = attention.forward(x, saved), repeat(None)
            grad = mlp.backward(grad, middle, of_mlp)
            grad = attention.backward(grad, x, of_attention, in_place=True)
        return grad, None, None, None, *(each.result() for each in sums)


def _branches(
    masks: list, settings: Settings, weights: Sequence, tile_tokens: int
) -> tuple["_Branch", "_Branch", Weights]:
    """The attention branch, the MLP, and the sums to which they add their gradients."""
    sums = Weights(*map(GradientSum, weights))
    attention = _AttentionBranch(masks[0], settings, sums, tile_tokens)
    return attention, _MlpBranch(masks[1], settings, sums, tile_tokens), sums


class _Branch:
    """x + branch(x) on (B, H, W, C) maps. `mask` has drop path's factor for each image."""

    norm: Norm
    first: Linear
    last: Linear
    keeps_wide = True  # whether training keeps the first layer's output

    def __init__(self, mask: list[float], settings: Settings, tile_tokens: int) -> None:
        self.images = [i for i, factor in enumerate(mask) if factor]
        self.factor = max(mask)  # it is the same for every image that is kept
        self.settings = settings._replace(shape=(len(self.images), *settings.shape[1:]))
        self.tile_tokens = tile_tokens

    def tiles(self) -> Iterator[tuple[Rows, Any]]:
        """Each tile's rows among the tokens of the kept images, and what `mix` needs for it."""
        raise NotImplementedError

    def mix(self, wide: Tensor, tile: Any) -> tuple[Tensor, Backward]:
        """The step between the linear layers, and a function from its gradient to `wide`'s."""
        raise NotImplementedError

    def first_and_mix(self, x: Tensor, tile: Any) -> Tensor:
        return self.mix(self.first(x), tile)[0]

    def forward(self, x: Tensor, saved: Saved | None = None, in_place: bool = False) -> Tensor:
        """Appends to `saved` each tile's output of the first layer and, for a post-norm, last."""
        post_norm = self.settings.post_norm
        for rows, tile, tokens, target in self._update(x, out := self._target(x, in_place)):
            y = stream = _take(tokens, rows)
            if not post_norm:
                y = self.norm(stream)[0]
            if saved is None:
                y = self.last(self.first_and_mix(y, tile))
            else:
                y = self.last(self.mix(wide := self.first(y), tile)[0])
                saved += wide if self.keeps_wide else None, y if post_norm else None
            if post_norm:
                y = self.norm(y.to(x.dtype))[0]
            _put_sum(target, rows, stream, y, self.factor)
        return out

    def backward(
        self, grad_out: Tensor, x: Tensor, saved: Iterator[Any], in_place: bool = False
    ) -> Tensor:
        """The gradient of `x`. `saved` yields what `forward` saved, or None to recompute it."""
        post_norm, inputs = self.settings.post_norm, self._kept_tokens(x)
        grad_in = self._target(grad_out, in_place)
        for rows, tile, grads, target in self._update(grad_out, grad_in):
            y, wide, branch = _take(inputs, rows), next(saved), next(saved)
            if not post_norm:
                y, norm_backward = self.norm(y)
            mixed, mix_backward = self.mix(self.first(y) if wide is None else wide, tile)
            grad = of_stream = _take(grads, rows)
            if self.factor != 1:
                grad = grad * self.factor
            if post_norm:
                grad = self.norm(self.last(mixed) if branch is None else branch)[1](grad)
            grad = self.first.backward(mix_backward(self.last.backward(grad, mixed)), y)
            _put_sum(target, rows, of_stream, grad if post_norm else norm_backward(grad), 1)
        return grad_in

    def _target(self, stream: Tensor, in_place: bool) -> Tensor:
        """The map for the branch's result, which already holds the images that are dropped."""
        if in_place:
            return stream
        if len(self.images) < len(stream):
            return stream.clone(memory_format=torch.contiguous_format)
        return stream.new_empty(stream.shape)

    def _kept_tokens(self, stream: Tensor) -> Tensor:
        kept = stream if len(self.images) == len(stream) else stream[self.images]
        return kept.contiguous().flatten(0, 2)

    def _update(self, stream: Tensor, out: Tensor) -> Iterator[tuple[Rows, Any, Tensor, Tensor]]:
        """Yields each tile with the tokens to read and those to write, and then completes `out`."""
        if not self.images:
            return
        tokens, all_kept = self._kept_tokens(stream), len(self.images) == len(stream)
        target = out.flatten(0, 2) if all_kept else tokens  # then `tokens` is a copy
        for rows, tile in self.tiles():
            yield rows, tile, tokens, target
        if not all_kept:
            for image, values in zip(self.images, target.view(-1, *out.shape[1:]), strict=True):
                out[image] = values


class _AttentionBranch(_Branch):
    def __init__(self, mask: list[float], settings: Settings, w: Weights, tile_tokens: int) -> None:
        super().__init__(mask, settings, tile_tokens)
        if self.images:
            self.norm = Norm(w.norm1, w.norm1_bias, settings.eps[0])
            self.first = Linear(w.qkv, w.qkv_bias, settings.dtype)
            self.last = Linear(w.proj, w.proj_bias, settings.dtype)
            self.keeps_wide = self.first.weight.shape[1] > NARROW
            self.attention = TiledAttention(settings, w.table, w.logit_scales, self.first)

    def tiles(self) -> Iterator[tuple[Rows, Any]]:
        s = self.settings
        return ((t.rows, t) for t in plan_tiles(s.shape, s.window, s.shift, self.tile_tokens))

    def mix(self, wide: Tensor, tile: Any) -> tuple[Tensor, Backward]:
        return self.attention(wide, tile)


class _MlpBranch(_Branch):
    def __init__(self, mask: list[float], settings: Settings, w: Weights, tile_tokens: int) -> None:
        super().__init__(mask, settings, tile_tokens)
        if self.images:
            self.norm = Norm(w.norm2, w.norm2_bias, settings.eps[1])
            self.first = Linear(w.fc1, w.fc1_bias, settings.dtype)
            self.last = Linear(w.fc2, w.fc2_bias, settings.dtype)

    def tiles(self) -> Iterator[tuple[Rows, Any]]:
        batch, height, width = self.settings.shape
        tokens = batch * height * width
        size = windows_along(tokens, windows_along(tokens, self.tile_tokens))
        return ((slice(start, start + size), None) for start in range(0, tokens, size))

    def mix(self, wide: Tensor, tile: Any) -> tuple[Tensor, Backward]:
        gelu_backward = torch.ops.aten.gelu_backward.grad_input
        return F.gelu(wide), lambda grad: gelu_backward(grad, wide, grad_input=grad)

    def first_and_mix(self, x: Tensor, tile: Any) -> Tensor:
        return self.first.with_gelu(x)


def _take(tokens: Tensor, rows: Rows) -> Tensor:
    return tokens[rows] if isinstance(rows, slice) else tokens.index_select(0, rows)


def _put_sum(target: Tensor, rows: Rows, stream: Tensor, branch: Tensor, factor: float) -> None:
    """target[rows] = stream + factor * branch, where `stream` is a result of `_take`."""
    if isinstance(rows, slice):
        torch.add(stream, branch, alpha=factor, out=target[rows])
        return
    stream.add_(branch, alpha=factor)
    if stream.shape[1] % 4 == 0:  # index_copy_ moves one number at a time, however wide it is
        target, stream = target.view(torch.int64), stream.view(torch.int64)
    target.index_copy_(0, rows, stream)
