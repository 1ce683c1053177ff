"""Repairs that keep boxes in float32 under autocast, and features in the layout that ops assume.

bfloat16 has eight bits of precision: a coordinate near 1,000 moves in steps of four pixels.
"""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...ops.modes import without_autocast
from ...ops.roi_align import readable
from . import repair, replace
from .ops import has_compiled_ops


def _widened(value: Any) -> Any:
    """Half-precision tensors as float32, also inside lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def widening(*args: Any, **kwargs: Any) -> Any:
        return function(*_widened(args), **{key: _widened(kwargs[key]) for key in kwargs})

    return widening


@repair
def run_batched_nms_in_float32() -> None:
    """Without this, duplicates survive: the offset between classes is added in the boxes' dtype."""
    replace("mmcv.ops.nms", "batched_nms", _in_float32)


@repair
def decode_boxes_in_float32() -> None:
    """Without this, anchors, proposals and scores are rounded to the dtype of the head's output."""
    from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
    from mmdet.models.roi_heads import BBoxHead

    BaseDenseHead.predict_by_feat = _in_float32(BaseDenseHead.predict_by_feat)
    BBoxHead.predict_by_feat = _in_float32(BBoxHead.predict_by_feat)
    BBoxHead.regress_by_class = _in_float32(BBoxHead.regress_by_class)


@repair
def predict_from_queries_in_float32() -> None:
    """Without this, DINO rounds its boxes and scores, and Sparse R-CNN its scores."""
    from mmdet.models.dense_heads import DeformableDETRHead, DETRHead, GroundingDINOHead
    from mmdet.models.roi_heads import DIIHead

    def outside_autocast(forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def exact(self: Any, *args: Any, **kwargs: Any) -> Any:
            weight = next(self.parameters())
            with without_autocast(weight):
                call = _in_float32(forward) if weight.dtype == torch.float32 else forward
                return call(self, *args, **kwargs)

        return exact

    for head in (DETRHead, DeformableDETRHead, GroundingDINOHead):  # each is a few small layers
        head.forward = outside_autocast(head.forward)
    upstream = DIIHead.forward

    @wraps(upstream)
    def forward(self: Any, *args: Any, **kwargs: Any) -> tuple:
        logits, deltas, *features = upstream(self, *args, **kwargs)
        return _widened(logits), _widened(deltas), *features

    DIIHead.forward = forward


@repair
def pool_rois_in_float32() -> None:
    """Without this, SingleRoIExtractor rounds the RoIs to the features' dtype."""
    from mmdet.models.roi_heads import SingleRoIExtractor

    upstream = SingleRoIExtractor.forward

    @wraps(upstream)
    def forward(self: Any, feats: Any, rois: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        levels = [readable(level) for level in feats]
        return upstream(self, levels, _widened(rois), *args, **kwargs).to(feats[0].dtype)

    SingleRoIExtractor.forward = forward


@repair
def match_queries_in_float32() -> None:
    """Without this, fp16 overflows in the matching cost, and an infinite cost ends the run.

    Such a cost comes from predictions whose loss is not finite either, so that step is skipped.
    """
    module = import_module("mmdet.models.task_modules.assigners.hungarian_assigner")
    upstream, solve = module.HungarianAssigner.assign, module.linear_sum_assignment

    def widen(instances: Any) -> Any:
        return instances.new(**{key: _widened(value) for key, value in instances.items()})

    @wraps(upstream)
    def assign(self: Any, pred_instances: Any, gt_instances: Any, *args: Any, **kwargs: Any) -> Any:
        with without_autocast(gt_instances.labels):
            return upstream(self, widen(pred_instances), widen(gt_instances), *args, **kwargs)

    module.HungarianAssigner.assign = assign
    vars(module)["linear_sum_assignment"] = lambda cost: solve(cost.nan_to_num(1e9, 1e9, -1e9))


@repair
def score_half_precision_predictions() -> None:
    """Without this, CocoMetric stops at "unsupported ScalarType BFloat16"."""
    from mmdet.evaluation import CocoMetric

    original = CocoMetric.process

    def widen(sample: dict) -> dict:
        instances = {key: _widened(value) for key, value in sample["pred_instances"].items()}
        return {**sample, "pred_instances": instances}

    @wraps(original)
    def process(self: Any, data_batch: dict, data_samples: list[dict]) -> None:
        original(self, data_batch, [widen(sample) for sample in data_samples])

    CocoMetric.process = process


@repair
def give_compiled_roi_align_contiguous_input() -> None:
    """Without this, compiled RoIAlign reads a channels-last map as if it were NCHW."""
    if not has_compiled_ops():
        return
    extension = import_module("mmcv._ext")
    compiled = extension.roi_align_forward

    def roi_align_forward(features: Tensor, rois: Tensor, *args: Any, **kwargs: Any) -> None:
        compiled(features.contiguous(), rois.contiguous(), *args, **kwargs)

    vars(extension)["roi_align_forward"] = roi_align_forward
