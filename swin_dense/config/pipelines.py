"""Edits to a config's pipelines: the image size, flips, test-time augmentation."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from mmengine.config import Config, ConfigDict

from ..errors import ConfigError
from ..messages import option
from .walk import innermost_dataset, nodes, pipelines_of, steps_of, type_name

_SIZE_KEYS = (
    *("scale", "scales", "img_scale", "crop_size", "size", "max_size"),
    *("stride", "border", "random_size_range"),
)


def drop_steps(cfg: Config, unwanted: Callable[[dict], bool]) -> set[str]:
    """Remove matching steps from the top level of each pipeline, and return their types."""
    dropped = set()
    for pipeline in pipelines_of(cfg):
        dropped |= {type_name(step) for step in pipeline if unwanted(step)}
        pipeline[:] = [step for step in pipeline if not unwanted(step)]
    return dropped


def set_image_size(cfg: Config, size: int) -> None:
    """Make the crop, or else the short side at test time, `size`; every other size follows."""
    if not (nominal := image_size_of(cfg)):
        raise ConfigError(
            f"{option('image_size')} needs a test pipeline that resizes; this config's does not."
        )
    ratio = size / nominal
    # The preprocessor pads to a size, at any depth; `test_cfg` may hold a sliding window.
    in_model = nodes([cfg.model.get("data_preprocessor"), cfg.model.get("test_cfg")])
    for settings in {id(node): node for node in (*steps_of(cfg), *in_model)}.values():
        for key in _SIZE_KEYS:
            if _is_pixels(settings.get(key)):
                settings[key] = _scaled(settings[key], ratio)
    round_up_padding(cfg)


def sets_size(step: dict) -> bool:
    return any(step.get(key) for key in (*_SIZE_KEYS, "scale_factor"))


def round_up_padding(cfg: Config) -> None:
    """A batch is padded to a multiple first, so a fixed size after that must be such a multiple."""
    preprocessor = cfg.model.get("data_preprocessor") or {}
    multiple = preprocessor.get("pad_size_divisor") or 1
    for padding in nodes(preprocessor.get("batch_augments")):
        if _is_pixels(padding.get("size")):
            padding["size"] = tuple(math.ceil(n / multiple) * multiple for n in padding["size"])


def test_scale(cfg: Config) -> Sequence[int] | None:
    """The long and the short side that images are resized to fit at test time."""
    scales = (step.get("scale") for step in _test_steps(cfg) if type_name(step) == "Resize")
    return next((scale for scale in scales if isinstance(scale, list | tuple)), None)


def _test_steps(cfg: Config) -> list[dict]:
    loaders = [cfg[name] for name in ("test_dataloader", "val_dataloader") if cfg.get(name)]
    return list(nodes([innermost_dataset(loader)["pipeline"] for loader in loaders]))


def image_size_of(cfg: Config) -> int | None:
    """The crop, or else the short side at test time."""
    steps = _test_steps(cfg)
    candidates: list[Any] = [(cfg.model.get("data_preprocessor") or {}).get("size")]
    candidates += [step.get(key) for key in ("crop_size", "size", "scale") for step in steps]
    for candidate in filter(_is_pixels, candidates):
        return candidate if isinstance(candidate, int) else min(candidate)
    return None


def _is_pixels(value: Any) -> bool:
    """Sizes are whole numbers; the same keys hold fractions where they are factors."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_pixels, value))
    return isinstance(value, int)


def _scaled(value: Any, ratio: float) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_scaled(item, ratio) for item in value)
    return value if value in (0, -1) else round(value * ratio) or 1  # -1 stands for "any"


def forbid_flips(cfg: Config) -> None:
    for step in steps_of(cfg):
        if is_flip(step):
            step["prob"] = 0.0
    for step in steps_of(cfg):
        if type_name(step) == "TestTimeAug":  # or each scale would run twice, unflipped
            step["transforms"] = [
                choices[:1] if all(map(is_flip, choices)) else choices
                for choices in step["transforms"]
            ]


def flips(cfg: Config) -> bool:
    """Whether training or test-time augmentation mirrors images."""
    return any(is_flip(step) and step.get("prob") for step in steps_of(cfg))


def is_flip(step: dict) -> bool:
    return type_name(step) == "RandomFlip"


def use_tta(cfg: Config) -> None:
    """Test at the config's several scales and flips, and merge the predictions."""
    if "tta_model" not in cfg or "tta_pipeline" not in cfg:
        raise ConfigError(
            f"{option('tta')} needs `tta_model` and `tta_pipeline`, which this config lacks."
        )
    cfg.model = ConfigDict(**cfg.tta_model, module=cfg.model)
    if cfg.get("test_dataloader") and not cfg.get("tile"):  # tiles read `tta_pipeline` themselves
        innermost_dataset(cfg.test_dataloader)["pipeline"] = copy.deepcopy(cfg.tta_pipeline)


def replace_step(step: dict, **settings: Any) -> None:
    step.clear()
    step.update(settings)
