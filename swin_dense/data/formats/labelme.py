"""LabelMe: one JSON file for each image. Shapes with one label and `group_id` are one object."""

import base64
import hashlib
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...images import rle
from ...outputs import claim_output
from .. import geometry
from ..description import DETECTION, Dataset, Instance, Polygon, Rle, Sample
from ..folder import Folder
from ..names import class_name, is_background_marker
from ..problems import WARNING, Kind
from ..text import numbers, stated_size
from .class_lists import declare_classes
from .faults import report_broken_json, reporting
from .pairing import Namesakes, require_one_label_each, sample_for
from .split_lists import apply_split_lists, find_split_lists

Content = dict[str, Any]

_CIRCLE_POINTS = 48
_NO_AREA = Kind(
    WARNING,
    "Points and lines, which enclose nothing and are dropped",
    "Draw objects as polygons, rectangles or circles.",
)


def read_labelme(folder: Folder) -> Dataset | None:
    files = {
        file: content
        for file, content in folder.json_files.items()
        if isinstance(content, dict) and "shapes" in content
    }
    if not files:
        return None
    report_broken_json(folder)
    namesakes = Namesakes(folder)
    samples = []
    for file, content in files.items():
        sample = sample_for(None, file, folder)
        with reporting(folder.problems, sample):
            sample = sample_for(_image_of(file, content, namesakes, folder), file, folder)
            sample.stated_size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
            samples.append(sample)
            _add_shapes(sample, content["shapes"] or [], folder)
    require_one_label_each(samples, folder)
    samples = apply_split_lists(samples, find_split_lists(folder), folder)
    dataset = Dataset(folder.root, "LabelMe", DETECTION, samples)
    declare_classes(dataset, folder)
    return dataset


def _image_of(file: Path, content: Content, namesakes: Namesakes, folder: Folder) -> Path:
    """A namesake comes first: renaming a pair of files leaves `imagePath` as it was."""
    stated = str(content.get("imagePath") or "")
    image = namesakes.find(file, hint=stated) or folder.find_image(
        stated or f"{file.stem}.*", file, folder.split_of(file)
    )
    if image.is_file() or not content.get("imageData"):
        return image
    pixels = base64.b64decode(content["imageData"])
    copy = folder.scratch / "images" / hashlib.sha256(pixels).hexdigest()[:16] / f"{file.stem}.img"
    claim_output(folder.scratch)
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(pixels)
    return copy


def _add_shapes(sample: Sample, shapes: list[Content], folder: Folder) -> None:
    groups: dict[tuple[str, object], list[Content]] = {}
    for position, shape in enumerate(shapes):
        name = class_name(shape["label"])
        if not name:
            raise ValueError(f"shape {position + 1} has no label")
        shape["shape_type"] = str(shape.get("shape_type") or "polygon").strip().lower()
        if shape["shape_type"] in ("point", "points", "line", "linestrip"):
            folder.problems.add(_NO_AREA, sample, name, file=True)
        elif not is_background_marker(name):
            group = shape.get("group_id")
            key = position if group in (None, "") else str(group)
            groups.setdefault((name, key), []).append(shape)
    for (name, _), parts in groups.items():
        sample.add(_instance(name, parts, sample))


def _instance(name: str, parts: list[Content], sample: Sample) -> Instance:
    polygons = [_polygon(part) for part in parts if part.get("shape_type") != "mask"]
    if all(part.get("shape_type") == "rectangle" for part in parts):
        return Instance(name, box=geometry.bounds(polygons))
    if len(polygons) == len(parts):
        return Instance(name, outline=polygons)
    if sample.stated_size is None:
        raise ValueError("a mask needs `imageWidth` and `imageHeight`")
    brushed = [part for part in parts if part.get("shape_type") == "mask"]
    return Instance(name, outline=_merged(brushed, polygons, *sample.stated_size))


def _polygon(shape: Content) -> Polygon:
    points = numbers([value for x, y in shape["points"] for value in (x, y)])
    kind = shape["shape_type"]
    if kind == "rectangle":
        return geometry.rectangle(geometry.bounds([points]))
    if kind == "circle":
        x, y, rim_x, rim_y = points
        angles = np.linspace(0, 2 * math.pi, _CIRCLE_POINTS, endpoint=False)
        circle = math.hypot(rim_x - x, rim_y - y) * np.stack([np.cos(angles), np.sin(angles)], 1)
        return np.add(circle, (x, y)).ravel().tolist()
    if kind not in ("polygon", "rotation", "oriented_rectangle", "quadrilateral"):
        raise ValueError(f"the shape_type {kind!r} is unknown")
    return points


def _merged(brushed: list[Content], polygons: list[Polygon], width: int, height: int) -> Rle:
    """A brushed shape is a small PNG, placed at its first point."""
    canvas = Image.new("1", (width, height))
    for shape in brushed:
        try:
            patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L")
        except OSError:
            raise ValueError("a shape's `mask` is not an image") from None
        left, top = map(int, numbers(shape["points"][0]))
        canvas.paste(1, (left, top), patch.point(lambda level: 255 * (level > 0)))
    mask = np.array(canvas)
    if drawn := [polygon for polygon in polygons if len(polygon) >= 6]:
        mask = mask | rle.decode(rle.to_rle(drawn, height, width))
    return rle.encode(mask)
