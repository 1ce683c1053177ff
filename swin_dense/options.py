"""The settings of a run. Each field is both a flag and a Python keyword. Imports nothing heavy."""

import difflib
import math
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from .errors import ConfigError, DataError
from .messages import option
from .shipped import find_config

Self = TypeVar("Self", bound="Options")


@dataclass(frozen=True)
class Kind:
    """What values a setting takes."""

    wanted: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value  # from a flag's text too
    choices: tuple[str, ...] | None = None
    many: bool = False  # a list of them
    one_per_flag: bool = False  # the list is given by repeating the flag


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and value != ""


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def one_of(*choices: str) -> Kind:
    return Kind(f"one of {', '.join(choices)}", lambda value: value in choices, str, choices)


SWITCH = Kind("True or False", lambda value: isinstance(value, bool))
COUNT = Kind("a whole number above 0", lambda n: _is_number(n, numbers.Integral) and n > 0, int)
_SEED = Kind(
    f"a whole number from 0 to {2**31 - 1}",
    lambda n: _is_number(n, numbers.Integral) and 0 <= n < 2**31,
    int,
)
RATE = Kind("a number above 0", lambda x: _is_number(x) and 0 < x < math.inf, float)
PATH = Kind("a path", _is_path, lambda path: Path(path).expanduser())
PATHS = Kind(
    "a path or a list of paths",
    lambda paths: all(map(_is_path, _listed(paths))) and bool(_listed(paths)),
    lambda paths: [PATH.convert(path) for path in _listed(paths)],
    many=True,
    one_per_flag=True,
)
SOURCE = Kind("a path or a name", _is_path, os.fspath)
DEVICE = Kind("a device's name", lambda name: isinstance(name, str) or hasattr(name, "type"), str)
_PICKLE = Kind(
    "a file name that ends in .pkl; `predict` writes JSON",
    lambda path: _is_path(path) and Path(path).suffix in (".pkl", ".pickle"),
    PATH.convert,
)
NAMES = Kind(
    "a name or a list of names",
    lambda names: isinstance(names, str | list | tuple) and all(isinstance(n, str) for n in names),
    lambda names: names.split(",") if isinstance(names, str) else list(names),
    many=True,
)
AUGMENTATIONS = ("vflip", "rot90", "rotate", "colour", "copy-paste", "mosaic")
_AUGMENTATIONS = Kind(
    f"any of {', '.join(AUGMENTATIONS)}",
    lambda names: NAMES.accepts(names) and {*NAMES.convert(names)} <= {*AUGMENTATIONS},
    NAMES.convert,
    many=True,
)
_STAGES = Kind(
    "a whole number from 0 to 4", lambda n: _is_number(n, numbers.Integral) and 0 <= n <= 4, int
)
OVERRIDES = Kind(
    "a dict of dotted keys and their values",
    lambda values: isinstance(values, Mapping) and all(isinstance(key, str) for key in values),
    dict,
)


def setting(
    kind: Kind,
    metavar: str,
    about: str,
    default: Any = None,
    bare: Any = None,
    *,
    positional: bool = False,
) -> Any:
    """`bare` is the value of the flag given alone, and of the keyword given as True."""
    metadata = dict(kind=kind, metavar=metavar, help=about, bare=bare, positional=positional)
    return field(default=default, metadata=metadata)


