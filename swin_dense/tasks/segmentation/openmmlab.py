"""Segmentors from mmseg in training, evaluation and export."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.model import BaseTTAModel
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from PIL import Image

from ...config.pipelines import drop_steps, replace_step
from ...config.walk import as_list, innermost_dataset, type_name
from ...images.drawing import draw_caption, draw_label_map
from ...openmmlab.seg import tta
from ...results import label_dtype
from ..base import Prepared
from ..openmmlab import OpenMMLabTask
from ..recipes import IsSet, Recipe, scales_are_free, steps_are_free
from . import SegmentationTask
from .stitching import WHOLE_VALUES, ClassScores
from .traceable import TraceableSegmentor


def _adapt_segmentor(cfg: Config, regularisation: float, is_set: IsSet) -> None:
    for step in innermost_dataset(cfg.train_dataloader)["pipeline"]:
        if "ratio_range" in step and scales_are_free(cfg, is_set):
            low, high = 1.0 - 0.5 * regularisation, 1.4 + 0.6 * regularisation
            step["ratio_range"] = (round(low, 3), round(high, 3))
    if not regularisation and steps_are_free(is_set):
        drop_steps(cfg, lambda step: type_name(step) == "PhotoMetricDistortion")
    # Cross-entropy alone leaves small classes unlearnt for thousands of steps.
    head = as_list(cfg.model.decode_head)[-1]
    losses = as_list(head.get("loss_decode"))
    if len(losses) == 1 and not is_set("model.decode_head.loss_decode.type"):
        head["loss_decode"] = [*losses, dict(type="BatchDiceLoss", loss_weight=1.5)]


def _only_enlarges(segmentor: Any) -> bool:
    """Whether all that follows the head's `forward` is a resize to the input's size."""
    head = type(segmentor.decode_head)
    return (
        type(segmentor) is EncoderDecoder
        and segmentor.test_cfg.get("mode") == "whole"
        and head.predict is BaseDecodeHead.predict
        and head.predict_by_feat is BaseDecodeHead.predict_by_feat
    )


class OpenMMLabSegmentation(SegmentationTask, OpenMMLabTask):
    scope = "mmseg"
    metric, upstream_metric = "DetailedIoUMetric", "IoUMetric"
    recipe = Recipe(6e-4, 0.25, _adapt_segmentor)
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
        # Heads that classify masks, such as Mask2Former's, give probabilities.
        are_logits = not with_tta and not hasattr(segmentor.decode_head, "query_embed")
        scores = partial(ClassScores, align_corners=segmentor.align_corners, are_logits=are_logits)
        if with_tta:
            outputs = []
            for views, metas, each in zip(inputs, samples, batch, strict=True):
                size = each.size
                if segmentor.out_channels * size[0] * size[1] > WHOLE_VALUES:
                    size = min(size, max(view.shape[1:] for view in views))
                outputs.append(scores(tta.mean_probabilities(segmentor, views, metas, size)))
        elif _only_enlarges(segmentor) and not any(sample.get("flip") for sample in samples):
            data = segmentor.data_preprocessor(dict(inputs=inputs, data_samples=samples), False)
            size = data["inputs"].shape[2:]
            logits = segmentor.decode_head.forward(segmentor.extract_feat(data["inputs"])).float()
            outputs = [
                scores(each, input_size=size, unpadded=tta.unpadded_part(size, sample.metainfo))
                for each, sample in zip(logits, data["data_samples"], strict=True)
            ]
        else:
            outputs = list(map(scores, tta.upright_logits(segmentor, inputs, samples)))
        if segmentor.out_channels == 1:  # two classes, of which the second wins above a threshold
            level = outputs[0].values.new_tensor(tta.binary_threshold(segmentor))
            level = level if with_tta else level.logit()
            pairs = [torch.cat([level.expand_as(each.values), each.values]) for each in outputs]
            outputs = [replace(x, values=pair) for x, pair in zip(outputs, pairs, strict=True)]
        return outputs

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
