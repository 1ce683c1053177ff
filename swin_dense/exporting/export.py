"""From a checkpoint to a checked ONNX file."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..console import user_facing
from ..errors import CheckpointError, ConfigError, OutputError
from ..messages import option, require_extra
from ..options import SWITCH, EvaluateOptions
from ..outputs import atomic_file

Source = str | os.PathLike[str]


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
    options = EvaluateOptions(checkpoint=checkpoint, config=config, data=data)  # type: ignore[arg-type]
    for name, value in dict(backbone=backbone, int8=int8).items():
        if not SWITCH.accepts(value):
            raise ConfigError(f"{option(name)} takes {SWITCH.wanted}, not {value!r}.")
    if data and not int8:
        raise ConfigError(f"{option('data')} is for calibration, and needs {option('int8', True)}.")
    path = Path(out).expanduser() if isinstance(out, str | os.PathLike) else None
    if path is None or path.suffix.lower() != ".onnx" or path.is_dir():
        raise ConfigError(f"{option('out')} must name a file that ends in .onnx, not {out}.")
    require_extra("export", "Export", "onnx", "onnxruntime")
    _require_ours(path)

    from .check import checked
    from .tracing import traced_checkpoint

    with user_facing(), atomic_file(path) as file:
        net, model = traced_checkpoint(checkpoint, config, backbone)
        checks = checked(model, net, checkpoint)
        trials: dict[str, Trial] = {}
        sensitive: tuple[str, ...] = ()
        if int8:
            from .int8 import quantize_and_try

            trials, sensitive = quantize_and_try(model, options)
        file.write(model.SerializeToString())
    images = ["batch", net.model.backbone.in_channels, "height", "width"]
    return Export(path, {"images": images, **net.outputs}, checks, trials, sensitive)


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
