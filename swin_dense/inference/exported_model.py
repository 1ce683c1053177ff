"""An exported file behind the interface that `Predictor` uses. It needs no torch or OpenMMLab."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..errors import CheckpointError, ConfigError
from ..images.rle import Patch
from ..messages import option
from ..results import names_for
from ..tasks.classification.result import Classification
from ..tasks.detection.result import Detections
from .model import ClassScores, Output, Prepared
from .onnx_files import has_cuda, outputs_of, session_of, set_constant, set_outputs
from .resizing import resizer_for

_log = logging.getLogger("swin_dense")

_PLAIN_TEXT = ("task", "pixel_type")  # the other metadata is JSON
_MASK_MAPS = "mask_probabilities"


class ExportedModel:
    """Takes `model` over. `limits` are new values for a detector's constants."""

    def __init__(
        self, model: onnx.ModelProto, path: Path, device: str | None = None, **limits: float | None
    ) -> None:
        self.path = path
        self._facts = facts = _metadata(model, path)
        if "mask_threshold" not in facts and "pixel_type" not in facts:
            facts |= _unstated_by_release_0_1(model)
        self.task, self.class_names = facts["task"], tuple(facts.get("classes", ()))
        self.pixel_type, self.tile = facts.get("pixel_type"), facts.get("tile")
        self.best_threshold = facts.get("best_threshold")
        self.channels = model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
        self.test_steps, self._resizers = facts["test_steps"], []
        for step in self.test_steps:
            if (resizer := resizer_for(step)) is None:
                raise CheckpointError(
                    f"The images of {path} go through {step}, which is known only to OpenMMLab. "
                    "Predict with the checkpoint."
                )
            self._resizers.append(resizer)
        if self.task == "detection":
            self._set_limits(model, limits)
            # The file's masks have the size of its input. Ours are pasted at the image's own.
            names = [output.name for output in model.graph.output]
            set_outputs(model, [_MASK_MAPS if name == "masks" else name for name in names])
        self._session = session_of(model, _provider(device))

    def prepare(self, pixels: np.ndarray, *, native_size: bool) -> Prepared:
        size = pixels.shape[:2]
        pixels = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
        for resizer in () if native_size else self._resizers:
            pixels = resizer(pixels)
        return Prepared(pixels.transpose(2, 0, 1).astype(np.float32, order="C"), pixels.shape, size)

    def outputs(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return outputs_of(self._session, images)

    def run(self, batch: Sequence[Prepared]) -> list[Output]:
        outputs = self.outputs(np.stack([each.data for each in batch]))
        if self.task == "detection":
            owners = outputs.pop("image_index")
            return [
                self._detections(each, {name: x[owners == i] for name, x in outputs.items()})
                for i, each in enumerate(batch)
            ]
        if self.task == "segmentation":
            return [self._class_scores(logits) for logits in outputs["logits"]]
        return list(map(self._classification, batch, outputs["logits"]))

    def _detections(self, image: Prepared, found: dict[str, np.ndarray]) -> Detections:
        (height, width), masks = image.size, None
        scale = np.divide(image.data.shape[:0:-1], (width, height)).astype(np.float32)
        boxes = found["boxes"] / np.tile(scale, 2)
        if _MASK_MAPS in found:
            threshold = self._facts["mask_threshold"]
            masks = [
                Patch.pasted(one, box, height, width, threshold).to_rle(height, width)
                for one, box in zip(found[_MASK_MAPS], boxes.tolist(), strict=True)
            ]
        return Detections(
            boxes=boxes,
            scores=found["scores"],
            labels=found["labels"],
            masks=masks,
            class_names=self.class_names,
            height=height,
            width=width,
        )

    def _class_scores(self, logits: np.ndarray) -> ClassScores:
        if len(logits) == 1:  # two classes, of which the second wins above a threshold
            threshold = self._facts.get("binary_threshold", 0.3)  # mmseg's default
            level = np.log(threshold / (1 - threshold))
            logits = np.concatenate([np.full_like(logits, level), logits])
        return ClassScores(logits, self._facts.get("align_corners", False))

    def _classification(self, image: Prepared, logits: np.ndarray) -> Classification:
        odds, names = np.exp(logits - logits.max()), names_for(len(logits), self.class_names)
        height, width = image.size
        return Classification(
            scores=odds / odds.sum(), class_names=names, height=height, width=width
        )

    def _set_limits(self, model: onnx.ModelProto, limits: dict[str, float | None]) -> None:
        constants = {tensor.name for tensor in model.graph.initializer}
        for name, value in limits.items():
            if value is not None and name in constants:
                set_constant(model, name, value)
                if name == "max_dets":  # the earlier stages must let that many through
                    set_constant(model, "min_proposals", value)
            elif value is not None:
                _log.warning(
                    f"{option(name)} can only lower the limit that is in {self.path}. "
                    "To raise it, export the model again."
                )


def _metadata(model: onnx.ModelProto, path: Path) -> dict[str, Any]:
    texts = {entry.key: entry.value for entry in model.metadata_props}
    if not {"task", "test_steps"} <= texts.keys():
        raise CheckpointError(f"{path} is cut off, or has lost its metadata. Export it again.")
    facts: dict[str, Any] = {}
    for key, text in texts.items():
        try:
            facts[key] = text if key in _PLAIN_TEXT else json.loads(text)
        except ValueError:  # another tool's entry
            facts[key] = text
    return facts


def _unstated_by_release_0_1(model: onnx.ModelProto) -> dict[str, Any]:
    """Reads from its graphs what later files say, and names their mask maps as those do."""
    graph, facts = model.graph, {}
    numbers = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer if _is_small(x)}
    if any(np.isclose(values, 123.675).any() for values in numbers.values()):  # ImageNet's mean
        facts["pixel_type"] = "uint8"
    for loop in (node for node in graph.node if node.op_type == "Loop"):  # which pastes the masks
        body = loop.attribute[0].g.node
        maps = [node for node in body if node.op_type == "Gather"][-1].input[0]
        graph.node.append(onnx.helper.make_node("Identity", [maps], [_MASK_MAPS]))
        facts["mask_threshold"] = numbers[body[-1].input[1]].item()
    return facts


def _is_small(tensor: onnx.TensorProto) -> bool:
    return bool(np.prod(tensor.dims) <= 3)


def _provider(device: str | None) -> Any:
    if device == "cpu" or (device is None and not has_cuda()):
        return "CPUExecutionProvider"
    if not (cuda := re.fullmatch(r"cuda(?::(\d+))?", device or "cuda")) or not has_cuda():
        raise ConfigError(
            f"{option('device', device)} cannot be used: an exported file runs on cpu, or on cuda "
            "with the package onnxruntime-gpu."
        )
    return "CUDAExecutionProvider", dict(device_id=int(cuda[1] or 0))
