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
from torch import Tensor, nn
from torch.nn import functional as F

from ..backbone import SwinDense


class NoOnnxForm(Exception):
    """Its message names the part of the model, as in "its RoI head, HybridTaskCascadeRoIHead"."""


def require(role: str, part: Any, *kinds: type) -> None:
    """For a part whose work is restated. A subclass may compute anything, so it does not count."""
    if type(part) not in kinds:
        raise NoOnnxForm(f"its {role}, {type(part).__name__}")


def require_setting(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise NoOnnxForm(f"its setting {name}={value!r}")


class Traceable(nn.Module):
    """`forward` takes NCHW images in RGB order, then `constants`, and gives `outputs` in order."""

    outputs: Mapping[str, list[int | str]]  # their shapes
    constants: Mapping[str, Tensor] = {}  # keep their names in the file, for its user to change
    taps: tuple[str, ...] = ()  # names for further results of `forward`, kept inside the file
    settings: Mapping[str, Any] = {}  # for the metadata: what it takes to read the outputs

    def __init__(self, model: Any) -> None:
        from mmdet.models import DetDataPreprocessor  # importing the package needs only mmengine
        from mmseg.models import SegDataPreProcessor

        from ..openmmlab.cls.classifier import FastImgDataPreprocessor

        super().__init__()
        require("backbone", model.backbone, SwinDense)
        kinds = ImgDataPreprocessor, DetDataPreprocessor, SegDataPreProcessor
        require("data preprocessor", model.data_preprocessor, *kinds, FastImgDataPreprocessor)
        self.model: Any = model
        self._is_mmsegs = isinstance(model.data_preprocessor, SegDataPreProcessor)

    def tested(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """What the model's own test code gives for these pixels, in the form of the outputs."""
        raise NotImplementedError

    def probing(self) -> AbstractContextManager[dict[str, float]]:
        """Sets the model up to be compared on noise. Gives the `constants` that match."""
        return nullcontext({})

    def normalised(self, x: Tensor) -> Tensor:
        steps = self.model.data_preprocessor
        swaps = steps.channel_conversion if self._is_mmsegs else steps._channel_conversion
        if self.model.backbone.in_channels == 3 and not swaps:
            x = x.flip(1)  # pipelines hand over BGR, so this model was trained on BGR
        return (x - steps.mean) / steps.std if hasattr(steps, "mean") else x

    def padded(self, x: Tensor) -> Tensor:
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

    def levels(self, x: Tensor) -> Any:
        levels, neck = self.model.backbone(x), getattr(self.model, "neck", None)
        return levels if neck is None else neck(levels)

    def loaded(self, images: np.ndarray) -> dict[str, Any]:
        """The batch that a test pipeline which resizes nothing would make of these pixels."""
        size = images.shape[2:]
        meta = dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
        inputs = torch.from_numpy((images[:, ::-1] if images.shape[1] == 3 else images).copy())
        samples = [BaseDataElement(metainfo=meta) for _ in inputs]
        return dict(inputs=list(inputs), data_samples=samples)

    def preprocessed(self, images: np.ndarray) -> Tensor:
        return self.model.data_preprocessor(self.loaded(images))["inputs"]


class TraceableBackbone(Traceable):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.outputs = {
            f"stride{stride}": ["batch", channels, f"height{stride}", f"width{stride}"]
            for stride, channels in zip(
                model.backbone.strides, model.backbone.channels, strict=True
            )
        }

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.model.backbone(self.normalised(images))

    def tested(self, images: np.ndarray) -> dict[str, np.ndarray]:
        unpadded = self.preprocessed(images)[..., : images.shape[2], : images.shape[3]]
        levels = self.model.backbone(unpadded)
        return {name: level.numpy() for name, level in zip(self.outputs, levels, strict=True)}
