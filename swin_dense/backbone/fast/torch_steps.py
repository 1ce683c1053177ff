"""The steps of an accelerator's block by PyTorch's own operations, for any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import reference
from ..reference import windows_along
from . import Settings, Weights
from .accelerator import Norm, ResidualGradients

MOST_WINDOWS = 2**16 - 1  # in one call of CUDA's attention kernels
_gelu_backward = torch.ops.aten.gelu_backward.grad_input
_layer_norm_backward = torch.ops.aten.native_layer_norm_backward.default


class TorchSteps:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, geometry = settings, (settings.window, settings.shift, device)
        self.slot_count, self.slots, self.mask_kinds = _plan(settings.shape, *geometry)
        self.index, self.padded_index, self.masks = _constants(*geometry, settings.dtype)

    def split_mask(self, drop_path_mask: Tensor) -> tuple[Tensor, ...]:
        """Each branch's mask is (tokens, 1)."""
        _, height, width = self.settings.shape
        return (
            drop_path_mask.view(2, -1, 1).expand(-1, -1, height * width).reshape(2, -1, 1).unbind()
        )

    def residual_add(
        self, x: Tensor, branch: Any, mask: Any, norm: Norm | None
    ) -> tuple[Tensor, Any]:
        post_norm = self.settings.post_norm
        if branch is not None:
            if norm and post_norm:
                branch = _layer_norm(branch, norm).to(x.dtype)
            x = x + branch if mask is None else x.addcmul(branch, mask)
        if post_norm or not norm:
            return x, None
        return x, _cast(_layer_norm(x, norm), self.settings.dtype)

    def residual_add_backward(
        self, grad: Tensor, grad_input: Any, norm_input: Any, mask: Any, norm: Any, branch: bool
    ) -> ResidualGradients:
        dtype, post_norm = self.settings.dtype, self.settings.post_norm
        normed = of_weight = of_bias = None
        if norm and not post_norm:
            normed, grad_input, of_weight, of_bias = _replay_norm(grad_input, norm_input, norm)
            normed = _cast(normed, dtype)
        if grad_input is not None:
            total = grad_input if grad_input.dtype == grad.dtype else torch.empty_like(grad)
            grad = torch.add(grad, grad_input, out=total)
        if not branch:
            return ResidualGradients(grad, None, None, of_weight, of_bias, normed)

        of_branch = grad
        if mask is not None:  # the product is cast as it is written
            of_branch = torch.empty_like(grad, dtype=grad.dtype if post_norm else dtype)
            torch.mul(grad, mask, out=of_branch)
        if post_norm:
            _, of_branch, of_weight, of_bias = _replay_norm(of_branch, norm_input, norm)
        of_branch = _cast(of_branch, dtype)
        return ResidualGradients(grad, of_branch, _total(of_branch), of_weight, of_bias, normed)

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
        bias = _cast(weights.table, self.settings.dtype).t().index_select(1, self.padded_index)
        bias = bias.view(1, self.settings.heads, self.settings.window**2, -1)
        if self.mask_kinds is not None:
            bias = bias + self.masks
        q, k, v = self._by_head(qkv, parts=3)
        out = self._attention(q, k, v, self._of_each_window(bias), weights.logit_scales)
        return out.transpose(1, 2).reshape(self.slot_count, -1), (bias,)

    def attend_backward(self, grad: Tensor, qkv: Tensor, weights: Weights, *kept: Tensor) -> Any:
        """Runs attention again under autograd, since SDPA has no public backward step.

        Only attention itself is recorded: each view in the graph would cost the host a node.
        """
        q, k, v = self._by_head(qkv, parts=3)
        leaves = [q, k, v, self._of_each_window(kept[0])]
        if weights.logit_scales is not None:
            leaves.append(weights.logit_scales.detach())
        for leaf in leaves:
            leaf.requires_grad_()
        with torch.enable_grad():
            out = self._attention(*leaves)
        q, k, v, bias, *scales = torch.autograd.grad(out, leaves, self._by_head(grad, parts=1))

        parts = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        grad_qkv, bias = torch.cat(parts, 2).view(qkv.shape), _total(bias).flatten(1)
        table = bias.new_zeros(weights.table.shape).index_add_(0, self.index, bias.t())
        out = out.transpose(1, 2).reshape(grad.shape)
        return out, grad_qkv, _total(grad_qkv), table, scales[0] if scales else None

    def _by_head(self, rows: Tensor, parts: int) -> tuple[Tensor, ...]:
        """(slots, parts * C) -> a (windows, heads, tokens, C / heads) view of each part"""
        tokens, heads, width = self.settings.window**2, self.settings.heads, rows.shape[1]
        depth = width // (parts * heads)
        shape = parts, self.slot_count // tokens, heads, tokens, depth
        return rows.as_strided(shape, (heads * depth, tokens * width, depth, width, 1)).unbind()

    def _of_each_window(self, bias: Tensor) -> Tensor:
        """(kinds of window, heads, tokens, padded) -> (1 or windows, heads, tokens, tokens)"""
        if self.mask_kinds is not None:
            bias = bias.index_select(0, self.mask_kinds)
        return bias.narrow(3, 0, self.settings.window**2)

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
        with without_cudnn_attention():
            return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN's attention builds a plan for each shape, and ours change with the image's size."""
    cuda = torch.backends.cuda
    allowed = hasattr(cuda, "cudnn_sdp_enabled") and cuda.cudnn_sdp_enabled()
    if allowed:
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if allowed:
            cuda.enable_cudnn_sdp(True)


@lru_cache(maxsize=2)  # for the blocks of one stage, shifted and not
def _plan(
    shape: tuple[int, int, int], window: int, shift: int, device: torch.device
) -> tuple[int, Tensor, Tensor | None]:
    """The number of slots, each token's slot and, if shifted, each window's kind of mask.

    They are computed on the device, so a new image size costs no upload.
    """
    batch, height, width = shape
    grid = batch, windows_along(height, window), windows_along(width, window)
    count = batch * grid[1] * grid[2] * window**2
    slots = torch.arange(count, device=device).view(batch, -1, window**2, 1)
    slots = reference.from_windows(slots, height, width, window, shift).flatten()
    if not shift:
        return count, slots, None
    kinds = slots.new_zeros(grid)
    kinds.select(2, -1).fill_(1)
    kinds.select(1, -1).add_(2)
    return count, slots, kinds.view(-1)


@cache
def _constants(
    window: int, shift: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The table's row for each pair of slots, the same with padding, and the shift's masks.

    The masks are those of an inner, a right, a bottom and the corner window. Padding makes each row
    a multiple of 8 numbers long, or SDPA would copy the bias.
    """
    margin = 0, -(window**2) % 8
    index = reference.relative_index(window, device)
    masks = reference.shift_mask(2 * window, 2 * window, window, shift, device).to(dtype)
    return index.flatten(), F.pad(index, margin).flatten(), F.pad(masks, margin)[:, None]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` costs the host microseconds even where it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def _total(x: Tensor) -> Tensor:
    """The sum over the first dimension, in float32 at least."""
    return x.sum(0, dtype=torch.float32 if x.itemsize < 4 else None)


def _layer_norm(x: Tensor, norm: Norm) -> Tensor:
    """Computes in the dtype of the norm's weight, as autocast does."""
    return torch.layer_norm(_cast(x, norm.weight.dtype), norm.weight.shape, *norm)


def _replay_norm(grad: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, ...]:
    """Returns the norm's output, and the gradients of its input, its weight and its bias."""
    (weight, bias, _), x = norm, _cast(x, norm.weight.dtype)
    out, mean, rstd = torch.native_layer_norm(x, weight.shape, *norm)
    wanted = [True, True, bias is not None]
    grad = _cast(grad, x.dtype)
    return out, *_layer_norm_backward(grad, x, weight.shape, mean, rstd, weight, bias, wanted)
