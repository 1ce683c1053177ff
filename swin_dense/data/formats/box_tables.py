"""A CSV file with a row for each box, its columns found by their headings."""

import re
from contextlib import suppress
from pathlib import PurePath

import numpy as np

from ...errors import DataError
from ...images import IMAGE_SUFFIXES
from ...images.probing import probe_image
from .. import geometry
from ..description import IGNORED_LABEL, MAX_IMAGE_PIXELS, Instance, Sample, spread
from ..layout import Layout
from ..names import UNNAMED, class_name, fold, is_total
from ..problems import ERROR, NOTE, WARNING, Kind, listing
from ..text import Columns, Table, find_table, flag, number, stated_size
from . import UNAPPLIED, Reading
from .class_lists import declare_classes, read_class_list

_QUADRILATERAL = tuple(f"{axis}{corner}" for corner in "1234" for axis in "xy")
_HEADINGS = {
    "file": "filename file imagepath filepath imagename imagefile image imgpath imgname img path "
    "imageid imgid frame patientid",
    "class": "classname labelname categoryname class label category name classid labelid "
    "categoryid cls classes labels species objectclass object tag type",
    "left": "xmin left minx xtl x0 x1",
    "top": "ymin top miny ytl y0 y1",
    "right": "xmax right maxx xbr x2 x1",
    "bottom": "ymax bottom maxy ybr y2 y1",
    **{name: name for name in _QUADRILATERAL},
    "box": "bbox",
    "crowd": "iscrowd isgroupof",
    "x": "bboxx x",
    "y": "bboxy y",
    "centre x": "xcenter centerx xcentre centrex cx xc",
    "centre y": "ycenter centery ycentre centrey cy yc",
    "w": "bboxwidth boxwidth bboxw w width",
    "h": "bboxheight boxheight bboxh h height",
    "image width": "imagewidth imgwidth imgw width",
    "image height": "imageheight imgheight imgh height",
    "split": "split subset set",
    "rotation": "rotation angle theta",
}
_BOXES = (
    _QUADRILATERAL,
    ("left", "top", "right", "bottom"),
    ("centre x", "centre y", "w", "h"),
    ("left", "top", "w", "h"),
    ("x", "y", "w", "h"),
    ("box",),
)
_EMPTY = frozenset({"", "nan", "na", "n/a", "null", "none", "[]"})
_ASSUMED = {
    "x": Kind(
        NOTE,
        "Tables whose x and y are taken to be a box's top left corner",
        "If they are its centre, name the columns x_center and y_center.",
    ),
    "box": Kind(
        NOTE,
        "Tables whose `bbox` is taken to be COCO's x, y, width and height",
        "If it is two corners, write the columns xmin, ymin, xmax and ymax.",
    ),
}
_CENTRES = Kind(
    ERROR,
    "Tables whose x and y may be a box's centre, or its top left corner",
    "Name the columns x_center and y_center, or xmin and ymin.",
)
_OTHER_COLUMNS = Kind(NOTE, "Tables with columns that are not read")
_NO_CLASS = Kind(
    WARNING,
    f"Tables without a column of classes, whose boxes are all called `{UNNAMED}`",
    "If a column holds the classes, name it `class`.",
)


def read_box_tables(layout: Layout) -> Reading | None:
    files = layout.label_files(".csv", ".tsv")
    tables = {file: t for file in files if (t := find_table(file, _columns, _bare_columns))}
    if not tables:
        return None
    reading = Reading(layout, "a CSV of boxes")
    names = {str(entry.value): entry.name for entry in read_class_list(reading)}
    reading.read_each(tables, lambda file: _read_table(tables[file], names, reading))
    return declare_classes(reading)


