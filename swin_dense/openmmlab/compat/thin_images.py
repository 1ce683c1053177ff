"""Images that are only a few pixels across, or very small."""

import math
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import repair, replace


def _at_least_one_pixel(size_of: Callable[..., tuple[int, int]]) -> Callable[..., tuple[int, int]]:
    @wraps(size_of)
    def bounded(*args: Any, **kwargs: Any) -> tuple[int, int]:
        width, height = size_of(*args, **kwargs)
        return max(width, 1), max(height, 1)

    return bounded


@repair
def keep_a_pixel_when_resizing() -> None:
    """Without this, resizing rounds the short side of a 1x5000 image to 0, and OpenCV stops.

    Images, masks and label maps all take their new size from here.
    """
    replace("mmcv.image.geometric", "_scale_size", _at_least_one_pixel)


@repair
def keep_a_pixel_in_mmdets_own_resizing() -> None:
    """Without this, FixScaleResize and ResizeShortestEdge still round a side to 0."""
    replace("mmdet.datasets.transforms.transforms", "_fixed_scale_size", _at_least_one_pixel)
    _bound_shortest_edge("mmdet")


@repair
def keep_a_pixel_in_mmsegs_own_resizing() -> None:
    """Without this, ResizeShortestEdge still rounds a side to 0."""
    _bound_shortest_edge("mmseg")


def _bound_shortest_edge(project: str) -> None:
    step = import_module(f"{project}.datasets.transforms.transforms").ResizeShortestEdge
    step._get_output_shape = _at_least_one_pixel(step._get_output_shape)


@repair
def keep_anchors_on_thin_images() -> None:
    """Without this, a strip under 23 pixels across ends Cascade R-CNN's run: "no valid anchor"."""
    module = import_module("mmdet.models.dense_heads.anchor_head")
    upstream = module.anchor_inside_flags

    def anchor_inside_flags(anchors: Tensor, valid: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inside = upstream(anchors, valid, *args, **kwargs)
        return inside.where(inside.any(), valid)

    vars(module)["anchor_inside_flags"] = anchor_inside_flags


@repair
def give_every_query_a_proposal() -> None:
    """Without this, DINO stops where an image has fewer tokens than its 900 queries: under 208x208.

    The missing proposals are those that upstream makes of a batch's padding.
    """
    detector = import_module("mmdet.models.detectors").DeformableDETR
    upstream = detector.gen_encoder_output_proposals

    @wraps(upstream)
    def propose(self: Any, memory: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        features, boxes = upstream(self, memory, *args, **kwargs)
        pads_itself = hasattr(self, "dense_topk_ratio")  # DDQ, which indexes `memory` by proposal
        if (missing := self.num_queries - boxes.shape[1]) <= 0 or pads_itself:
            return features, boxes
        blank = self.memory_trans_norm(self.memory_trans_fc(memory.new_zeros(1, memory.shape[2])))
        return (
            torch.cat([features, blank.expand(len(features), missing, -1)], dim=1),
            F.pad(boxes, (0, 0, 0, missing), value=math.inf),
        )

    detector.gen_encoder_output_proposals = propose
