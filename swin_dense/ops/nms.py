"""NMS and soft-NMS, with the signatures of `mmcv._ext`.

Both compare every pair of boxes. mmcv's `batched_nms` keeps classes or pyramid levels apart by
moving each far along the diagonal, so on the CPU each such group is suppressed on its own.
"""

import numpy as np
import torch
from torch import Tensor

from .modes import suits_cpu_form

_LINEAR, _GAUSSIAN = 1, 2  # mmcv's soft-NMS methods; 0 is plain NMS
_GROUP_FROM = 1000  # fewer boxes are done sooner in one call


def _with_offset(boxes: Tensor, offset: int) -> Tensor:
    """With `offset` 1, the right and bottom edges belong to the box."""
    boxes = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32))
    return boxes + boxes.new_tensor([0, 0, offset, offset]) if offset else boxes


def _groups(boxes: Tensor) -> list[Tensor]:
    """Indices of the groups of boxes that share no column with another group."""
    lefts, order = boxes[:, 0].sort()
    reach = boxes[order, 2].cummax(0).values
    starts = torch.where(lefts[1:] > reach[:-1])[0] + 1
    return [group.sort().values for group in order.tensor_split(starts)]


def _best_first(kept: Tensor, scores: Tensor) -> Tensor:
    kept = kept.sort().values
    return kept[scores[kept].sort(descending=True, stable=True).indices]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    import torchvision  # on first use, since it takes a second

    boxes = _with_offset(boxes, offset)
    scores = scores.to(boxes.dtype)
    if not suits_cpu_form(boxes) or len(boxes) < _GROUP_FROM:
        return torchvision.ops.nms(boxes, scores, iou_threshold)
    kept = [i[torchvision.ops.nms(boxes[i], scores[i], iou_threshold)] for i in _groups(boxes)]
    return _best_first(torch.cat(kept), scores)


def _best_of_each_group(scores: np.ndarray, group_of: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of one group has its first highest score, and how long the run is."""
    edges = np.flatnonzero(np.concatenate([[True], group_of[1:] != group_of[:-1], [True]]))
    starts, sizes = edges[:-1], edges[1:] - edges[:-1]
    highest = np.flatnonzero(scores == np.maximum.reduceat(scores, starts).repeat(sizes))
    return highest[highest.searchsorted(starts)], sizes


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Column by column, of tables whose first rows are x1, y1, x2, y2 and the area."""
    width, height = np.maximum(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0)
    shared = width * height
    return shared / np.maximum(a[4] + b[4] - shared, np.float32(1e-30))


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Soft-NMS (Bodla et al., 2017). Fills `dets` with boxes and decayed scores, best first."""
    corners = _with_offset(boxes, offset).float()
    decayed = scores.detach().float().numpy().copy()
    groups = _groups(corners)
    waiting = torch.cat(groups).numpy()  # box numbers, group by group
    group_of = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    x1, y1, x2, y2 = corners.numpy()[waiting].T
    table = np.stack([x1, y1, x2, y2, (x2 - x1) * (y2 - y1), decayed[waiting]])
    kept = [decayed.argmax(0, keepdims=True)] if len(decayed) else []  # as mmcv, at any score
    stays = table[-1] >= min_score
    while stays.any():  # each round keeps the best box of every group
        waiting, group_of, table = waiting[stays], group_of[stays], table.compress(stays, axis=1)
        best, sizes = _best_of_each_group(table[-1], group_of)
        kept.append(waiting[best])
        decayed[waiting[best]] = table[-1, best]
        iou = _iou(table, table[:, best].repeat(sizes, axis=1))
        if method == _GAUSSIAN:
            table[-1] *= np.exp(-iou * iou / sigma)
        else:
            table[-1] *= np.where(iou < iou_threshold, 1, 1 - iou if method == _LINEAR else 0)
        stays = table[-1] >= min_score
        stays[best] = False
    final_scores = torch.from_numpy(decayed)
    numbers = np.unique(np.concatenate([waiting[:0], *kept]))
    order = _best_first(torch.from_numpy(numbers), final_scores)
    dets[: len(order), :4] = boxes[order]
    dets[: len(order), 4] = final_scores[order]
    return order
