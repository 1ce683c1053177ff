"""A block's fused Triton kernels. docs/kernel.md has the derivation.

The GPU code is in tiles, forward and backward for attention, and in rows for the rest.
Importing this package does not import Triton; the first call does.
"""

from .op import attention_backward, attention_forward, window_attention
from .support import check_device, check_installed, check_model, uses_tf32

__all__ = [
    "attention_backward",
    "attention_forward",
    "check_device",
    "check_installed",
    "check_model",
    "uses_tf32",
    "window_attention",
]
