"""Files that name the classes, and perhaps give each a pixel value or a colour."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatch, translate
from pathlib import Path

from ...errors import DataError
from ..description import IGNORED_LABEL, ClassEntry, Dataset
from ..folder import Folder
from ..names import class_name, fold, is_background_marker, is_total, loose
from ..text import number, read_lines, read_start

_ADE20K = "objectinfo150.txt"
_MMSEG_SPELLING = {"television": "television receiver"}  # its one exception
_CVAT = "labelmap.txt"
# In order of preference.
_FILE_NAMES = (
    *(_ADE20K, _CVAT, "class_names.txt", "classes.txt", "obj.names", "classes.names"),
    *("class_dict.csv", "_classes.csv", "classes.csv", "label_colors.txt", "labels.txt"),
    "_darknet.labels",
)
_LATER_NAMES = ("*.names", "*class_dict*.csv", "label_names.txt")  # not read by the first release
_ANY_NAME = re.compile("|".join(map(translate, _FILE_NAMES + _LATER_NAMES)))
_SEPARATORS = "\t;,"
_INTEGER = re.compile(r"-?\d+(\.0+)?")
_HEX_COLOUR = re.compile(r"#[0-9a-fA-F]{6}")
_NUMBERS_FIRST = re.compile(r"((?:-?\d+[\s:.=]+)+)(\D.*)")
_NUMBERS_LAST = re.compile(r"(.*?\D)((?:[\s:=]+-?\d+)+)")
_HEADINGS = {
    "name": ("name", "class name", "class", "label", "category"),
    "value": ("pixel value", "value", "id", "class id", "index"),
    "hex": ("hex", "colour", "color", "rgb"),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
}


@dataclass(frozen=True)
class _Row:
    name: str
    numbers: list[int]  # a value; red, green and blue; or all four


def find_class_list(folder: Folder, *, for_masks: bool) -> list[ClassEntry]:
    """The folder's class list, or an empty one. Copies in several splits must agree."""
    candidates = folder.all_files(".txt", ".names", ".csv", ".labels")
    candidates = [file for file in candidates if is_class_list(file)]
    for name in _FILE_NAMES + _LATER_NAMES * (not folder.legacy):
        files = [f for f in candidates if fnmatch(fold(f.name), name) and not _is_about_images(f)]
        lists = [_read(file, for_masks) for file in files]
        for file, entries in zip(files, lists, strict=True):
            if entries != lists[0]:
                raise DataError(
                    f"{files[0]} and {file} list different classes. Make them the same."
                )
        if lists and lists[0]:
            folder.explained.update(files)
            return lists[0]
    return []


def is_class_list(file: Path) -> bool:
    return bool(_ANY_NAME.match(fold(file.name)))


def declare_classes(dataset: Dataset, folder: Folder) -> Dataset:
    """For formats that name each object's class: those declared first, then the rest by name."""
    names = [entry.name for entry in find_class_list(folder, for_masks=False)]
    is_cvat = any(fold(file.name) == _CVAT for file in folder.all_files(".txt"))
    listed = [
        name
        for name in dataset.classes or names
        if name and not is_background_marker(name) and not (is_cvat and name == "background")
    ]
    used = {instance.name for sample in dataset.samples for instance in sample.instances}
    listed = listed if folder.legacy else without_total(listed, used)
    dataset.classes = list(dict.fromkeys([*listed, *sorted(used)]))
    return dataset


def without_total(names: list[str], used: Collection[str]) -> list[str]:
    """A table's last row is a sum, unless it labels something, as on receipts."""
    return names[:-1] if names and is_total(names[-1]) and names[-1] not in used else names


def _is_about_images(file: Path) -> bool:
    """`labels.txt` and Roboflow's `_classes.csv` may also give each image its class."""
    return len(re.findall(r"(?i)\.(jpe?g|png|tiff?|bmp)\b", read_start(file, 4096))) > 1


def _read(file: Path, for_masks: bool) -> list[ClassEntry]:
    lines = [line for line in read_lines(file) if line and not re.match(r"#(\s|$)", line)]
    try:
        if fold(file.name) == _ADE20K:
            return _ade20k(lines)
        if lines and all(re.fullmatch(r".+:(\d+,\d+,\d+)?:.*:.*", line) for line in lines):
            return [_cvat(line, value) for value, line in enumerate(lines)]
        table = _table(lines := _without_sum_row(lines))
        if not table and file.suffix.lower() == ".csv" and re.search("[,;]", "".join(lines)):
            raise ValueError("it needs the columns `name` and `value`, or `name`, `r`, `g` and `b`")
    except (ValueError, IndexError) as error:
        raise DataError(f"{file} cannot be read as a class list ({error}). Fix it.") from None
    counts_from_zero = table and [entry.value for entry in table] == list(range(len(table)))
    # Outside masks, other numbers are part of the names, as in `30 km/h`.
    if table and (counts_from_zero or (for_masks and _is_table_of_values(table, lines))):
        return table
    if len(lines) > 1 and lines[0] == IGNORED_LABEL and is_background_marker(lines[1]):
        lines = lines[1:]  # LabelMe gives it the value -1
    return [_entry(line, value) for value, line in enumerate(lines)]


