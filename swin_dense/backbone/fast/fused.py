"""A whole block as one step of autograd, computed tile by tile.

Windows do not meet within a block, so a tile of them goes through both branches while it is in
the cache. Of each token, training keeps the input (C numbers), qkv (3C) and the MLP's
pre-activation (4C). The backward pass recomputes the rest, which takes one small matmul.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from .attention import Geometry, KernelAttention, PlannedAttention
from .layers import Linear, Norm, Sum
from .plan import WHOLE_BATCH, Tile, window_plan

CPU_TILE_TOKENS = 1024  # for each thread
GPU_TILE_TOKENS = 2**19  # most batches are one tile: smaller ones would only add launches


@dataclass(frozen=True)
class Settings:
    geometry: Geometry
    eps: tuple[float, float]  # of the two norms
    dtype: torch.dtype  # of the matmuls
    triton: bool
    with_cp: bool  # keep the input alone


def fused_block(
    x: Tensor, gates: Tensor | None, settings: Settings, *parameters: Tensor | None
) -> Tensor:
    """(B, H, W, C) -> (B, H, W, C)

    `gates` is drop path's (2, B). `parameters` are the bias table, then the weight and the bias
    of norm1, qkv, proj, norm2, fc1 and fc2.
    """
    inputs = x, *parameters
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
        return _Differentiable.apply(x, gates, settings, *parameters)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        return _Pass(x, gates, settings, parameters, _tile_tokens(x)).forward(None)


def _tile_tokens(x: Tensor) -> int:
    return CPU_TILE_TOKENS * torch.get_num_threads() if x.device.type == "cpu" else GPU_TILE_TOKENS


def _is_dropped(gate: Tensor | None) -> bool:
    """Whether drop path discards a branch for a whole tile. A GPU would stall on the question."""
    return gate is not None and gate.device.type == "cpu" and not gate.any()


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gates: Tensor | None, settings: Settings, *parameters: Tensor | None
    ) -> Tensor:
        ctx.settings, ctx.count, ctx.tile_tokens = settings, len(parameters), _tile_tokens(x)
        kept: list[Tensor | None] = []
        with torch.autocast(x.device.type, enabled=False):
            block = _Pass(x, gates, settings, parameters, ctx.tile_tokens)
            out = block.forward(None if settings.with_cp else kept)
        ctx.save_for_backward(x, gates, *parameters, *kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, *rest = ctx.saved_tensors
        parameters, kept = rest[: ctx.count], rest[ctx.count :]
        with torch.autocast(x.device.type, enabled=False):
            block = _Pass(x, gates, ctx.settings, parameters, ctx.tile_tokens)
            grad_x = block.backward(grad, kept)
        return grad_x, None, None, *(total.result() for total in block.gradients)


class _Pass:
    """One pass over a block's tiles, forwards or backwards."""

    def __init__(
        self, x: Tensor, gates: Tensor | None, settings: Settings, parameters: Any, tile_tokens: int
    ) -> None:
        self.shape, self.x = x.shape, x.contiguous().flatten(0, 2)
        self.gates = gates
        self.gradients = [Sum(parameter) for parameter in parameters]
        self.table, *sums = self.gradients
        norm1, qkv, proj, norm2, fc1, fc2 = zip(sums[::2], sums[1::2], strict=True)
        dtype, geometry = settings.dtype, settings.geometry
        self.norm1, self.norm2 = Norm(*norm1, settings.eps[0]), Norm(*norm2, settings.eps[1])
        self.qkv, self.proj = Linear(*qkv, dtype), Linear(*proj, dtype)
        self.fc1, self.fc2 = Linear(*fc1, dtype), Linear(*fc2, dtype)

        self.attention: KernelAttention | PlannedAttention
        if settings.triton:
            self.tiles: tuple[Tile, ...] = (WHOLE_BATCH,)
            self.attention = KernelAttention(geometry, parameters[0], self.qkv.bias)
        else:
            plan = window_plan(
                geometry.shape, geometry.window, geometry.shift, tile_tokens, x.device
            )
            self.tiles = plan.tiles
            self.attention = PlannedAttention(
                geometry, plan, parameters[0].to(dtype), self.qkv.bias
            )

    def forward(self, kept: list[Tensor | None] | None) -> Tensor:
        """Appends to `kept` each tile's qkv and pre-activation, or None for a dropped branch."""
        out = self.x.new_empty(self.shape)
        for tile in self.tiles:
            x, gates = tile.take(self.x), self._gates(tile)
            qkv = hidden = None
            if not _is_dropped(gates[0]):
                qkv = self.qkv(self.norm1(x))
                x = self.proj.add_to(x, self.attention(qkv, tile), gates[0])
            if kept is None:
                del qkv
                if not _is_dropped(gates[1]):
                    x = self.fc2.add_to(x, self.fc1.with_gelu(self.norm2(x)), gates[1])
            else:
                if not _is_dropped(gates[1]):
                    hidden = self.fc1(self.norm2(x))
                    x = self.fc2.add_to(x, F.gelu(hidden), gates[1])
                kept += qkv, hidden
            tile.put(out.flatten(0, 2), x)
        return out

    def backward(self, grad_out: Tensor, kept: list[Tensor | None]) -> Tensor:
        """The input's gradient. Those of the parameters add up in `self.gradients`."""
        grad_out, grad_in = grad_out.contiguous().flatten(0, 2), torch.empty_like(self.x)
        for i, tile in enumerate(self.tiles):
            x, grad, gates = tile.take(self.x), tile.take(grad_out), self._gates(tile)
            qkv, hidden = kept[2 * i : 2 * i + 2] or (None, None)
            attention_backward = None
            if not _is_dropped(gates[0]):
                attended, attention_backward = self._replay_attention(x, qkv, tile, gates[0])
            if not _is_dropped(gates[1]):
                if attention_backward:
                    x = self.proj.add_to(x, attended, gates[0])
                grad = self._mlp_backward(grad, x, hidden, gates[1]).add_(grad)
            if attention_backward:
                grad = attention_backward(grad).add_(grad)
            tile.put(grad_in, grad)
        return grad_in.view(self.shape)

    def _replay_attention(
        self, x: Tensor, qkv: Tensor | None, tile: Tile, gate: Tensor | None
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The projection's input, and a function from the branch's gradient to that of `x`."""
        normed, norm_backward = self.norm1.replay(x)
        qkv = self.qkv(normed) if qkv is None else qkv
        attended, attention_backward = self.attention.replay(qkv, tile)

        def backward(grad: Tensor) -> Tensor:
            grad = self.proj.backward(grad, attended, gate)
            grad, grad_padding, grad_table = attention_backward(grad)
            self.table.add(grad_table)
            if grad_padding is not None:
                self.qkv.grad_bias.add(grad_padding)
            return norm_backward(self.qkv.backward(grad, normed))

        return attended, backward

    def _mlp_backward(
        self, grad: Tensor, x: Tensor, hidden: Tensor | None, gate: Tensor | None
    ) -> Tensor:
        normed, norm_backward = self.norm2.replay(x)
        hidden = self.fc1(normed) if hidden is None else hidden
        grad = self.fc2.backward(grad, F.gelu(hidden), gate)
        torch.ops.aten.gelu_backward.grad_input(grad, hidden, grad_input=grad)
        return norm_backward(self.fc1.backward(grad, normed))

    def _gates(self, tile: Tile) -> Any:
        """Each branch's (tokens, 1) factors, or None."""
        if self.gates is None:
            return None, None
        per_image = self.shape[1] * self.shape[2]
        if tile.rows is None:
            return self.gates.repeat_interleave(per_image, 1)[..., None]
        return self.gates[:, tile.rows // per_image, None]
