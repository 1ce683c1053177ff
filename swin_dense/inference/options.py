"""The settings of prediction. Each is both a flag and a keyword. Imports nothing heavy."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..messages import option
from ..options import COUNT, DEVICE, PATH, SOURCE, Kind, Options, one_of, setting, switch

DATASET_FORMATS = ("coco", "yolo", "labelme", "label-studio")
PER_CLASS = "per-class"


def _is_fraction(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1


def _is_threshold(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(name, str) and _is_fraction(x) for name, x in value.items())
    return value == PER_CLASS if isinstance(value, str) else _is_fraction(value)


def _parse_threshold(value: Any) -> Any:
    """Also reads a flag's `cat=0.5,traffic light=0.2`, in which a name may hold commas."""
    if isinstance(value, str) and "=" in value:
        if not re.fullmatch(r"(.+?=[\d.e-]+(,|$))+", value):
            raise ValueError(value)
        value = dict(re.findall(r" *(.+?)=([\d.e-]+)(?:,|$)", value))
    if isinstance(value, Mapping):
        return {name: float(x) for name, x in value.items()}
    return value if value == PER_CLASS else float(value)


def _is_list_of(accepts: Any, value: Any) -> bool:
    return isinstance(value, list | tuple | set) and bool(value) and all(map(accepts, value))


THRESHOLD = Kind(
    f"a number from 0 to 1, such numbers by class name, or {PER_CLASS!r}",
    _is_threshold,
    _parse_threshold,
)
_FRACTION = Kind("a number from 0 to 1", _is_fraction, float)
_PIXELS = Kind(
    "a number of pixels", lambda n: isinstance(n, Integral) and not isinstance(n, bool), int
)
_CLASSES = Kind(
    "a class's name or a list of names",
    lambda names: isinstance(names, str) or _is_list_of(lambda x: isinstance(x, str), names),
    lambda names: [names] if isinstance(names, str) else list(names),
    many=True,
)
_PATHS = Kind(
    "a list of paths",
    lambda paths: _is_list_of(PATH.accepts, paths),
    lambda paths: [*map(PATH.convert, [paths] if isinstance(paths, str) else paths)],
    many=True,
)
_FUNCTION = Kind("a function", callable)


@dataclass(frozen=True, kw_only=True)
class PredictorOptions(Options):
    """The keywords of `Predictor`. None leaves the model's own value."""

    config: str | None = setting(
        SOURCE, "CONFIG", "for another program's checkpoint: its config, or a shipped one's name"
    )
    device: str | None = setting(
        DEVICE, "D", "such as cpu, cuda:1 or mps (default: a CUDA GPU, if there is one)"
    )
    amp: str | None = setting(
        one_of("auto", "fp16", "bf16", "off"),
        "",
        "mixed precision (default: on a CUDA GPU); alone, also on a CPU with bf16 instructions",
        bare="auto",
    )
    score_thr: float | dict[str, float] | str | None = setting(
        THRESHOLD,
        "T",
        f"the lowest score kept: a number, NAME=T,NAME=T, or {PER_CLASS} for each class's best "
        "(default: the threshold with the best F1 in validation, or else 0.3)",
    )
    classes: list[str] | None = setting(
        _CLASSES, "NAME", "keep only these classes; for Grounding DINO, any names to look for"
    )
    image_size: int | None = setting(COUNT, "S", "the short side (default: as in validation)")
    nms_iou: float | None = setting(_FRACTION, "X", "the IoU above which a box suppresses another")
    max_dets: int | None = setting(COUNT, "N", "detections per image (default: the model's)")
    tta: bool = switch("merge predictions over several scales and flips")
    tile: int | None = setting(
        _PIXELS, "S", "keep the resolution, in tiles of S pixels (default: as trained; 0 for none)"
    )
    tile_overlap: int | None = setting(_PIXELS, "P", "in pixels (default: a quarter of a tile)")

    def __post_init__(self) -> None:
        if self.amp is False:
            object.__setattr__(self, "amp", "off")
        super().__post_init__()
        if self.tile and self.image_size:
            raise ConfigError(
                f"{option('tile')} keeps the images' own size. Leave {option('image_size')} out."
            )

    def predictor_keywords(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(PredictorOptions)}


@dataclass(frozen=True, kw_only=True)
class PredictOptions(PredictorOptions):
    """The arguments of `swin-dense predict`."""

    checkpoint: str = setting(
        SOURCE,
        "CHECKPOINT",
        "a file, a work folder, an exported .onnx file, or a config with published weights",
        MISSING,
        positional=True,
    )
    inputs: list[Path] = setting(
        _PATHS, "INPUT", "an image, a video or a folder", MISSING, positional=True
    )
    out: Path = setting(PATH, "DIR", "where to write the results", MISSING)
    batch_size: int = setting(COUNT, "N", "images or tiles of one size in a pass", default=1)
    save_labels: str | None = setting(
        one_of(*DATASET_FORMATS, "geojson"),
        "",
        "make --out a dataset for a labelling tool; or write polygons for a map",
    )
    no_pictures: bool = switch("draw no pictures or videos")


@dataclass(frozen=True, kw_only=True)
class CallOptions(Options):
    """The keywords of one call of a `Predictor`, which its docstrings describe."""

    batch_size: int = setting(COUNT, "", "", MISSING)
    confidence: bool = switch("")
    score_thr: float | dict[str, float] | str | None = setting(THRESHOLD, "", "")
    on_error: Any = setting(_FUNCTION, "", "")
    on_tile: Any = setting(_FUNCTION, "", "")
