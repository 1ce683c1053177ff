"""Box arithmetic and box losses for whole batches, none of which makes the host wait.

mmdet's own upload their constants at each call, and test their weights on the host. Boxes are
(..., 4) tensors of x1, y1, x2, y2.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.losses import GIoULoss, L1Loss, SmoothL1Loss
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from torch import Tensor
from torch.nn import functional as F

MAX_LOG_RATIO = math.log(1000 / 16)  # mmdet's `wh_ratio_clip`


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list or an array as a tensor on the device, without waiting for the work queued there."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    # MPS may read the host's memory after it has been freed.
    return tensor.to(device, non_blocking=device.type != "mps")


def image_bounds(metas: Sequence[dict], device: torch.device, key: str = "img_shape") -> Tensor:
    """(images, 1, 4): each image's width, height, width and height."""
    return upload([[[meta[key][1], meta[key][0]] * 2] for meta in metas], device, torch.float32)


def divided(total: Tensor, count: Tensor, loss: Any) -> Tensor:
    """A sum of errors as the mean that one of mmdet's losses returns."""
    return total / count if loss.loss_weight == 1 else total * loss.loss_weight / count


def is_plain_coder(coder: Any) -> bool:
    """Whether `encode` and `decode` do what this coder does."""
    return type(coder) is DeltaXYWHBBoxCoder and not (coder.add_ctr_clamp or coder.use_box_type)


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    start, stop = boxes.chunk(2, dim=-1)
    sizes = stop - start
    return start.add(sizes, alpha=0.5), sizes


def encode(coder: Any, priors: Tensor, boxes: Tensor) -> Tensor:
    """The deltas that take each prior to its box."""
    (centres, sizes), (new_centres, new_sizes) = map(_centres_and_sizes, (priors, boxes))
    deltas = torch.cat([(new_centres - centres) / sizes, (new_sizes / sizes).log()], dim=-1)
    if _is_unscaled(coder):
        return deltas
    means, deviations = upload([coder.means, coder.stds], priors.device, priors.dtype)
    return (deltas - means) / deviations


def decode(coder: Any, priors: Tensor, deltas: Tensor, bounds: Tensor | None = None) -> Tensor:
    """The priors moved by their deltas, and clipped to `image_bounds`."""
    deltas = deltas.to(priors.dtype)
    if not _is_unscaled(coder):
        means, deviations = upload([coder.means, coder.stds], priors.device, priors.dtype)
        deltas = means.addcmul(deltas, deviations)
    shifts, log_ratios = deltas.chunk(2, dim=-1)
    centres, sizes = _centres_and_sizes(priors)
    centres = centres.addcmul(sizes, shifts)
    sizes = sizes * F.hardtanh(log_ratios, -MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    boxes = torch.cat([centres.add(sizes, alpha=-0.5), centres.add(sizes, alpha=0.5)], dim=-1)
    if bounds is None or not coder.clip_border:
        return boxes
    return torch.minimum(boxes.relu(), bounds)


def _is_unscaled(coder: Any) -> bool:
    return not any(coder.means) and set(coder.stds) == {1}


def has_plain_box_loss(head: Any) -> bool:
    """Whether `box_loss` gives the regression loss of this RPN or box head."""
    loss = head.loss_bbox
    known = type(loss) in (L1Loss, SmoothL1Loss, GIoULoss) and loss.reduction == "mean"
    return known and is_plain_coder(head.bbox_coder)


def box_loss(head: Any, priors: Tensor, deltas: Tensor, truth: Tensor, positive: Tensor) -> Tensor:
    """The head's regression loss, summed over the positive priors, before its `loss_weight`."""
    loss, coder, others = head.loss_bbox, head.bbox_coder, ~positive[..., None]
    if head.reg_decoded_bbox:
        found, wanted = decode(coder, priors, deltas), truth
    else:  # the other rows may have no size, and so no finite deltas
        found, wanted = (
            deltas.to(priors.dtype),
            encode(coder, priors, truth).masked_fill_(others, 0),
        )
    if type(loss) is GIoULoss:
        each = 1 - _generalised_iou(found, wanted, loss.eps)[..., None]
    else:
        each = F.smooth_l1_loss(found, wanted, reduction="none", beta=getattr(loss, "beta", 0.0))
    return (each * positive[..., None]).sum()


def _generalised_iou(a: Tensor, b: Tensor, eps: float) -> Tensor:
    lowest, highest = torch.minimum(a, b).chunk(2, dim=-1), torch.maximum(a, b).chunk(2, dim=-1)
    shared = _area((lowest[1] - highest[0]).relu())
    hull = F.threshold(_area(highest[1] - lowest[0]), eps, eps)
    union = F.threshold(area(a) + area(b) - shared, eps, eps)  # `clamp`, in fewer launches
    return shared / union - (hull - union) / hull


def area(boxes: Tensor) -> Tensor:
    start, stop = boxes.chunk(2, dim=-1)
    return _area(stop - start)


def _area(sizes: Tensor) -> Tensor:
    return torch.mul(*sizes.unbind(-1))  # the gradient of `prod` looks for zeros on the host