def _without_sum_row(lines: list[str]) -> list[str]:
    """A last row called Total that does not fit the table above it."""
    cells = re.split(r"[,;\t]|\s+(?=\d)|(?<=\d)\s+", lines[-1]) if lines else []
    if not any(is_total(cell.strip(' "')) for cell in cells) or not (above := _table(lines[:-1])):
        return lines
    try:
        table = _table(lines)
    except ValueError:
        table = []
    fits = (
        table and is_total(table[-1].name or "") and table[-1].value not in {e.value for e in above}
    )
    in_order = [entry.value for entry in above] == list(range(len(above)))
    return lines if fits and (not in_order or table[-1].value == len(above)) else lines[:-1]


def _is_table_of_values(table: list[ClassEntry], lines: list[str]) -> bool:
    """`type 1` and `type 2` are names. In a table, the names differ without their numbers."""
    return len({entry.name for entry in table}) > 1 or any(re.search("[,;\t]", x) for x in lines)


def _entry(name: str, value: int, colour: int | None = None) -> ClassEntry:
    name = class_name(name)
    return ClassEntry(None if name == IGNORED_LABEL or value < 0 else name, value, colour)


def _ade20k(lines: list[str]) -> list[ClassEntry]:
    """Index, three statistics, synonyms. The first synonym is the name that mmseg uses."""
    rows = [line.split(maxsplit=4) for line in lines[1:]]
    names = {int(row[0]): re.split("[,;]", row[4])[0] for row in rows}
    classes = [_entry(_MMSEG_SPELLING.get(name, name), value) for value, name in names.items()]
    return [ClassEntry(None, 0), *classes]


def _cvat(line: str, value: int) -> ClassEntry:
    name, colour, _parts, _actions = line.rsplit(":", 3)
    return _entry(name, value, _packed([int(c) for c in colour.split(",")]) if colour else None)


def _table(lines: list[str]) -> list[ClassEntry]:
    return [
        _entry(
            row.name,
            position if len(row.numbers) == 3 else row.numbers[0],
            _packed(row.numbers[-3:]) if len(row.numbers) > 1 else None,
        )
        for position, row in enumerate(_rows(lines))
    ]


def _packed(rgb: list[int]) -> int:
    if not all(0 <= channel <= 255 for channel in rgb):
        raise ValueError(f"the colour {rgb} is not from 0 to 255")
    return int.from_bytes(bytes(rgb), "big")


def _rows(lines: list[str]) -> list[_Row]:
    """The rows, or none if this is a plain list of names. Raises ValueError for a bad row."""
    for position, line in enumerate(lines):
        for separator in _SEPARATORS:
            if columns := _columns(_split(line, separator)):
                below = (_split(each, separator) for each in lines[position + 1 :])
                return [_row_under(columns, cells) for cells in below if any(cells)]
    rows = [_row_of(line) for line in lines]
    shapes = {len(row.numbers) for row in rows}
    is_table = len(shapes) == 1 and shapes <= {1, 3, 4} and all(row.name for row in rows)
    return rows if is_table else []


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _columns(cells: list[str]) -> dict[str, int]:
    """Where each field is, if these are the headings of a table."""
    words = [loose(cell) for cell in cells]
    found = {
        field: next(words.index(word) for word in spellings if word in words)
        for field, spellings in _HEADINGS.items()
        if set(words) & set(spellings)
    }
    return found if "name" in found and len(found) > 1 else {}


def _row_under(columns: dict[str, int], cells: list[str]) -> _Row:
    try:
        fields = {field: cells[column] for field, column in columns.items()}
        numbers = [int(number(fields["value"]))] if "value" in fields else []
        if fields.keys() & {"red", "green", "blue"}:
            numbers += [int(number(fields[channel])) for channel in ("red", "green", "blue")]
        elif "hex" in fields:
            numbers += _numbers_in(re.sub(r"[(),\[\]]", " ", fields["hex"]).strip())
        if not fields["name"] or len(numbers) not in (1, 3, 4):
            raise ValueError("it needs a name, and a value or a colour")
    except (IndexError, KeyError):
        raise ValueError(f"the row {','.join(cells)!r} lacks a column") from None
    except ValueError as error:
        raise ValueError(f"in the row {','.join(cells)!r}, {error}") from None
    return _Row(fields["name"], numbers)


def _row_of(line: str) -> _Row:
    """Without headings, what looks like a number is one."""
    if separator := next((mark for mark in _SEPARATORS if mark in line), None):
        cells = _split(line, separator)
    elif match := _NUMBERS_FIRST.fullmatch(line) or _NUMBERS_LAST.fullmatch(line):
        cells = [cell.strip(" :.=") for cell in match.groups()]
    else:
        cells = re.split(r"\s+(?=#)", line)
    name = ", ".join(cell for cell in cells if cell and not _numbers_in(cell))
    return _Row(name, [value for cell in cells for value in _numbers_in(cell)])


def _numbers_in(cell: str) -> list[int]:
    if _HEX_COLOUR.fullmatch(cell):
        return list(bytes.fromhex(cell[1:]))
    parts = cell.split()
    return [int(float(part)) for part in parts] if all(map(_INTEGER.fullmatch, parts)) else []
