"""Edits to a config that training, testing and prediction share."""

import copy
import logging
from collections.abc import Iterator
from typing import Any

from mmengine.config import Config, ConfigDict

from ..errors import ConfigError

_log = logging.getLogger("swin_dense")


def nodes(value: Any) -> Iterator[dict]:
    """Every dict in a piece of config, outermost first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from nodes(item)


def type_name(node: dict) -> str:
    """A node's `type` without its scope, whether it is given as a string or as a class."""
    kind = node.get("type", "")
    return kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__


def innermost_dataset(loader: dict) -> dict:
    """The dataset that reads the files, inside any wrappers that repeat or join datasets."""
    dataset = loader["dataset"]
    while "dataset" in dataset or "datasets" in dataset:
        dataset = dataset["dataset"] if "dataset" in dataset else dataset["datasets"][0]
    return dataset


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
            f"--max-dets is for detectors, and {type_name(cfg.model)} has no such cap."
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
    for metric in nodes([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if type_name(metric) == "FastCocoMetric":
            metric["max_dets"] = limit


def use_tta(cfg: Config) -> None:
    """Test at the config's several scales and flips, and merge the predictions."""
    if "tta_model" not in cfg or "tta_pipeline" not in cfg:
        raise ConfigError("--tta needs `tta_model` and `tta_pipeline`, which this config lacks.")
    cfg.model = ConfigDict(**cfg.tta_model, module=cfg.model)
    if cfg.get("test_dataloader"):
        innermost_dataset(cfg.test_dataloader)["pipeline"] = copy.deepcopy(cfg.tta_pipeline)
