"""A whole block as one step of autograd, in few launches and with no wait for the device.

Apart from attention and GELU, all that a block does between its matmuls is three *residual adds*:
before, between and after its two branches. Each adds the branch that ends there to the stream, with
drop path, and returns the input of the branch that starts there. It includes at most one LayerNorm:
of the next branch's input (pre-norm), or of the last branch's output (post-norm).

Of each token, training keeps the stream twice (2C numbers), qkv (3C) and the MLP's pre-activation
(4C), and with post-norm both branches (2C). The backward pass recomputes norms and GELU.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ...ops.modes import without_autocast
from . import Settings, Weights

# Up to this width, qkv is computed again and not kept. Such stages hold most of the activations,
# and few of the FLOPs.
NARROW = 192
_LINEAR = [i for i, name in enumerate(Weights._fields) if name.startswith(("qkv", "proj", "fc"))]


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float


class ResidualGradients(NamedTuple):
    """What a residual add's backward step gives. A field is None if the add lacks that part."""

    stream: Tensor
    branch: Any
    branch_bias: Any  # the sum of `branch` over tokens
    norm: Any
    norm_bias: Any
    branch_input: Any  # not a gradient: the next branch's input, recomputed


class Steps(Protocol):
    """All that a block does but its matmuls. Maps are (tokens, channels)."""

    def split_mask(self, drop_path_mask: Tensor) -> tuple[Tensor, ...]:
        """Splits drop path's (2, B) factors into the `mask` of each branch."""

    def residual_add(
        self, x: Tensor, branch: Any, mask: Any, norm: Norm | None
    ) -> tuple[Tensor, Any]:
        """Returns x + mask * branch and, for a pre-norm, that sum's norm in the matmuls' dtype."""

    def residual_add_backward(
        self, grad: Tensor, grad_input: Any, norm_input: Any, mask: Any, norm: Any, branch: bool
    ) -> ResidualGradients:
        """`grad` is the gradient of the sum, and `grad_input` that of the next branch's input.

        `branch` says whether a branch ends here.
        """

    def gelu_backward(self, grad: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Overwrites `grad` with `hidden`'s. Returns it, its sum over tokens, and GELU's output."""

    def to_windows(self, tokens: Tensor) -> Tensor:
        """Puts the rows in the order that `attend` takes."""

    def from_windows(self, rows: Tensor) -> Tensor: ...

    def attend(self, qkv: Tensor, weights: Weights) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the output, and what `attend_backward` needs beside qkv."""

    def attend_backward(self, grad: Tensor, qkv: Tensor, weights: Weights, *kept: Tensor) -> Any:
        """Returns the output, and the gradients of qkv, its bias, the table and the scales."""


def accelerator_block(
    x: Tensor, drop_path_mask: Tensor | None, settings: Settings, weights: Weights, steps: Steps
) -> Tensor:
    """(B, H, W, C) -> (B, H, W, C)"""
    masks = (None, None) if drop_path_mask is None else steps.split_mask(drop_path_mask)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *weights)):
        return _Differentiable.apply(x, masks, settings, steps, *weights)
    with torch.no_grad(), without_autocast(x):
        return _forward(x, masks, settings, _cast(weights, settings.dtype), steps, None)


def _cast(weights: Weights, dtype: torch.dtype) -> Weights:
    """Casts the linear layers to the matmuls' dtype."""
    if weights.qkv.dtype == dtype:
        return weights
    cast, present = list(weights), [i for i in _LINEAR if weights[i] is not None]
    for i in present:
        cast[i] = torch.empty_like(cast[i], dtype=dtype)
    # This is one launch, as in torch.optim.
    torch._foreach_copy_([cast[i] for i in present], [weights[i] for i in present])
    return Weights(*cast)


def _norms(settings: Settings, w: Weights) -> tuple[Norm | None, Norm | None, Norm | None]:
    """The LayerNorm of each residual add, or None."""
    first = Norm(w.norm1, w.norm1_bias, settings.eps[0])
    second = Norm(w.norm2, w.norm2_bias, settings.eps[1])
    return (None, first, second) if settings.post_norm else (first, second, None)


def _branch_input(stream: Tensor, normed: Tensor | None, settings: Settings) -> Tensor:
    return stream.to(settings.dtype) if normed is None else normed


