"""Object detection and instance segmentation, by mmdet's models."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..config.model import predicts_masks
from ..config.walk import as_list, nodes, type_name
from ..data import Prepared, PreparedSplit
from ..openmmlab.det.traceable import TraceableDetector
from ..results import Detections
from . import comparisons, recipes
from .base import Task

_log = logging.getLogger("swin_dense")

_HEADS = ("roi_head", "rpn_head", "bbox_head", "mask_head", "panoptic_head")


class DetectionTask(Task):
    name = "detection"
    scope = "mmdet"
    headlines = {
        "coco/bbox_mAP": "box mAP",
        "coco/bbox_mAP_50": "box AP50",
        "coco/segm_mAP": "mask mAP",
        "coco/segm_mAP_50": "mask AP50",
    }
    decimals = 3
    metric, upstream_metric = "FastCocoMetric", "CocoMetric"
    dump_metric = "FastDumpDetResults"
    result_type = Detections
    recipe = recipes.FOR_DETECTORS
    traceable = TraceableDetector
    counted_size = (1280, 800)
    draw_comparison = staticmethod(comparisons.of_detections)

    def recognises(self, model: Mapping[str, Any]) -> bool:
        if "panoptic_fusion_head" in model:
            outputs = model.get("test_cfg") or {}
            return bool(outputs.get("instance_on")) and not outputs.get("panoptic_on", True)
        preprocessor = type_name(model.get("data_preprocessor") or {})
        return any(head in model for head in _HEADS) or preprocessor == "DetDataPreprocessor"

    def _result_fields(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict:
        from ..openmmlab.det.masks import as_rles

        found = sample["pred_instances"]
        scores = found["scores"].float().cpu().numpy()
        order = (-scores).argsort(kind="stable")
        masks = as_rles(found["masks"]) if "masks" in found else None
        return dict(
            boxes=found["bboxes"].float().cpu().numpy()[order],
            scores=scores[order],
            labels=found["labels"].cpu().numpy()[order],
            masks=None if masks is None else [masks[i] for i in order],
        )

    def _main_score_of(self, metric: Mapping[str, Any]) -> str | None:
        kinds = as_list(metric.get("metric", "bbox"))
        return next((f"coco/{kind}_mAP" for kind in ("bbox", "segm") if kind in kinds), None)

    def read_labels_as_prepared(self, steps: Sequence[dict]) -> None:
        for step in steps:
            if step.get("poly2mask") is False:  # or upstream ignores each instance given as RLE
                step["poly2mask"] = True

    def evaluator_for(self, cfg: Config, old: Any, data: Prepared, split: PreparedSplit) -> Any:
        metric = next((m for m in nodes(old) if type_name(m) == self.metric), {})
        metric = {**metric, "type": self.metric, "ann_file": str(split.file)}
        with_masks = predicts_masks(cfg) and (data.has_masks or not split.labelled)
        metric["metric"] = ["bbox", "segm"] if with_masks else ["bbox"]
        if not split.labelled:
            metric.update(format_only=True, outfile_prefix=str(Path(cfg.work_dir, split.name)))
            _log.info(f"No labels to score against: writing {metric['outfile_prefix']}.*.json")
        return metric
