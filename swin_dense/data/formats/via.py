"""The VGG Image Annotator, versions 1 and 2: exported JSON or CSV, or a saved project."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from ...errors import DataError
from .. import geometry
from ..description import Dataset, Instance
from ..folder import Folder
from ..names import UNNAMED, class_name, loose
from ..problems import NOTE, Kind, listing
from ..text import number, numbers
from .class_lists import declare_classes, find_class_list
from .faults import IMAGE_TAGS, NO_AREA, report_broken_json, reporting
from .manifests import Manifest, read_manifests
from .tables import Columns, Table, find_table

Content = dict[str, Any]

_CLASS_KEYS = ("class", "class name", "label", "category", "name", "names", "type", "object")
_HEADINGS = dict(
    file="filename", shape_attributes="regionshapeattributes", region_attributes="regionattributes"
)
_NO_REGIONS = Kind(NOTE, "Images without a region, which count as showing no objects")


def read_via(folder: Folder) -> Dataset | None:
    files = {file: _entries(content) for file, content in folder.take_json(_entries).items()}
    tables = (find_table(file, _columns) for file in folder.files(".csv", ".tsv"))
    files |= {table.file: _table_entries(table) for table in tables if table}
    if not files:
        return None
    report_broken_json(folder)
    key = _class_key(files, folder)

    def read(manifest: Manifest) -> None:
        for entry in files[manifest.file]:
            sample = manifest.sample(entry["filename"])
            if not _regions(entry):
                tagged = any((entry.get("file_attributes") or {}).values())
                folder.problems.add(IMAGE_TAGS if tagged else _NO_REGIONS, sample)
            for region in _regions(entry):
                with reporting(folder.problems, sample, f"{sample.image.name}: "):
                    shape = region["shape_attributes"]
                    if shape["name"] in ("point", "polyline"):
                        folder.problems.add(NO_AREA, sample, shape["name"], file=True)
                    else:
                        sample.add(_instance(_class_of(region, key), shape))

    return declare_classes(read_manifests(folder, "VIA", files, read), folder)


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


def _class_key(files: dict[Path, list[Content]], folder: Folder) -> str | None:
    """VIA has no class field: each project names its own attributes."""
    values = defaultdict(set)
    for file, entries in files.items():
        with reporting(folder.problems, file):
            for region in (region for entry in entries for region in _regions(entry)):
                for key, value in (region.get("region_attributes") or {}).items():
                    values[key].update(_names(value))
    keys = {key for key in values if values[key]}
    listed = {entry.name for entry in find_class_list(folder, for_masks=False)}
    named = {key for key in keys if values[key] <= listed} or keys & {"class"}
    named = named or {key for key in keys if loose(key) in _CLASS_KEYS} or keys
    if len(named) > 1:
        raise DataError(
            f"{next(iter(files))} gives its regions the attributes {listing(sorted(named))}, and "
            "any could be the class. List the right one's values in classes.txt, one on each line."
        )
    if named and not values[min(named)] <= listed:
        folder.problems.say(NOTE, f"The regions' attribute `{min(named)}` is read as their class")
    return min(named, default=None)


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
