"""COCO's scores, from arrays of detections instead of a JSON file.

hotcoco does the matching or, after `pip install --no-deps`, pycocotools: slower, but equal.
"""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import compress
from typing import Any

import numpy as np

from .coco_truth import CocoTruth
from .masks import Rle

AP_NAMES = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")
AR_NAMES = ("AR@100", "AR@300", "AR@1000", "AR_s@1000", "AR_m@1000", "AR_l@1000")


@dataclass(frozen=True)
class ImageDetections:
    image_id: Any
    path: str
    boxes: np.ndarray  # xyxy
    scores: np.ndarray
    labels: np.ndarray
    masks: list[Rle] | None
    mask_scores: np.ndarray
    truth: dict[str, Any]  # used when there is no annotation file


@dataclass(frozen=True)
class Protocol:
    """The IoU thresholds, and how many detections per image and class each number counts."""

    iou_thresholds: list[float]
    recall_limits: list[int]  # for AR@100, AR@300 and AR@1000, which keep their names
    map_limit: int
    other_ap_limit: int

    @property
    def limits(self) -> list[int]:
        return sorted({*self.recall_limits, self.map_limit, self.other_ap_limit})


@dataclass(frozen=True)
class Curves:
    """COCO's accumulated arrays. -1 marks a class and size with no objects."""

    protocol: Protocol
    precision: np.ndarray  # (IoU thresholds, 101 recalls, classes, 4 sizes, limits)
    recall: np.ndarray  # (IoU thresholds, classes, 4 sizes, limits)

    def average_precisions(self, label: int | slice = slice(None)) -> dict[str, float]:
        """The six APs, of all classes or of one."""
        first = self._precision_at(self.protocol.map_limit)[:, :, label]
        rest = self._precision_at(self.protocol.other_ap_limit)[:, :, label]
        parts = [first[..., 0], *(rest[self._is_iou(iou)][..., 0] for iou in (0.5, 0.75))]
        parts += [rest[..., size] for size in (1, 2, 3)]
        return dict(zip(AP_NAMES, map(_mean, parts), strict=True))

    def summary(self) -> dict[str, float]:
        at = [self.protocol.limits.index(limit) for limit in self.protocol.recall_limits]
        parts = [self.recall[:, :, 0, limit] for limit in at]
        parts += [self.recall[:, :, size, at[-1]] for size in (1, 2, 3)]
        return self.average_precisions() | dict(zip(AR_NAMES, map(_mean, parts), strict=True))

    def by_class(self) -> tuple[np.ndarray, np.ndarray]:
        """Each class's AP, and its 101 precisions at IoU 0.5. NaN for one with no objects."""
        every_iou = self._precision_at(self.protocol.map_limit)[..., 0]
        at_half = self._precision_at(self.protocol.other_ap_limit)[self._is_iou(0.5)][..., 0]
        ap = every_iou.mean((0, 1))
        curves = at_half[0].T if len(at_half) else np.full(every_iou[0].T.shape, -1.0)
        return np.where(ap < 0, np.nan, ap), np.where(curves < 0, np.nan, curves)

    def _precision_at(self, limit: int) -> np.ndarray:
        return self.precision[..., self.protocol.limits.index(limit)]

    def _is_iou(self, iou: float) -> np.ndarray:
        return np.isclose(self.protocol.iou_thresholds, iou)


def _mean(values: np.ndarray) -> float:
    scored = values[values > -1]
    return float(scored.mean()) if scored.size else -1.0


def _table(truth: CocoTruth, images: Sequence[ImageDetections], of_masks: bool) -> np.ndarray:
    """One row per detection: image, x, y, width, height, score, label."""
    numbers = [truth.number_of(image.image_id) for image in images]
    boxes = np.concatenate([image.boxes for image in images]).astype(np.float64)
    return np.column_stack(
        [
            np.repeat(numbers, [len(image.labels) for image in images]),
            boxes[:, :2],
            boxes[:, 2:] - boxes[:, :2],
            np.concatenate([image.mask_scores if of_masks else image.scores for image in images]),
            np.concatenate([image.labels for image in images]),
        ]
    )


def evaluate(
    truth: CocoTruth, images: Sequence[ImageDetections], kind: str, protocol: Protocol
) -> Curves:
    """Score "bbox", "segm", or "proposal" (boxes whatever their class)."""
    of_masks = kind == "segm"
    table = _table(truth, images, of_masks)
    finite = np.isfinite(table).all(axis=1)  # a diverged model's NaN is no detection
    every_mask = (mask for image in images for mask in image.masks or ())
    masks = list(compress(every_mask, finite.tolist())) if of_masks else None
    library = _hotcoco if find_spec("hotcoco") else _pycocotools
    with contextlib.redirect_stdout(io.StringIO()):
        run = library(truth.as_coco(with_masks=of_masks), table[finite], masks)
        run.params.iouThrs = protocol.iou_thresholds
        run.params.maxDets, run.params.useCats = protocol.limits, kind != "proposal"
        run.evaluate()
        run.accumulate()
    arrays = run.eval
    return Curves(protocol, arrays["precision"], arrays["recall"])


def _hotcoco(labels: dict[str, Any], table: np.ndarray, masks: list[Any] | None) -> Any:
    import hotcoco

    labelled = hotcoco.COCO(labels)
    if masks:
        detected = labelled.load_res(table, segmentation=masks)
        # The size classes go by the mask's area, not the box's.
        detected.update_anns(ids=np.arange(1, len(masks) + 1), area=hotcoco.mask.area(masks))
    else:
        detected = labelled.load_res(table)
    return hotcoco.COCOeval(labelled, detected, "bbox" if masks is None else "segm")


def _pycocotools(labels: dict[str, Any], table: np.ndarray, masks: list[Any] | None) -> Any:
    from pycocotools import mask as coco_mask
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    found = [
        dict(id=number, image_id=int(image), category_id=int(label), bbox=box, score=score)
        | dict(area=box[2] * box[3])
        for number, (image, *box, score, label) in enumerate(table.tolist(), start=1)
    ]
    for detection, mask in zip(found, masks or (), strict=False):
        detection.update(segmentation=mask, area=coco_mask.area(mask))
    labelled, detected = COCO(), COCO()
    for index, annotations in ((labelled, labels["annotations"]), (detected, found)):
        index.dataset = {**labels, "annotations": [dict(each) for each in annotations]}
        index.createIndex()
    return COCOeval(labelled, detected, "bbox" if masks is None else "segm")
