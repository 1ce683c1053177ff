"""From a checkpoint to a checked ONNX file."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.model import ImgDataPreprocessor
from torch import nn

from ..backbone import SwinDense
from ..config.walk import type_name
from ..errors import CheckpointError, ConfigError
from ..inference.loading import load_model
from ..outputs import atomic_file
from ..weights import load_weights
from ..weights.architecture import Architecture
from ..weights.checkpoint import Checkpoint, read_checkpoint
from ..weights.fitting import check_whole
from ..weights.parsing import parse
from .check import comparisons
from .layers import NoOnnxForm
from .models import graph_of

logger = logging.getLogger("swin_dense")

_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_GEOMETRIC_STEPS = ("Resize", "Crop", "Pad")


@dataclass(frozen=True)
class _Source:
    model: Any
    task: str  # or "backbone"
    classes: tuple[str, ...] | None
    steps: list[dict[str, Any]]  # of the test pipeline, between reading and packing


def export(
    checkpoint: str,
    out: Path,
    *,
    config: str | None = None,
    backbone_only: bool = False,
    report: Callable[[str], object] = logger.info,
) -> dict[str, list[int | str]]:
    """Writes `out` only if it passes its check. Returns the shapes of its input and outputs."""
    source = _open(checkpoint, config, backbone_only)
    with atomic_file(out) as file:
        try:
            content, shapes = _serialised(source)
        except NoOnnxForm as error:
            raise ConfigError(f"{checkpoint} cannot be exported: {_why(error, source)}") from error
        report("ONNX Runtime against PyTorch:")
        for comparison in comparisons(content, source.model, source.task):
            report(f"  {comparison.summary}")
            if not comparison.passed:
                raise CheckpointError(
                    f"The export of {checkpoint} differs from the model, so {out} was not written. "
                    f"{comparison.summary}. Check with `swin-dense predict` that the checkpoint "
                    "gives finite results; if it does, this is a fault in swin-dense."
                )
        file.write(content)
    return shapes


def _open(checkpoint: str, config: str | None, backbone_only: bool) -> _Source:
    if backbone_only and config is None:
        opened = read_checkpoint(checkpoint)
        if opened.config is None:
            return _Source(_bare_backbone(opened), "backbone", None, [])
    loaded = load_model(checkpoint, config, "cpu")
    steps = [s for s in loaded.test_steps if "Pack" not in type_name(s)]
    if backbone_only:
        return _Source(loaded.model, "backbone", None, steps)
    return _Source(loaded.model, loaded.task, loaded.class_names, steps)


def _bare_backbone(checkpoint: Checkpoint) -> nn.Module:
    """Weights that come with no config, such as ImageNet's, as the model their shapes imply."""
    name = str(checkpoint.path)
    parsed = parse(checkpoint.state_dict, name)
    check_whole(parsed, name)
    tensors, size = parsed.backbone, Architecture.of(parsed.backbone)
    if tensors["patch_embed.proj.weight"].shape[1:] != (3, 4, 4) or "absolute_pos_embed" in tensors:
        raise ConfigError(
            f"{name} has a stem for other than 4x4 RGB patches, or an absolute position embedding. "
            "Pass the model's config with --config."
        )
    logger.info("%s has no config, so the file gets ImageNet's normalisation.", name)
    normed = [i for i in range(len(size.depths)) if f"norm{i}.weight" in tensors]
    net = SwinDense(
        embed_dims=size.width,
        depths=size.depths,
        num_heads=size.heads,
        window_size=size.window,
        out_indices=normed if len(normed) > 1 else None,
    )
    load_weights(net, checkpoint.state_dict)
    mean, std = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
    preprocessor = ImgDataPreprocessor(mean, std, bgr_to_rgb=True)
    return nn.ModuleDict(dict(backbone=net, data_preprocessor=preprocessor)).eval()


def _serialised(source: _Source) -> tuple[bytes, dict[str, list[int | str]]]:
    graph, outputs = graph_of(source.model, backbone_only=source.task == "backbone")
    for step in source.steps:  # the caller is told of these, and cannot be left to guess others
        if not any(word in type_name(step) for word in _GEOMETRIC_STEPS):
            raise NoOnnxForm(f"its test pipeline's step {type_name(step)}")
    if graph.nbytes > _MAX_BYTES:
        raise NoOnnxForm(f"{graph.nbytes / 2**30:.1f} GiB of weights (one file holds 2)")
    steps = [{**step, "type": type_name(step)} for step in source.steps]
    metadata = {"task": source.task, "test_steps": json.dumps(steps, default=str)}
    if source.classes is not None:
        metadata["classes"] = json.dumps(source.classes)
    shapes = {"images": ["batch", source.model.backbone.in_channels, "height", "width"]}
    shapes |= {name: list(output.shape) for name, output in outputs.items()}
    return graph.model(outputs, metadata).SerializeToString(), shapes


def _why(error: NoOnnxForm, source: _Source) -> str:
    cause = f"there is no ONNX form for {error}."
    if not isinstance(source.model.backbone, SwinDense):
        return f'{cause} For a Swin, pass a --config whose backbone has type="SwinDense".'
    if source.task == "backbone":
        return cause
    return (
        f"{cause}\nThe classifier, UPerNet, and Faster, Mask and Cascade R-CNN can be exported. "
        "--backbone exports any model's backbone alone."
    )
