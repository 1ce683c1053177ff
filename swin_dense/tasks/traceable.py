"""Models as functions from raw pixels to tensors, whose traces hold at every size.

While a model is traced its sizes are tensors, and Python must never branch on one.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from mmengine.model import ImgDataPreprocessor
from mmengine.structures import BaseDataElement
from mmseg.models import SegDataPreProcessor
from torch import Tensor, nn
from torch.nn import functional as F

from ..backbone import SwinDense

Arrays = Mapping[str, np.ndarray]

TOLERANCE = 1e-3  # of an output's largest value, and of a score


class NoOnnxForm(Exception):
    """Its message names the part of the model, as in "its architecture, DINO"."""


def require(role: str, part: Any, *kinds: type) -> None:
    """For a part whose work is restated. For a subclass, the check against PyTorch decides."""
    if not isinstance(part, kinds):
        raise NoOnnxForm(f"its {role}, {type(part).__name__}")


def require_setting(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise NoOnnxForm(f"its setting {name}={value!r}")


def adaptive_average(x: Tensor, rows: Any, columns: Any) -> Tensor:
    """Adaptive pooling, which ONNX lacks. PyTorch's bins may overlap, and may differ in size."""

    def averaging(size: Any, bins: Any) -> Tensor:
        number, cell = torch.arange(bins)[:, None], torch.arange(size)
        inside = ((cell + 1) * bins > number * size) & (cell * bins < (number + 1) * size)
        return inside.float() / inside.float().sum(1, keepdim=True)

    return averaging(x.shape[2], rows) @ x @ averaging(x.shape[3], columns).t()


class Traceable(nn.Module):
    """`forward` takes NCHW images in RGB order, and then `constants`.

    It returns `outputs` and then `inner_tensors`, in their order.
    """

    outputs: Mapping[str, list[int | str]]  # their shapes
    constants: Mapping[str, Tensor] = {}  # keep their names in the file, for its user to change
    # These get a name in the file, but are not among its outputs. "features" is the backbone's
    # last level.
    inner_tensors: tuple[str, ...] = ("features",)
    settings: Mapping[str, Any] = {}  # for the metadata: what it takes to read the outputs

    def __init__(self, model: Any) -> None:
        super().__init__()
        require("backbone", model.backbone, SwinDense)
        kinds = ImgDataPreprocessor, SegDataPreProcessor
        require("data preprocessor", model.data_preprocessor, *kinds)
        self.model: Any = model
        self._is_mmsegs = isinstance(model.data_preprocessor, SegDataPreProcessor)

    def expected_outputs(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Return what the model's own test code gives for these pixels, like the outputs."""
        raise NotImplementedError

    def compare(self, actual: Arrays, expected: Arrays) -> tuple[bool, str]:
        """Return whether a file's outputs are close enough to the model's, and how they differ."""
        passed, differences, values = True, [], []
        for name, value in expected.items():
            if actual[name].shape != value.shape:
                return False, f"{name} is {actual[name].shape}, not {value.shape}"
            differences.append(np.abs(actual[name] - value).max())
            values.append(np.abs(value).max())
            passed &= bool(differences[-1] <= TOLERANCE * values[-1])
        gap, value = np.max(differences), np.max(values)
        return passed, f"largest difference {gap:.1e}, in values up to {value:.3g}"

    def probing(self) -> AbstractContextManager[dict[str, float]]:
        """Set the model up to be compared on noise, and yield the `constants` that match."""
        return nullcontext({})

    def normalise(self, x: Tensor) -> Tensor:
        steps = self.model.data_preprocessor
        swaps = steps.channel_conversion if self._is_mmsegs else steps._channel_conversion
        if self.model.backbone.in_channels == 3 and not swaps:
            x = x.flip(1)  # pipelines hand over BGR, so this model was trained on BGR
        return (x - steps.mean) / steps.std if hasattr(steps, "mean") else x

    def pad(self, x: Tensor) -> Tensor:
        steps = self.model.data_preprocessor
        if self._is_mmsegs:
            cfg, value = steps.test_cfg or {}, steps.pad_val
            multiple, least = cfg.get("size_divisor") or 1, cfg.get("size") or (1, 1)
        else:
            multiple, least, value = steps.pad_size_divisor, (1, 1), steps.pad_value
        if multiple == 1 and least == (1, 1):
            return x
        sides: list[Any] = [torch.as_tensor(x.shape[2 + i]) for i in range(2)]
        sizes = [side.clamp(min=lowest) for side, lowest in zip(sides, least, strict=True)]
        bottom, right = (s + -s % multiple - side for s, side in zip(sizes, sides, strict=True))
        return F.pad(x, (0, right, 0, bottom), value=value)

    def run_backbone_and_neck(self, x: Tensor) -> tuple[Any, Tensor]:
        """Return the levels that the heads read, and the backbone's last."""
        levels, neck = self.model.backbone(x), getattr(self.model, "neck", None)
        return levels if neck is None else neck(levels), levels[-1]

    def as_test_batch(self, images: np.ndarray) -> dict[str, Any]:
        """The batch that a test pipeline which resizes nothing would make of these pixels."""
        size = images.shape[2:]
        meta = dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
        inputs = torch.from_numpy((images[:, ::-1] if images.shape[1] == 3 else images).copy())
        samples = [BaseDataElement(metainfo=meta) for _ in inputs]
        return dict(inputs=list(inputs), data_samples=samples)

    def preprocess(self, images: np.ndarray) -> Tensor:
        return self.model.data_preprocessor(self.as_test_batch(images))["inputs"]


class TraceableBackbone(Traceable):
    inner_tensors = ()

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.outputs = {
            f"stride{stride}": ["batch", channels, f"height{stride}", f"width{stride}"]
            for stride, channels in zip(
                model.backbone.strides, model.backbone.channels, strict=True
            )
        }

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.model.backbone(self.normalise(images))

    def expected_outputs(self, images: np.ndarray) -> dict[str, np.ndarray]:
        unpadded = self.preprocess(images)[..., : images.shape[2], : images.shape[3]]
        levels = self.model.backbone(unpadded)
        return {name: level.numpy() for name, level in zip(self.outputs, levels, strict=True)}
