"""A config's test pipeline, cut down to what turns an image into the network's input."""

from collections.abc import Mapping
from typing import Any

from ..errors import ConfigError
from ..messages import option
from .walk import innermost_dataset, type_name

Step = dict[str, Any]

_IMAGE_LOADERS = ("LoadImage", "LoadImageFromFile", "LoadImageFromNDArray")


def evaluation_loader(cfg: Mapping[str, Any]) -> dict[str, Any]:
    return cfg.get("test_dataloader") or cfg.get("val_dataloader") or {}


def whole_pipeline(cfg: Mapping[str, Any]) -> list[Step]:
    loader = evaluation_loader(cfg)
    steps = innermost_dataset(loader).get("pipeline") if "dataset" in loader else None
    if not steps:
        raise ConfigError(
            "The config has no test_dataloader.dataset.pipeline to prepare images with. "
            f"Give a whole config with {option('config')}."
        )
    return steps


def steps_after_loading(cfg: Mapping[str, Any], *, tta: bool = False) -> list[Step]:
    """The test pipeline without its first step, which reads the image, or any that read labels."""
    steps = cfg["tta_pipeline"] if tta else whole_pipeline(cfg)
    if type_name(steps[0]) not in _IMAGE_LOADERS:
        raise ConfigError(
            f"The config's test pipeline starts with {type_name(steps[0])}, and predictions can "
            "read images only as LoadImage or LoadImageFromFile does. Give a config that starts "
            "with one of them."
        )
    return _without_labels(steps[1:])


def at_native_size(steps: list[Step], test_steps: list[Step]) -> list[Step]:
    """`steps` for a tile: each size becomes a ratio to the test size, so the test size is 1."""
    test_side = next((min(_sides(s)) for s in test_steps if _resizes(s) and _sides(s)), None)

    def native(step: Step, is_view: bool) -> Step:
        if "transforms" in step and type_name(step) == "TestTimeAug":
            choices = [[native(s, True) for s in choice] for choice in step["transforms"]]
            return {**step, "transforms": choices}
        if not _resizes(step):
            return step
        ratio = 1.0
        if is_view:
            sides = _sides(step)
            ratio = min(sides) / test_side if sides and test_side else step.get("scale_factor", 1.0)
        return dict(type="Resize", scale_factor=float(ratio), keep_ratio=True)

    return [native(step, False) for step in steps]


def _without_labels(steps: list[Any]) -> list[Step]:
    kept = []
    for step in steps:
        if type_name(step) == "TestTimeAug":
            choices = [_without_labels(choice) for choice in step["transforms"]]
            kept.append({**step, "transforms": [choice for choice in choices if choice]})
        elif not type_name(step).startswith("Load"):
            kept.append(dict(step))
    return kept


def _resizes(step: Step) -> bool:
    return "Resize" in type_name(step) and type_name(step) != "ResizeToMultiple"


def _sides(step: Step) -> tuple[int, ...]:
    scale = step.get("scale") or ()
    return (scale,) if isinstance(scale, int) else tuple(scale)
