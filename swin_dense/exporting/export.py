"""From a checkpoint to a checked ONNX file."""

import os
from dataclasses import MISSING, dataclass
from pathlib import Path

from ..console import user_facing
from ..errors import CheckpointError, ConfigError, DataError, OutputError
from ..installation import require_packages
from ..messages import option
from ..options import PATH, SOURCE, EvaluateOptions, Kind, Options, setting, switch
from ..outputs import atomic_file

Source = str | os.PathLike[str]
_ONNX_FILE = Kind(
    "a file name that ends in .onnx",
    lambda path: PATH.accepts(path) and Path(path).suffix.lower() == ".onnx",
    PATH.convert,
)


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    checkpoint: str = setting(
        SOURCE,
        "CHECKPOINT",
        "a file, a work folder, or a shipped config's name for its published weights; "
        "with --backbone, also any Swin's weights, hub id or URL",
        MISSING,
        positional=True,
    )
    out: Path = setting(_ONNX_FILE, "M.onnx", "the file to write", MISSING)
    config: str | None = setting(
        SOURCE, "CONFIG", "a path or a shipped config's name, for another program's checkpoint"
    )
    backbone: bool = switch("the backbone alone, with one output per level")
    int8: bool = switch(
        "quantize for the CPU: calibrated on the training split, scored beside fp32 on val"
    )
    data: Path | None = setting(PATH, "DIR", "for --int8 (default: as in training)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data and not self.int8:
            raise ConfigError(
                f"{option('data')} is for calibration, and needs {option('int8', True)}."
            )
        if self.data and not self.data.exists():
            raise DataError(
                f"{option('data', self.data)} does not exist. Give the dataset's folder."
            )


@dataclass(frozen=True)
class Trial:
    """How a file did on the validation split, in ONNX Runtime on the CPU."""

    scores: dict[str, float]  # as in metrics.json; for a backbone, each level's relative error
    size: int  # bytes
    seconds: float  # for the median image


@dataclass(frozen=True)
class Export:
    """The file that `export` wrote."""

    path: Path
    shapes: dict[str, list[int | str]]  # of the input `images`, and of each output
    checks: tuple[str, ...]  # how ONNX Runtime differed from PyTorch at each size tried
    trials: dict[str, Trial]  # with `int8`: of "fp32" and "int8"
    sensitive: tuple[str, ...]  # with `int8`: the layers that calibration left in fp32


def export(
    checkpoint: Source,
    out: Source,
    *,
    config: Source | None = None,
    backbone: bool = False,
    int8: bool = False,
    data: Source | None = None,
) -> Export:
    """Write a model as an ONNX file, if that passes its check against PyTorch.

    Args:
        checkpoint: a file, a work folder, or a shipped config's name for its published weights.
        out: the file to write. Only an earlier export is ever replaced.
        config: a path or a shipped config's name, for another program's checkpoint.
        backbone: the backbone alone, with one output per level. It takes any Swin's weights.
        int8: quantize it, calibrated on the training split, and score it beside fp32 on val.
        data: the dataset for that. The default is the one that the model was trained on.
    """
    options = ExportOptions(**locals())
    require_packages("Export", "onnx", "onnxruntime")
    _require_ours(options.out)

    from .tracing import check_against_torch, trace_checkpoint

    with user_facing(), atomic_file(options.out) as file:
        net, model = trace_checkpoint(checkpoint, config, backbone)
        checks = check_against_torch(model, net, checkpoint)
        trials: dict[str, Trial] = {}
        sensitive: tuple[str, ...] = ()
        if int8:
            from .int8 import quantize_and_try

            testing = EvaluateOptions.from_keywords(checkpoint=checkpoint, config=config, data=data)
            measured, sensitive = quantize_and_try(model, testing)
            trials = {name: Trial(**fields) for name, fields in measured.items()}
        file.write(model.SerializeToString())
    images = ["batch", net.model.backbone.in_channels, "height", "width"]
    return Export(options.out, {"images": images, **net.outputs}, checks, trials, sensitive)


def _require_ours(out: Path) -> None:
    from ..inference.onnx_files import read_export

    try:
        if out.exists():
            read_export(out)
    except CheckpointError as error:
        raise OutputError(
            f"{out} would be replaced, and `export` did not write it. Move it away, or choose "
            "another name."
        ) from error
