"""NMS and soft-NMS, with the signatures of `mmcv._ext`.

Both compare every pair of boxes. mmcv's `batched_nms` keeps classes or pyramid levels apart by
moving each far along the diagonal, so on the CPU each such group is suppressed on its own. Where a
group is spread out, as proposals on a crowded image are, only neighbours are compared.
"""

import numpy as np
import torch
from torch import Tensor

from .modes import suits_cpu_form

_LINEAR, _GAUSSIAN = 1, 2  # mmcv's soft-NMS methods; 0 is plain NMS
_FEW = 300  # boxes, which are done soonest by torchvision in one call
_SPREAD_OUT = 1 / 8  # the share of all pairs below which it pays to compare only neighbours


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
    if not suits_cpu_form(boxes) or len(boxes) < _FEW:
        return torchvision.ops.nms(boxes, scores, iou_threshold)
    kept = []
    for group in _groups(boxes):
        some, their_scores = boxes[group], scores[group].detach()
        local = _among_neighbours(some.numpy(), their_scores.numpy(), iou_threshold)
        if local is None:
            local = torchvision.ops.nms(some, their_scores, iou_threshold)
        kept.append(group[local])
    return _best_first(torch.cat(kept), scores)


def _among_neighbours(boxes: np.ndarray, scores: np.ndarray, threshold: float) -> Tensor | None:
    """The boxes that NMS keeps, or None if too many of them are neighbours.

    Two boxes with an IoU over t share more than t of each one's width, and of its height. So the
    right one starts within the first 1 - t of the left one.
    """
    count = len(boxes)
    if count < _FEW:
        return None
    order = np.argsort(boxes[:, 0])
    x1, y1, x2, y2 = np.ascontiguousarray(boxes[order].T)
    slack = 1.001 - threshold  # a little more, against rounding
    number = np.arange(count)
    neighbours = (np.searchsorted(x1, x1 + slack * (x2 - x1), "right") - number - 1).clip(min=0)
    if neighbours.sum() > _SPREAD_OUT * count * count / 2:
        return None
    starts = neighbours.cumsum() - neighbours
    right = np.arange(neighbours.sum()) + (number + 1 - starts).repeat(neighbours)
    reach = slack * (y2 - y1) / max(threshold, 1e-6)  # the other box is at most 1 / t as high
    near = np.flatnonzero(
        np.abs(y1.take(right) - y1.repeat(neighbours)) <= reach.repeat(neighbours)
    )
    left, right = number.repeat(neighbours).take(near), right.take(near)
    table = np.stack([x1, y1, x2, y2, (x2 - x1) * (y2 - y1)])
    overlapping = _iou(table.take(left, 1), table.take(right, 1)).astype(np.float64) > threshold

    by_score = np.argsort(-scores, kind="stable")
    rank = np.argsort(by_score)[order]
    left, right = rank[left[overlapping]], rank[right[overlapping]]
    better, worse = np.minimum(left, right), np.maximum(left, right)
    kept = np.ones(count, bool)
    while True:  # each round settles one more link of the longest chain of overlaps
        before, kept = kept, np.ones(count, bool)
        kept[worse[before[better]]] = False
        if np.array_equal(kept, before):
            return torch.from_numpy(by_score[kept])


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
