"""Pascal VOC: one XML file for each image. A `difficult` object is neither learned nor scored."""

import math
import re
from xml.etree import ElementTree

from ...errors import DataError
from ...progress import tracked
from .. import geometry
from ..description import Instance
from ..layout import Layout
from ..names import class_name
from ..text import flag, number, read_xml, stated_size
from . import BAD_LABEL, UNAPPLIED, Reading
from .class_lists import declare_classes

_SIDES = ("width", "height")
_ROTATED = ("cx", "cy", "w", "h", "angle")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(layout: Layout) -> Reading | None:
    # GDAL writes NAME.tif.aux.xml beside images.
    files = [file for file in layout.label_files(".xml") if not file.stem.endswith(".aux")]
    reading, has_broken_labels = Reading(layout, "Pascal VOC XML"), False
    for file in tracked(files, "Reading labels", len(files)):
        try:
            root = read_xml(file)
        except DataError as error:
            reading.problems.add(BAD_LABEL, file, str(error))
            has_broken_labels |= bool(layout.index.named_as(file))
            continue
        if root.tag != "annotation":
            continue
        sample = reading.sample_of(
            file, layout.index.named_as(file, stated=_text(root, "filename"))
        )
        sample.background = root.find("object") is None
        with reading.reporting(sample):
            sample.stated_size = stated_size(*(_text(root, f"size/{s}") for s in _SIDES))
            for element in root.findall("object"):
                if not flag(_text(element, "deleted")):  # LabelMe's web tool keeps these
                    sample.add(_instance(element))
                    for tag in _unapplied(element):
                        reading.problems.add(UNAPPLIED, sample, f"<{tag}>", file=True)
    return declare_classes(reading) if reading.dataset.samples or has_broken_labels else None


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _numbers(element: ElementTree.Element, box: str, tags: tuple[str, ...]) -> list[float]:
    if lacking := [tag for tag in tags if not _text(element, f"{box}/{tag}")]:
        raise ValueError(f"a <{box}> has no <{lacking[0]}>")
    return [number(_text(element, f"{box}/{tag}")) for tag in tags]


def _instance(element: ElementTree.Element) -> Instance:
    if not (name := class_name(_text(element, "name"))):
        raise ValueError("an <object> has no <name>")
    instance = Instance(name)
    polygon = element.find("polygon")  # Roboflow's <x1><y1>..., or <pt><x><y></pt>...
    if element.find("robndbox") is not None:  # roLabelImg's, in radians
        x, y, width, height, angle = _numbers(element, "robndbox", _ROTATED)
        if abs(angle) > 2 * math.pi + 0.01:
            raise ValueError(f"the <angle> {angle:g} is not in radians")
        instance = geometry.box_instance(
            name, [x - width / 2, y - height / 2, width, height], angle
        )
    elif element.find("bndbox") is not None:
        box = geometry.bounds([_numbers(element, "bndbox", _CORNERS)])
        attributes = {_text(a, "name"): _text(a, "value") for a in element.iter("attribute")}
        degrees = number(attributes.get("rotation") or 0) if polygon is None else 0  # CVAT's
        instance = geometry.box_instance(name, box, math.radians(degrees))
    elif polygon is None:
        raise ValueError(f"the <object> {name!r} has no <bndbox>")
    if polygon is not None:
        xs, ys = ([number(e.text) for e in polygon.iter() if e.tag[0] == axis] for axis in "xy")
        instance.outline = [[value for point in zip(xs, ys, strict=True) for value in point]]
        instance.rotated = False
    instance.crowd = flag(_text(element, "difficult"))
    return instance


def _unapplied(element: ElementTree.Element) -> list[str]:
    """Other tools' tags for a rotation, an outline or keypoints, whose units are not known."""
    fields = [*element, *element.iterfind("bndbox/*")]
    stated = (field for field in fields if re.search("[1-9]", "".join(field.itertext())))
    return [field.tag for field in stated if re.search("rot|angle|point|segm|mask", field.tag)]
