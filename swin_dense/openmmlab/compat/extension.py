"""The ops that mmdet's models reach, in PyTorch, with the signatures of `mmcv._ext`.

Like the compiled ops, most write into tensors that mmcv's Python side has allocated. All compute
in at least float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair

from ...errors import InstallationError
from ...ops import roi_align as pooling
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
