"""Multi-scale and flip testing for detectors, masks included.

In the R-CNN family every view scores the same proposals and then draws masks in the same boxes, so
outputs can be averaged one for one. mmdet 2, on which the paper's detectors ran, did the same.
The finished predictions of other detectors are pooled by NMS.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from mmcv.ops import nms
from mmdet.models.layers import multiclass_nms
from mmdet.models.roi_heads import CascadeRoIHead, HybridTaskCascadeRoIHead, StandardRoIHead
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi, bbox_flip
from mmengine.model import BaseTTAModel
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import batched_nms

from ...images.rle import Patch, Rle
from .masks import RleMasks, as_rles
from .roi_heads import FastCascadeRoIHead, FastHybridTaskCascadeRoIHead, FastStandardRoIHead

_FLIPPED_AXES = {"horizontal": (-1,), "vertical": (-2,), "diagonal": (-2, -1)}
# For models whose `test_cfg` does not say, such as those that need no NMS on one view.
_IOU_THRESHOLD = 0.6
_MAX_DETECTIONS = 100
_ROI_HEADS = (
    *(StandardRoIHead, CascadeRoIHead, HybridTaskCascadeRoIHead),
    *(FastStandardRoIHead, FastCascadeRoIHead, FastHybridTaskCascadeRoIHead),
)


@dataclass
class _View:
    """One resized and perhaps mirrored copy of an image, after the neck."""

    sample: DetDataSample
    features: tuple[Tensor, ...]
    semantic: dict[str, Tensor]  # HTC's further argument to its heads; empty for the others

    @property
    def flip(self) -> str | None:
        return _flip_of(self.sample)

    def from_original(self, boxes: Tensor) -> Tensor:
        return self._mirrored(boxes) * self._scale(boxes)

    def to_original(self, boxes: Tensor) -> Tensor:
        """Takes (N, 4), or (N, 4 * classes)."""
        return self._mirrored(boxes.float() / self._scale(boxes))

    def _scale(self, boxes: Tensor) -> Tensor:
        scale = torch.tensor(self.sample.scale_factor, dtype=torch.float32, device=boxes.device)
        return scale.repeat(boxes.shape[1] // 2)

    def _mirrored(self, boxes: Tensor) -> Tensor:
        return bbox_flip(boxes, self.sample.ori_shape, self.flip) if self.flip else boxes


@MODELS.register_module()
class InstanceTTAModel(BaseTTAModel):
    """Averages the views of Faster, Mask and Cascade R-CNN and HTC, and pools any other's.

    Thresholds and the number of detections come from the model's `test_cfg`.
    """

    def test_step(self, data: dict[str, list]) -> list[DetDataSample]:
        # `data` lists views, then images. One image's features are in memory at a time.
        images = zip(
            zip(*data["inputs"], strict=True), zip(*data["data_samples"], strict=True), strict=True
        )
        if type(getattr(self.module, "roi_head", None)) in _ROI_HEADS:
            return [self._average(list(map(self._view, *image))) for image in images]
        return [self._pool(*image) for image in images]

    def merge_preds(self, data_samples_list: list) -> list:
        raise NotImplementedError("Views are merged before they become predictions, in test_step.")

    def _pool(self, images: tuple, samples: tuple) -> DetDataSample:
        views = (
            self.module.test_step(dict(inputs=[image], data_samples=[sample]))[0]
            for image, sample in zip(images, samples, strict=True)
        )
        result = next(views)
        result.pred_instances = _pool_views(chain([result], views), self.module.test_cfg or {})
        return result

    def _view(self, image: Tensor, sample: DetDataSample) -> _View:
        batch = self.module.data_preprocessor(dict(inputs=[image], data_samples=[sample]), False)
        features = self.module.extract_feat(batch["inputs"])
        semantic = {}
        if getattr(self.module.roi_head, "with_semantic", False):
            semantic["semantic_feat"] = self.module.roi_head.semantic_head(features)[1]
        return _View(batch["data_samples"][0], features, semantic)

    def _average(self, views: list[_View]) -> DetDataSample:
        sample = views[0].sample
        found = self._detect(views, self._propose(views))
        if self.module.with_mask:
            found = self._add_masks(views, found)
        sample.pred_instances = found
        return sample

    def _propose(self, views: list[_View]) -> Tensor:
        boxes, scores = [], []
        for view in views:
            (proposals,) = self.module.rpn_head.predict(view.features, [view.sample], rescale=False)
            boxes.append(view.to_original(proposals.bboxes))
            scores.append(proposals.scores.float())
        settings = self.module.test_cfg.rpn
        kept, _ = nms(torch.cat(boxes), torch.cat(scores), settings.nms.iou_threshold)
        return kept[: settings.max_per_img, :4]

    def _detect(self, views: list[_View], proposals: Tensor) -> InstanceData:
        if len(proposals) == 0:
            nothing = proposals[:, 0]
            return InstanceData(bboxes=proposals, scores=nothing, labels=nothing.long())
        boxes, scores = [], []
        for view in views:
            (raw,) = self.module.roi_head.predict_bbox(
                view.features,
                [view.sample.metainfo],
                [InstanceData(bboxes=view.from_original(proposals))],
                rcnn_test_cfg=None,  # every proposal's box and score for every class
                **view.semantic,
            )
            boxes.append(view.to_original(raw.bboxes))
            scores.append(raw.scores)
        settings = self.module.test_cfg.rcnn
        kept, labels = multiclass_nms(
            _mean(boxes), _mean(scores), settings.score_thr, settings.nms, settings.max_per_img
        )
        return InstanceData(bboxes=kept[:, :4], scores=kept[:, 4], labels=labels)

    def _add_masks(self, views: list[_View], found: InstanceData) -> InstanceData:
        roi_head = self.module.roi_head
        head = (
            roi_head.mask_head[-1] if isinstance(roi_head, CascadeRoIHead) else roi_head.mask_head
        )
        probabilities = None  # not read when nothing was found
        if len(found):
            probabilities = _mean([self._mask_probabilities(view, found.bboxes) for view in views])
        original = dict(ori_shape=views[0].sample.ori_shape, scale_factor=(1.0, 1.0))
        (found,) = head.predict_by_feat(
            [probabilities], [found], [original], roi_head.test_cfg, rescale=True, activate_map=True
        )
        return found

    def _mask_probabilities(self, view: _View, boxes: Tensor) -> Tensor:
        """(N, classes, h, w), from the same stages as without augmentation, and unmirrored."""
        head, rois = self.module.roi_head, bbox2roi([view.from_original(boxes)])
        if isinstance(head, HybridTaskCascadeRoIHead):
            output = head._mask_forward(-1, view.features, rois, training=False, **view.semantic)
            logits = output["mask_preds"]
        elif isinstance(head, CascadeRoIHead):
            stages = range(head.num_stages)
            logits = [head._mask_forward(i, view.features, rois)["mask_preds"] for i in stages]
        else:
            logits = [head._mask_forward(view.features, rois)["mask_preds"]]
        probabilities = _mean([stage.sigmoid() for stage in logits])
        return probabilities.flip(_FLIPPED_AXES[view.flip]) if view.flip else probabilities


def _mean(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors).float().mean(dim=0)


def _flip_of(sample: DetDataSample) -> str | None:
    return sample.flip_direction if sample.get("flip") else None


def _pool_views(views: Iterable[DetDataSample], test_cfg: Mapping[str, Any]) -> InstanceData:
    """Merges finished predictions: each object is taken from the view that is surest of it."""
    settings = test_cfg.get("rcnn") or test_cfg
    threshold = (settings.get("nms") or {}).get("iou_threshold", _IOU_THRESHOLD)
    limit = settings.get("max_per_img", settings.get("max_per_image", _MAX_DETECTIONS))
    found = InstanceData.cat([_unmirrored(view) for view in views])
    kept = batched_nms(found.bboxes, found.scores, found.labels, threshold)
    return found[kept[:limit] if limit > 0 else kept]


def _unmirrored(view: DetDataSample) -> InstanceData:
    """Takes the predictions out of `view`, so that one view's dense masks exist at a time."""
    predicted, flip = view.pred_instances, _flip_of(view)
    del view.pred_instances
    found = InstanceData(
        bboxes=predicted.bboxes.float(), scores=predicted.scores.float(), labels=predicted.labels
    )
    if "masks" in predicted:
        rles = as_rles(predicted.masks)
        if rles and not found.bboxes.any():  # SOLO leaves its boxes at zero
            found.bboxes = found.bboxes.new_tensor([Patch.from_rle(rle).box for rle in rles])
        if flip:
            rles = [_mirrored(rle, _FLIPPED_AXES[flip]) for rle in rles]
        found.masks = RleMasks(rles, view.ori_shape)
    if flip:
        found.bboxes = bbox_flip(found.bboxes, view.ori_shape, flip)
    return found


def _mirrored(rle: Rle, axes: tuple[int, ...]) -> Rle:
    patch, (height, width) = Patch.from_rle(rle), rle["size"]
    left, top, right, bottom = patch.box
    corner = (width - right if -1 in axes else left, height - bottom if -2 in axes else top)
    return Patch(*corner, np.flip(patch.pixels, axes)).to_rle(height, width)
