"""CVAT for images 1.1: one XML file. Shapes with one label and `group_id` are one object."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from ...errors import DataError
from ...images import rle
from .. import geometry
from ..description import Instance, Sample
from ..layout import Layout
from ..names import class_name, fold, loose
from ..problems import NOTE, Kind, Problems
from ..text import flag, number, read_start, read_xml, stated_size
from . import IMAGE_TAGS, NO_AREA, UNAPPLIED, Reading, changes_shape
from .class_lists import declare_classes

_JOINED = Kind(NOTE, "Groups of shapes with one label, each of which is one object")


def read_cvat(layout: Layout) -> Reading | None:
    files = [
        file
        for file in layout.label_files(".xml")
        if fold(file.stem) not in layout.image_stems
        and re.search(r"<annotations[\s>]", read_start(file, 2048))
    ]
    reading = Reading(layout, "CVAT XML")
    reading.read_each(files, lambda file: _read_file(file, reading))
    return declare_classes(reading) if files else None


def _read_file(file: Path, reading: Reading) -> None:
    root = read_xml(file)
    if root.find("track") is not None:
        raise DataError(
            f"{file} is CVAT for video, whose tracks are not read. "
            "Export the task as CVAT for images or as COCO, with its images."
        )
    if flag(root.findtext("meta/task/flipped")):
        reading.problems.add(UNAPPLIED, file, "<flipped>")
    reading.dataset.classes += [
        class_name(label.findtext("name"))
        for label in root.iterfind("meta/*/labels/label")
        if label.findtext("type") not in ("tag", "points", "polyline", "skeleton", "cuboid")
    ]
    for image in root.iterfind("image"):
        name, subset = image.attrib["name"], image.get("subset")
        size = stated_size(image.get("width"), image.get("height"))
        # A project's export has a folder of images for each subset.
        sample = reading.sample_in(file, f"{subset}/{name}" if subset else name, size, subset)
        with reading.reporting(sample, f"{name}: "):
            _add_shapes(sample, image, reading.problems)


def _add_shapes(sample: Sample, image: Element, problems: Problems) -> None:
    groups: dict[tuple[str, object], list[Element]] = {}
    for position, shape in enumerate(image):
        name = class_name(shape.get("label"))
        if shape.tag not in ("box", "polygon", "ellipse", "mask"):
            kind = IMAGE_TAGS if shape.tag == "tag" else NO_AREA
            problems.add(kind, sample, f"<{shape.tag}> {name}", file=True)
        elif not name:
            raise ValueError(f"a <{shape.tag}> has no label")
        else:
            group = shape.get("group_id", "0").strip()
            key = position if group in ("", "0") else group
            groups.setdefault((name, key), []).append(shape)
    for (name, _), shapes in groups.items():
        parts = [_instance(name, shape, sample) for shape in shapes]
        sample.add(instance := geometry.joined(parts, sample.stated_size))
        instance.layer = max(int(number(shape.get("z_order") or 0)) for shape in shapes)
        if len(shapes) > 1:
            problems.add(_JOINED, sample, name)
        for attribute in (each for shape in shapes for each in shape.iterfind("attribute")):
            field, value = attribute.get("name", ""), attribute.text or ""
            if loose(field) in ("iscrowd", "is crowd"):
                instance.crowd = flag(value)
            elif changes_shape(field) and re.search("(?i)[1-9]|true", value):
                problems.add(UNAPPLIED, sample, f"the attribute `{field}`")


def _instance(name: str, shape: Element, sample: Sample) -> Instance:
    def values(*keys: str) -> list[float]:
        return [number(shape.attrib[key]) for key in keys]

    angle = math.radians(number(shape.get("rotation") or 0))  # about the centre
    if shape.tag == "box":
        box = geometry.bounds([values("xtl", "ytl", "xbr", "ybr")])
        return geometry.box_instance(name, box, angle)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = values("cx", "cy", "rx", "ry")
        return Instance(name, outline=[geometry.ellipse(x, y, radius_x, radius_y, angle)])
    if shape.tag == "polygon":
        points = re.split("[,;]", shape.attrib["points"].strip("; "))
        return Instance(name, outline=[[number(value) for value in points]])
    # A brush mask's runs go along the rows of its box, zeros first.
    left, top, width, height = map(int, values("left", "top", "width", "height"))
    runs = [int(number(run)) for run in shape.attrib["rle"].split(",")]
    if sample.stated_size is None or sum(runs) != width * height:
        raise ValueError("a <mask> needs its image's size, and runs that fill its box")
    image_width, image_height = sample.stated_size
    if width * height > 4 * image_width * image_height:
        raise ValueError("a <mask> is larger than its image")
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    mask = rle.Patch(left, top, pixels).within(0, 0, image_width, image_height)
    return Instance(name, outline=rle.encode(mask))
