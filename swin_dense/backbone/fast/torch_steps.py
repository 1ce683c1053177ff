"""The steps of an accelerator's block by PyTorch's own operations, for any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import reference
from ..indices import windows_along
from .accelerator import JoinGradients, Norm
from .settings import Settings, Weights

MOST_WINDOWS = 2**16 - 1  # in one call of CUDA's attention kernels


class TorchSteps:
    """Indices are made on the device, for each call: that is cheaper than a cache that misses."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        (batch, height, width), window, shift = settings.shape, settings.window, settings.shift
        self.settings, self.by_image = settings, (batch, -1)
        grid = batch, windows_along(height, window), windows_along(width, window)
        self.slot_count = batch * grid[1] * grid[2] * window**2
        slots = torch.arange(self.slot_count, device=device).view(batch, -1, window**2, 1)
        self.slots = reference.from_windows(slots, height, width, window, shift).flatten()
        self.index, self.masks = _constants(window, shift, device, settings.dtype)
        self.mask_kinds = None
        if shift:
            kinds = slots.new_zeros(grid)
            kinds[:, :, -1].fill_(1)
            kinds[:, -1].add_(2)
            self.mask_kinds = kinds.view(-1)

    def join(self, x: Tensor, branch: Any, gate: Any, norm: Norm | None) -> tuple[Tensor, Any]:
        post_norm = self.settings.post_norm
        if branch is not None:
            if norm and post_norm:
                branch = _layer_norm(branch, norm).to(x.dtype)
            if gate is None:
                x = x + branch
            else:
                x = x.view(self.by_image).addcmul(branch.view(self.by_image), gate).view(x.shape)
        return x, _layer_norm(x, norm).to(self.settings.dtype) if norm and not post_norm else None

    def join_backward(
        self, grad: Tensor, grad_feed: Any, normalised: Any, gate: Any, norm: Any, branch: bool
    ) -> JoinGradients:
        dtype, post_norm = self.settings.dtype, self.settings.post_norm
        feed = of_weight = of_bias = None
        if norm and not post_norm:
            feed, grad_feed, of_weight, of_bias = _replay_norm(grad_feed, normalised, norm)
            feed = feed.to(dtype)
        if grad_feed is not None:
            grad = torch.add(grad, grad_feed, out=torch.empty_like(grad))
        if not branch:
            return JoinGradients(grad, None, None, of_weight, of_bias, feed)

        of_branch = grad
        if gate is not None:  # the product is cast as it is written
            of_branch = torch.empty_like(grad, dtype=grad.dtype if post_norm else dtype)
            torch.mul(grad.view(self.by_image), gate, out=of_branch.view(self.by_image))
        if post_norm:
            _, of_branch, of_weight, of_bias = _replay_norm(of_branch, normalised, norm)
        of_branch = of_branch.to(dtype)
        return JoinGradients(grad, of_branch, _total(of_branch), of_weight, of_bias, feed)

    def gelu_backward(self, grad: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        torch.ops.aten.gelu_backward.grad_input(grad, hidden, grad_input=grad)
        return grad, _total(grad), F.gelu(hidden)

    def to_windows(self, tokens: Tensor) -> Tensor:
        """Padding is zero, so the qkv layer gives it the bias as its key and value."""
        new = tokens.new_zeros if self.slot_count > tokens.shape[0] else tokens.new_empty
        return new(self.slot_count, tokens.shape[1]).index_put_((self.slots,), tokens)

    def from_windows(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.slots)

    def attend(self, qkv: Tensor, weights: Weights) -> tuple[Tensor, tuple[Tensor, ...]]:
        q, k, v = self._heads(qkv, 3)
        return _rows(self._attention(q, k, v, self._bias(weights.table), weights.logit_scales)), ()

    def attend_backward(self, grad: Tensor, qkv: Tensor, weights: Weights, *kept: Tensor) -> Any:
        inputs = *self._heads(qkv, 3), self._bias(weights.table), weights.logit_scales
        leaves = [tensor.detach().requires_grad_() for tensor in inputs if tensor is not None]
        with torch.enable_grad():
            out = self._attention(*leaves)
        q, k, v, bias, *scales = torch.autograd.grad(out, leaves, self._heads(grad, 1))
        grad_qkv = torch.stack([part.transpose(1, 2) for part in (q, k, v)], 2).view(qkv.shape)

        bias = _total(bias).flatten(1)
        table = bias.new_zeros(weights.table.shape)
        table.index_add_(0, self.index[0], bias.t())
        return _rows(out.detach()), grad_qkv, _total(grad_qkv), table, scales[0] if scales else None

    def _heads(self, rows: Tensor, parts: int) -> tuple[Tensor, ...]:
        """(slots, parts * C) -> parts of (windows, heads, window ** 2, C / heads)"""
        tokens = self.settings.window**2
        windows = rows.view(rows.shape[0] // tokens, tokens, parts, self.settings.heads, -1)
        return windows.permute(2, 0, 3, 1, 4).unbind()

    def _bias(self, table: Tensor) -> Tensor:
        """(1 or windows, heads, tokens, tokens), the shift's mask included."""
        tokens = self.settings.window**2
        bias = table.to(self.settings.dtype).t().index_select(1, self.index[1])
        bias = bias.view(1, self.settings.heads, tokens, -1)
        if self.mask_kinds is not None:
            bias = (bias + self.masks).index_select(0, self.mask_kinds)
        return bias[..., :tokens]

    def _attention(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, logit_scales: Tensor | None = None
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


def _rows(heads: Tensor) -> Tensor:
    """(windows, heads, tokens, C / heads) -> (slots, C)"""
    return heads.transpose(1, 2).reshape(-1, heads.shape[1] * heads.shape[3])


def _total(x: Tensor) -> Tensor:
    """The sum over the first dimension, in float32 at least."""
    return x.sum(0, dtype=torch.promote_types(x.dtype, torch.float32))


def _layer_norm(x: Tensor, norm: Norm) -> Tensor:
    """In the dtype of its weight, as under autocast."""
    return torch.layer_norm(x.to(norm.weight.dtype), norm.weight.shape, *norm)


def _replay_norm(grad: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, ...]:
    """The output again, and the gradients of the input, the weight and the bias."""
    (weight, bias, _), x = norm, x.to(norm.weight.dtype)
    out, mean, rstd = torch.native_layer_norm(x, weight.shape, *norm)
    wanted = [True, True, bias is not None]
    backward = torch.ops.aten.native_layer_norm_backward.default
    return out, *backward(grad.to(x.dtype), x, weight.shape, mean, rstd, weight, bias, wanted)