def switch(about: str) -> Any:
    return setting(SWITCH, "", about, default=False)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A command's settings. Each field is declared with `setting` or `switch`."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value, kind = getattr(self, each.name), each.metadata["kind"]
            if isinstance(value, bool) and each.metadata["bare"]:
                off = "off" if "off" in (kind.choices or ()) else None
                value = each.metadata["bare"] if value else off
            if value is None and each.default is not MISSING:
                value = each.default
            elif value is None and kind is OVERRIDES:
                value = {}
            elif not kind.accepts(value):
                raise ConfigError(f"{option(each.name)} takes {kind.wanted}, not {value!r}.")
            else:
                value = kind.convert(value)
            object.__setattr__(self, each.name, value)

    @classmethod
    def from_keywords(cls: type[Self], **keywords: Any) -> Self:
        names = [each.name for each in fields(cls)]
        for name in keywords.keys() - {*names}:
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"There are: {', '.join(names)}."
            raise ConfigError(f"There is no keyword `{name}`. {hint}")
        return cls(**keywords)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """What training and testing share. None leaves the config's value."""

    data: list[Path] | None = setting(PATHS, "DIR", "this dataset; repeat the flag to join several")
    images: str | None = setting(SOURCE, "DIR", "the images, where a folder could be misread")
    labels: str | None = setting(SOURCE, "PATH", "their labels: a folder, a file or a pattern")
    unlabelled: Literal["background", "skip"] | None = setting(
        one_of("background", "skip"), "", "what images without labels are"
    )
    work_dir: Path | None = setting(PATH, "DIR", "for all outputs (default: work_dirs/CONFIG)")
    batch_size: int | None = setting(COUNT, "N", "images per process")
    image_size: int | None = setting(
        COUNT, "S", "the short side at test time (the crop, for UPerNet); every scale follows"
    )
    max_dets: int | None = setting(COUNT, "N", "detections per image, and in the metric")
    tile: int | None = setting(COUNT, "S", "at native resolution, in tiles of this many pixels")
    no_flip: bool = switch("never mirror: for classes with a left and a right")
    seed: int | None = setting(_SEED, "N", "the random seed")
    device: str | None = setting(
        DEVICE, "D", "such as cpu, cuda:1 or mps (default: a CUDA GPU, if there is one)"
    )
    amp: str | None = setting(
        one_of("auto", "fp16", "bf16", "off"),
        "",
        "mixed precision (default: on a CUDA GPU)",
        bare="auto",
    )
    nproc: int = setting(COUNT, "N", "processes, one per GPU", default=1)
    launcher: str = setting(
        one_of("none", "pytorch", "slurm", "mpi"), "", "what started the processes", "none"
    )
    cfg_options: dict[str, Any] = field(
        default_factory=dict,
        metadata=dict(
            kind=OVERRIDES,
            metavar="KEY=VALUE",
            help="config values, which win over all flags and are never rescaled",
            bare=None,
        ),
    )

    def __post_init__(self) -> None:
        """Also refuses a mistyped path before the seconds that importing torch takes."""
        super().__post_init__()
        if self.tile and self.image_size:
            raise ConfigError(
                f"{option('tile')} keeps the images' own size. Leave {option('image_size')} out."
            )
        if config := getattr(self, "config", None):
            find_config(config)
        for root in self.data or ():
            if not root.exists():
                raise DataError(
                    f"{option('data', root)} does not exist. Give the dataset's folder."
                )

    @property
    def names_data(self) -> bool:
        return bool(self.data or self.images or self.labels)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(RunOptions):
    config: str = setting(
        SOURCE, "CONFIG", "a config file, or a shipped config's name", MISSING, positional=True
    )
    iters: int | None = setting(COUNT, "N", "optimizer steps; the schedule fits to them")
    epochs: int | None = setting(COUNT, "N", "the same, in epochs")
    recipe: str | None = setting(
        one_of("finetune", "paper"), "", "default: finetune on your own data"
    )
    lr: float | None = setting(RATE, "X", "the learning rate")
    pretrained: str | None = setting(
        SOURCE, "SOURCE", "start from a backbone alone: `imagenet`, a file, hub id, URL or `none`"
    )
    load_from: str | None = setting(
        SOURCE, "CHECKPOINT", "start from this whole model, or `published`"
    )
    resume: str | None = setting(
        SOURCE,
        "CHECKPOINT",
        "resume from the work folder's last checkpoint, or start afresh if it has none",
        bare="auto",
    )
    accumulate: int | None = setting(COUNT, "N", "batches per optimizer step")
    auto_scale_lr: bool = switch("scale the learning rate with the batch")
    val_loss: bool = switch("log the validation loss beside the metrics")
    ema: bool = switch("validate and keep a moving average of the weights")
    patience: int | None = setting(COUNT, "N", "stop after N validations without a better score")
    class_weights: str | None = setting(one_of("auto"), "", "weigh rare classes more", bare="auto")
    layer_decay: float | None = setting(RATE, "X", "each block's rate, as a share of the next's")
    log_to: list[str] | None = setting(NAMES, "NAME", "also log to tensorboard, mlflow or wandb")
    augment: list[str] | None = setting(
        _AUGMENTATIONS, "NAME", f"also augment: {', '.join(AUGMENTATIONS)}"
    )
    freeze: int | None = setting(_STAGES, "N", "do not train the stem and the first N stages")
    dry_run: bool = switch("print the plan and a time estimate, and write nothing")
    show_dir: Path | None = setting(PATH, "DIR", "in a dry run, draw augmented training samples")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.iters and self.epochs:
            raise ConfigError(f"Give {option('iters')} or {option('epochs')}, not both.")
        if self.show_dir and not self.dry_run:
            raise ConfigError(
                f"{option('show_dir')} draws the samples of a dry run. "
                f"Add {option('dry_run', True)}, or leave it out."
            )


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(RunOptions):
    config: str | None = setting(
        SOURCE,
        "CONFIG",
        "a config file or a shipped config's name (default: the checkpoint's)",
        positional=True,
    )
    checkpoint: str = setting(
        SOURCE,
        "CHECKPOINT",
        "a file, a work folder for its best, or `published`",
        MISSING,
        positional=True,
    )
    split: str | None = setting(SOURCE, "NAME", "the split to score (default: val)")
    tta: bool = switch("merge predictions over several scales and flips")
    out: Path | None = setting(_PICKLE, "FILE.pkl", "save predictions, as OpenMMLab does")
    show_dir: Path | None = setting(PATH, "DIR", "draw each image's labels and prediction")
