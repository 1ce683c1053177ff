"""An exported file behind the interface that `Predictor` uses. It needs no torch or OpenMMLab."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from ..errors import CheckpointError, ConfigError
from ..messages import option
from ..results import proposals_for
from ..tasks import TASKS
from ..tasks.base import Output, Prepared
from . import onnx_files
from .onnx_files import ModelProto
from .options import PredictorOptions

_log = logging.getLogger("swin_dense")

_PLAIN_TEXT = ("task", "pixel_type")  # the other metadata is JSON
_INTERPOLATIONS = dict(
    nearest=cv2.INTER_NEAREST,
    bilinear=cv2.INTER_LINEAR,
    bicubic=cv2.INTER_CUBIC,
    area=cv2.INTER_AREA,
    lanczos=cv2.INTER_LANCZOS4,
)
_LONGEST_ASPECT = 16  # as in CentralAreaCrop


def open_exported(path: Path, options: PredictorOptions) -> "ExportedModel":
    for name in ("config", "tta", "amp"):
        if getattr(options, name) not in (None, False, "off"):
            raise ConfigError(f"{option(name)} needs a checkpoint, and {path} is an exported file.")
    model = ExportedModel(onnx_files.read_export(path), path, options)
    if model.task == "backbone":
        raise ConfigError(f"{path} is a backbone alone, and predicts nothing. Export the model.")
    if model.task not in TASKS:
        raise CheckpointError(f"{path} is for {model.task}, which needs a later swin-dense.")
    return model


class ExportedModel:
    """Changes `model`, and does not keep it."""

    def __init__(self, model: ModelProto, path: Path, options: PredictorOptions) -> None:
        self.path = path
        self._metadata = metadata = {"classes": [], **_read_metadata(model, path)}
        self.task, self.class_names = metadata["task"], tuple(metadata["classes"])
        self.pixel_type, self.tile = metadata.get("pixel_type"), metadata.get("tile")
        by_class = metadata.get("class_thresholds", {})
        self.validation: Any = {"per_class": {k: {"score_thr": x} for k, x in by_class.items()}}
        if "best_threshold" in metadata:
            self.validation["score_thr"] = metadata["best_threshold"]
        self.channels = model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
        self.test_steps, self._resizers = metadata["test_steps"], []
        for step in self._steps_at(options.image_size):
            if (resizer := resizer_for(step)) is None:
                raise CheckpointError(
                    f"The images of {path} go through {step}, which is known only to OpenMMLab. "
                    "Predict with the checkpoint."
                )
            self._resizers.append(resizer)

        self.score_thr, self._takes_threshold = 0.0, False
        self.max_dets: int | None = None
        if task := TASKS.get(self.task):
            names = [output.name for output in model.graph.output]
            onnx_files.set_outputs(model, [task.onnx_substitutes.get(x, x) for x in names])
            if task.finds_objects:
                self._set_limits(model, options)
        self._device = onnx_files.choose_runtime_device(options.device, model)
        try:
            self._session = onnx_files.open_session(model, self._device, spin=False)
        except ConfigError as error:
            if options.device:
                raise
            _log.warning(f"Running on the CPU. {error}")
            self._device, self._session = "cpu", onnx_files.open_session(model, spin=False)
        precision = "int8" if onnx_files.is_quantized(model) else "fp32"
        self.description = f"{self._device} (ONNX Runtime), {precision}"

    def prepare(self, pixels: np.ndarray, *, native_size: bool) -> Prepared:
        size = pixels.shape[:2]
        pixels = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
        for resizer in () if native_size else self._resizers:
            pixels = resizer(pixels)
        return Prepared(pixels.transpose(2, 0, 1).astype(np.float32, order="C"), pixels.shape, size)

    def outputs(self, images: np.ndarray, **constants: np.ndarray) -> dict[str, np.ndarray]:
        return onnx_files.run_session(self._session, images, **constants)

    def run(self, batch: Sequence[Prepared], score_thr: float) -> list[Output]:
        lowest = np.array([score_thr], np.float32)
        constants = {"score_thr": lowest} if self._takes_threshold else {}
        outputs = self.outputs(np.stack([each.data for each in batch]), **constants)
        return TASKS[self.task].decode(outputs, batch, self._metadata)

    def pooled_features(self, pixels: np.ndarray) -> np.ndarray:
        images = self.prepare(pixels, native_size=False).data[None]
        (features,) = onnx_files.run_session(self._backbone_session, images).values()
        return features[0].mean(axis=(1, 2))

    @cached_property
    def _backbone_session(self) -> Any:
        model = onnx_files.read_export(self.path)
        if not any(onnx_files.FEATURES in node.output for node in model.graph.node):
            raise CheckpointError(f"{self.path} is too old to embed with. Export it again.")
        onnx_files.set_outputs(model, [onnx_files.FEATURES])
        return onnx_files.open_session(model, self._device)

    def _steps_at(self, size: int | None) -> list[dict[str, Any]]:
        """Return the test steps with the crop, or else the short side, at `size`."""
        if size is None:
            return self.test_steps
        keys = ("crop_size", "scale")
        sides = [min(_pair(step[key])) for key in keys for step in self.test_steps if step.get(key)]
        if not sides:
            raise ConfigError(f"{option('image_size')} cannot be used: {self.path} has no size.")
        ratio = size / sides[0]
        return [
            step | {k: [round(x * ratio) or 1 for x in _pair(step[k])] for k in keys if step.get(k)}
            for step in self.test_steps
        ]

    def _set_limits(self, model: ModelProto, options: PredictorOptions) -> None:
        constants = {tensor.name for tensor in model.graph.initializer}
        if options.nms_iou is not None:
            if "nms_iou" not in constants:
                raise ConfigError(
                    f"{self.path} is too old for {option('nms_iou')}. Export it again."
                )
            onnx_files.set_constant(model, "nms_iou", options.nms_iou)
        if "score_thr" in constants:
            self.score_thr, self._takes_threshold = onnx_files.make_input(model, "score_thr"), True
        if options.max_dets and "max_dets" in constants:
            own = int(onnx_files.get_constant(model, "max_dets"))
            onnx_files.set_constant(model, "max_dets", options.max_dets)
            onnx_files.set_constant(model, "min_proposals", proposals_for(options.max_dets, own))
        if "max_dets" in constants:
            self.max_dets = int(onnx_files.get_constant(model, "max_dets"))
        for name in ("score_thr", "max_dets"):
            if getattr(options, name) is not None and name not in constants:
                _log.warning(
                    f"{option(name)} can only tighten the limit that is in {self.path}. "
                    "To loosen it, export the model again."
                )


def _read_metadata(model: ModelProto, path: Path) -> dict[str, Any]:
    texts = {entry.key: entry.value for entry in model.metadata_props}
    if not {"task", "test_steps"} <= texts.keys():
        raise CheckpointError(f"{path} is cut off, or has lost its metadata. Export it again.")
    metadata: dict[str, Any] = {}
    for key, text in texts.items():
        try:
            metadata[key] = text if key in _PLAIN_TEXT else json.loads(text)
        except ValueError:  # another tool's entry
            metadata[key] = text
    return metadata


def resizer_for(step: Mapping[str, Any]) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return a test step as a function of H x W x C pixels, equal to OpenMMLab's, or None."""
    if step["type"] == "Resize" and step.get("backend", "cv2") == "cv2":
        return partial(_resize, step)
    if step["type"] == "CentralAreaCrop":
        return partial(_crop_central_area, _pair(step["crop_size"]), step.get("fraction", 0.875))
    return None


