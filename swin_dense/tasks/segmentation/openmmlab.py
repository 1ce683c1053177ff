"""Semantic segmentation, by mmseg's models."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from ...config.pipelines import replace_step
from ...config.walk import as_list, type_name
from ...images.drawing import draw_caption, draw_label_map
from ...results import label_dtype
from .. import recipes
from ..openmmlab import OpenMMLabTask
from . import SegmentationTask
from .traceable import TraceableSegmentor


def of_label_maps(
    found: Any, dataset: Any, index: int, max_side: int, **_: Any
) -> tuple[Image.Image, Image.Image]:
    sample = dataset[index]["data_samples"]
    sample = sample[0] if isinstance(sample, list) else sample  # TTA: all views have the labels
    if "gt_sem_seg" in sample:
        labels = sample.gt_sem_seg.data[0].numpy()
        labelled = draw_label_map(found.image, labels, found.class_names, max_side=max_side)
    else:
        labelled = draw_caption(found.image, ["no labels"], max_side=max_side)
    return labelled, found.draw(max_side=max_side)


class OpenMMLabSegmentation(SegmentationTask, OpenMMLabTask):
    scope = "mmseg"
    metric, upstream_metric = "DetailedIoUMetric", "IoUMetric"
    recipe = recipes.FOR_SEGMENTORS
    traceable = TraceableSegmentor
    draw_comparison = staticmethod(of_label_maps)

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
