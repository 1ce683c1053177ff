"""Swin-Mixer (arXiv 2103.14030, table 10): a learned matrix for each head in place of attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..block import Block
from ..indices import slots_of_tokens, tokens_of_slots, with_padding_token
from ..options import BlockOptions, refuse
from ..reference import fit_window


class SpatialMlp(nn.Module):
    """(B, H, W, C) -> (B, H, W, C). A head's channels share its matrix and its bias."""

    def __init__(self, width: int, num_heads: int, shifted: bool, options: BlockOptions) -> None:
        super().__init__()
        for name, default in dict(qkv_bias=True, qk_scale=None, attn_drop_rate=0).items():
            if getattr(options, name) != default:
                refuse(name, getattr(options, name), "the Mixer has no attention")
        if options.backend == "triton":
            refuse("backend", "triton", "the kernel computes attention, and the Mixer has none")
        self.num_heads = num_heads
        self.window_size = options.window_size
        self.shift_size = options.window_size // 2 if shifted else 0
        self.shift_small_maps = options.shift_small_maps
        tokens = options.window_size**2
        # Shaped as the authors' grouped Conv1d: (head and output token, input token, 1).
        self.weight = nn.Parameter(torch.empty(num_heads * tokens, tokens, 1).normal_(std=0.02))
        self.bias = nn.Parameter(torch.zeros(num_heads * tokens))

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, channels = x.shape
        window, heads, tokens = self.window_size, self.num_heads, self.window_size**2
        shift = self.shift_size
        if not self.shift_small_maps:  # the weights fix the window, so a small map is padded to it
            _, shift = fit_window(window, shift, height, width)
        margin = (window - shift) % window  # the grid moves by padding, not by rolling
        grid = height + margin, width + margin, window, 0, x.device
        x = with_padding_token(F.pad(x, (0, 0, margin, 0, margin, 0)))
        windows = x.index_select(1, tokens_of_slots(*grid).flatten())

        by_head = windows.reshape(-1, tokens, heads, channels // heads).permute(2, 1, 0, 3)
        mixed = torch.baddbmm(  # (heads, tokens, windows * C / heads)
            self.bias.view(heads, tokens, 1),
            self.weight.view(heads, tokens, tokens),
            by_head.flatten(2),
        )
        mixed = mixed.reshape(heads, tokens, -1, channels // heads).permute(2, 1, 0, 3)
        x = mixed.reshape(windows.shape).index_select(1, slots_of_tokens(*grid))
        return x.reshape(batch, height + margin, width + margin, channels)[:, margin:, margin:]

    def extra_repr(self) -> str:
        return f"heads={self.num_heads}, window={self.window_size}, shift={self.shift_size}"


class MixerBlock(Block):
    mixer_type = SpatialMlp
    mixer_name = "spatial_mlp"
