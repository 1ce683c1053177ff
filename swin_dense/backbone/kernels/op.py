"""The kernels as PyTorch custom ops, which autograd and `torch.compile` treat as single steps."""

from typing import Any

import torch
from torch import Tensor

from .support import HAS_CUSTOM_OPS, check_call, check_tensor


def window_attention(
    qkv: Tensor,
    qkv_bias: Tensor | None,
    table: Tensor,
    heads: int,
    window: int,
    shift: int,
    scale: float,
) -> Tensor:
    """Shifted-window attention from (B, H, W, 3C) to (B, H, W, C), unpadded and unshifted.

    `qkv` already includes `qkv_bias`, which is given again as the key and value of padded tokens.
    The result has the dtype of `qkv`; under autocast, the bias and the table may stay in fp32.
    """
    return attention_forward(qkv, qkv_bias, table, heads, window, shift, scale)[0]


def attention_forward(
    qkv: Tensor,
    qkv_bias: Tensor | None,
    table: Tensor,
    heads: int,
    window: int,
    shift: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """`window_attention`, and the (B, H, W, heads) log-sums that `attention_backward` needs."""
    check_call(qkv, qkv_bias, table, heads, window, shift)
    from . import launch

    return launch.forward(qkv, qkv_bias, table, heads, window, shift, scale)


def attention_backward(
    grad_out: Tensor,
    out: Tensor,
    log_sums: Tensor,
    qkv: Tensor,
    qkv_bias: Tensor | None,
    table: Tensor,
    heads: int,
    window: int,
    shift: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `qkv`, of `qkv_bias` (the padded tokens' share alone) and of `table`."""
    check_call(qkv, qkv_bias, table, heads, window, shift)
    out_shape = (*qkv.shape[:3], qkv.shape[3] // 3)
    check_tensor("grad_out", grad_out, out_shape, qkv.device)
    check_tensor("out", out, out_shape, qkv.device)
    check_tensor("log_sums", log_sums, (*qkv.shape[:3], heads), qkv.device)
    from . import launch

    return launch.backward(
        grad_out, out, log_sums, qkv, qkv_bias, table, heads, window, shift, scale
    )


def _forward_shapes(
    qkv: Tensor, qkv_bias: Tensor | None, table: Tensor, heads: int, *_: Any
) -> tuple[Tensor, Tensor]:
    out = qkv.new_empty((*qkv.shape[:3], qkv.shape[3] // 3))
    return out, qkv.new_empty((*qkv.shape[:3], heads), dtype=torch.float32)


def _backward_shapes(
    grad_out: Tensor,
    out: Tensor,
    log_sums: Tensor,
    qkv: Tensor,
    qkv_bias: Tensor | None,
    table: Tensor,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_bias = (table if qkv_bias is None else qkv_bias).new_empty(qkv.shape[3])
    return qkv.new_empty(qkv.shape), grad_bias, table.new_empty(table.shape)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:3])
    ctx.geometry = inputs[3:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grad_qkv, grad_bias, grad_table = attention_backward(
        grad_out, *ctx.saved_tensors, *ctx.geometry
    )
    grad_bias_or_none = grad_bias if ctx.needs_input_grad[1] else None
    return grad_qkv, grad_bias_or_none, grad_table, None, None, None, None


if HAS_CUSTOM_OPS:  # on an older torch, `check_installed` refuses the backend
    _forward = torch.library.custom_op(
        "swin_dense::window_attention", attention_forward, mutates_args=()
    )
    _backward = torch.library.custom_op(
        "swin_dense::window_attention_backward", attention_backward, mutates_args=()
    )
    _forward.register_fake(_forward_shapes)
    _backward.register_fake(_backward_shapes)
    _forward.register_autograd(_differentiate, setup_context=_save)
    attention_forward, attention_backward = _forward, _backward
