"""Shifted-window attention as fused Triton kernels. docs/kernel.md has the derivation.

Read in this order: coordinates, tiles, forward, backward (the GPU code), then launch and op.
Importing this package does not import Triton; the first call does.
"""

from .op import attention_backward, attention_forward, window_attention
from .support import check_device, check_installed, check_model

__all__ = [
    "attention_backward",
    "attention_forward",
    "check_device",
    "check_installed",
    "check_model",
    "window_attention",
]
