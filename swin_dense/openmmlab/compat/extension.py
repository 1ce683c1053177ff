"""The ops that mmdet's models reach, in PyTorch, with the signatures of `mmcv._ext`.

Like the compiled ops, most write into tensors that mmcv's Python side has allocated. All compute
in at least float32.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair

from ...errors import InstallationError
from ...ops import roi_align as pooling
from ...ops.modes import without_autocast
from ...ops.nms import nms, softnms

__all__ = [
    "get_compiler_version",
    "get_compiling_cuda_version",
    "nms",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
    "softnms",
]


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def get_compiler_version() -> str:
    return "n/a"


def get_compiling_cuda_version() -> str:
    return "n/a"


def roi_align(
    features: Tensor,
    rois: Tensor,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    """Stands for the whole of mmcv's function, since torchvision's brings its own gradient."""
    if pool_mode != "avg":
        raise InstallationError(
            "RoIAlign with pool_mode='max' needs compiled mmcv. Use pool_mode='avg', or replace "
            "mmcv-lite with a build of mmcv 2.1 for your torch."
        )
    wide = pooling.readable(features)
    settings = pooling.Pooling(_pair(output_size), spatial_scale, sampling_ratio, aligned)
    return pooling.roi_align(wide, rois.to(wide.dtype), settings).to(features.dtype)


def modulated_deform_conv2d(
    features: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """Stands for the whole of mmcv's function. torchvision reads the groups from the shapes."""
    from torchvision.ops import deform_conv2d  # on first use, since it takes a second

    steps = _pair(stride), _pair(padding), _pair(dilation)
    size = [
        (side + 2 * pad - spacing * (kernel - 1) - 1) // step + 1
        for side, kernel, step, pad, spacing in zip(
            features.shape[2:], weight.shape[2:], *steps, strict=True
        )
    ]

    def as_mmcv_reads(maps: Tensor) -> Tensor:
        """DyHead and GLIP pass the maps of a larger level. mmcv's kernel never checks their size
        and reads the start of their memory, and the published weights were trained with that.
        """
        shape = maps.shape[1], *size
        return at_least_float32(maps).flatten(1)[:, : math.prod(shape)].unflatten(1, shape)

    wide = at_least_float32(features)
    layer = weight.to(wide), None if bias is None else bias.to(wide)
    with without_autocast(features):
        output = deform_conv2d(wide, as_mmcv_reads(offset), *layer, *steps, as_mmcv_reads(mask))
    return output.to(offset.dtype)


def _focal_loss(
    logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    """One loss per logit, (N, classes). The label `classes` is the background."""
    classes = logits.shape[1]
    positive = labels[:, None] == torch.arange(classes, device=labels.device)
    log_p = F.logsigmoid(logits)
    log_not_p = F.logsigmoid(-logits)
    loss = -torch.where(
        positive,
        alpha * torch.exp(gamma * log_not_p) * log_p,
        (1 - alpha) * torch.exp(gamma * log_p) * log_not_p,
    )
    if weight.numel():
        loss = loss * F.pad(weight, (0, 1), value=1)[labels, None]
    return loss


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_focal_loss(at_least_float32(logits), labels, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    logits = at_least_float32(logits).detach().requires_grad_()
    with torch.enable_grad():
        total = _focal_loss(logits, labels, weight, gamma, alpha).sum()
    grad_input.copy_(torch.autograd.grad(total, logits)[0])
