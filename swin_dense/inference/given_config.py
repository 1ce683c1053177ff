"""A config that the user gave for a checkpoint, and the class names that go with the two."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope

from ..config.files import load_config
from ..config.inference_steps import evaluation_loader
from ..config.walk import innermost_dataset, nodes, set_num_classes
from ..errors import ConfigError
from ..tasks import task_of
from ..weights.checkpoint import Checkpoint

logger = logging.getLogger("swin_dense")


def given_config(config: str | os.PathLike[str], checkpoint: Checkpoint) -> Config:
    cfg = load_config(Path(config))
    if checkpoint.task not in (None, task_of(cfg)):
        raise ConfigError(
            f"{checkpoint.path} is a {checkpoint.task} model, but {config} is for {task_of(cfg)}. "
            "Give the config that it was trained with."
        )
    if checkpoint.config is not None and "trained_with" not in cfg:  # not a run's final config
        _follow_training(cfg, config, checkpoint.config)
        if checkpoint.classes and "trained_with" in checkpoint.config:
            set_num_classes(cfg.model, len(checkpoint.classes))
    return cfg


def class_count(cfg: Config) -> int | None:
    """How many classes the model tells apart."""
    others = (cfg.model.get("rpn_head"), (cfg.model.get("roi_head") or {}).get("semantic_head"))
    for settings in nodes(cfg.model):
        if "num_things_classes" in settings:
            return settings["num_things_classes"] + settings.get("num_stuff_classes", 0)
        if "num_classes" in settings and not any(settings is other for other in others):
            return settings["num_classes"]
    return None


def class_names_for(cfg: Config, checkpoint: Checkpoint) -> tuple[str, ...]:
    """The checkpoint's names, or else those of the config's dataset, or else numbers."""
    names = list(checkpoint.classes or _dataset_classes(cfg))
    count = class_count(cfg) or len(names)
    if len(names) != count:
        logger.warning(
            "The model in %s has %d classes, and %d names were found for them, so %s.",
            checkpoint.path,
            count,
            len(names),
            "those without one are numbered" if len(names) < count else "all are numbered",
        )
        names = names if len(names) < count else []
    return (*names, *(f"class {label}" for label in range(len(names), count)))


def _dataset_classes(cfg: Config) -> Sequence[str]:
    if cfg.get("class_names") or not evaluation_loader(cfg):
        return cfg.get("class_names") or ()
    dataset = innermost_dataset(evaluation_loader(cfg))
    names = (dataset.get("metainfo") or {}).get("classes")
    if not names and "type" in dataset:
        with (
            DefaultScope.overwrite_default_scope(cfg.get("default_scope")),
            DATASETS.switch_scope_and_registry(dataset.get("_scope_")) as registry,
        ):
            kind = dataset["type"]
            kind = registry.get(kind) if isinstance(kind, str) else kind
        names = getattr(kind, "METAINFO", {}).get("classes")
    return [names] if isinstance(names, str) else names or ()


def _follow_training(cfg: Config, name: object, trained: dict) -> None:
    """Take over the statistics of the training images, and say which flags are not repeated."""
    if trained.get("pixel_type") in ("uint16", "float32"):
        cfg.pixel_type = trained["pixel_type"]
        for key in ("mean", "std"):
            values = trained["model"]["data_preprocessor"][key]
            cfg.model.data_preprocessor[key] = [float(value) for value in values]
    record = trained.get("trained_with") or {}
    flags = {
        "image_size": "--image-size",
        "max_dets": "--max-dets",
        "no_flip": "--no-flip",
        "model_options": "--cfg-options",
    }
    if used := [flag for key, flag in flags.items() if record.get(key)]:
        logger.warning(
            "The model was trained with %s, which %s does not repeat. To predict as in training, "
            "leave --config out, or give the final config in the work folder.",
            " and ".join(used),
            name,
        )
