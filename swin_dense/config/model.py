"""Fits the model to what it learns from: classes, kinds of label and image bands."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmengine.config import Config

from ..data import Prepared
from .pipelines import drop_steps, steps_of
from .walk import nodes, set_num_classes, type_name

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
    bands: int = 3
    mean: Sequence[float] | None = None  # None: ordinary photos, normalised as the config says
    std: Sequence[float] | None = None

    @classmethod
    def of_data(cls, data: Prepared) -> "ModelShape":
        shape = cls(data.classes, data.has_masks, data.has_stuff_maps, data.pixel_type)
        if data.mean is None:
            return shape
        return replace(shape, bands=data.bands, mean=data.mean, std=data.std)

    @classmethod
    def of_trained(cls, final_config: Mapping[str, Any], classes: Sequence[str]) -> "ModelShape":
        model = final_config["model"]
        roi_head = model.get("roi_head") or {}
        preprocessor = model.get("data_preprocessor") or {}
        return cls(
            classes,
            masks=bool(roi_head.get("mask_head")),
            stuff=bool(roi_head.get("semantic_head")),
            pixel_type=str(final_config.get("pixel_type", "uint8")),
            bands=int(model["backbone"].get("in_channels", 3)),
            mean=[float(value) for value in preprocessor.get("mean") or []] or None,
            std=[float(value) for value in preprocessor.get("std") or []] or None,
        )


def fit_model(cfg: Config, shape: ModelShape) -> None:
    cfg.class_names, cfg.pixel_type = list(shape.classes), shape.pixel_type
    set_num_classes(cfg.model, len(shape.classes))
    roi_head = cfg.model.get("roi_head") or {}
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
    _set_bands(cfg, shape)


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


def _set_bands(cfg: Config, shape: ModelShape) -> None:
    preprocessor = cfg.model.get("data_preprocessor") or {}
    if shape.mean is None or list(shape.mean) == list(preprocessor.get("mean") or []):
        return
    preprocessor.update(mean=list(shape.mean), std=list(shape.std or []))
    if shape.bands != 3:
        preprocessor["bgr_to_rgb"] = False
        cfg.model.backbone["in_channels"] = shape.bands
    for step in steps_of(cfg):
        if type_name(step) in ("LoadImage", "LoadImageFromFile"):
            step.clear()
            step.update(type="LoadImage", bands=shape.bands)
    dropped = drop_steps(cfg, _needs_8_bit_colour)
    _log.info(
        f"The images have {shape.bands} band(s) and are not 8-bit photos: the stem and the "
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
