"""Putting an image's objects into the pixels of the upright image."""

from collections.abc import Callable

from ...images import rle
from ...images.orientation import UPRIGHT, swaps_axes, turn_pixels, turn_points
from .. import geometry
from ..description import Instance, Polygon, Sample
from ..problems import ERROR, NOTE, Kind, Problems

_OTHER_SIZE = Kind(
    ERROR,
    "Images whose size is not the one that their labels were made for",
    "They were resized, turned or replaced after labelling. Restore them, or export again.",
)
TURNED = Kind(NOTE, "Photos with an EXIF rotation whose labels were turned upright with them")
ASSUMED_UPRIGHT = Kind(
    NOTE,
    "Photos with an EXIF rotation whose labels are taken to fit the upright photo",
    "Their sizes cannot confirm it. `swin-dense check DIR --show-dir OUT` draws them.",
)
_FRACTIONS = Kind(
    ERROR,
    "Every box lies within a pixel of the corner: the numbers seem to be fractions",
    "This format counts in pixels. Multiply them by the image's width and height.",
)
_CORNERS = Kind(
    ERROR,
    "The boxes seem to be two corners (x1, y1, x2, y2): read as COCO's, many leave their image",
    "Write each `bbox` as x, y, width, height.",
)


def place_labels(sample: Sample, problems: Problems) -> bool:
    """Return whether the labels fit the image."""
    assert sample.facts is not None
    (width, height), orientation = sample.size, sample.facts.orientation
    objects = sample.instances + sample.ignored
    stated = [sample.stated_size] if sample.stated_size else []
    stated += [tuple(o.outline["size"][::-1]) for o in objects if isinstance(o.outline, dict)]
    if sample.relative:
        for instance in objects:
            _move(instance, lambda points: _scaled(points, width, height))
    if all(size == (width, height) for size in stated):
        told_apart = stated and swaps_axes(orientation) and width != height
        if objects and orientation != UPRIGHT and not told_apart:
            problems.add(ASSUMED_UPRIGHT, sample)
        return True
    if swaps_axes(orientation) and all(size == (height, width) for size in stated):
        for instance in objects:
            _move(instance, lambda points: turn_points(points, orientation, width, height))
            if isinstance(instance.outline, dict):
                mask = rle.decode(instance.outline)
                instance.outline = rle.encode(turn_pixels(mask, orientation))
        problems.add(TURNED, sample)
        return True
    other = next(size for size in stated if size != (width, height))
    problems.add(_OTHER_SIZE, sample, f"{width}x{height}, labelled as {other[0]}x{other[1]}")
    return False


def check_box_convention(samples: list[Sample], problems: Problems) -> None:
    """Hand-written exporters often write fractions, or corners, where COCO has other numbers."""
    boxes = [
        (instance.box, sample.size)
        for sample in samples
        for instance in sample.instances
        if instance.box and not instance.outline and not sample.relative
    ]
    if all(max(box) <= 1 for box, _ in boxes) and any(min(box[2:]) < 1 for box, _ in boxes):
        problems.add(_FRACTIONS)
    elif all(x < w <= size[0] and y < h <= size[1] for (x, y, w, h), size in boxes):
        outside = sum(x + w > size[0] + 1 or y + h > size[1] + 1 for (x, y, w, h), size in boxes)
        if outside >= max(3, len(boxes) / 5):
            problems.add(_CORNERS)


def _scaled(points: Polygon, width: int, height: int) -> Polygon:
    return [value * (height if axis % 2 else width) for axis, value in enumerate(points)]


def _move(instance: Instance, move: Callable[[Polygon], Polygon]) -> None:
    if instance.box:
        x, y, width, height = instance.box
        instance.box = geometry.bounds([move([x, y, x + width, y + height])])
    if isinstance(instance.outline, list):
        instance.outline = [move(p) if len(p) % 2 == 0 else p for p in instance.outline]
