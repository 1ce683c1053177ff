"""A whole block as one step of autograd, in few launches and with no wait for the device.

Between its matmuls a block has three *joins*: before, between and after its two branches. A join
adds the branch that ends there to the stream, and gives the *feed* of the one that starts there.
It holds at most one norm, of the feed (pre-norm) or of the branch (post-norm).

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
_LINEAR = [name + part for name in ("qkv", "proj", "fc1", "fc2") for part in ("", "_bias")]


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float


class JoinGradients(NamedTuple):
    """Each is None where the join lacks that part."""

    stream: Tensor
    branch: Any
    branch_bias: Any  # the sum of `branch` over tokens
    norm: Any
    norm_bias: Any
    feed: Any  # no gradient: the feed itself, again


class Steps(Protocol):
    """All that a block does but its matmuls. Maps are (tokens, channels)."""

    def gates(self, by_image: Tensor) -> tuple[Tensor, ...]:
        """Drop path's (2, B) factors, as the `gate` of each branch."""

    def join(self, x: Tensor, branch: Any, gate: Any, norm: Norm | None) -> tuple[Tensor, Any]:
        """The stream, and its norm in the matmuls' dtype if the norm comes first."""

    def join_backward(
        self, grad: Tensor, grad_feed: Any, normalised: Any, gate: Any, norm: Any, branch: bool
    ) -> JoinGradients:
        """`normalised` is the norm's input, and `branch` whether one ends here."""

    def gelu_backward(self, grad: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient of `hidden` in the place of `grad`, its sum over tokens, and GELU again."""

    def to_windows(self, tokens: Tensor) -> Tensor:
        """The rows in the order that `attend` takes."""

    def from_windows(self, rows: Tensor) -> Tensor: ...

    def attend(self, qkv: Tensor, weights: Weights) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The output, and what `attend_backward` needs beside qkv."""

    def attend_backward(self, grad: Tensor, qkv: Tensor, weights: Weights, *kept: Tensor) -> Any:
        """The output again, and the gradients of qkv, its bias, the table and the logit scales."""


def accelerator_block(
    x: Tensor, gates: Tensor | None, settings: Settings, weights: Weights, steps: Steps
) -> Tensor:
    """(B, H, W, C) -> (B, H, W, C). `gates` is drop path's (2, B)."""
    each = (None, None) if gates is None else steps.gates(gates)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *weights)):
        return _Differentiable.apply(x, each, settings, steps, *weights)
    with torch.no_grad(), without_autocast(x):
        return _forward(x, each, settings, _cast(weights, settings.dtype), steps, None)


def _cast(weights: Weights, dtype: torch.dtype) -> Weights:
    """The linear layers in the matmuls' dtype."""
    if weights.qkv.dtype == dtype:
        return weights
    given = {name: t for name in _LINEAR if (t := getattr(weights, name)) is not None}
    cast = {name: torch.empty_like(t, dtype=dtype) for name, t in given.items()}
    torch._foreach_copy_([*cast.values()], [*given.values()])  # one launch, as in torch.optim
    return weights._replace(**cast)


def _norms(settings: Settings, w: Weights) -> tuple[Norm | None, Norm | None, Norm | None]:
    """Each join's."""
    first = Norm(w.norm1, w.norm1_bias, settings.eps[0])
    second = Norm(w.norm2, w.norm2_bias, settings.eps[1])
    return (None, first, second) if settings.post_norm else (first, second, None)


def _feed(stream: Tensor, normed: Tensor | None, settings: Settings) -> Tensor:
    return stream.to(settings.dtype) if normed is None else normed


