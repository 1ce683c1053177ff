"""From a checkpoint to a checked ONNX file."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..console import user_facing
from ..errors import CheckpointError, ConfigError, OutputError
from ..messages import option, require_extra
from ..options import SWITCH
from ..outputs import atomic_file

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Export:
    """The file that `export` wrote."""

    path: Path
    shapes: dict[str, list[int | str]]  # of the input `images`, and of each output
    checks: tuple[str, ...]  # how ONNX Runtime differed from PyTorch at each size tried


def export(
    checkpoint: Source, out: Source, *, config: Source | None = None, backbone: bool = False
) -> Export:
    """Write a model as an ONNX file, if that passes its check against PyTorch.

    Args:
        checkpoint: a file, a work folder, or a shipped config's name for its published weights.
        out: the file to write. Only an earlier export is ever replaced.
        config: a path or a shipped config's name, for another program's checkpoint.
        backbone: the backbone alone, with one output per level. It takes any Swin's weights.
    """
    for name, value in dict(checkpoint=checkpoint, out=out, config=config or "").items():
        if not isinstance(value, str | os.PathLike):
            raise ConfigError(f"{option(name)} takes a path or a name, not {value!r}.")
    if not SWITCH.accepts(backbone):
        raise ConfigError(f"{option('backbone')} takes {SWITCH.wanted}, not {backbone!r}.")
    out = Path(out).expanduser()
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise ConfigError(f"{option('out')} must name a file that ends in .onnx, not {out}.")
    require_extra("export", "Export", "onnx", "onnxruntime")
    _require_ours(out)

    from .check import checked
    from .tracing import traced_checkpoint

    with user_facing(), atomic_file(out) as file:
        net, model = traced_checkpoint(checkpoint, config, backbone)
        checks = checked(model, net, checkpoint)
        file.write(model.SerializeToString())
    images = ["batch", net.model.backbone.in_channels, "height", "width"]
    return Export(out, {"images": images, **net.outputs}, checks)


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