def _resize(step: Mapping[str, Any], pixels: np.ndarray) -> np.ndarray:
    size = pixels.shape[1::-1]
    target = _pair(step["scale"]) if step.get("scale") else _scale_size(size, step["scale_factor"])
    if step.get("keep_ratio"):
        target = _scale_size(size, min(max(target) / max(size), min(target) / min(size)))
    interpolation = _INTERPOLATIONS[step.get("interpolation", "bilinear")]
    return np.atleast_3d(cv2.resize(pixels, target, interpolation=interpolation))


def _crop_central_area(
    size: Sequence[int], fraction: float | None, pixels: np.ndarray
) -> np.ndarray:
    if fraction is None:
        return _resize_bicubic(pixels, size)
    short, wanted = min(pixels.shape[:2]), int(max(size) / fraction)
    pixels = _crop_middle(pixels, [min(side, _LONGEST_ASPECT * short) for side in pixels.shape[:2]])
    pixels = _resize_bicubic(pixels, [wanted * side // short for side in pixels.shape[:2]])
    return _crop_middle(pixels, size)


def _resize_bicubic(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """torchvision's antialiased resizing is Pillow's."""
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0))
    resized = (plane.resize((size[1], size[0]), Image.Resampling.BICUBIC) for plane in planes)
    return np.dstack([np.asarray(plane) for plane in resized])


def _crop_middle(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    top, left = (round((pixels.shape[axis] - size[axis]) / 2) for axis in (0, 1))
    return pixels[top : top + size[0], left : left + size[1]]


def _scale_size(size: Sequence[int], factors: Any) -> tuple[int, ...]:
    return tuple(max(1, int(a * b + 0.5)) for a, b in zip(size, _pair(factors), strict=True))


def _pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value, value)
