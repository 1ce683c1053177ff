"""Shifted-window attention as a module: what its variants share, and where they differ."""

import torch
from torch import Tensor, nn

from ..errors import ConfigError
from ..ops.modes import is_exporting, is_recording, matmul_dtype, on_accelerator
from . import indices, kernels, record, reference
from .options import BlockOptions


class WindowAttention(nn.Module):
    """(B, H, W, C) -> (B, H, W, C)

    A variant overrides `position_table`, and perhaps the two methods after it. Every
    backend reads those three, so a variant that leaves `forward` alone runs on all of them.
    """

    def __init__(self, width: int, num_heads: int, shifted: bool, options: BlockOptions) -> None:
        super().__init__()
        if options.backend == "triton":
            kernels.check_model(options.window_size, width // num_heads, options.attn_drop_rate)
            kernels.check_installed()
        self.backend = options.backend
        self.workload: record.Workload | None = None  # the network sets it
        self.num_heads, self.head_dim = num_heads, width // num_heads
        self.window_size = options.window_size
        self.shift_size = options.window_size // 2 if shifted else 0
        self.shift_small_maps = options.shift_small_maps
        self.scale = options.qk_scale or self.head_dim**-0.5
        self.qkv = nn.Linear(width, 3 * width, bias=options.qkv_bias)
        self.attn_drop = nn.Dropout(options.attn_drop_rate)
        self.proj = nn.Linear(width, width)
        self.proj_drop = nn.Dropout(options.drop_rate)

    def position_table(self) -> Tensor:
        """((2 * window_size - 1) ** 2, heads): the bias for each offset, query minus key."""
        raise NotImplementedError

    def logit_scale_per_head(self) -> Tensor | None:
        """(heads,) to scale the cosine of query and key. None scales their product by `scale`."""
        return None

    def added_qkv_bias(self) -> Tensor | None:
        """(3C,), for a variant whose `qkv` layer has no bias of its own."""
        return None

    def fits_kernels(self) -> bool:
        try:
            kernels.check_model(self.window_size, self.head_dim, self.attn_drop.p)
        except ConfigError:
            return False
        return True

    def backend_for(self, x: Tensor) -> str:
        """The backend that takes this input, with "auto" decided."""
        if is_exporting():  # other runtimes do not have our kernels, so the layers are called
            return "reference"
        if self.backend != "auto":
            return self.backend
        if is_recording() or not (self.workload and on_accelerator(x)) or x.dtype == torch.float64:
            return "torch"
        return record.backend_for(record.Key(x.device, matmul_dtype(x), self.workload))

    def geometry(self, height: int, width: int) -> tuple[int, int]:
        """The window and the shift on a map of this size."""
        if self.shift_small_maps:
            return self.window_size, self.shift_size
        return reference.fit_window(self.window_size, self.shift_size, height, width)

    def table_for(self, window: int) -> Tensor:
        """The rows of `position_table` that a window of this size has."""
        table, full = self.position_table(), self.window_size
        if window == full:
            return table
        near = slice(full - window, full + window - 1)
        return table.reshape(2 * full - 1, 2 * full - 1, -1)[near, near].flatten(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        _, height, width, channels = x.shape
        window, shift = self.geometry(height, width)
        grid, per_head = (height, width, window, shift), self.logit_scale_per_head()
        if self.backend_for(x) == "triton":
            padding = self._qkv(x.new_zeros(1, channels))[0]  # the bias, whatever wraps the layer
            table, geometry = self.table_for(window), (self.num_heads, window, shift, self.scale)
            x = kernels.window_attention(self._qkv(x), padding, table, *geometry, per_head)
            return self.proj_drop(self.proj(x))

        index = reference.relative_index(window, x.device, self.window_size)
        bias = reference.position_bias(self.position_table(), index)
        mask = reference.shift_mask(*grid, x.device) if self.shift_size else None
        scale = self.scale if per_head is None else per_head
        if is_exporting():
            qkv = self._qkv(indices.with_padding_token(x))
            x = indices.attend_by_gathers(qkv, grid, bias, mask, scale, self.attn_drop)
            return self.proj_drop(self.proj(x))
        qkv = self._qkv(reference.to_windows(x, window, shift))
        windows = self.proj(reference.attend(qkv, bias, mask, scale, self.attn_drop))
        return self.proj_drop(reference.from_windows(windows, *grid))

    def _qkv(self, x: Tensor) -> Tensor:
        qkv, bias = self.qkv(x), self.added_qkv_bias()
        return qkv if bias is None else qkv + bias.to(qkv.dtype)

    def extra_repr(self) -> str:
        return f"heads={self.num_heads}, window={self.window_size}, shift={self.shift_size}"
