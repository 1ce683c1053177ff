"""CVAT for images 1.1: one XML file. Shapes with one label and `group_id` are one object."""

import math
import re
from xml.etree.ElementTree import Element

import numpy as np

from ...errors import DataError
from ...images import rle
from .. import geometry
from ..description import Dataset, Instance, Sample
from ..folder import Folder
from ..names import class_name, fold, loose
from ..problems import NOTE, Kind
from ..text import flag, number, read_start, read_xml, stated_size
from .class_lists import declare_classes
from .faults import IMAGE_TAGS, NO_AREA, UNAPPLIED, changes_shape, reporting
from .manifests import Manifest, read_manifests

_JOINED = Kind(NOTE, "Groups of shapes with one label, each of which is one object")


def read_cvat(folder: Folder) -> Dataset | None:
    files = [
        file
        for file in folder.files(".xml")
        if fold(file.stem) not in folder.image_stems
        and re.search(r"<annotations[\s>]", read_start(file, 2048))
    ]
    if not files:
        return None
    return declare_classes(read_manifests(folder, "CVAT XML", files, _read_file), folder)


def _read_file(manifest: Manifest) -> None:
    root = read_xml(manifest.file)
    if root.find("track") is not None:
        raise DataError(
            f"{manifest.file} is CVAT for video, whose tracks are not read. "
            "Export the task as CVAT for images or as COCO, with its images."
        )
    if flag(root.findtext("meta/task/flipped")):
        manifest.folder.problems.add(UNAPPLIED, manifest.file, "<flipped>")
    labels = root.iterfind("meta/*/labels/label")
    manifest.classes = [
        class_name(label.findtext("name"))
        for label in labels
        if label.findtext("type") not in ("tag", "points", "polyline", "skeleton", "cuboid")
    ]
    for image in root.iterfind("image"):
        name, subset = image.attrib["name"], image.get("subset")
        size = stated_size(image.get("width"), image.get("height"))
        # A project's export has a folder of images for each subset.
        sample = manifest.sample(f"{subset}/{name}" if subset else name, size, subset)
        with reporting(manifest.folder.problems, sample, f"{name}: "):
            _add_shapes(sample, image, manifest.folder)


def _add_shapes(sample: Sample, image: Element, folder: Folder) -> None:
    groups: dict[tuple[str, object], list[Element]] = {}
    for position, shape in enumerate(image):
        name = class_name(shape.get("label"))
        if shape.tag not in ("box", "polygon", "ellipse", "mask"):
            kind = IMAGE_TAGS if shape.tag == "tag" else NO_AREA
            folder.problems.add(kind, sample, f"<{shape.tag}> {name}", file=True)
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
            folder.problems.add(_JOINED, sample, name)
        for attribute in (each for shape in shapes for each in shape.iterfind("attribute")):
            field, value = attribute.get("name", ""), attribute.text or ""
            if loose(field) in ("iscrowd", "is crowd"):
                instance.crowd = flag(value)
            elif changes_shape(field) and re.search("(?i)[1-9]|true", value):
                folder.problems.add(UNAPPLIED, sample, f"the attribute `{field}`")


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
