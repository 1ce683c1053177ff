"""The steps of an accelerator's block by PyTorch's own operations, for any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import reference
from ..reference import windows_along
from .accelerator import JoinGradients, Norm
from . import Settings, Weights

MOST_WINDOWS = 2**16 - 1  # in one call of CUDA's attention kernels
_gelu_backward = torch.ops.aten.gelu_backward.grad_input
_layer_norm_backward = torch.ops.aten.native_layer_norm_backward.default


class TorchSteps:
    """Indices are made on the device, for each call: that is cheaper than a cache that misses."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        (batch, height, width), window, shift = settings.shape, settings.window, settings.shift
        self.settings = settings
        grid = batch, windows_along(height, window), windows_along(width, window)
        self.slot_count = batch * grid[1] * grid[2] * window**2
        slots = torch.arange(self.slot_count, device=device).view(batch, -1, window**2, 1)
        self.slots = reference.from_windows(slots, height, width, window, shift).flatten()
        self.index, self.masks = _constants(window, shift, device, settings.dtype)
        self.mask_kinds = None
        if shift:
            kinds = slots.new_zeros(grid)
            kinds.select(2, -1).fill_(1)
            kinds.select(1, -1).add_(2)
            self.mask_kinds = kinds.view(-1)

    def gates(self, by_image: Tensor) -> tuple[Tensor, ...]:
        """(tokens, 1) each."""
        _, height, width = self.settings.shape
        return by_image.view(2, -1, 1).expand(-1, -1, height * width).reshape(2, -1, 1).unbind()

    def join(self, x: Tensor, branch: Any, gate: Any, norm: Norm | None) -> tuple[Tensor, Any]:
        post_norm = self.settings.post_norm
        if branch is not None:
            if norm and post_norm:
                branch = _layer_norm(branch, norm).to(x.dtype)
            x = x + branch if gate is None else x.addcmul(branch, gate)
        if post_norm or not norm:
            return x, None
        return x, _cast(_layer_norm(x, norm), self.settings.dtype)

    def join_backward(
        self, grad: Tensor, grad_feed: Any, normalised: Any, gate: Any, norm: Any, branch: bool
    ) -> JoinGradients:
        dtype, post_norm = self.settings.dtype, self.settings.post_norm
        feed = of_weight = of_bias = None
        if norm and not post_norm:
            feed, grad_feed, of_weight, of_bias = _replay_norm(grad_feed, normalised, norm)
            feed = _cast(feed, dtype)
        if grad_feed is not None:
            total = grad_feed if grad_feed.dtype == grad.dtype else torch.empty_like(grad)
            grad = torch.add(grad, grad_feed, out=total)
        if not branch:
            return JoinGradients(grad, None, None, of_weight, of_bias, feed)

        of_branch = grad
        if gate is not None:  # the product is cast as it is written
            of_branch = torch.empty_like(grad, dtype=grad.dtype if post_norm else dtype)
            torch.mul(grad, gate, out=of_branch)
        if post_norm:
            _, of_branch, of_weight, of_bias = _replay_norm(of_branch, normalised, norm)
        of_branch = _cast(of_branch, dtype)
        return JoinGradients(grad, of_branch, _total(of_branch), of_weight, of_bias, feed)

    def gelu_backward(self, grad: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _gelu_backward(grad, hidden, grad_input=grad)
        return grad, _total(grad), F.gelu(hidden)

    def to_windows(self, tokens: Tensor) -> Tensor:
        """Padding is zero, so the qkv layer gives it the bias as its key and value."""
        new = tokens.new_zeros if self.slot_count > tokens.shape[0] else tokens.new_empty
        return new(self.slot_count, tokens.shape[1]).index_put_((self.slots,), tokens)

    def from_windows(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.slots)

    def attend(self, qkv: Tensor, weights: Weights) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Keeps the bias of each kind of window, the shift's mask included."""
        bias = _cast(weights.table, self.settings.dtype).t().index_select(1, self.index[1])
        bias = bias.view(1, self.settings.heads, self.settings.window**2, -1)
        if self.mask_kinds is not None:
            bias = bias + self.masks
        return self._attend(qkv, self._of_each_window(bias), weights.logit_scales), (bias,)

    def attend_backward(self, grad: Tensor, qkv: Tensor, weights: Weights, *kept: Tensor) -> Any:
        inputs = qkv, self._of_each_window(kept[0]), weights.logit_scales
        leaves = [tensor.detach().requires_grad_() for tensor in inputs if tensor is not None]
        with torch.enable_grad():
            out = self._attend(*leaves)
        grad_qkv, bias, *scales = torch.autograd.grad(out, leaves, grad)

        bias = _total(bias).flatten(1)
        table = bias.new_zeros(weights.table.shape).index_add_(0, self.index[0], bias.t())
        return out, grad_qkv, _total(grad_qkv), table, scales[0] if scales else None

    def _of_each_window(self, bias: Tensor) -> Tensor:
        """(1 or windows, heads, tokens, tokens)"""
        if self.mask_kinds is not None:
            bias = bias.index_select(0, self.mask_kinds)
        return bias.narrow(3, 0, self.settings.window**2)

    def _attend(self, qkv: Tensor, bias: Tensor, logit_scales: Tensor | None = None) -> Tensor:
        """(slots, 3C) -> (slots, C). Split ahead of the transpose, qkv's gradient is one copy."""
        tokens = self.settings.window**2
        parts = qkv.view(self.slot_count // tokens, tokens, 3, self.settings.heads, -1).unbind(2)
        q, k, v = [part.transpose(1, 2) for part in parts]
        out = self._attention(q, k, v, bias, logit_scales)
        return out.transpose(1, 2).reshape(self.slot_count, -1)

    def _attention(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, logit_scales: Tensor | None
    ) -> Tensor:
        if q.shape[0] > MOST_WINDOWS:
            whole = q, k, v, bias.expand(len(q), -1, -1, -1)
            parts = zip(*(tensor.split(MOST_WINDOWS) for tensor in whole), strict=True)
            return torch.cat([self._attention(q, k, v, b, logit_scales) for q, k, v, b in parts])
        scale = self.settings.scale
        if logit_scales is not None:
            (q, k), scale = reference.cosine_pair(q, k, logit_scales), 1.0
        with _without_cudnn():
            return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)


@cache
def _constants(
    window: int, shift: int, device: torch.device, dtype: torch.dtype
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The table's rows, flat, and the masks of an inner, a right, a bottom and the corner window.

    The second index and the masks have rows padded to a multiple of 8, or SDPA would copy the bias.
    """
    margin = 0, -(window**2) % 8
    index = reference.relative_index(window, device)
    masks = reference.shift_mask(2 * window, 2 * window, window, shift, device).to(dtype)
    return (index.flatten(), F.pad(index, margin).flatten()), F.pad(masks, margin)[:, None]


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's attention builds a plan for each batch size, and ours is the number of windows."""
    cuda = torch.backends.cuda
    allowed = hasattr(cuda, "cudnn_sdp_enabled") and cuda.cudnn_sdp_enabled()
    if allowed:
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if allowed:
            cuda.enable_cudnn_sdp(True)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` costs the host microseconds even where it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def _total(x: Tensor) -> Tensor:
    """The sum over the first dimension, in float32 at least."""
    return x.sum(0, dtype=torch.float32 if x.itemsize < 4 else None)


def _layer_norm(x: Tensor, norm: Norm) -> Tensor:
    """In the dtype of its weight, as under autocast."""
    return torch.layer_norm(_cast(x, norm.weight.dtype), norm.weight.shape, *norm)


def _replay_norm(grad: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, ...]:
    """The output again, and the gradients of the input, the weight and the bias."""
    (weight, bias, _), x = norm, _cast(x, norm.weight.dtype)
    out, mean, rstd = torch.native_layer_norm(x, weight.shape, *norm)
    wanted = [True, True, bias is not None]
    grad = _cast(grad, x.dtype)
    return out, *_layer_norm_backward(grad, x, weight.shape, mean, rstd, weight, bias, wanted)
