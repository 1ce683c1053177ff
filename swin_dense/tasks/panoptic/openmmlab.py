"""Panoptic MaskFormers and Mask2Formers from mmdet in training and evaluation."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mmengine.config import Config
from PIL import Image

from ...config.pipelines import replace_step
from ...config.walk import as_list, metrics_of, steps_of, type_name, value_at
from ...data.segments import paint_segments
from ...errors import ConfigError
from ...openmmlab.det.panoptic import TRUE_SEGMENTS, predicted_segments
from ..detection.openmmlab import OpenMMLabDetection
from ..openmmlab import OpenMMLabTask
from ..traceable import NoOnnxForm, Traceable
from . import PanopticTask

_log = logging.getLogger("swin_dense")


class _Untraceable(Traceable):
    def __init__(self, model: Any) -> None:
        raise NoOnnxForm(
            f"its architecture, a panoptic {type(model).__name__.removeprefix('Fast')}"
        )


class OpenMMLabPanoptic(PanopticTask, OpenMMLabTask):
    scope = "mmdet"
    metric, upstream_metric = "PanopticQualityMetric", "CocoPanopticMetric"
    dump_metric = "DumpResults"
    recipe = OpenMMLabDetection.recipe
    traceable = _Untraceable
    counted_size = (1280, 800)

    def recognises(self, model: Mapping[str, Any]) -> bool:
        has_heads = "panoptic_head" in model and "panoptic_fusion_head" in model
        return has_heads and value_at(model, "test_cfg.panoptic_on") is not False

    def use_our_metric(self, cfg: Config) -> None:
        """Upstream's metric needs panopticapi. Its configs also score boxes, which we leave out."""
        for key in filter(cfg.get, ("val_evaluator", "test_evaluator")):
            metrics = [m for m in as_list(cfg[key]) if type_name(m) != "CocoMetric"]
            if key == "test_evaluator" and 0 < len(metrics) < len(as_list(cfg[key])):
                _log.info("A panoptic model is scored by PQ: the config's CocoMetric is left out.")
            cfg[key] = metrics or cfg[key]
        for metric in metrics_of(cfg):
            if type_name(metric) == self.upstream_metric:
                if metric.get("format_only"):
                    raise ConfigError(
                        f"`format_only` is not supported for {self.upstream_metric}. `swin-dense "
                        "predict RUN FOLDER --save-labels coco --out DIR` writes COCO's files."
                    )
                kept = {name: metric[name] for name in ("prefix",) if name in metric}
                replace_step(metric, type=self.metric, **kept)

    def complete_config(self, cfg: Config) -> None:
        """Tell the steps and the metric which classes are things, and pass the labels on."""
        things = cfg.model.panoptic_head.get("num_things_classes", 80)
        for step in steps_of(cfg):
            if type_name(step) in ("LoadPanopticAnnotations", "LoadPanopticLabels"):
                replace_step(step, type="LoadPanopticLabels", things=things)
            elif TRUE_SEGMENTS not in step.get("meta_keys", [TRUE_SEGMENTS]):
                step["meta_keys"] = (*step["meta_keys"], TRUE_SEGMENTS)
        metrics = [metric for metric in metrics_of(cfg) if "type" in metric]
        ours = [metric for metric in metrics if type_name(metric) == self.metric]
        for metric in ours:
            metric["things"] = things
        if len(ours) == len(metrics):  # nothing reads the overlapping instances, which are costly
            cfg.model.test_cfg = {**(cfg.model.get("test_cfg") or {}), "instance_on": False}

    def _result_fields(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict:
        things = sample["pred_panoptic_seg"]["things"]
        return dict(predicted_segments(sample, len(names)), things=things)

    def _main_score_of(self, metric: Mapping[str, Any]) -> str:
        return "coco_panoptic/PQ"

    def draw_comparison(
        self, found: Any, dataset: Any, index: int, max_side: int, score_thr: float | None
    ) -> tuple[Image.Image, Image.Image]:
        segments = dataset[index]["data_samples"].get(TRUE_SEGMENTS, [])
        labelled = replace(
            found,
            segment_map=paint_segments(segments, found.height, found.width),
            labels=np.array([each["label"] for each in segments], np.int64),
        )
        return labelled.draw(max_side=max_side), found.draw(max_side=max_side)
