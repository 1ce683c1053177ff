"""The VGG Image Annotator, versions 1 and 2: exported JSON or CSV, or a saved project."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from ...errors import DataError
from .. import geometry
from ..description import Instance
from ..layout import Layout
from ..names import UNNAMED, class_name, loose
from ..problems import NOTE, listing
from ..text import Columns, Table, find_table, number, numbers
from . import IMAGE_TAGS, NO_AREA, Content, Reading
from .class_lists import declare_classes, read_class_list

_CLASS_KEYS = ("class", "class name", "label", "category", "name", "names", "type", "object")
_HEADINGS = dict(
    file="filename", shape_attributes="regionshapeattributes", region_attributes="regionattributes"
)


def read_via(layout: Layout) -> Reading | None:
    reading = Reading(layout, "VIA")
    files = {file: _entries(content) for file, content in reading.json_files(_entries).items()}
    tables = (find_table(file, _columns) for file in layout.label_files(".csv", ".tsv"))
    files |= {table.file: _table_entries(table) for table in tables if table}
    if not files:
        return None
    key = _class_key(files, reading)

    def read(file: Path) -> None:
        options = _options(file, key, reading)
        reading.dataset.classes += sorted(options.values())
        for entry in files[file]:
            sample = reading.sample_in(file, entry["filename"])
            if not _regions(entry) and any((entry.get("file_attributes") or {}).values()):
                reading.problems.add(IMAGE_TAGS, sample)
            for region in _regions(entry):
                with reading.reporting(sample, f"{sample.image.name}: "):
                    shape = region["shape_attributes"]
                    if shape["name"] in ("point", "polyline"):
                        reading.problems.add(NO_AREA, sample, shape["name"], file=True)
                    else:
                        value = _class_of(region, key)
                        sample.add(_instance(options.get(value, value), shape))

    reading.read_each(files, read)
    return declare_classes(reading)


def _entries(content: Any) -> list[Content]:
    """One for each image; none if this is not VIA's."""
    if isinstance(content, dict):
        images = content.get("_via_img_metadata", content)
        content = list(images.values()) if isinstance(images, dict) else None
    first = content[0] if isinstance(content, list) and content else None
    return content if isinstance(first, dict) and {"filename", "regions"} <= first.keys() else []


def _columns(headings: list[str]) -> Columns:
    fits = set(_HEADINGS.values()) <= set(headings)
    return {key: headings.index(heading) for key, heading in _HEADINGS.items()} if fits else {}


def _table_entries(table: Table) -> list[Content]:
    entries: dict[str, Content] = {}
    try:
        for _, row in table.rows():
            if row["shape_attributes"]:
                name = row.pop("file")
                region = {key: json.loads(cell or "{}") for key, cell in row.items()}
                entry = entries.setdefault(name, dict(filename=name, regions=[]))
                entry["regions"] += [region] if region["shape_attributes"] else []
    except ValueError as error:
        raise DataError(f"{table.file} is not as VIA writes it ({error}). Export JSON.") from None
    return list(entries.values())


def _regions(entry: Content) -> list[Content]:
    regions = entry["regions"] or []
    return [each for each in (regions.values() if isinstance(regions, dict) else regions) if each]


def _class_key(files: dict[Path, list[Content]], reading: Reading) -> str | None:
    """VIA has no class field: each project names its own attributes."""
    values = defaultdict(set)
    for file, entries in files.items():
        with reading.reporting(file):
            for region in (region for entry in entries for region in _regions(entry)):
                for key, value in (region.get("region_attributes") or {}).items():
                    values[key].update(_names(value))
            for key in values:
                options = _options(file, key, reading)
                values[key] = {options.get(value, value) for value in values[key]}
    keys = {key for key in values if values[key]}
    listed = {entry.name for entry in read_class_list(reading)}
    named = {key for key in keys if values[key] <= listed} or keys & {"class"}
    named = named or {key for key in keys if loose(key) in _CLASS_KEYS} or keys
    if len(named) > 1:
        raise DataError(
            f"{next(iter(files))} gives its regions the attributes {listing(sorted(named))}, and "
            "any could be the class. List the right one's values in classes.txt, one on each line."
        )
    if named and not values[min(named)] <= listed:
        reading.problems.say(NOTE, f"The regions' attribute `{min(named)}` is read as their class")
    return min(named, default=None)


def _options(file: Path, key: str | None, reading: Reading) -> dict[str, str]:
    """The names of an attribute's options, by the ids that regions store.

    They are in the project, or in a file of exported attributes. VIA shows an option's
    description, or its id if it has none. A class list of the ids keeps those as the names.
    """
    contents = reading.layout.json
    for source in (file, *contents):
        if not isinstance(content := contents.get(source), dict):
            continue
        attributes = content.get("_via_attributes", content).get("region")
        if isinstance(attributes, dict) and key in attributes:
            reading.used.add(source)
            options = attributes[key].get("options") or {}
            names = {
                class_name(i): class_name(text) or class_name(i) for i, text in options.items()
            }
            listed = {entry.name for entry in read_class_list(reading)}
            are_pictures = attributes[key].get("type") == "image"
            return {i: i for i in names} if are_pictures or listed & names.keys() else names
    return {}


def _names(value: Any) -> list[str]:
    """A checkbox attribute is a dict of its options."""
    names = [name for name in value if value[name]] if isinstance(value, dict) else [value]
    return list(filter(None, map(class_name, names)))


def _class_of(region: Content, key: str | None) -> str:
    names = _names((region.get("region_attributes") or {}).get(key) if key else UNNAMED)
    if len(names) != 1:
        raise ValueError(f"a region needs exactly one value for `{key}`")
    return names[0]


def _instance(name: str, shape: Content) -> Instance:
    kind = shape["name"]
    if kind == "rect":
        return Instance(name, [number(shape[key]) for key in ("x", "y", "width", "height")])
    if kind == "polygon":
        points = zip(numbers(shape["all_points_x"]), numbers(shape["all_points_y"]), strict=True)
        return Instance(name, outline=[[value for point in points for value in point]])
    if kind not in ("circle", "ellipse"):
        raise ValueError(f"the shape {kind!r} is unknown")
    keys = ("cx", "cy", "r", "r") if kind == "circle" else ("cx", "cy", "rx", "ry")
    x, y, radius_x, radius_y = (number(shape[key]) for key in keys)
    angle = number(shape.get("theta") or 0)  # radians
    return Instance(name, outline=[geometry.ellipse(x, y, radius_x, radius_y, angle)])
