"""--image-size and --no-flip, and the steps that a dataset's labels or bands rule out."""

from collections.abc import Callable, Iterator
from typing import Any

from mmengine.config import Config

from ..errors import ConfigError
from .walk import innermost_dataset, nodes, type_name

_SIZE_KEYS = ("scale", "scales", "img_scale", "crop_size", "size")


def steps_of(cfg: Config) -> Iterator[dict]:
    """Every step of every pipeline, each once."""
    steps = (step for pipeline in _pipelines(cfg) for step in nodes(pipeline))
    yield from {id(step): step for step in steps}.values()


def _pipelines(cfg: Config) -> Iterator[list]:
    for node in nodes(cfg._cfg_dict):
        for key, value in node.items():
            if str(key).endswith("pipeline") and isinstance(value, list):
                yield value


def drop_steps(cfg: Config, unwanted: Callable[[dict], bool]) -> set[str]:
    """Remove matching steps from the top level of each pipeline, and return their types."""
    dropped = set()
    for pipeline in _pipelines(cfg):
        dropped |= {type_name(step) for step in pipeline if unwanted(step)}
        pipeline[:] = [step for step in pipeline if not unwanted(step)]
    return dropped


def set_image_size(cfg: Config, size: int) -> None:
    """Make the crop, or else the short side at test time, `size`; every other size follows."""
    ratio = size / _nominal_size(cfg)
    inference = cfg.model.get("test_cfg") or {}  # a sliding window
    for settings in (*steps_of(cfg), cfg.model.get("data_preprocessor") or {}, inference):
        for key in (*_SIZE_KEYS, "stride"):
            if _is_pixels(settings.get(key)):
                settings[key] = _scaled(settings[key], ratio)


def _nominal_size(cfg: Config) -> int:
    loaders = [cfg[name] for name in ("test_dataloader", "val_dataloader") if cfg.get(name)]
    steps = list(nodes([innermost_dataset(loader)["pipeline"] for loader in loaders]))
    candidates: list[Any] = [(cfg.model.get("data_preprocessor") or {}).get("size")]
    candidates += [step.get(key) for key in ("crop_size", "size", "scale") for step in steps]
    for candidate in filter(_is_pixels, candidates):
        return candidate if isinstance(candidate, int) else min(candidate)
    raise ConfigError("--image-size needs a test pipeline that resizes; this config's does not.")


def _is_pixels(value: Any) -> bool:
    """Sizes are whole numbers; the same keys hold fractions where they are factors."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_pixels, value))
    return isinstance(value, int)


def _scaled(value: Any, ratio: float) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_scaled(item, ratio) for item in value)
    return max(1, round(value * ratio)) if value > 0 else value


def forbid_flips(cfg: Config) -> None:
    for step in steps_of(cfg):
        if _is_flip(step):
            step["prob"] = 0.0
    for step in steps_of(cfg):
        if type_name(step) == "TestTimeAug":  # or each scale would run twice, unflipped
            step["transforms"] = [
                choices[:1] if all(map(_is_flip, choices)) else choices
                for choices in step["transforms"]
            ]


def _is_flip(step: dict) -> bool:
    return type_name(step) == "RandomFlip"
