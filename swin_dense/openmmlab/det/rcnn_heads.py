"""The parts of mmdet's RoI heads: the extractor, the box heads and the mask heads.

Each takes the arguments and checkpoints of the class whose name it has after "Fast". They are
quicker on the CPU, make an accelerator's host wait less, and give masks as `RleMasks`.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import Conv2d, ConvTranspose2d
from mmcv.ops import RoIAlign, batched_nms
from mmdet.models.roi_heads import (
    ConvFCBBoxHead,
    FCNMaskHead,
    HTCMaskHead,
    Shared2FCBBoxHead,
    Shared4Conv1FCBBoxHead,
    SingleRoIExtractor,
)
from mmengine.config import ConfigDict
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...ops.linear import linear
from ...ops.modes import is_recording, is_stock, suits_cpu_form
from ...ops.roi_align import Pooling, readable, roi_align_pyramid
from ..conv import FAST_CONV
from .boxes import area, decode, image_bounds, is_plain_coder, upload
from .masks import RleMasks

_COCO_CLASSES = 80
_ROIS_IN_CACHE = 16


@MODELS.register_module()
class FastRoIExtractor(SingleRoIExtractor):
    """Takes SingleRoIExtractor's arguments. On the CPU its result is channels-last."""

    def map_roi_levels(self, rois: Tensor, num_levels: int) -> Tensor:
        """mmdet's levels, found by comparing areas rather than by taking their logarithms."""
        if is_recording():
            return super().map_roi_levels(rois, num_levels)
        smallest = [(self.finest_scale * (2**level - 1e-6)) ** 2 for level in range(1, num_levels)]
        limits = upload(smallest, rois.device, rois.dtype)
        return torch.bucketize(area(rois[:, 1:]), limits, right=True)

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        layer = self.roi_layers[0]
        if not (type(layer) is RoIAlign and layer.pool_mode == "avg" and not is_recording()):
            return super().forward(feats, rois, roi_scale_factor)
        rois = rois.to(torch.promote_types(rois.dtype, torch.float32))
        homes = self.map_roi_levels(rois, len(feats))
        if roi_scale_factor is not None and len(feats) > 1:  # as upstream, which skips one level
            rois = self.roi_rescale(rois, roi_scale_factor)
        poolings = [
            Pooling(one.output_size, one.spatial_scale, one.sampling_ratio, one.aligned)
            for one in self.roi_layers[: len(feats)]
        ]
        return roi_align_pyramid([*map(readable, feats)], poolings, rois, homes).to(feats[0].dtype)


class _FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class _FastBoxHead(ConvFCBBoxHead):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for layer in self.shared_fcs:
            layer.__class__ = _FastLinear

    def _predict_by_feat_single(
        self,
        roi: Tensor,
        cls_score: Tensor,
        bbox_pred: Tensor,
        img_meta: dict,
        rescale: bool = False,
        rcnn_test_cfg: ConfigDict | None = None,
    ) -> InstanceData:
        """mmdet's detections, for which only the boxes over the score threshold are decoded."""
        cfg, device = rcnn_test_cfg, roi.device
        plain = is_plain_coder(self.bbox_coder) and self.with_reg and not self.custom_cls_channels
        if cfg is None or not plain or not len(roi):
            return super()._predict_by_feat_single(
                roi, cls_score, bbox_pred, img_meta, rescale, cfg
            )
        scores = cls_score.softmax(dim=1)[:, :-1]
        rows, labels = (scores > cfg.score_thr).nonzero().unbind(1)
        deltas = bbox_pred.view(len(roi), -1, 4).expand(*scores.shape, 4)[rows, labels]
        boxes = decode(self.bbox_coder, roi[rows, 1:], deltas, image_bounds([img_meta], device)[0])
        if rescale:
            boxes *= upload([1 / x for x in img_meta["scale_factor"]] * 2, device, boxes.dtype)
        scores = scores[rows, labels]
        if len(rows):
            found, kept = batched_nms(boxes, scores, labels, cfg.nms)
            best = slice(cfg.max_per_img if cfg.max_per_img > 0 else None)
            boxes, scores, labels = found[best, :4], found[best, 4], labels[kept[best]]
        return InstanceData(bboxes=boxes, scores=scores, labels=labels)


@MODELS.register_module()
class FastShared2FCBBoxHead(_FastBoxHead, Shared2FCBBoxHead):
    pass


@MODELS.register_module()
class FastShared4Conv1FCBBoxHead(_FastBoxHead, Shared4Conv1FCBBoxHead):
    pass


