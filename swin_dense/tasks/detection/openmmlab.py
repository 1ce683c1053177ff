"""Detectors from mmdet in training, evaluation and export."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.structures import InstanceData
from PIL import Image

from ...config.families import family_of
from ...config.model import predicts_masks
from ...config.pipelines import test_scale
from ...config.walk import as_list, innermost_dataset, nodes, type_name
from ...data import Prepared, PreparedSplit
from ...images import rle
from ...images.box_matching import Matches, Objects
from ...images.drawing import draw_instances
from ...openmmlab.det.masks import RleMasks, as_rles
from ...results import DRAWN_SCORE
from ..openmmlab import OpenMMLabTask
from ..recipes import IsSet, Recipe, scales_are_free
from . import DetectionTask
from .traceable import TraceableDetector

_log = logging.getLogger("swin_dense")

_HEADS = ("roi_head", "rpn_head", "bbox_head", "mask_head", "panoptic_head")


# Blue against yellow and red stays distinct for the colour-blind. Errors are also named in words.
MARKS = {
    "missed": (255, 208, 0),
    "false": (255, 48, 48),
    "found": (0, 144, 255),
    "crowd": (170, 170, 170),
}
_MOST_TAGS = 20  # more would hide what they name


def _stages(value: Any, key: str) -> list[tuple[str, dict]]:
    """One setting, or a cascade's list of them, each with its dotted key."""
    if isinstance(value, list):
        return [(f"{key}.{index}", stage) for index, stage in enumerate(value)]
    return [(key, value)] if value else []


def _adapt_detector(cfg: Config, regularisation: float, is_set: IsSet) -> None:
    pipeline = innermost_dataset(cfg.train_dataloader)["pipeline"]
    scale = test_scale(cfg)
    geometric = [
        step for step in pipeline if any("Resize" in type_name(inner) for inner in nodes(step))
    ]
    if scale and len(geometric) == 1 and scales_are_free(cfg, is_set):
        ratios = (round(0.8 - 0.2 * regularisation, 3), 1.1)
        pipeline[pipeline.index(geometric[0])] = dict(
            type="RandomResize", scale=scale, ratio_range=ratios, keep_ratio=True
        )
    for step in nodes(pipeline):
        if type_name(step) in ("RandomResize", "RandomChoiceResize"):
            step.setdefault("resize_type", "AlignedResize")
    roi_head = cfg.model.get("roi_head")
    if not roi_head or family_of(cfg.model).matches_queries:
        return
    # Nearly all sampled RoIs are background, which is learnt within a few steps. Boxes and masks
    # are not, so they get a larger share of the gradient.
    for key, stage in _stages(
        (cfg.model.get("train_cfg") or {}).get("rcnn"), "model.train_cfg.rcnn"
    ):
        if not is_set(f"{key}.sampler.num"):
            stage["sampler"]["num"] = min(stage["sampler"]["num"], 256)
    for name, loss in (("bbox_head", "loss_bbox"), ("mask_head", "loss_mask")):
        for key, head in _stages(roi_head.get(name), f"model.roi_head.{name}"):
            weight = (head.get(loss) or {}).get("loss_weight")
            if weight == 1 and not is_set(f"{key}.{loss}.loss_weight"):
                head[loss]["loss_weight"] = 2.0
    if roi_head.get("mask_head") and not is_set("optim_wrapper.paramwise_cfg.custom_keys.roi_head"):
        keys = cfg.optim_wrapper.setdefault("paramwise_cfg", {}).setdefault("custom_keys", {})
        keys["roi_head.mask_head"] = dict(lr_mult=2.0)


