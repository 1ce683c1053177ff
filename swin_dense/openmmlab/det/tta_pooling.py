"""Merges several views' finished predictions, for detectors with no proposals to share."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_flip
from mmengine.structures import InstanceData
from torchvision.ops import batched_nms

from ...images.rle import Patch, Rle
from .masks import RleMasks, as_rles

FLIPPED_AXES = {"horizontal": (-1,), "vertical": (-2,), "diagonal": (-2, -1)}
# For models whose `test_cfg` does not say, such as those that need no NMS on one view.
_IOU_THRESHOLD = 0.6
_MAX_DETECTIONS = 100


def flip_of(sample: DetDataSample) -> str | None:
    return sample.flip_direction if sample.get("flip") else None


def pool(views: Iterable[DetDataSample], test_cfg: Mapping[str, Any]) -> InstanceData:
    """Each object as the view that is surest of it saw it: its box, its score and its mask."""
    settings = test_cfg.get("rcnn") or test_cfg
    threshold = (settings.get("nms") or {}).get("iou_threshold", _IOU_THRESHOLD)
    limit = settings.get("max_per_img", settings.get("max_per_image", _MAX_DETECTIONS))
    found = InstanceData.cat([_unmirrored(view) for view in views])
    kept = batched_nms(found.bboxes, found.scores, found.labels, threshold)
    return found[kept[:limit] if limit > 0 else kept]


def _unmirrored(view: DetDataSample) -> InstanceData:
    """Takes the predictions out of `view`, so that one view's dense masks exist at a time."""
    predicted, flip = view.pred_instances, flip_of(view)
    del view.pred_instances
    found = InstanceData(
        bboxes=predicted.bboxes.float(), scores=predicted.scores.float(), labels=predicted.labels
    )
    if "masks" in predicted:
        rles = as_rles(predicted.masks)
        if rles and not found.bboxes.any():  # SOLO leaves its boxes at zero
            found.bboxes = found.bboxes.new_tensor([Patch.from_rle(rle).box for rle in rles])
        if flip:
            rles = [_mirrored(rle, FLIPPED_AXES[flip]) for rle in rles]
        found.masks = RleMasks(rles, view.ori_shape)
    if flip:
        found.bboxes = bbox_flip(found.bboxes, view.ori_shape, flip)
    return found


def _mirrored(rle: Rle, axes: tuple[int, ...]) -> Rle:
    patch, (height, width) = Patch.from_rle(rle), rle["size"]
    left, top, right, bottom = patch.box
    corner = (width - right if -1 in axes else left, height - bottom if -2 in axes else top)
    return Patch(*corner, np.flip(patch.pixels, axes)).to_rle(height, width)
