"""How a batch reaches the model, on any device and with any number of channels."""

import copy
import functools
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor, ImgDataPreprocessor
from mmengine.structures import BaseDataElement, instance_data
from torch import Tensor

from . import repair


class _TensorOfDtype(type):
    """Like `torch.BoolTensor` in `isinstance`, but for every device."""

    dtype: torch.dtype

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype == cls.dtype


@repair
def index_instances_on_any_device() -> None:
    """Without this, `InstanceData` refuses index tensors on MPS and XPU, and detectors crash."""
    bools, longs = (
        _TensorOfDtype(str(dtype), (), dict(dtype=dtype)) for dtype in (torch.bool, torch.long)
    )
    names = vars(instance_data)
    names["BoolTypeTensor"] = names["BoolTypeTensor"] | bools
    names["IndexType"] = names["IndexType"] | bools | longs


@repair
def pin_labels_with_their_images() -> None:
    """Without this, a loader's `pin_memory` skips data samples, so their upload cannot overlap."""

    def pin_memory(self: BaseDataElement) -> BaseDataElement:
        for name, value in list(self.items()):
            if hasattr(value, "pin_memory"):
                setattr(self, name, value.pin_memory())  # in place, as the loader owns the sample
        return self

    if not hasattr(BaseDataElement, "pin_memory"):
        BaseDataElement.pin_memory = pin_memory


@repair
def pin_boxes() -> None:
    """Without this, mmdet's boxes stay in pageable memory."""
    boxes = import_module("mmdet.structures.bbox").BaseBoxes
    boxes.pin_memory = lambda self: type(self)(self.tensor.pin_memory(), clone=False)


@repair
def upload_without_waiting() -> None:
    """Without this, the host waits for the GPU at each image, each label and each BGR swap."""
    _stop_waiting(BaseDataPreprocessor)
    _stop_waiting(ImgDataPreprocessor, swap_flag="_channel_conversion")


@repair
def upload_without_waiting_in_mmseg() -> None:
    """Without this, mmseg's own preprocessor still waits."""
    _stop_waiting(import_module("mmseg.models").SegDataPreProcessor, "channel_conversion")


def _stop_waiting(preprocessor: Any, swap_flag: str = "") -> None:
    """Upstream swaps channels with a list of indices, which it has to upload. We use `flip`."""
    upstream = preprocessor.forward

    @functools.wraps(upstream)
    def forward(self: Any, data: Any, training: bool = False) -> Any:
        if self.device.type == "cpu":
            return upstream(self, data, training)
        self = copy.copy(self)  # another thread may be predicting with the same model
        # MPS may read a non-blocking upload after its source has been freed.
        self._non_blocking = self.device.type != "mps"
        if getattr(self, swap_flag, False) and len(data["inputs"][0]) == 3:
            setattr(self, swap_flag, False)
            images = self.cast_data(dict(inputs=data["inputs"]))["inputs"]
            swapped = images.flip(1) if isinstance(images, Tensor) else [x.flip(0) for x in images]
            data = {**data, "inputs": swapped}
        return upstream(self, data, training)

    preprocessor.forward = forward


@repair
def normalise_any_number_of_channels() -> None:
    """Without this, detectors' preprocessors assert that `mean` has one or three values."""
    upstream_init = ImgDataPreprocessor.__init__

    @functools.wraps(upstream_init)
    def init(
        self: ImgDataPreprocessor,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if mean is None or std is None or len(mean) in (1, 3):
            upstream_init(self, mean, std, *args, **kwargs)
        else:
            upstream_init(self, mean[:1], std[:1], *args, **kwargs)
            self.mean, self.std = torch.tensor([mean, std]).view(2, -1, 1, 1).unbind()

    ImgDataPreprocessor.__init__ = init
