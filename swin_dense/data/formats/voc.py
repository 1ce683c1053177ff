"""Pascal VOC: one XML file for each image. A `difficult` object is neither learned nor scored."""

import math
import re
from xml.etree import ElementTree

from ...errors import DataError
from ...progress import tracked
from .. import geometry
from ..description import DETECTION, Dataset, Instance
from ..folder import Folder
from ..names import class_name
from ..text import flag, number, read_xml, stated_size
from .class_lists import declare_classes
from .faults import BAD_LABEL, UNAPPLIED, reporting
from .pairing import ImageIndex, require_one_label_each, sample_for
from .split_lists import apply_split_lists, find_split_lists

_SIDES = ("width", "height")
_ROTATED = ("cx", "cy", "w", "h", "angle")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(folder: Folder) -> Dataset | None:
    # GDAL writes NAME.tif.aux.xml beside images.
    files = [file for file in folder.files(".xml") if not file.stem.endswith(".aux")]
    if not files:
        return None
    images = ImageIndex(folder)
    samples, broken = [], []
    for file in tracked(files, "Reading labels", len(files)):
        try:
            root = read_xml(file)
        except DataError as error:
            broken.append((file, str(error)))
            continue
        if root.tag != "annotation":
            continue
        # A namesake comes first: renaming a pair of files leaves <filename> as it was.
        stated = (root.findtext("filename") or "").strip()
        image = images.find(file, hint=stated)
        if image is None and stated:
            image = folder.find_image(stated, file, folder.split_of(file))
        samples.append(sample := sample_for(image, file, folder))
        with reporting(folder.problems, sample):
            sample.stated_size = stated_size(*(_text(root, f"size/{s}") for s in _SIDES))
            for element in root.findall("object"):
                if not flag(_text(element, "deleted")):  # LabelMe's web tool keeps these
                    sample.add(_instance(element))
                    for tag in _unapplied(element):
                        folder.problems.add(UNAPPLIED, sample, f"<{tag}>", file=True)
    if not samples and not any(images.candidates(file) for file, _ in broken):
        return None
    for file, message in broken:
        folder.problems.add(BAD_LABEL, file, message)
    require_one_label_each(samples, folder)
    folder.explained.update(sample.source for sample in samples)
    samples = apply_split_lists(samples, find_split_lists(folder, "Main"), folder)
    return declare_classes(Dataset(folder.root, "Pascal VOC XML", DETECTION, samples), folder)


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