class OpenMMLabDetection(DetectionTask, OpenMMLabTask):
    scope = "mmdet"
    metric, upstream_metric = "FastCocoMetric", "CocoMetric"
    dump_metric = "FastDumpDetResults"
    recipe = Recipe(3e-4, 0.5, _adapt_detector)
    traceable = TraceableDetector
    counted_size = (1280, 800)

    def recognises(self, model: Mapping[str, Any]) -> bool:
        if "panoptic_fusion_head" in model:
            outputs = model.get("test_cfg") or {}
            return bool(outputs.get("instance_on")) and not outputs.get("panoptic_on", True)
        preprocessor = type_name(model.get("data_preprocessor") or {})
        return any(head in model for head in _HEADS) or preprocessor == "DetDataPreprocessor"

    def _result_fields(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict:
        found = sample["pred_instances"]
        columns = found["bboxes"], found["scores"][:, None], found["labels"][:, None]
        rows = torch.cat([each.float() for each in columns], dim=1).cpu().numpy()  # one download
        order = (-rows[:, 4]).argsort(kind="stable")
        masks = as_rles(found["masks"]) if "masks" in found else None
        return dict(
            boxes=rows[order, :4],
            scores=rows[order, 4],
            labels=rows[order, 5].astype(np.int64),
            masks=None if masks is None else [masks[i] for i in order],
        )

    def _put_fields(self, sample: Any, result: Any) -> None:
        arrays = dict(bboxes=result.boxes, scores=result.scores, labels=result.labels)
        found = InstanceData(**{name: torch.from_numpy(values) for name, values in arrays.items()})
        if result.masks is not None:
            found.masks = RleMasks(result.masks, (result.height, result.width))
        sample.pred_instances = found

    def last_stage_settings(self, network: Any) -> list[dict[str, Any]]:
        # Each head has its own copy of its part of `test_cfg`, and an RPN's is for proposals.
        owners = [network, *(x for name, x in network.named_children() if name != "rpn_head")]
        settings = (getattr(owner, "test_cfg", None) for owner in owners)
        return [each.get("rcnn") or each for each in settings if each]

    def _main_score_of(self, metric: Mapping[str, Any]) -> str | None:
        kinds = as_list(metric.get("metric", "bbox"))
        return next((f"coco/{kind}_mAP" for kind in ("bbox", "segm") if kind in kinds), None)

    def read_labels_as_prepared(self, steps: Sequence[dict]) -> None:
        for step in steps:
            if step.get("poly2mask") is False:  # or upstream ignores each instance given as RLE
                step["poly2mask"] = True

    def evaluator_for(self, cfg: Config, old: Any, data: Prepared, split: PreparedSplit) -> Any:
        metric = next((m for m in nodes(old) if type_name(m) == self.metric), {})
        hook = cfg.get("default_hooks", {}).get("checkpoint") or {}
        if not metric and hook.get("save_best"):  # it names a score of the metric that is replaced
            hook["save_best"] = "auto"
        metric = {**metric, "type": self.metric, "ann_file": str(split.file)}
        with_masks = predicts_masks(cfg) and (split.has_masks or not split.labelled)
        metric["metric"] = ["bbox", "segm"] if with_masks else ["bbox"]
        if not split.labelled:
            metric.update(format_only=True, outfile_prefix=str(Path(cfg.work_dir, split.name)))
            _log.info(f"No labels to score against: writing {metric['outfile_prefix']}.*.json")
        return metric

    def draw_comparison(
        self, found: Any, dataset: Any, index: int, max_side: int, score_thr: float | None
    ) -> tuple[Image.Image, Image.Image]:
        """Colour by outcome: missed objects on the left, and false detections on the right."""
        instances = dataset.get_data_info(index).get("instances", [])
        objects = Objects.of_rows(
            [(*each["bbox"], each["bbox_label"], each.get("ignore_flag", 0)) for each in instances]
        )
        threshold = DRAWN_SCORE if score_thr is None else score_thr
        outcome = Matches(objects, found.boxes, found.labels, found.scores).at(threshold)

        classes = (
            found.class_names if len(found.class_names) > 1 else [""]
        )  # shorter tags hide less
        marks = np.where(objects.crowds, "crowd", "found").astype(object)
        marks[outcome.missed] = "missed"
        names = [classes[label] for label in objects.labels]
        size = found.image.shape[:2]
        masks = [
            rle.to_rle(each["mask"], *size) if each.get("mask") else None for each in instances
        ]
        labelled = _draw_marked(found.image, objects.boxes, names, masks, marks, max_side)

        shown = np.flatnonzero(found.scores >= threshold)
        marks = np.full(len(found), "crowd", object)
        marks[outcome.found], marks[outcome.false] = "found", "false"
        names = [f"{classes[found.labels[i]]} {found.scores[i]:.2f}" for i in shown]
        masks = [None if found.masks is None else found.masks[i] for i in shown]
        return labelled, _draw_marked(
            found.image, found.boxes[shown], names, masks, marks[shown], max_side
        )


def _draw_marked(
    image: np.ndarray,
    boxes: np.ndarray,
    names: Sequence[str],
    masks: Sequence[Any],
    marks: np.ndarray,
    max_side: int,
) -> Image.Image:
    wrong = np.isin(marks, ("missed", "false"))
    order = np.argsort(~wrong, kind="stable")  # errors' tags get the best places, and lie on top
    tagged = len(order) if len(order) <= _MOST_TAGS else min(wrong.sum(), _MOST_TAGS)
    tags = [names[i] if marks[i] == "found" else f"{marks[i]} {names[i]}" for i in order[:tagged]]
    return draw_instances(
        image,
        boxes[order],
        range(len(order)),
        tags + [""] * (len(order) - tagged),
        masks=[masks[i] for i in order],
        colours=[MARKS[marks[i]] for i in order],
        max_side=max_side,
    )
