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
    logit_scales: Tensor | None = None,
) -> Tensor:
    """Shifted-window attention from (B, H, W, 3C) to (B, H, W, C), unpadded and unshifted.

    `qkv` already includes `qkv_bias`, which is given again as the key and value of padded tokens.
    With `logit_scales`, (heads,), scores are those times the cosine, and `scale` is not read;
    the key's third of the bias is then a constant, as in V2.
    The result has the dtype of `qkv`; under autocast, the bias and the table may stay in fp32.
    """
    return attention_forward(qkv, qkv_bias, table, heads, window, shift, scale, logit_scales)[0]


def attention_forward(
    qkv: Tensor,
    qkv_bias: Tensor | None,
    table: Tensor,
    heads: int,
    window: int,
    shift: int,
    scale: float,
    logit_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`window_attention`, and the (B, H, W, heads) log-sums that `attention_backward` needs."""
    check_call(qkv, qkv_bias, table, heads, window, shift, scale, logit_scales)
    from . import launch

    return launch.forward(qkv, qkv_bias, table, heads, window, shift, scale, logit_scales)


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
    logit_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `qkv`, and in fp32 of the table and the scales."""
    check_call(qkv, qkv_bias, table, heads, window, shift, scale, logit_scales)
    out_shape = (*qkv.shape[:3], qkv.shape[3] // 3)
    check_tensor("grad_out", grad_out, out_shape, qkv.device)
    check_tensor("out", out, out_shape, qkv.device)
    check_tensor("log_sums", log_sums, (*qkv.shape[:3], heads), qkv.device)
    from . import launch

    grad_qkv, grad_table, grad_scales = launch.backward(
        grad_out, out, log_sums, qkv, qkv_bias, table, heads, window, shift, scale, logit_scales
    )
    return grad_qkv, grad_table, log_sums.new_empty(0) if grad_scales is None else grad_scales


def bias_gradient(grad_qkv: Tensor, grad_out: Tensor) -> Tensor:
    """Of the qkv bias, through real and padded tokens together. Both inputs have a row a token.

    A query's weights sum to 1. So a bias on all values passes straight to the output, and a bias
    on all keys changes nothing. The kernel therefore needs no sums over the padding.
    """
    channels = grad_out.shape[1]
    total = grad_out.new_zeros(3 * channels, dtype=torch.float32)
    torch.sum(grad_qkv[:, :channels], 0, dtype=total.dtype, out=total[:channels])
    torch.sum(grad_out, 0, dtype=total.dtype, out=total[2 * channels :])
    return total


def _forward_shapes(
    qkv: Tensor, qkv_bias: Tensor | None, table: Tensor, heads: int, *_: Any
) -> tuple[Tensor, Tensor]:
    out = qkv.new_empty((*qkv.shape[:3], qkv.shape[3] // 3))
    return out, qkv.new_empty((*qkv.shape[:3], heads), dtype=torch.float32)


def _backward_shapes(
    grad_out: Tensor, out: Tensor, log_sums: Tensor, qkv: Tensor, _: Any, table: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    scales = table.shape[1] if isinstance(rest[-1], Tensor) else 0
    return qkv.new_empty(qkv.shape), log_sums.new_empty(table.shape), log_sums.new_empty(scales)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:3], inputs[-1])
    ctx.geometry = inputs[3:-1]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, logit_scales = ctx.saved_tensors
    arguments = *tensors, *ctx.geometry, logit_scales
    grad_qkv, table, scales = attention_backward(grad_out, *arguments)
    rows = grad_qkv.flatten(0, 2)  # these reach the bias by the qkv layer
    of_padding = bias_gradient(rows, grad_out.flatten(0, 2)) - rows.sum(0, dtype=torch.float32)
    grads = grad_qkv, of_padding, table, *[None] * len(ctx.geometry), scales
    # torch lists no argument that was left at its default.
    return tuple(g if need else None for g, need in zip(grads, ctx.needs_input_grad, strict=False))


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

    # What a launch is on `meta` tensors: it does nothing, and a dispatch mode can count it.
    torch.library.define(
        "swin_dense::triton_launch", "(str kernel, Tensor[] tensors, int flops) -> ()"
    )
    torch.library.impl("swin_dense::triton_launch", "meta", lambda kernel, tensors, flops: None)