def _forward(
    x: Tensor, masks: Any, settings: Settings, w: Weights, steps: Steps, kept: list | None
) -> Tensor:
    """Appends to `kept` what the backward pass needs. All else is freed as soon as it is used."""
    keep = (lambda tensors: None) if kept is None else kept.extend
    shape, norms, post_norm = x.shape, _norms(settings, w), settings.post_norm

    x = x.contiguous().view(-1, shape[-1])
    y = _branch_input(*steps.residual_add(x, None, None, norms[0]), settings)
    y = F.linear(steps.to_windows(y), w.qkv, w.qkv_bias)
    keep([x, y if shape[-1] > NARROW else None])
    y, for_attention = steps.attend(y, w)
    y = steps.from_windows(F.linear(y, w.proj, w.proj_bias))

    x, normed = steps.residual_add(x, y, masks[0], norms[1])
    keep([x, y if post_norm else None])
    y = F.linear(_branch_input(x, normed, settings), w.fc1, w.fc1_bias)
    del normed
    keep([y])
    y = F.linear(F.gelu(y), w.fc2, w.fc2_bias)
    keep([y if post_norm else None, *for_attention])
    return steps.residual_add(x, y, masks[1], norms[2])[0].view(shape)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, masks: tuple, settings: Settings, steps: Steps, *tensors: Any
    ) -> Tensor:
        ctx.settings, ctx.steps = settings, steps
        kept: list[Tensor | None] = []
        with without_autocast(x):
            weights = _cast(Weights(*tensors), settings.dtype)
            out = _forward(x, masks, settings, weights, steps, kept)
        ctx.save_for_backward(*masks, *weights, *kept)
        return out.detach()  # no longer a view, so a caller may change it in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        masks, saved = saved[:2], saved[2:]
        count, wanted = len(Weights._fields), Weights(*ctx.needs_input_grad[4:])
        with without_autocast(grad):
            grad, grads = _backward(
                grad, masks, ctx.settings, Weights(*saved[:count]), ctx.steps, saved[count:], wanted
            )
        of_weights = (g if needed else None for g, needed in zip(grads, wanted, strict=True))
        return grad, None, None, None, *of_weights


def _backward(
    grad: Tensor,
    masks: Any,
    settings: Settings,
    w: Weights,
    steps: Steps,
    kept: list,
    wanted: Weights,
) -> tuple[Tensor, Weights]:
    x, qkv, middle, attention_out, hidden, mlp_out, *for_attention = kept
    shape, norms, post_norm = grad.shape, _norms(settings, w), settings.post_norm
    grad = grad.contiguous().view(x.shape)

    last = steps.residual_add_backward(grad, None, mlp_out, masks[1], norms[2], True)
    grad, fc1_bias, y = steps.gelu_backward(last.branch.mm(w.fc2), hidden)
    fc2 = last.branch.t().mm(y) if wanted.fc2 else None
    del y

    norm_input = attention_out if post_norm else middle
    second = steps.residual_add_backward(
        last.stream, grad.mm(w.fc1), norm_input, masks[0], norms[1], True
    )
    fc1 = grad.t().mm(_branch_input(middle, second.branch_input, settings)) if wanted.fc1 else None

    branch_input = None
    if qkv is None:
        branch_input = steps.to_windows(
            _branch_input(*steps.residual_add(x, None, None, norms[0]), settings)
        )
        qkv = F.linear(branch_input, w.qkv, w.qkv_bias)
    grad_branch = steps.to_windows(second.branch)
    grad = grad_branch.mm(w.proj)
    y, grad, qkv_bias, table, logit_scales = steps.attend_backward(grad, qkv, w, *for_attention)
    proj = grad_branch.t().mm(y) if wanted.proj else None
    del y, qkv, grad_branch

    grad_branch_input = steps.from_windows(grad.mm(w.qkv))
    first = steps.residual_add_backward(second.stream, grad_branch_input, x, None, norms[0], False)
    if wanted.qkv and branch_input is None:
        branch_input = steps.to_windows(_branch_input(x, first.branch_input, settings))
    qkv = grad.t().mm(branch_input) if wanted.qkv else None

    norm1, norm2 = (second, last) if post_norm else (first, second)
    return first.stream.view(shape), Weights(
        *(table, logit_scales, norm1.norm, norm1.norm_bias, qkv, qkv_bias),
        *(proj, second.branch_bias, norm2.norm, norm2.norm_bias),
        *(fc1, fc1_bias, fc2, last.branch_bias),
    )