def _read_table(table: Table, names: dict[str, str | None], reading: Reading) -> None:
    file, problems = table.file, reading.problems
    keys = next(keys for keys in _BOXES if set(keys) <= table.columns.keys())
    if keys[0] in _ASSUMED:
        problems.add(_ASSUMED[keys[0]], file)
    if "class" not in table.columns:
        problems.add(_NO_CLASS, file)
    if table.others:
        problems.add(_OTHER_COLUMNS, file, listing(table.others))
    samples: dict[tuple[str, str], Sample] = {}
    for line, row in table.rows():
        name, split = row["file"], row.get("split", "")
        has_numbers = re.search(r"\d", "".join(row[key] for key in keys))
        is_remark = not has_numbers or any(map(is_total, row.values()))
        has_suffix = PurePath(name).suffix.lower() in IMAGE_SUFFIXES
        if is_remark and not has_suffix and fold(name) not in reading.layout.image_stems:
            continue
        with reading.reporting(file, f"row {line}: "):
            if (name, split) not in samples:
                size = stated_size(row.get("image width"), row.get("image height"))
                samples[name, split] = reading.sample_in(file, name, size, split)
            sample = samples[name, split]
            if any(fold(row[key]) not in _EMPTY for key in keys):
                sample.add(instance := _instance(row, keys, names))
                instance.crowd = row.get("crowd") != "-1" and flag(row.get("crowd"))
            if number(row.get("rotation") or 0):
                problems.add(UNAPPLIED, sample, "a rotation in the table")
    boxes = [geometry.box_of(each) for sample in samples.values() for each in sample.instances]
    fractions = all(max(box) < 1.5 for box in boxes)  # of which a few may overhang
    for sample in samples.values():
        sample.relative, sample.background = fractions, not sample.instances
    if keys[0] == "x" and _may_be_centres(list(samples.values())):
        problems.add(_CENTRES, file)


def _may_be_centres(samples: list[Sample]) -> bool:
    """True if the boxes fit their images as centres, and are fractions or do not fit as corners."""
    boxes = []
    for sample in spread([each for each in samples if each.instances], 200):
        with suppress(DataError):
            facts = probe_image(sample.image, MAX_IMAGE_PIXELS, thorough=False)
            size = [1, 1] if sample.relative else [facts.width, facts.height]
            boxes += [np.divide(geometry.box_of(each), size * 2) for each in sample.instances]
    points, sides = np.hsplit(np.reshape(boxes, (-1, 4)), 2)
    if not boxes or (np.abs(points - 0.5) + sides / 2 > 0.51).any(axis=1).mean() > 0.05:
        return False
    return samples[0].relative or bool((points + sides > 1.01).any(axis=1).mean() > 0.05)


def _columns(headings: list[str]) -> Columns:
    headings = [heading.removeprefix("roi") for heading in headings]
    found = {}
    for key, spellings in _HEADINGS.items():
        if heading := next((word for word in spellings.split() if word in headings), None):
            found[key] = headings.index(heading)
    if found.get("left") == found.get("right"):  # x1 with a width
        found.pop("right", None)
    if "file" not in found and "name" in headings:
        found["file"] = headings.index("name")
        found = {key: at for key, at in found.items() if key == "file" or at != found["file"]}
    keys = next((keys for keys in _BOXES if set(keys) <= found.keys()), None)
    if keys and "w" in keys and found["w"] == found.get("image width"):
        found = {key: at for key, at in found.items() if not key.startswith("image ")}
    return found if keys and "file" in found else {}


def _bare_columns(cells: list[str]) -> Columns:
    """A table without headings, as RetinaNet's: an image, two corners and a class's name."""
    kinds = "".join(
        "n" if re.fullmatch(r"-?\d[\d.,eE+-]*", cell) else "t" * bool(cell) for cell in cells
    )
    if len(cells) < 6 or PurePath(cells[0]).suffix.lower() not in IMAGE_SUFFIXES:
        return {}
    box = _BOXES[1]
    order = {"tnnnnt": (*box, "class"), "t": (*box, "class"), "ttnnnn": ("class", *box)}.get(kinds)
    return {key: at for at, key in enumerate(("file", *order))} if order else {}


def _instance(row: dict[str, str], keys: tuple[str, ...], names: dict[str, str | None]) -> Instance:
    if not (name := class_name(row.get("class", UNNAMED))):
        raise ValueError("the box has no class")
    name = re.sub(r"^(\d+)\.0$", r"\1", name)  # as pandas writes a column with gaps
    if names and name.isdigit() and name not in names.values():
        if name not in names:
            raise ValueError(f"the class list has no class {name}: its first line is the class 0")
        name = names[name] or IGNORED_LABEL
    if keys == _QUADRILATERAL:
        return Instance(name, outline=[[number(row[key]) for key in keys]], rotated=True)
    cells = re.split(r"[,\s]+", row["box"].strip("[() ]")) if "box" in keys else map(row.get, keys)
    if len(box := [number(cell) for cell in cells]) != 4:
        raise ValueError("`bbox` is not one box of four numbers")
    x, y, across, down = box
    if "right" in keys:
        across, down = across - x, down - y
        if min(across, down) < 0:
            raise ValueError("the second corner lies before the first. Are they width and height?")
    elif "centre x" in keys:
        x, y = x - across / 2, y - down / 2
    return Instance(name, [x, y, across, down])
