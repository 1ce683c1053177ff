"""mmdet's box heads, with the same weights, whose wide linear layers are quicker on the CPU."""

from typing import Any

from mmdet.models.roi_heads import ConvFCBBoxHead, Shared2FCBBoxHead, Shared4Conv1FCBBoxHead
from mmengine.registry import MODELS
from torch import Tensor, nn

from ...ops.linear import linear
from ..conv import in_float32_on_cpu


class _FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias) if in_float32_on_cpu(x) else super().forward(x)


class _FastSharedLayers(ConvFCBBoxHead):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for layer in self.shared_fcs:
            layer.__class__ = _FastLinear  # adds no state; seeded initialisation is unchanged


@MODELS.register_module()
class FastShared2FCBBoxHead(_FastSharedLayers, Shared2FCBBoxHead):
    """Takes Shared2FCBBoxHead's arguments and checkpoints."""


@MODELS.register_module()
class FastShared4Conv1FCBBoxHead(_FastSharedLayers, Shared4Conv1FCBBoxHead):
    """Takes Shared4Conv1FCBBoxHead's arguments and checkpoints."""
