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
    x1, y1, x2, y2 = corners.numpy().T.copy()
    areas = (x2 - x1) * (y2 - y1)
    decayed = scores.detach().float().numpy().copy()
    kept = [decayed.argmax()] if len(decayed) else []  # mmcv keeps the best, whatever its score
    for group in _groups(corners):
        waiting = group.numpy()
        while len(waiting := waiting[decayed[waiting] >= min_score]):
            best = waiting[decayed[waiting].argmax()]
            kept.append(best)
            waiting = waiting[waiting != best]
            width = np.minimum(x2[best], x2[waiting]) - np.maximum(x1[best], x1[waiting])
            height = np.minimum(y2[best], y2[waiting]) - np.maximum(y1[best], y1[waiting])
            shared = np.maximum(width, 0) * np.maximum(height, 0)
            iou = shared / np.maximum(areas[best] + areas[waiting] - shared, np.float32(1e-30))
            if method == _GAUSSIAN:
                decayed[waiting] *= np.exp(-iou * iou / sigma)
            else:
                overlapping = 1 - iou if method == _LINEAR else 0
                decayed[waiting] *= np.where(iou < iou_threshold, 1, overlapping)
    final_scores = torch.from_numpy(decayed)
    order = _best_first(torch.tensor(kept, dtype=torch.long).unique(), final_scores)
    dets[: len(order), :4] = boxes[order]
    dets[: len(order), 4] = final_scores[order]
    return order
