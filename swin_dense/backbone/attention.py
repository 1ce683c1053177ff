"""Shifted-window attention as a module: what its variants share, and where they differ."""

from torch import Tensor, nn

from . import kernels, reference
from .options import BlockOptions


class WindowAttention(nn.Module):
    """(B, H, W, C) -> (B, H, W, C)

    A variant overrides `position_table`, and perhaps the two methods after it. Every
    backend reads those three, so a variant that leaves `forward` alone runs on all of them.
    """

    def __init__(self, width: int, num_heads: int, shifted: bool, options: BlockOptions) -> None:
        super().__init__()
        if options.backend == "triton":
            kernels.check_supported(
                window=options.window_size,
                head_dim=width // num_heads,
                attn_drop_rate=options.attn_drop_rate,
            )
        self.backend = options.backend
        self.num_heads = num_heads
        self.window_size = options.window_size
        self.shift_size = options.window_size // 2 if shifted else 0
        self.shift_small_maps = options.shift_small_maps
        self.scale = options.qk_scale or (width // num_heads) ** -0.5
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

    def geometry(self, height: int, width: int) -> tuple[Tensor, int, int]:
        """The bias table, window and shift for a map of this size."""
        table, full = self.position_table(), self.window_size
        if self.shift_small_maps or min(height, width) > full:
            return table, full, self.shift_size
        window = int(min(height, width))
        near = slice(full - window, full + window - 1)  # the offsets that a smaller window has
        return table.reshape(2 * full - 1, 2 * full - 1, -1)[near, near].flatten(0, 1), window, 0

    def forward(self, x: Tensor) -> Tensor:
        table, window, shift = self.geometry(x.shape[1], x.shape[2])
        per_head = self.logit_scale_per_head()
        if self.backend == "triton" and per_head is None:
            padding = self._qkv(x.new_zeros(1, x.shape[3]))[0]  # the bias, whatever wraps the layer
            x = kernels.window_attention(
                self._qkv(x), padding, table, self.num_heads, window, shift, self.scale
            )
            return self.proj_drop(self.proj(x))

        scale = self.scale if per_head is None else per_head
        windows = reference.to_windows(x, window, shift)
        mask = reference.shift_mask(*x.shape[1:3], window, shift, x.device) if shift else None
        windows = reference.attend(self._qkv(windows), table, window, mask, scale, self.attn_drop)
        x = reference.from_windows(self.proj(windows), *x.shape[1:3], window, shift)
        return self.proj_drop(x)

    def _qkv(self, x: Tensor) -> Tensor:
        qkv, bias = self.qkv(x), self.added_qkv_bias()
        return qkv if bias is None else qkv + bias.to(qkv.dtype)

    def extra_repr(self) -> str:
        return f"heads={self.num_heads}, window={self.window_size}, shift={self.shift_size}"