def _forward(
    x: Tensor, gates: Any, settings: Settings, w: Weights, steps: Steps, kept: list | None
) -> Tensor:
    """Appends to `kept` what the backward pass needs. All else is freed as soon as it is used."""
    keep = (lambda tensors: None) if kept is None else kept.extend
    shape, norms, post_norm = x.shape, _norms(settings, w), settings.post_norm

    x = x.contiguous().view(-1, shape[-1])
    y = _feed(*steps.join(x, None, None, norms[0]), settings)
    y = F.linear(steps.to_windows(y), w.qkv, w.qkv_bias)
    keep([x, y if shape[-1] > NARROW else None])
    y, for_attention = steps.attend(y, w)
    y = steps.from_windows(F.linear(y, w.proj, w.proj_bias))

    x, normed = steps.join(x, y, gates[0], norms[1])
    keep([x, y if post_norm else None])
    y = F.linear(_feed(x, normed, settings), w.fc1, w.fc1_bias)
    del normed
    keep([y])
    y = F.linear(F.gelu(y), w.fc2, w.fc2_bias)
    keep([y if post_norm else None, *for_attention])
    return steps.join(x, y, gates[1], norms[2])[0].view(shape)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gates: tuple, settings: Settings, steps: Steps, *tensors: Any
    ) -> Tensor:
        ctx.settings, ctx.steps = settings, steps
        kept: list[Tensor | None] = []
        with without_autocast(x):
            weights = _cast(Weights(*tensors), settings.dtype)
            out = _forward(x, gates, settings, weights, steps, kept)
        ctx.save_for_backward(*gates, *weights, *kept)
        return out.detach()  # no longer a view, so a caller may change it in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gates, saved = saved[:2], saved[2:]
        count, wanted = len(Weights._fields), Weights(*ctx.needs_input_grad[4:])
        with without_autocast(grad):
            grad, grads = _backward(
                grad, gates, ctx.settings, Weights(*saved[:count]), ctx.steps, saved[count:], wanted
            )
        of_weights = (g if needed else None for g, needed in zip(grads, wanted, strict=True))
        return grad, None, None, None, *of_weights


def _backward(
    grad: Tensor,
    gates: Any,
    settings: Settings,
    w: Weights,
    steps: Steps,
    kept: list,
    wanted: Weights,
) -> tuple[Tensor, Weights]:
    x, qkv, middle, attention_out, hidden, mlp_out, *for_attention = kept
    shape, norms, post_norm = grad.shape, _norms(settings, w), settings.post_norm
    grad = grad.contiguous().view(x.shape)

    last = steps.join_backward(grad, None, mlp_out, gates[1], norms[2], True)
    grad, fc1_bias, y = steps.gelu_backward(last.branch.mm(w.fc2), hidden)
    fc2 = last.branch.t().mm(y) if wanted.fc2 else None
    del y

    normalised = attention_out if post_norm else middle
    second = steps.join_backward(last.stream, grad.mm(w.fc1), normalised, gates[0], norms[1], True)
    fc1 = grad.t().mm(_feed(middle, second.feed, settings)) if wanted.fc1 else None

    feed = None
    if qkv is None:
        feed = steps.to_windows(_feed(*steps.join(x, None, None, norms[0]), settings))
        qkv = F.linear(feed, w.qkv, w.qkv_bias)
    grad_branch = steps.to_windows(second.branch)
    grad = grad_branch.mm(w.proj)
    y, grad, qkv_bias, table, logit_scales = steps.attend_backward(grad, qkv, w, *for_attention)
    proj = grad_branch.t().mm(y) if wanted.proj else None
    del y, qkv, grad_branch

    grad_feed = steps.from_windows(grad.mm(w.qkv))
    first = steps.join_backward(second.stream, grad_feed, x, None, norms[0], False)
    if wanted.qkv and feed is None:
        feed = steps.to_windows(_feed(x, first.feed, settings))
    qkv = grad.t().mm(feed) if wanted.qkv else None

    norm1, norm2 = (second, last) if post_norm else (first, second)
    return first.stream.view(shape), Weights(
        *(table, logit_scales, norm1.norm, norm1.norm_bias, qkv, qkv_bias),
        *(proj, second.branch_bias, norm2.norm, norm2.norm_bias),
        *(fc1, fc1_bias, fc2, last.branch_bias),
    )
