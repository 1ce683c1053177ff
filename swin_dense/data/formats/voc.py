"""Pascal VOC: one XML file for each image. A `difficult` object is neither learned nor scored."""

from pathlib import Path
from xml.etree import ElementTree

from ...errors import DataError
from ...progress import tracked
from .. import geometry
from ..description import DETECTION, Dataset, Instance
from ..folder import Folder
from ..names import class_name
from ..text import flag, number, read_bytes, stated_size
from .class_lists import declare_classes
from .faults import BAD_LABEL, reporting
from .pairing import Namesakes, require_one_label_each, sample_for
from .split_lists import apply_split_lists, find_split_lists

_SIDES = ("width", "height")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(folder: Folder) -> Dataset | None:
    # GDAL writes NAME.tif.aux.xml beside images.
    files = [file for file in folder.files(".xml") if not file.stem.endswith(".aux")]
    if not files or folder.chosen:
        return None
    namesakes = Namesakes(folder)
    samples, broken = [], []
    for file in tracked(files, "Reading labels", len(files)):
        try:
            root = _parse(file)
        except DataError as error:
            broken.append((file, str(error)))
            continue
        if root.tag != "annotation":
            continue
        # A namesake comes first: renaming a pair of files leaves <filename> as it was.
        stated = (root.findtext("filename") or "").strip()
        image = namesakes.find(file, hint=stated)
        if image is None and stated:
            image = folder.find_image(stated, file, folder.split_of(file))
        samples.append(sample := sample_for(image, file, folder))
        with reporting(folder.problems, sample):
            sample.stated_size = stated_size(*(_text(root, f"size/{s}") for s in _SIDES))
            for element in root.findall("object"):
                sample.add(_instance(element))
    if not samples and not any(namesakes.candidates(file) for file, _ in broken):
        return None
    for file, message in broken:
        folder.problems.add(BAD_LABEL, file, message)
    require_one_label_each(samples, folder)
    samples = apply_split_lists(samples, find_split_lists(folder, "Main"), folder)
    dataset = Dataset(folder.root, "Pascal VOC XML", DETECTION, samples)
    declare_classes(dataset, folder)
    return dataset


def _parse(file: Path) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(read_bytes(file).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DataError(f"{file} is not valid XML in UTF-8 ({error}).") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # without a namespace
    return root


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _instance(element: ElementTree.Element) -> Instance:
    instance = Instance(class_name(_text(element, "name")), crowd=flag(_text(element, "difficult")))
    if not instance.name:
        raise ValueError("an <object> has no <name>")
    polygon = element.find("polygon")  # Roboflow's <x1><y1>..., or <pt><x><y></pt>...
    if polygon is not None:
        xs, ys = ([number(e.text) for e in polygon.iter() if e.tag[0] == axis] for axis in "xy")
        instance.outline = [[value for point in zip(xs, ys, strict=True) for value in point]]
    if element.find("bndbox") is not None:
        instance.box = geometry.bounds([[number(_text(element, f"bndbox/{c}")) for c in _CORNERS]])
    elif polygon is None:
        raise ValueError(f"the <object> {instance.name!r} has no <bndbox>")
    return instance
