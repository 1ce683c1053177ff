"""The extra augmentations that `--augment` names, and where each goes in the training pipeline."""

from collections.abc import Collection
from typing import Any

from mmengine.config import Config

from ..errors import ConfigError
from ..messages import option
from .walk import nodes, type_name

# In the order in which they run. Pasting comes before the mosaic, so that it is not cut by seams.
_STEPS: dict[str, dict[str, Any]] = {
    "rot90": dict(type="RandomQuarterTurn"),
    "rotate": dict(type="RandomTilt", degrees=20.0, prob=0.5),
    "colour": dict(type="RandomColour", strength=0.3, hue=0.04),
    "vflip": dict(type="RandomFlip", prob=0.5, direction="vertical"),
    "copy-paste": dict(type="RandomPaste", prob=0.5),
    "mosaic": dict(type="RandomFourCorners", prob=0.5),
}
_MIXING = ("copy-paste", "mosaic")  # these take other samples, from a wrapper around the dataset
_WRAPPER = "MultiImageMixDataset"


def add_augmentations(cfg: Config, names: Collection[str]) -> None:
    """Put these augmentations into the training pipeline. Refuse one that does not apply."""
    loader = cfg.train_dataloader
    for name in (name for name in _STEPS if name in names):
        _require_use(cfg, name)
        step = dict(_STEPS[name])
        if name == "copy-paste" and cfg.task == "segmentation":
            step["regions"] = True
        if name in _MIXING:
            _wrap_dataset(loader)
            loader.dataset.pipeline.insert(-1, step)
            continue
        if name == "colour" and any(type_name(n) == "PhotoMetricDistortion" for n in nodes(loader)):
            continue  # the config varies colours already
        for pipeline in _pipelines(loader):
            loading = [i for i, each in enumerate(pipeline) if type_name(each).startswith("Load")]
            if loading and name == "rot90":  # before a crop fixes the height and the width
                pipeline.insert(loading[-1] + 1, dict(step))
            elif loading:
                pipeline.insert(len(pipeline) - _packs(pipeline), dict(step))


def drop_augmentations(cfg: Config, names: Collection[str]) -> None:
    """Take out of an earlier run's config what `add_augmentations` put there for these names."""
    unwanted = [(_STEPS[name]["type"], _STEPS[name].get("direction")) for name in names]
    for pipeline in _pipelines(cfg.train_dataloader):
        pipeline[:] = [s for s in pipeline if (type_name(s), s.get("direction")) not in unwanted]


def mixes_any_size(dataset: dict[str, Any]) -> bool:
    """Whether this is the wrapper of `add_augmentations`, which mixes tiles as well as images."""
    own = [_STEPS[name]["type"] for name in _MIXING]
    steps = dataset["pipeline"][:-1] if type_name(dataset) == _WRAPPER else []
    return bool(steps) and all(type_name(step) in own for step in steps)


def _pipelines(loader: dict[str, Any]) -> list[list[dict]]:
    """The pipelines of the loader's datasets. Joined datasets may share one."""
    found = (node["pipeline"] for node in nodes(loader["dataset"]) if node.get("pipeline"))
    return list({id(pipeline): pipeline for pipeline in found}.values())


def _packs(pipeline: list[dict]) -> bool:
    return type_name(pipeline[-1]).startswith("Pack")


def _wrap_dataset(loader: Any) -> None:
    """Move the packing step into a wrapper, where steps can see several samples."""
    if type_name(loader.dataset) != _WRAPPER:
        packing = [pipeline.pop() for pipeline in _pipelines(loader) if _packs(pipeline)]
        loader.dataset = dict(type=_WRAPPER, dataset=loader.dataset, pipeline=packing[:1])


def _require_use(cfg: Config, name: str) -> None:
    asked, pipelines = option("augment", name), _pipelines(cfg.train_dataloader)
    steps = [step for pipeline in pipelines for step in pipeline]
    if not (any(map(_packs, pipelines)) and any(type_name(s).startswith("Load") for s in steps)):
        raise ConfigError(
            f"{asked} needs a training pipeline that starts with a Load step and ends in a Pack "
            "step. Put the augmentation into the config instead."
        )
    if name in _MIXING and cfg.task == "classification":
        raise ConfigError(
            f"{asked} is for detectors and segmentors, since a classifier's image has one label. "
            "Its config can mix images with `model.train_cfg.cutmix_alpha`."
        )
    has_masks = any(step.get("with_mask", "Panoptic" in type_name(step)) for step in steps)
    if name == "copy-paste" and cfg.task != "segmentation" and not has_masks:
        raise ConfigError(
            f"{asked} cuts objects out along their masks, and this run has boxes alone. Use data "
            f"with masks and a model that learns them, or {option('augment', 'mosaic')}."
        )
