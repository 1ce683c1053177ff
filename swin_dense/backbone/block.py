"""The Swin block: its parameters, and the choice of how to compute it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops.modes import is_recording, is_stock, matmul_dtype
from . import kernels
from .fast.attention import Geometry
from .fast.fused import Settings, fused_block
from .options import BlockOptions
from .reference import shifted_window_attention


class WindowAttention(nn.Module):
    def __init__(self, width: int, num_heads: int, shifted: bool, options: BlockOptions) -> None:
        super().__init__()
        if options.backend == "triton":
            kernels.check_supported(
                window=options.window_size,
                head_dim=width // num_heads,
                attn_drop_rate=options.attn_drop_rate,
            )
        self.num_heads = num_heads
        self.window_size = options.window_size
        self.shift_size = options.window_size // 2 if shifted else 0
        self.shift_small_maps = options.shift_small_maps
        self.scale = options.qk_scale or (width // num_heads) ** -0.5
        offsets = (2 * options.window_size - 1) ** 2
        self.relative_position_bias_table = nn.Parameter(torch.zeros(offsets, num_heads))
        self.qkv = nn.Linear(width, 3 * width, bias=options.qkv_bias)
        self.attn_drop = nn.Dropout(options.attn_drop_rate)
        self.proj = nn.Linear(width, width)
        self.proj_drop = nn.Dropout(options.drop_rate)

    def geometry(self, height: int, width: int) -> tuple[Tensor, int, int]:
        """The bias table, window and shift for a map of this size."""
        table, full = self.relative_position_bias_table, self.window_size
        if self.shift_small_maps or min(height, width) > full:
            return table, full, self.shift_size
        window = int(min(height, width))
        near = slice(full - window, full + window - 1)  # the offsets that a smaller window has
        return table.view(2 * full - 1, 2 * full - 1, -1)[near, near].flatten(0, 1), window, 0

    def forward(self, x: Tensor, backend: str = "reference") -> Tensor:
        table, window, shift = self.geometry(x.shape[1], x.shape[2])
        if backend != "triton":
            return self.proj_drop(shifted_window_attention(x, self, table, window, shift))
        padding = self.qkv(x.new_zeros(1, x.shape[3]))[0]  # the bias, whatever wraps the layer
        x = kernels.window_attention(
            self.qkv(x), padding, table, self.num_heads, window, shift, self.scale
        )
        return self.proj_drop(self.proj(x))

    def extra_repr(self) -> str:
        return f"heads={self.num_heads}, window={self.window_size}, shift={self.shift_size}"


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
    """(B, H, W, C) -> (B, H, W, C)"""

    def __init__(
        self, width: int, num_heads: int, shifted: bool, drop_path: float, options: BlockOptions
    ) -> None:
        super().__init__()
        self.backend = options.backend
        self.with_cp = options.with_cp
        self.drop_path = drop_path
        self.norm1: Any = options.norm(width)
        self.attn = WindowAttention(width, num_heads, shifted, options)
        self.norm2: Any = options.norm(width)
        self.mlp = Mlp(width, options)

    def forward(self, x: Tensor) -> Tensor:
        gates = self._draw_gates(x)
        if self._can_fuse(x):
            return self._fused(x, gates)
        if self.with_cp and torch.is_grad_enabled():
            return checkpoint(self._layer_by_layer, x, gates, use_reentrant=False)
        return self._layer_by_layer(x, gates)

    def _layer_by_layer(self, x: Tensor, gates: Tensor | None) -> Tensor:
        branch = self.attn(self.norm1(x), self.backend)
        x = x + (branch if gates is None else branch * gates[0, :, None, None, None])
        branch = self.mlp(self.norm2(x))
        return x + (branch if gates is None else branch * gates[1, :, None, None, None])

    def _fused(self, x: Tensor, gates: Tensor | None) -> Tensor:
        attn, mlp = self.attn, self.mlp
        batch, height, width, _ = x.shape
        table, window, shift = attn.geometry(height, width)
        settings = Settings(
            Geometry((batch, height, width), attn.num_heads, window, shift, attn.scale),
            eps=(self.norm1.eps, self.norm2.eps),
            dtype=matmul_dtype(attn.qkv.weight),
            triton=self.backend == "triton",
            with_cp=self.with_cp,
        )
        layers = self.norm1, attn.qkv, attn.proj, self.norm2, mlp.fc1, mlp.fc2
        parameters = (tensor for layer in layers for tensor in (layer.weight, layer.bias))
        return fused_block(x, gates, settings, table, *parameters)

    def _can_fuse(self, x: Tensor) -> bool:
        """The fused form knows the paper's layers alone, and calls none of them."""
        if self.backend == "reference" or is_recording():
            return False
        attn, mlp = self.attn, self.mlp
        return (
            x.device.type in ("cpu", "cuda")
            and x.numel() > 0
            and is_stock(attn, WindowAttention)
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
