"""Which of an image's objects are found or missed, and which detections are false.

The rule is COCO's, on boxes at one IoU. Detections choose in order of falling score, so the
matches above any threshold are a part of the same one matching.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

MATCH_IOU = 0.5


@dataclass(frozen=True)
class Objects:
    """An image's labelled objects. A crowd need not be found, and excuses detections inside it."""

    boxes: np.ndarray  # xyxy
    labels: np.ndarray
    crowds: np.ndarray

    @classmethod
    def of_rows(cls, rows: Any) -> "Objects":
        """From rows of x0, y0, x1, y1, label and whether it is a crowd."""
        table = np.array(rows, np.float64).reshape(-1, 6)
        return cls(table[:, :4], table[:, 4].astype(np.int64), table[:, 5] > 0)


@dataclass(frozen=True)
class Outcome:
    """Indices: `found` and `false` of detections, `missed` of objects."""

    found: np.ndarray
    missed: np.ndarray
    false: np.ndarray

    def counts(self) -> dict[str, int]:
        return {"found": len(self.found), "missed": len(self.missed), "false": len(self.false)}


class Matches:
    def __init__(
        self, objects: Objects, boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray
    ) -> None:
        self.objects, self.labels, self.scores = objects, labels, scores
        real = np.isfinite(scores + boxes.sum(axis=1))  # a diverged model's NaN is no detection
        pairs = _close_pairs(objects, boxes, scores)
        pairs = pairs[real[pairs[:, 0]]]
        same_class = labels[pairs[:, 0]] == objects.labels[pairs[:, 1]]
        in_crowd = objects.crowds[pairs[:, 1]]
        self._pairs = _one_to_one(pairs[same_class & ~in_crowd])
        self.right = np.zeros(len(scores), bool)
        self.right[self._pairs[:, 0]] = True
        self.wrong = real & ~self.right
        self.wrong[pairs[same_class & in_crowd, 0]] = False

    def at(self, threshold: float) -> Outcome:
        kept = self.scores >= threshold
        found = self._pairs[kept[self._pairs[:, 0]]]
        missed = ~self.objects.crowds
        missed[found[:, 1]] = False
        return Outcome(found[:, 0], np.flatnonzero(missed), np.flatnonzero(kept & self.wrong))


def _close_pairs(objects: Objects, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Rows of (detection, object) that overlap enough, in the order in which they may match."""
    if not len(boxes) or not len(objects.boxes):
        return np.empty((0, 2), np.int64)
    ious = coco_mask.iou(_xywh(boxes), _xywh(objects.boxes), objects.crowds.astype(np.uint8))
    detections, targets = np.nonzero(ious >= MATCH_IOU)
    order = np.lexsort((-targets, -ious[detections, targets], detections, -scores[detections]))
    return np.column_stack([detections, targets])[order]


def _one_to_one(pairs: np.ndarray) -> np.ndarray:
    """Each pair whose two members no earlier pair has taken."""
    chosen: dict[int, int] = {}
    taken = set()
    for detection, target in pairs.tolist():
        if detection not in chosen and target not in taken:
            chosen[detection] = target
            taken.add(target)
    return np.array(list(chosen.items()), np.int64).reshape(-1, 2)


def _xywh(boxes: np.ndarray) -> np.ndarray:
    sized = boxes.astype(np.float64)
    sized[:, 2:] -= sized[:, :2]
    return sized
