"""LabelMe: one JSON file for each image. Shapes with one label and `group_id` are one object."""

import base64
import io
import math

import numpy as np
from PIL import Image

from ...images import rle
from ...images.probing import probe_image
from .. import geometry
from ..description import MAX_IMAGE_PIXELS, Instance, Polygon, Rle, Sample
from ..layout import Layout
from ..names import class_name, is_background_marker
from ..problems import NOTE, Kind, Problems
from ..text import numbers, stated_size
from . import IMAGE_TAGS, NO_AREA, UNAPPLIED, Content, Reading, changes_shape
from .class_lists import declare_classes

_IDLE_BACKGROUND = Kind(
    NOTE,
    "`_background_` shapes that cut a hole in no outline, and change nothing",
    "As in LabelMe, a shape covers only those that come before it in the list.",
)


def read_labelme(layout: Layout) -> Reading | None:
    reading = Reading(layout, "LabelMe")
    files = reading.json_files(lambda content: isinstance(content, dict) and "shapes" in content)
    for file, content in files.items():
        images = layout.index.named_as(file, stated=str(content.get("imagePath") or ""))
        if not images and content.get("imageData"):
            with reading.reporting(file):
                images = [reading.save(f"{file.stem}.img", base64.b64decode(content["imageData"]))]
        sample = reading.sample_of(file, images)
        with reading.reporting(sample):
            sample.stated_size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
            if isinstance(flags := content.get("flags"), dict) and any(flags.values()):
                reading.problems.add(IMAGE_TAGS, sample, file=True)
            _add_shapes(sample, content["shapes"] or [], reading.problems)
        sample.background = not sample.instances
    return declare_classes(reading) if files else None


def _add_shapes(sample: Sample, shapes: list[Content], problems: Problems) -> None:
    groups: dict[tuple[str, object], list[Content]] = {}
    for position, shape in enumerate(shapes):
        name = class_name(shape["label"])
        if not name:
            raise ValueError(f"shape {position + 1} has no label")
        shape = dict(shape, shape_type=str(shape.get("shape_type") or "polygon").strip().lower())
        if shape["shape_type"] in ("point", "points", "line", "linestrip"):
            problems.add(NO_AREA, sample, name, file=True)
            continue
        for field in filter(shape.get, filter(changes_shape, shape)):
            problems.add(UNAPPLIED, sample, f"`{field}`", file=True)
        group = shape.get("group_id")
        key = position if group in (None, "") else str(group)
        if not is_background_marker(name):
            groups.setdefault((name, key), []).append(shape)
            continue
        # It cuts a hole in the shapes before it: those of its group, or else all.
        earlier = [parts for (_, own), parts in groups.items() if own == key] or groups.values()
        holed = [parts for parts in earlier if _is_cut_by(parts, shape)]
        for parts in holed:
            parts.append(shape)
        if not holed:
            problems.add(_IDLE_BACKGROUND, sample, file=True)
    for (name, _), parts in groups.items():
        sample.add(_instance(name, parts, sample))


def _is_cut_by(parts: list[Content], hole: Content) -> bool:
    x, y, width, height = geometry.bounds([_polygon(hole)])
    left, top, across, down = geometry.bounds([_polygon(part) for part in parts])
    overlaps = x < left + across and left < x + width and y < top + down and top < y + height
    inside = left < x and x + width < left + across and top < y and y + height < top + down
    return inside or (overlaps and any(part["shape_type"] != "rectangle" for part in parts))


def _instance(name: str, parts: list[Content], sample: Sample) -> Instance:
    if any(p["shape_type"] == "mask" or _is_hole(p) for p in parts):
        if sample.stated_size is None:
            facts = probe_image(sample.image, MAX_IMAGE_PIXELS, thorough=False)
            sample.stated_size = facts.width, facts.height
        return Instance(name, outline=_painted(parts, *sample.stated_size))
    polygons = [_polygon(part) for part in parts]
    if all(part["shape_type"] == "rectangle" for part in parts):
        return Instance(name, box=geometry.bounds(polygons))
    return Instance(name, outline=polygons)


def _is_hole(shape: Content) -> bool:
    return is_background_marker(class_name(shape["label"]))


def _polygon(shape: Content) -> Polygon:
    points = numbers([value for x, y in shape["points"] for value in (x, y)])
    kind = shape["shape_type"]
    if kind in ("rectangle", "mask"):
        return geometry.rectangle(geometry.bounds([points]))
    if kind == "circle":
        x, y, rim_x, rim_y = points
        radius = math.hypot(rim_x - x, rim_y - y)
        return geometry.ellipse(x, y, radius, radius)
    if kind not in ("polygon", "rotation", "oriented_rectangle", "quadrilateral"):
        raise ValueError(f"the shape_type {kind!r} is unknown")
    return points


def _painted(parts: list[Content], width: int, height: int) -> Rle:
    """The shapes in order. A brushed one is a small PNG, placed at its first point."""
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"{width}x{height} is past the limit on an image's size")
    mask = np.zeros((height, width), bool)
    for shape in parts:
        if shape["shape_type"] == "mask":
            try:
                brushed = Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L")
            except OSError:
                raise ValueError("a shape's `mask` is not an image") from None
            left, top = map(int, numbers(shape["points"][0]))
            patch = rle.Patch(left, top, np.array(brushed) > 0)
        else:
            patch = rle.Patch.from_rle(rle.to_rle([_polygon(shape)], height, width))
        mask[patch.within(0, 0, width, height)] = not _is_hole(shape)
    return rle.encode(mask)
