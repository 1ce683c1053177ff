"""Repairs that change no result, and spare mmdet, mmseg and mmcv needless copies and waits."""

import copy
from functools import wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ...ops.modes import is_recording
from . import repair
from .ops import has_compiled_ops


@repair
def share_masks_with_the_rpn() -> None:
    """Without this, an R-CNN copies every mask in each step, to relabel the boxes for its RPN."""

    def deepcopy(samples: list) -> list:
        masks = [sample.gt_instances.get("masks") for sample in samples]
        return copy.deepcopy(samples, {id(some): some for some in masks})

    module = import_module("mmdet.models.detectors.two_stage")
    vars(module)["copy"] = SimpleNamespace(deepcopy=deepcopy)


@repair
def read_deformable_shapes_once() -> None:
    """Without this, the host waits twice for the levels' sizes in each deformable layer."""
    if has_compiled_ops():
        return
    layer = import_module("mmcv.ops").MultiScaleDeformableAttention
    upstream, on_host = layer.forward, WeakTensorKeyDictionary()

    @wraps(upstream)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        shapes, points = kwargs.get("spatial_shapes"), kwargs.get("reference_points")
        if shapes is None or points is None or shapes.is_cpu or is_recording():
            return upstream(self, *args, **kwargs)
        if shapes not in on_host:  # all layers of a model get the same tensor
            on_host[shapes] = shapes.cpu()
        if points.shape[-1] == 2:
            # mmcv divides a point's offsets by the sizes, on the device. It scales a box's by
            # its sides instead, and a box with these sides gives the same result.
            sides = (2 * self.num_points / shapes.flip(1)).expand(*points.shape[:2], -1, -1)
            points = torch.cat([points.expand_as(sides), sides], dim=-1)
        kwargs.update(spatial_shapes=on_host[shapes], reference_points=points)
        return upstream(self, *args, **kwargs)

    layer.forward = forward


@repair
def resize_logits_only_to_another_size() -> None:
    """Without this, a segmentor copies logits that have the right size: 210 MB on ADE20K."""
    module = import_module("mmseg.models.segmentors.base")
    upstream = module.resize

    @wraps(upstream)
    def resize(logits: Tensor, size: Any, **options: Any) -> Tensor:
        if not is_recording() and logits.shape[2:] == tuple(size):
            return logits
        return upstream(logits, size, **options)

    vars(module)["resize"] = resize
