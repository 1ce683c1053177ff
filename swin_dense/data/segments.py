"""Panoptic labels as training sees them: segments that do not overlap, and void between them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..images import rle
from .description import Sample
from .label_maps import IGNORE, shape_of

Segment = Mapping[str, Any]  # `label` (IGNORE for void), `crowd`, and `mask` in any of COCO's forms


def segment_record(sample: Sample, index: Mapping[str, int]) -> dict[str, Any]:
    """A sample of a prepared panoptic file. Each segment covers those before it."""
    # Things cover stuff, single objects cover crowds, and small objects cover large ones.
    instances = sorted(
        sample.instances, key=lambda i: (i.layer, bool(i.outline), not i.crowd, -(i.area or 0))
    )
    # A box does not say which of its pixels are the object's, so it is void.
    shapes = [(index[i.name] if i.outline else IGNORE, i.crowd, shape_of(i)) for i in instances]
    shapes += [(IGNORE, False, shape_of(region)) for region in sample.ignored]
    if sample.facts and sample.facts.nodata:
        shapes.append((IGNORE, False, sample.facts.nodata))
    segments = [dict(label=label, crowd=crowd, mask=mask) for label, crowd, mask in shapes]
    width, height = sample.size
    return {"image": str(sample.image), "width": width, "height": height, "segments": segments}


def paint_segments(segments: Sequence[Segment], height: int, width: int) -> np.ndarray:
    """Each pixel's segment, counted from 1. Where there is none, it is 0."""
    numbers = np.zeros((height, width), np.int32)
    for number, segment in enumerate(segments, 1):
        patch = rle.Patch.from_rle(rle.to_rle(segment["mask"], height, width))
        left, top, right, bottom = patch.box
        numbers[top:bottom, left:right][patch.pixels] = number
    return numbers


def class_and_object_maps(
    numbers: np.ndarray, labels: Sequence[int] | np.ndarray, things: int
) -> tuple[np.ndarray, np.ndarray]:
    """From each pixel's segment: its class or IGNORE, and its segment if that is a thing, or 0."""
    classes = np.array([IGNORE, *labels], np.uint8)[numbers]
    return classes, np.where(classes < things, numbers, 0)
