"""A whole block as one step of autograd on the CPU, computed tile by tile.

Windows do not meet within a block, so a tile of them goes through both branches while it is in
the cache. Of each token, training keeps the input (C numbers), qkv (3C) and the MLP's
pre-activation (4C). The backward pass recomputes the rest, which takes one small matmul.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from .cpu_attention import PlannedAttention
from .cpu_layers import Backward, Linear, Norm, Sum
from .cpu_plan import Tile, window_plan
from .settings import Settings, Weights

TILE_TOKENS = 1024  # for each thread


def cpu_block(
    x: Tensor, gates: Tensor | None, settings: Settings, weights: Weights, with_cp: bool
) -> Tensor:
    """(B, H, W, C) -> (B, H, W, C). `gates` is drop path's (2, B); `with_cp` keeps `x` alone."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *weights)):
        return _Differentiable.apply(x, gates, settings, with_cp, *weights)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return _Pass(x, gates, settings, weights, _tile_tokens()).forward(None)


def _tile_tokens() -> int:
    return TILE_TOKENS * torch.get_num_threads()


def _is_dropped(gate: Tensor | None) -> bool:
    """Whether drop path discards a branch for a whole tile."""
    return gate is not None and not gate.any()


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gates: Tensor | None, settings: Settings, with_cp: bool, *weights: Any
    ) -> Tensor:
        ctx.settings, ctx.tile_tokens = settings, _tile_tokens()
        kept: list[Tensor | None] = []
        with torch.autocast("cpu", enabled=False):
            block = _Pass(x, gates, settings, weights, ctx.tile_tokens)
            out = block.forward(None if with_cp else kept)
        ctx.save_for_backward(x, gates, *weights, *kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, *rest = ctx.saved_tensors
        weights, kept = rest[: len(Weights._fields)], rest[len(Weights._fields) :]
        with torch.autocast("cpu", enabled=False):
            block = _Pass(x, gates, ctx.settings, weights, ctx.tile_tokens)
            grad_x = block.backward(grad, kept)
        return grad_x, None, None, None, *(total.result() for total in block.gradients)


class _Pass:
    """One pass over a block's tiles, forwards or backwards."""

    def __init__(
        self, x: Tensor, gates: Tensor | None, settings: Settings, weights: Any, tile_tokens: int
    ) -> None:
        self.shape, self.x = x.shape, x.contiguous().flatten(0, 2)
        self.gates, self.post_norm = gates, settings.post_norm
        self.gradients = sums = Weights(*map(Sum, weights))
        self.norm1 = Norm(sums.norm1, sums.norm1_bias, settings.eps[0])
        self.norm2 = Norm(sums.norm2, sums.norm2_bias, settings.eps[1])
        self.qkv = Linear(sums.qkv, sums.qkv_bias, settings.dtype)
        self.proj = Linear(sums.proj, sums.proj_bias, settings.dtype)
        self.fc1 = Linear(sums.fc1, sums.fc1_bias, settings.dtype)
        self.fc2 = Linear(sums.fc2, sums.fc2_bias, settings.dtype)
        plan = window_plan(settings.shape, settings.window, settings.shift, tile_tokens)
        self.tiles = plan.tiles
        self.attention = PlannedAttention(settings, plan, sums.table, sums.logit_scales, self.qkv)

    def forward(self, kept: list[Tensor | None] | None) -> Tensor:
        """Appends to `kept` each tile's qkv, pre-activation and (post-norm alone) MLP output."""
        out = self.x.new_empty(self.shape)
        for tile in self.tiles:
            x, gates = tile.take(self.x), self._gates(tile)
            qkv = hidden = branch = None
            if not _is_dropped(gates[0]):
                qkv = self.qkv(x if self.post_norm else self.norm1(x))
                x = self._add(x, self.attention(qkv, tile), self.proj, self.norm1, gates[0])[0]
            if kept is None:
                del qkv
            if not _is_dropped(gates[1]):
                y = x if self.post_norm else self.norm2(x)
                y = self.fc1.with_gelu(y) if kept is None else F.gelu(hidden := self.fc1(y))
                x, branch = self._add(x, y, self.fc2, self.norm2, gates[1])
                del y
            if kept is not None:
                kept += qkv, hidden, branch
            tile.put(out.flatten(0, 2), x)
        return out

    def _add(
        self, x: Tensor, y: Tensor, layer: Linear, norm: Norm, gate: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Ends a branch with `layer(y)`. Returns the stream, and a post-norm's input."""
        if not self.post_norm:
            return layer.add_to(x, y, gate), None
        branch = layer(y)
        return _gated_sum(x, norm(branch.to(x.dtype)), gate), branch

    def backward(self, grad_out: Tensor, kept: list[Tensor | None]) -> Tensor:
        """The input's gradient. Those of the parameters add up in `self.gradients`."""
        grad_out, grad_in = grad_out.contiguous().flatten(0, 2), torch.empty_like(self.x)
        for i, tile in enumerate(self.tiles):
            x, grad, gates = tile.take(self.x), tile.take(grad_out), self._gates(tile)
            qkv, hidden, branch = kept[3 * i : 3 * i + 3] or (None, None, None)
            attention_backward = None
            if not _is_dropped(gates[0]):
                x, attention_backward = self._replay_attention(x, qkv, tile, gates[0])
            if not _is_dropped(gates[1]):
                grad = self._mlp_backward(grad, x, hidden, branch, gates[1]).add_(grad)
            if attention_backward:
                grad = attention_backward(grad).add_(grad)
            tile.put(grad_in, grad)
        return grad_in.view(self.shape)

    def _replay_attention(
        self, x: Tensor, qkv: Tensor | None, tile: Tile, gate: Tensor | None
    ) -> tuple[Tensor, Backward]:
        """The stream after the branch, and a function from its gradient to the branch's input's."""
        feed, feed_backward = self._replay_feed(x, self.norm1)
        attended, attention_backward = self.attention.replay(
            self.qkv(feed) if qkv is None else qkv, tile
        )
        if self.post_norm:
            branch, branch_backward = self.norm1.replay(self.proj(attended).to(x.dtype))
            x = _gated_sum(x, branch, gate)
        else:
            x = self.proj.add_to(x, attended, gate)

        def backward(grad: Tensor) -> Tensor:
            grad = grad if gate is None else grad * gate
            grad = self.proj.backward(branch_backward(grad) if self.post_norm else grad, attended)
            return feed_backward(self.qkv.backward(attention_backward(grad), feed))

        return x, backward

    def _mlp_backward(
        self, grad: Tensor, x: Tensor, hidden: Any, branch: Any, gate: Tensor | None
    ) -> Tensor:
        feed, feed_backward = self._replay_feed(x, self.norm2)
        hidden = self.fc1(feed) if hidden is None else hidden
        activation, grad = F.gelu(hidden), grad if gate is None else grad * gate
        if self.post_norm:
            grad = self.norm2.replay(self.fc2(activation) if branch is None else branch)[1](grad)
        grad = self.fc2.backward(grad, activation)
        del activation
        torch.ops.aten.gelu_backward.grad_input(grad, hidden, grad_input=grad)
        return feed_backward(self.fc1.backward(grad, feed))

    def _replay_feed(self, x: Tensor, norm: Norm) -> tuple[Tensor, Backward]:
        """A branch's input, and a function from its gradient to that of `x`."""
        return (x, lambda grad: grad.to(x.dtype)) if self.post_norm else norm.replay(x)

    def _gates(self, tile: Tile) -> Any:
        """Each branch's (tokens, 1) factors, or None."""
        if self.gates is None:
            return None, None
        per_image = self.shape[1] * self.shape[2]
        if tile.rows is None:
            return self.gates.repeat_interleave(per_image, 1)[..., None]
        return self.gates[:, tile.rows // per_image, None]


def _gated_sum(x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    """In the place of `branch`."""
    return (branch if gate is None else branch.mul_(gate)).add_(x)
