"""A checkpoint's model as an ONNX graph, by PyTorch's exporter, and its check against PyTorch."""

import copy
import inspect
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from mmengine.model import ImgDataPreprocessor
from torch import nn

from .. import __version__
from ..backbone import SwinDense
from ..backbone.weights.loading import backbone_arguments, load_weights
from ..checkpoints import Checkpoint, published_config, read_checkpoint
from ..config.walk import type_name
from ..errors import CheckpointError, ConfigError
from ..inference.loading import load_model
from ..inference.onnx_files import PRODUCER, open_session, run_session, set_constant
from ..messages import option
from ..tasks import TASKS
from ..tasks.traceable import NoOnnxForm, Traceable, TraceableBackbone

_log = logging.getLogger("swin_dense")

OPSET = 17  # the first with LayerNormalization
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
# Batch, height, width. No side is a multiple of 7 or 32; the last is smaller than a window.
_CHECKED_SIZES = ((1, 237, 331), (2, 150, 101), (1, 19, 45))
_GEOMETRIC_STEPS = ("Resize", "Crop", "Pad")


def trace_checkpoint(
    checkpoint: Any, config: Any, backbone_only: bool
) -> tuple[Traceable, onnx.ModelProto]:
    model, steps, metadata = _open_model(checkpoint, config, backbone_only)
    try:
        task = TASKS.get(metadata["task"])
        net = task.openmmlab.traceable(model) if task else TraceableBackbone(model)
        for step in steps:  # the caller is told of these, and cannot be left to guess others
            if not any(word in step["type"] for word in _GEOMETRIC_STEPS):
                raise NoOnnxForm(f"its test pipeline's step {step['type']}")
        graph = trace(net)
    except NoOnnxForm as error:
        remedy = (
            "Export takes the classifier, UPerNet, Faster, Mask and Cascade R-CNN, HTC and ATSS. "
            f"{option('backbone', True)} exports any model's backbone alone."
        ) * (not backbone_only)
        if not isinstance(model.backbone, SwinDense):
            remedy = f'For a Swin, pass a {option("config")} whose backbone has type="SwinDense".'
        cause = f"{checkpoint} cannot be exported: there is no ONNX form for {error}."
        raise ConfigError(f"{cause}\n{remedy}".strip()) from error
    metadata |= dict(test_steps=steps, **net.settings)
    texts = {
        k: v if isinstance(v, str) else json.dumps(v, default=str) for k, v in metadata.items()
    }
    onnx.helper.set_model_props(graph, {k: v for k, v in texts.items() if v != "null"})
    return net, graph


def _open_model(checkpoint: Any, config: Any, backbone_only: bool) -> tuple[Any, list[dict], dict]:
    """The model, its test steps between reading and packing, and what the file says of it."""
    if backbone_only and config is None and not published_config(checkpoint):
        opened = read_checkpoint(checkpoint)
        if opened.config is None:
            return _bare_backbone(opened), [], dict(task="backbone")
    loaded = load_model(checkpoint, config, "cpu")
    steps = [{**s, "type": type_name(s)} for s in loaded.test_steps if "Pack" not in type_name(s)]
    metadata = dict(task="backbone", pixel_type=loaded.pixel_type, tile=loaded.tile)
    if not backbone_only:
        metadata.update(task=loaded.task, classes=loaded.class_names)
        by_class = loaded.validation.get("per_class", {})
        by_class = {
            name: each["score_thr"] for name, each in by_class.items() if "score_thr" in each
        }
        metadata.update(best_threshold=loaded.validation.get("score_thr"))
        metadata.update(class_thresholds=by_class or None)
    return loaded.model, steps, metadata


def _bare_backbone(checkpoint: Checkpoint) -> nn.Module:
    """Weights that come with no config, such as ImageNet's, as the model their shapes imply."""
    with torch.random.fork_rng([]):
        net = SwinDense(**backbone_arguments(checkpoint))
    if net.in_channels != 3:
        raise ConfigError(
            f"{checkpoint.path} takes {net.in_channels} channels, and does not say how they were "
            f"normalised. Pass the model's config with {option('config')}."
        )
    _log.info(f"{checkpoint.path} has no config, so the file gets ImageNet's normalisation.")
    load_weights(net, checkpoint.state_dict)
    mean, std = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
    preprocessor = ImgDataPreprocessor(mean, std, bgr_to_rgb=True)
    return nn.ModuleDict(dict(backbone=net, data_preprocessor=preprocessor))


