"""Fits the model to what it learns from: classes, kinds of label and image channels."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmengine.config import Config

from ..data import Prepared
from ..errors import ConfigError, DataError
from ..messages import option
from .pipelines import drop_steps, replace_step
from .walk import metrics_of, nodes, steps_of, type_name

_log = logging.getLogger("swin_dense")

# Steps that work on 8-bit colour pixels only.
_COLOUR_STEPS = {"PhotoMetricDistortion", "YOLOXHSVRandomAug", "ColorJitter"}


@dataclass(frozen=True)
class ModelShape:
    """Everything about a model that its training data decides."""

    classes: Sequence[str]
    masks: bool = True
    stuff: bool = True
    pixel_type: str = "uint8"
    channels: int = 3
    mean: Sequence[float] | None = None  # None: ordinary photos, normalised as the config says
    std: Sequence[float] | None = None

    @classmethod
    def of_data(cls, data: Prepared) -> "ModelShape":
        shape = cls(data.classes, data.has_masks, data.has_stuff_maps, data.pixel_type)
        if data.mean is None:
            return shape
        return replace(shape, channels=data.channels, mean=data.mean, std=data.std)

    @classmethod
    def of_trained(cls, final_config: Mapping[str, Any], classes: Sequence[str]) -> "ModelShape":
        model = final_config["model"]
        roi_head = model.get("roi_head") or {}
        preprocessor = model.get("data_preprocessor") or {}
        return cls(
            classes,
            masks=bool(roi_head.get("mask_head") or model.get("panoptic_head")),
            stuff=bool(roi_head.get("semantic_head")),
            pixel_type=str(final_config.get("pixel_type", "uint8")),
            channels=int(model["backbone"].get("in_channels", 3)),
            mean=[float(value) for value in preprocessor.get("mean") or []] or None,
            std=[float(value) for value in preprocessor.get("std") or []] or None,
        )


def fit_model(cfg: Config, shape: ModelShape) -> None:
    cfg.class_names, cfg.pixel_type = list(shape.classes), shape.pixel_type
    set_num_classes(cfg.model, len(shape.classes))
    roi_head = cfg.model.get("roi_head") or {}
    if "panoptic_head" in cfg.model and not shape.masks:
        raise DataError(
            f"{type_name(cfg.model)} learns from masks, and the training labels are boxes alone. "
            "Use a box detector, such as dino_swin_t_coco or faster_rcnn_swin_t_coco."
        )
    if roi_head.get("mask_head") and not shape.masks:
        _log.warning("The training labels are boxes without masks: only the box branch is used.")
        _remove_branch(cfg, "mask", loading="with_mask", padding="pad_mask")
        drop_steps(cfg, lambda step: "InstaBoost" in type_name(step))
    if roi_head.get("semantic_head") and not shape.stuff:
        _log.warning(
            "The training data has no stuff maps: HTC runs without its semantic branch. "
            "For COCO, `swin-dense stuff-maps` makes them."
        )
        _remove_branch(cfg, "semantic", loading="with_seg", padding="pad_seg")
    _set_channels(cfg, shape)


def set_num_classes(model: dict, count: int) -> None:
    stuff_head = (model.get("roi_head") or {}).get("semantic_head")  # COCO-Stuff's own classes
    for settings in nodes(model):
        if settings is stuff_head:
            continue
        for key in ("num_classes", "num_things_classes"):
            if key in settings:
                _fit_class_weights(settings, settings[key], count)
                settings[key] = count


def _fit_class_weights(head: dict, old: int, new: int) -> None:
    """Mask2Former's loss lists a weight for each class and one for "no object"."""
    for loss in nodes(head):
        weights = loss.get("class_weight")
        if isinstance(weights, list) and len(weights) == old + 1 and len(set(weights[:-1])) == 1:
            loss["class_weight"] = [weights[0]] * new + weights[-1:]


def set_max_dets(cfg: Config, limit: int) -> None:
    """Let the model return, and the metric count, up to `limit` detections per image."""
    test_cfg = cfg.model.get("test_cfg") or {}
    last_stage = test_cfg.get("rcnn", test_cfg)
    cap = next((key for key in ("max_per_img", "max_per_image") if key in last_stage), None)
    if cap is None:
        raise ConfigError(
            f"{option('max_dets')} is for detectors, and {type_name(cfg.model)} has no such cap."
        )
    last_stage[cap] = limit
    for settings in nodes(test_cfg):
        for key in ("nms_pre", "max_per_img"):  # earlier stages must let that many through
            if settings.get(key, -1) > 0:
                settings[key] = max(settings[key], limit)
    for settings in nodes(cfg.model):
        queries = settings.get("num_proposals", settings.get("num_queries", limit))
        if queries < last_stage[cap]:
            last_stage[cap] = queries
            _log.warning(f"This model has {queries} queries, so it finds at most as many objects.")
    for metric in metrics_of(cfg):
        if type_name(metric) == "FastCocoMetric":
            metric["max_dets"] = limit
    if merging := (cfg.get("tta_model") or {}).get("tta_cfg"):
        merging["max_per_img"] = limit


def predicts_masks(cfg: Config) -> bool:
    return any(
        settings.get(key) for settings in nodes(cfg.model) for key in ("mask_head", "panoptic_head")
    )


def _remove_branch(cfg: Config, branch: str, *, loading: str, padding: str) -> None:
    cfg.model.roi_head.pop(f"{branch}_head")
    cfg.model.roi_head.pop(f"{branch}_roi_extractor", None)
    cfg.model.data_preprocessor[padding] = False
    for step in steps_of(cfg):
        if step.get(loading):
            step[loading] = False


def _set_channels(cfg: Config, shape: ModelShape) -> None:
    preprocessor = cfg.model.get("data_preprocessor") or {}
    if shape.mean is None or list(shape.mean) == list(preprocessor.get("mean") or []):
        return
    preprocessor.update(mean=list(shape.mean), std=list(shape.std or []))
    if shape.channels != 3:
        preprocessor["bgr_to_rgb"] = False
        cfg.model.backbone["in_channels"] = shape.channels
    for step in steps_of(cfg):
        if type_name(step) in ("LoadImage", "LoadImageFromFile"):
            replace_step(step, type="LoadImage", bands=shape.channels)
    dropped = drop_steps(cfg, _needs_8_bit_colour)
    _log.info(
        f"The images have {shape.channels} channel(s) and are not 8-bit photos: the stem and the "
        "normalisation follow them."
        + (
            f" Left out, as they need 8-bit colour: {', '.join(sorted(dropped))}."
            if dropped
            else ""
        )
    )


def _needs_8_bit_colour(step: dict) -> bool:
    name = type_name(step)
    return name in _COLOUR_STEPS or "InstaBoost" in name
