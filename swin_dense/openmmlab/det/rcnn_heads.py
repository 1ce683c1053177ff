"""The parts of mmdet's R-CNN family, quicker on the CPU and with masks as `RleMasks`.

Each takes the arguments and checkpoints of the class whose name it has after "Fast".
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.ops import RoIAlign
from mmdet.models.dense_heads import RPNHead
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
from torch import Tensor, nn

from ...ops.linear import linear
from ...ops.modes import suits_cpu_form
from ...ops.roi_align import roi_align_pyramid
from ..conv import FAST_CONV, FastConv2d
from .masks import RleMasks

_COCO_CLASSES = 80


@MODELS.register_module()
class FastRPNHead(RPNHead):
    """On `FastConv2d`: RPNHead takes no `conv_cfg`."""

    def _init_layers(self) -> None:
        super()._init_layers()
        for layer in self.rpn_conv.modules():
            if type(layer) is nn.Conv2d:
                layer.__class__ = FastConv2d  # adds no state; seeded initialisation is unchanged

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.rpn_conv(x)
        if self.num_convs == 1:  # a longer stack ends in its own ReLU
            x = x.relu_()
        return self.rpn_cls(x), self.rpn_reg(x)


@MODELS.register_module()
class FastRoIExtractor(SingleRoIExtractor):
    """Takes SingleRoIExtractor's arguments. On the CPU its result is channels-last."""

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        layer = self.roi_layers[0]
        if not (type(layer) is RoIAlign and layer.pool_mode == "avg" and suits_cpu_form(feats[0])):
            return super().forward(feats, rois, roi_scale_factor)
        rois = rois.to(torch.promote_types(rois.dtype, torch.float32))
        homes = self.map_roi_levels(rois, len(feats)).clamp(0, len(feats) - 1)
        if roi_scale_factor is not None and len(feats) > 1:  # as upstream, which skips one level
            rois = self.roi_rescale(rois, roi_scale_factor)
        return roi_align_pyramid(feats, self.roi_layers, rois, homes)


class _FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class _FastSharedLayers(ConvFCBBoxHead):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for layer in self.shared_fcs:
            layer.__class__ = _FastLinear


@MODELS.register_module()
class FastShared2FCBBoxHead(_FastSharedLayers, Shared2FCBBoxHead):
    pass


@MODELS.register_module()
class FastShared4Conv1FCBBoxHead(_FastSharedLayers, Shared4Conv1FCBBoxHead):
    pass


@MODELS.register_module()
class FastFCNMaskHead(FCNMaskHead):
    def __init__(self, *args: Any, conv_cfg: dict | None = None, **kwargs: Any) -> None:
        super().__init__(*args, conv_cfg=conv_cfg or FAST_CONV, **kwargs)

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
            bboxes /= bboxes.new_tensor([x_scale, y_scale, x_scale, y_scale])
        else:
            height, width = round(height * y_scale), round(width * x_scale)
        probabilities = maps if activate_map else maps.sigmoid()
        return RleMasks.paste(probabilities, bboxes, (height, width), threshold)


@MODELS.register_module()
class FastHTCMaskHead(FastFCNMaskHead, HTCMaskHead):
    pass
