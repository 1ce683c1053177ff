"""The Swin block: its parameters, and the choice of how to compute it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops.modes import is_recording, is_stock, matmul_dtype
from .attention import WindowAttention
from .fast.attention import Geometry
from .fast.fused import Settings, fused_block
from .options import BlockOptions


class Mlp(nn.Module):
    def __init__(self, width: int, options: BlockOptions) -> None:
        super().__init__()
        hidden = int(width * options.mlp_ratio)
        self.fc1 = nn.Linear(width, hidden)
        self.act = options.activation()
        self.fc2 = nn.Linear(hidden, width)
        self.drop = nn.Dropout(options.drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.fc2(self.drop(self.act(self.fc1(x)))))


class Block(nn.Module):
    """(B, H, W, C) -> (B, H, W, C): a branch that mixes tokens, then an MLP.

    A variant sets the class attributes. Its mixer takes (width, num_heads, shifted, options).
    """

    mixer_type: Callable[[int, int, bool, BlockOptions], nn.Module]
    mixer_name = "attn"
    post_norm = False  # True: each norm follows its branch

    def __init__(
        self, width: int, num_heads: int, shifted: bool, drop_path: float, options: BlockOptions
    ) -> None:
        super().__init__()
        self.backend = options.backend
        self.with_cp = options.with_cp
        self.drop_path = drop_path
        self.norm1: Any = options.norm(width)
        self.add_module(self.mixer_name, type(self).mixer_type(width, num_heads, shifted, options))
        self.norm2: Any = options.norm(width)
        self.mlp = Mlp(width, options)

    def adjust_initial_weights(self) -> None:
        """For a variant, after the network has drawn every linear layer and position table."""

    def forward(self, x: Tensor) -> Tensor:
        gates = self._draw_gates(x)
        if self._can_fuse(x):
            return self._fused(x, gates)
        if self.with_cp and torch.is_grad_enabled():
            return checkpoint(self._layer_by_layer, x, gates, use_reentrant=False)
        return self._layer_by_layer(x, gates)

    def _layer_by_layer(self, x: Tensor, gates: Tensor | None) -> Tensor:
        branches = (self.norm1, getattr(self, self.mixer_name)), (self.norm2, self.mlp)
        for i, (norm, layer) in enumerate(branches):
            branch = norm(layer(x)) if self.post_norm else layer(norm(x))
            x = x + (branch if gates is None else branch * gates[i, :, None, None, None])
        return x

    def _fused(self, x: Tensor, gates: Tensor | None) -> Tensor:
        attn, mlp = getattr(self, self.mixer_name), self.mlp
        batch, height, width, _ = x.shape
        window, shift = attn.geometry(height, width)
        settings = Settings(
            Geometry((batch, height, width), attn.num_heads, window, shift, attn.scale),
            eps=(self.norm1.eps, self.norm2.eps),
            dtype=matmul_dtype(attn.qkv.weight),
            triton=attn.backend_for(x) == "triton",
            with_cp=self.with_cp,
        )
        layers = self.norm1, attn.qkv, attn.proj, self.norm2, mlp.fc1, mlp.fc2
        parameters = (tensor for layer in layers for tensor in (layer.weight, layer.bias))
        return fused_block(x, gates, settings, attn.table_for(window), *parameters)

    def _can_fuse(self, x: Tensor) -> bool:
        """The fused form knows the paper's layers alone, and calls none of them."""
        if self.backend == "reference" or is_recording():
            return False
        attn, mlp = getattr(self, self.mixer_name), self.mlp
        return (
            x.device.type in ("cpu", "cuda")
            and x.numel() > 0
            and type(attn).forward is WindowAttention.forward
            and is_stock(attn, type(attn))
            and not self.post_norm
            and is_stock(mlp, Mlp)
            and all(is_stock(norm, nn.LayerNorm) for norm in (self.norm1, self.norm2))
            and all(is_stock(fc, nn.Linear) for fc in (attn.qkv, attn.proj, mlp.fc1, mlp.fc2))
            and is_stock(mlp.act, nn.GELU)
            and mlp.act.approximate == "none"
            and all(
                is_stock(drop, nn.Dropout) and not (drop.training and drop.p)
                for drop in (attn.attn_drop, attn.proj_drop, mlp.drop)
            )
        )

    def _draw_gates(self, x: Tensor) -> Tensor | None:
        """Drop path, (2, B): for each branch and image, 0 or 1 / the chance of being kept."""
        if not self.training or not self.drop_path:
            return None
        keep = 1 - self.drop_path
        draws = torch.stack([torch.rand(x.shape[0], device=x.device) for _ in range(2)])
        return (draws >= self.drop_path).to(x.dtype) / keep

    def extra_repr(self) -> str:
        return f"drop_path={self.drop_path:.3g}, backend={self.backend!r}"