@MODELS.register_module()
class FastFCNMaskHead(FCNMaskHead):
    """With `ignore_empty_masks`, an object whose mask has no pixel gives no mask loss.

    That is for datasets in which some objects have an outline and others only a box.
    """

    def __init__(
        self,
        *args: Any,
        conv_cfg: dict | None = None,
        ignore_empty_masks: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, conv_cfg=conv_cfg or FAST_CONV, **kwargs)
        self.ignore_empty_masks = ignore_empty_masks

    def forward(self, x: Tensor) -> Tensor:
        if not (suits_cpu_form(x) and len(x) and self._has_plain_ending()):
            return super().forward(x)
        for conv in self.convs:
            x = conv(x)
        # The transposed convolution is a linear layer that gives each pixel several. They are put
        # in their places only after the last layer, which leaves far fewer channels to move.
        scale, last = self.scale_factor, self.conv_logits
        weight = self.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)
        bias, logits = self.upsample.bias.repeat(scale**2), []
        for some in x.permute(0, 2, 3, 1).split(_ROIS_IN_CACHE):
            hidden = linear(some.flatten(0, 2), weight, bias)
            hidden = hidden.relu() if hidden.requires_grad else hidden.relu_()  # it is a view
            pixels = linear(hidden.view(-1, last.in_channels), last.weight.flatten(1), last.bias)
            logits.append(pixels.view(*some.shape[:3], scale, scale, -1).transpose(2, 3))
        return torch.cat(logits).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)

    def _has_plain_ending(self) -> bool:
        plain = (self.upsample_cfg, self.predictor_cfg) == (dict(type="deconv"), dict(type="Conv"))
        kinds = {self.upsample: ConvTranspose2d, self.relu: nn.ReLU, self.conv_logits: Conv2d}
        return plain and all(is_stock(layer, kind) for layer, kind in kinds.items())

    def loss_and_target(
        self,
        mask_preds: Tensor,
        sampling_results: list,
        batch_gt_instances: list[InstanceData],
        rcnn_train_cfg: ConfigDict,
    ) -> dict:
        """Called by mmdet's RoI heads, and by ours where they run mmdet's code."""
        if self.ignore_empty_masks:
            sampling_results, flags = [copy.copy(result) for result in sampling_results], []
            for result, objects in zip(sampling_results, batch_gt_instances, strict=True):
                drawn = upload(objects.masks.areas > 0, mask_preds.device)
                flags.append(drawn[result.pos_assigned_gt_inds])
                for name in ("pos_priors", "pos_assigned_gt_inds", "pos_gt_labels"):
                    setattr(result, name, getattr(result, name)[flags[-1]])
            mask_preds = mask_preds[torch.cat(flags)]
        return super().loss_and_target(
            mask_preds, sampling_results, batch_gt_instances, rcnn_train_cfg
        )

    def init_weights(self) -> None:
        """The last layer starts as it does for COCO, however few the classes.

        mmdet scales it by its number of outputs. With one class the first logits are nine times
        COCO's, and their gradients slow Adam down in every shared layer for hundreds of steps.
        """
        super().init_weights()
        with torch.no_grad():
            self.conv_logits.weight *= min(1, self.conv_logits.out_channels / _COCO_CLASSES) ** 0.5

    def _predict_by_feat_single(
        self,
        mask_preds: Tensor,
        bboxes: Tensor,
        labels: Tensor,
        img_meta: dict,
        rcnn_test_cfg: ConfigDict,
        rescale: bool = False,
        activate_map: bool = False,
    ) -> RleMasks | Tensor:
        threshold = rcnn_test_cfg.mask_thr_binary
        if threshold < 0:  # asks for probabilities, which run lengths cannot hold
            return super()._predict_by_feat_single(
                mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map
            )
        channels = torch.zeros_like(labels) if self.class_agnostic else labels
        maps = mask_preds[torch.arange(len(labels), device=labels.device), channels].float()
        height, width = img_meta["ori_shape"][:2]
        x_scale, y_scale = img_meta["scale_factor"]
        if rescale:  # in place: the RoI head leaves the boxes' rescaling to its mask head
            bboxes /= upload([x_scale, y_scale] * 2, bboxes.device, bboxes.dtype)
        else:
            height, width = round(height * y_scale), round(width * x_scale)
        probabilities = maps if activate_map else maps.sigmoid()
        return RleMasks.paste(probabilities, bboxes, (height, width), threshold)


@MODELS.register_module()
class FastHTCMaskHead(FastFCNMaskHead, HTCMaskHead):
    forward = HTCMaskHead.forward
