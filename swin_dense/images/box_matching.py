"""Which of an image's objects are found or missed, and which detections are false.

The rule is COCO's, on boxes at one IoU. Detections choose in order of falling score, so the
matches above any threshold are a part of one matching, and the best threshold is cheap to find.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor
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
    confused: np.ndarray  # rows of (false detection, missed object of another class under it)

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
        self._other_class = pairs[~same_class & ~in_crowd]
        self.right = np.zeros(len(scores), bool)
        self.right[self._pairs[:, 0]] = True
        self.wrong = real & ~self.right
        self.wrong[pairs[same_class & in_crowd, 0]] = False

    def at(self, threshold: float) -> Outcome:
        kept = self.scores >= threshold
        found = self._pairs[kept[self._pairs[:, 0]]]
        missed = ~self.objects.crowds
        missed[found[:, 1]] = False
        false, others = kept & self.wrong, self._other_class
        confused = _one_to_one(others[false[others[:, 0]] & missed[others[:, 1]]])
        return Outcome(found[:, 0], np.flatnonzero(missed), np.flatnonzero(false), confused)

    def class_pairs(self, outcome: Outcome, no_class: int) -> np.ndarray:
        """Rows of (true, predicted) class, one for each object and each detection of none."""
        true = self.objects.labels
        given = np.full(len(true), no_class)
        given[outcome.confused[:, 1]] = self.labels[outcome.confused[:, 0]]
        stray = self.labels[np.setdiff1d(outcome.false, outcome.confused[:, 0], assume_unique=True)]
        found = self.labels[outcome.found]
        rows = [found, true[outcome.missed], np.full(len(stray), no_class)]
        columns = [found, given[outcome.missed], stray]
        return np.column_stack([np.concatenate(rows), np.concatenate(columns)])


def best_thresholds(
    images: Sequence[Matches], classes: int
) -> tuple[dict[str, float], list[dict[str, float]]]:
    """`score_thr`, `precision`, `recall` and `f1` at the best F1: overall, and for each class.

    Each is empty where no threshold finds an object.
    """
    counted = np.concatenate([each.right | each.wrong for each in images])
    scores, labels, right = (
        np.concatenate([getattr(each, name) for each in images])[counted]
        for name in ("scores", "labels", "right")
    )
    true = np.concatenate([each.objects.labels[~each.objects.crowds] for each in images])
    order = np.argsort(-scores)
    by_class = order[np.argsort(labels[order], kind="stable")]
    parts = np.split(by_class, np.cumsum(np.bincount(labels, minlength=classes))[:-1])
    objects = np.bincount(true, minlength=classes).tolist()
    return _best_f1(scores[order], right[order], len(true)), [
        _best_f1(scores[part], right[part], count)
        for part, count in zip(parts, objects, strict=True)
    ]


def _best_f1(scores: np.ndarray, right: np.ndarray, objects: int) -> dict[str, float]:
    """`scores` fall. Of equally good thresholds, the highest wins."""
    if not right.any():
        return {}
    following = np.append(scores[1:], scores.dtype.type(0))
    found = np.cumsum(right)
    f1 = 2 * found / (np.arange(1, len(found) + 1) + objects)
    last = int(np.where(following < scores, f1, 0).argmax())  # no threshold parts equal scores
    return dict(
        score_thr=_roundest(following[last], scores[last]),
        precision=int(found[last]) / (last + 1),
        recall=int(found[last]) / objects,
        f1=float(f1[last]),
    )


def _roundest(dropped: np.floating, kept: np.floating) -> float:
    """A threshold between two scores that is short enough to print and to type back exactly."""
    candidates = (floor(float(kept) * 10**digits) / 10**digits for digits in range(2, 9))
    return next((each for each in candidates if type(kept)(each) > dropped), float(kept))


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