def trace(net: Traceable) -> onnx.ModelProto:
    if (size := sum(weight.nbytes for weight in net.parameters())) > _MAX_BYTES:
        raise NoOnnxForm(f"{size / 2**30:.1f} GiB of weights (one file holds 2)")
    model = onnx.load_from_string(_run_exporter(net))
    model.producer_name, model.producer_version = PRODUCER, __version__
    graph = model.graph
    del graph.input[1:], graph.output[len(net.outputs) :]
    for name, value in net.constants.items():
        graph.initializer.append(onnx.numpy_helper.from_array(value.numpy(), name))
    for output, shape in zip(graph.output, net.outputs.values(), strict=True):
        kind = output.type.tensor_type.elem_type
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, kind, shape))
    return model


def _run_exporter(net: Traceable) -> bytes:
    file: Any = io.BytesIO()
    parts = _parts_of(net)
    # The exporter that traces: the newer one is many times slower, and starts at opset 18.
    choice: dict[str, Any] = {}
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        choice["dynamo"] = False
    with warnings.catch_warnings(record=True) as frozen, torch.no_grad():
        warnings.simplefilter("ignore")
        # A tensor or size that reaches Python stays in the graph as the example's...
        warnings.filterwarnings("always", "Converting a tensor|Using len|Iterating over a tensor")
        # ...but these read sizes only to assert or to warn.
        warnings.filterwarnings("ignore", module="torch$|mmseg.models.utils.wrappers")
        warnings.filterwarnings("ignore", ".* Python boolean", module="torch.nn.functional")
        try:
            torch.onnx.export(
                net.eval(),
                (torch.zeros(2, net.model.backbone.in_channels, 45, 75), *net.constants.values()),
                file,
                input_names=["images", *net.constants],
                output_names=[*net.outputs, *net.inner_tensors],
                dynamic_axes={"images": {0: "batch", 2: "height", 3: "width"}},
                opset_version=OPSET,
                **choice,
            )
        except (RuntimeError, TypeError, ValueError, AttributeError, AssertionError) as error:
            if "memory" in str(error):
                raise
            # The exporter's own errors, and those of a subclass that takes or gives other things.
            raise NoOnnxForm(f"one of its parts ({parts}): {error}".split(". ")[0]) from error
    if frozen:
        place = f"{Path(frozen[0].filename).name}, line {frozen[0].lineno}"
        raise NoOnnxForm(f"one of its parts ({parts}), which branches on a tensor in {place}")
    return file.getvalue()


def _parts_of(net: Traceable) -> str:
    """Name the model's main parts, and any class of the user's own within them."""
    ours = ("torch", "mmcv", "mmdet", "mmengine", "mmseg", "swin_dense")
    return ", ".join(
        f"{name} {type(part).__name__}"
        for name, part in net.model.named_modules()
        if name and ("." not in name or type(part).__module__.split(".")[0] not in ours)
    )


def check_against_torch(model: onnx.ModelProto, net: Traceable, name: object) -> tuple[str, ...]:
    """Return how the file differs from the model at each size, or raise if that is too much."""
    summaries = []
    with net.probing() as constants, torch.no_grad():
        probe = copy.deepcopy(model)
        for constant, value in constants.items():
            set_constant(probe, constant, value)
        session = open_session(probe)
        for size in _CHECKED_SIZES:
            images = _noise(net.model, *size)
            passed, summary = net.compare(
                run_session(session, images), net.expected_outputs(images)
            )
            summaries.append(f"{'x'.join(map(str, images.shape))}: {summary}")
            if not passed:
                raise CheckpointError(
                    f"The export of {name} differs from the model, so it was not written. "
                    f"{summaries[-1]}.\nEither its results are not finite, which `swin-dense "
                    f"predict` shows, or one of its parts ({_parts_of(net)}) does more outside "
                    "`forward` than the class that it inherits from."
                )
    return tuple(summaries)


def _noise(model: Any, batch: int, height: int, width: int) -> np.ndarray:
    """Blobs and grain, in the range of the training images."""
    random, channels = torch.Generator().manual_seed(0), model.backbone.in_channels
    blobs = torch.randn(batch, channels, height // 16 + 2, width // 16 + 2, generator=random)
    x = nn.functional.interpolate(blobs, (height, width), mode="bilinear")
    x += 0.2 * torch.randn(x.shape, generator=random)
    preprocessor = model.data_preprocessor
    return (x * getattr(preprocessor, "std", 58) + getattr(preprocessor, "mean", 116)).numpy()
