"""Segmentors from mmseg in training, evaluation and export."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseTTAModel
from mmengine.structures import PixelData
from PIL import Image

from ...config.pipelines import replace_step
from ...config.walk import as_list, type_name
from ...images.drawing import draw_caption, draw_label_map
from ...openmmlab.seg import tta
from ...results import label_dtype
from .. import recipes
from ..base import Prepared
from ..openmmlab import OpenMMLabTask
from . import SegmentationTask
from .stitching import WHOLE_VALUES, ClassScores
from .traceable import TraceableSegmentor


class OpenMMLabSegmentation(SegmentationTask, OpenMMLabTask):
    scope = "mmseg"
    metric, upstream_metric = "DetailedIoUMetric", "IoUMetric"
    recipe = recipes.FOR_SEGMENTORS
    traceable = TraceableSegmentor

    def recognises(self, model: Mapping[str, Any]) -> bool:
        return "decode_head" in model and type_name(model) != "DepthEstimator"

    def _result_fields(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict:
        labels = sample["pred_sem_seg"]["data"][0].cpu().numpy()
        return dict(label_map=labels.astype(label_dtype(len(names))))

    def _put_fields(self, sample: Any, result: Any) -> None:
        labels = result.label_map
        labels = labels if labels.dtype == np.uint8 else labels.astype(np.int32)
        sample.pred_sem_seg = PixelData(data=torch.from_numpy(labels)[None])

    def predict(self, model: Any, batch: Sequence[Prepared], names: Sequence[str]) -> list:
        """Stop at the scores, because `test_step` would hold every class at the image's size."""
        with_tta = isinstance(model, BaseTTAModel)
        segmentor = model.module if with_tta else model
        inputs, samples = ([each.data[key] for each in batch] for key in ("inputs", "data_samples"))
        if with_tta:
            maps = []
            for views, metas, each in zip(inputs, samples, batch, strict=True):
                size = each.size
                if segmentor.out_channels * size[0] * size[1] > WHOLE_VALUES:
                    size = min(size, max(view.shape[1:] for view in views))
                maps.append(tta.mean_probabilities(segmentor, views, metas, size))
        else:
            maps = tta.upright_logits(segmentor, inputs, samples)
        if segmentor.out_channels == 1:  # two classes, of which the second wins above a threshold
            threshold = maps[0].new_tensor(tta.binary_threshold(segmentor))
            threshold = threshold if with_tta else threshold.logit()
            maps = [torch.cat([threshold.expand_as(each), each]) for each in maps]
        # Heads that classify masks, such as Mask2Former's, give probabilities.
        are_logits = not with_tta and not hasattr(segmentor.decode_head, "query_embed")
        return [ClassScores(each, segmentor.align_corners, are_logits) for each in maps]

    def _main_score_of(self, metric: Mapping[str, Any]) -> str:
        kinds = as_list(metric.get("iou_metrics", "mIoU"))
        return "mIoU" if "mIoU" in kinds else kinds[0]

    def read_labels_as_prepared(self, steps: Sequence[dict]) -> None:
        for step in steps:
            if type_name(step) == "LoadAnnotations":
                replace_step(step, type="LoadLabelMap")

    def draw_comparison(
        self, found: Any, dataset: Any, index: int, max_side: int, score_thr: float | None
    ) -> tuple[Image.Image, Image.Image]:
        sample = dataset[index]["data_samples"]
        sample = sample[0] if isinstance(sample, list) else sample  # each view has the labels
        if "gt_sem_seg" in sample:
            labels = sample.gt_sem_seg.data[0].numpy()
            labelled = draw_label_map(found.image, labels, found.class_names, max_side=max_side)
        else:
            labelled = draw_caption(found.image, ["no labels"], max_side=max_side)
        return labelled, found.draw(max_side=max_side)
