"""A CSV file with a row for each box, its columns found by their headings."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePath

from ...images import IMAGE_SUFFIXES
from ..description import Dataset, Instance, Sample
from ..folder import Folder
from ..names import UNNAMED, class_name, fold, is_total, split_named
from ..problems import NOTE, Kind
from ..text import number, read_start, read_text, stated_size
from .class_lists import declare_classes, find_class_list
from .faults import BAD_LABEL, UNAPPLIED, cause_of
from .manifests import Manifest, read_manifests

Columns = dict[str, int]

_HEADINGS = {
    "file": "filename file imagepath filepath imagename imagefile image imgpath imgname img path "
    "imageid imgid frame",
    "class": "classname labelname categoryname class label category name classid labelid "
    "categoryid type",
    "left": "xmin x1 left minx xtl",
    "top": "ymin y1 top miny ytl",
    "right": "xmax x2 right maxx xbr",
    "bottom": "ymax y2 bottom maxy ybr",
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
    ("left", "top", "right", "bottom"),
    ("centre x", "centre y", "w", "h"),
    ("left", "top", "w", "h"),
    ("x", "y", "w", "h"),
)
_WITHOUT_HEADINGS = dict(file=0, left=1, top=2, right=3, bottom=4, **{"class": 5})  # RetinaNet's
_CORNER = Kind(
    NOTE,
    "Tables whose x and y are taken to be a box's top left corner",
    "If they are its centre, name the columns x_center and y_center.",
)


def read_box_tables(folder: Folder) -> Dataset | None:
    layouts = {file: found for file in folder.files(".csv", ".tsv") if (found := _layout(file))}
    if not layouts:
        return None
    names = {str(entry.value): entry.name for entry in find_class_list(folder, for_masks=False)}

    def read(manifest: Manifest) -> None:
        separator, start, columns = layouts[manifest.file]
        keys = next(keys for keys in _BOXES if set(keys) <= columns.keys())
        if keys[0] == "x":
            folder.problems.add(_CORNER, manifest.file)
        samples: dict[tuple[str, str], Sample] = {}
        rows = list(_rows(read_text(manifest.file), separator))
        for line, cells in enumerate(rows[start:], start + 1):
            row = {key: cells[at] if at < len(cells) else "" for key, at in columns.items()}
            name, split = row["file"], row.get("split", "")
            is_image = (
                PurePath(name).suffix.lower() in IMAGE_SUFFIXES or fold(name) in folder.image_stems
            )
            is_remark = not any(row[key] for key in keys) or any(map(is_total, cells))
            if (is_remark and not is_image) or (start and cells == rows[start - 1]):
                continue
            try:
                if (name, split) not in samples:
                    size = stated_size(row.get("image width"), row.get("image height"))
                    known = folder.images_by_name.get(fold(name))
                    samples[name, split] = manifest.sample(known.name if known else name, size)
                sample = samples[name, split]
                sample.split = split_named(split) or sample.split
                if any(row[key] for key in keys):
                    sample.add(_instance(row, keys, names))
                if number(row.get("rotation") or 0):
                    folder.problems.add(UNAPPLIED, sample, "a rotation in the table")
            except ValueError as error:
                folder.problems.add(BAD_LABEL, manifest.file, f"row {line}: {cause_of(error)}")
        boxes = [each.box or [] for sample in samples.values() for each in sample.instances]
        fractions = bool(boxes) and all(max(box) <= 1 and min(box[2:]) < 1 for box in boxes)
        for sample in samples.values():
            sample.relative = fractions

    return declare_classes(read_manifests(folder, "a CSV of boxes", layouts, read), folder)


def _rows(text: str, separator: str) -> Iterator[list[str]]:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        yield from ([cell.strip() for cell in row] for row in rows)
    except csv.Error as error:
        raise ValueError(str(error)) from None


def _layout(file: Path) -> tuple[str, int, Columns] | None:
    """The separator, the first row of boxes, and the columns."""
    text = read_start(file, 1 << 14).replace("\0", "").lstrip("\ufffd")  # UTF-16 is refused later
    for separator in ",;\t|":
        for position, cells in enumerate(islice(_rows(text, separator), 20)):
            if columns := _columns(cells):
                return separator, position + 1, columns
            if not position and _is_bare_row(cells):
                return separator, 0, _WITHOUT_HEADINGS
    return None


def _columns(cells: list[str]) -> Columns:
    headings = [re.sub(r"\(.*\)|[\W_]", "", fold(cell)) for cell in cells]
    found = {}
    for key, spellings in _HEADINGS.items():
        if heading := next((word for word in spellings.split() if word in headings), None):
            found[key] = headings.index(heading)
    if "file" not in found and "name" in headings:
        found["file"] = headings.index("name")
        found = {key: at for key, at in found.items() if key == "file" or at != found["file"]}
    keys = next((keys for keys in _BOXES if set(keys) <= found.keys()), None)
    if keys and "w" in keys and found["w"] == found.get("image width"):
        found = {key: at for key, at in found.items() if not key.startswith("image ")}
    return found if keys and "file" in found else {}


def _is_bare_row(cells: list[str]) -> bool:
    """An image, four numbers and a name. With a number for the class, the order is unknown."""
    numeric = [bool(re.fullmatch(r"-?[\d.]+", cell)) for cell in cells]
    is_box = numeric == [False, True, True, True, True, False] or cells[1:] == [""] * 5
    return is_box and PurePath(cells[0]).suffix.lower() in IMAGE_SUFFIXES


def _instance(row: dict[str, str], keys: tuple[str, ...], names: dict[str, str | None]) -> Instance:
    x, y, across, down = (number(row[key]) for key in keys)
    if keys[2] == "right":
        across, down = across - x, down - y
        if min(across, down) < 0:
            raise ValueError("the second corner lies before the first. Are they width and height?")
    elif keys[0] == "centre x":
        x, y = x - across / 2, y - down / 2
    if not (name := class_name(row.get("class", UNNAMED))):
        raise ValueError("the box has no class")
    known = name in names.values()
    return Instance(name if known else names.get(name) or name, [x, y, across, down])
