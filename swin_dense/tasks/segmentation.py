"""Semantic segmentation, by mmseg's models."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..config.pipelines import replace_step
from ..config.walk import as_list, type_name
from ..openmmlab.seg.traceable import TraceableSegmentor
from ..results import Segmentation, label_dtype
from . import comparisons, recipes
from .base import Task


class SegmentationTask(Task):
    name = "segmentation"
    scope = "mmseg"
    headlines = {"mIoU": "mIoU", "aAcc": "pixel accuracy"}
    decimals = 2
    metric, upstream_metric = "DetailedIoUMetric", "IoUMetric"
    result_type = Segmentation
    recipe = recipes.FOR_SEGMENTORS
    traceable = TraceableSegmentor
    draw_comparison = staticmethod(comparisons.of_label_maps)

    def recognises(self, model: Mapping[str, Any]) -> bool:
        return "decode_head" in model and type_name(model) != "DepthEstimator"

    def _result_fields(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict:
        labels = sample["pred_sem_seg"]["data"][0].cpu().numpy()
        return dict(label_map=labels.astype(label_dtype(len(names))))

    def _main_score_of(self, metric: Mapping[str, Any]) -> str:
        kinds = as_list(metric.get("iou_metrics", "mIoU"))
        return "mIoU" if "mIoU" in kinds else kinds[0]

    def read_labels_as_prepared(self, steps: Sequence[dict]) -> None:
        for step in steps:
            if type_name(step) == "LoadAnnotations":
                replace_step(step, type="LoadLabelMap")
