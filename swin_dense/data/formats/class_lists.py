"""Files that name the classes, and perhaps give each a pixel value or a colour."""

import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ...errors import DataError
from ..description import IGNORED_LABEL, ClassEntry
from ..names import class_name, fold, is_background_marker, is_total
from ..text import MALFORMED, Columns, find_table, read_json, read_lines, read_start, split_rows
from . import Reading

Row = tuple[str, list[int]]  # a name with a value; with red, green and blue; or with all four

_ADE20K, _CVAT = "objectinfo150.txt", "labelmap.txt"
_MMSEG_SPELLING = {"television": "television receiver"}  # its one exception
# In order of preference.
_USUAL_NAMES = (
    *(_ADE20K, _CVAT, "class_names.txt", "classes.txt", "obj.names", "classes.names"),
    *("class_dict.csv", "_classes.csv", "classes.csv", "label_colors.txt", "labels.txt"),
    *("_darknet.labels", "*.names", "*class_dict*.csv", "label_names.txt"),
)
_OTHER_NAMES = re.compile(
    r"(class(es)?|labels?|categor(y|ies)|colou?rs?)[-_ ]?"
    r"(names?|map(ping)?|list|dict|colou?rs?|ids?|index)?|id2label|label2id|palette"
)
_INTEGER = re.compile(r"-?\d+(\.0+)?|\d(\.\d+)?[eE]\+?\d{1,2}")
_NUMBERS_FIRST = re.compile(r"((?:-?\d+[\s:.=]+)+)(\D.*)")
_NUMBERS_LAST = re.compile(r"(.*?\D)((?:[\s:=]+-?\d+)+)")
_HEADINGS = {
    "name": ("name", "classname", "labelname", "class", "label", "category"),
    "value": ("pixelvalue", "value", "id", "classid", "labelid", "index"),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
    "colour": ("hex", "colour", "color", "rgb"),
}


def read_class_list(reading: Reading, *, for_masks: bool = False) -> list[ClassEntry]:
    """The dataset's class list, or an empty one. Copies in several splits must agree."""
    layout = reading.layout
    files = layout.files(".txt", ".names", ".labels", ".csv", ".tsv", ".json")
    files = [f for f in files if fold(f.stem) not in layout.image_stems or is_class_list(f)]
    for name in _USUAL_NAMES:
        copies = [f for f in files if fnmatch(fold(f.name), name) and not _is_about_images(f)]
        lists = [_read(file, for_masks) for file in copies]
        for file, entries in zip(copies, lists, strict=True):
            if entries != lists[0]:
                raise DataError(
                    f"{copies[0]} and {file} list different classes. Make them the same."
                )
        if lists and lists[0]:
            reading.used.update(copies)
            return lists[0]
    # Under another name, a file is a class list only if it reads as one.
    for file in files:
        is_named = bool(_OTHER_NAMES.fullmatch(fold(file.stem)))
        is_table = file.suffix.lower() in (".csv", ".tsv")
        table = find_table(file, _columns) if is_table and (for_masks or is_named) else None
        fits = (table and (is_named or {"red", "colour"} & {*table.columns})) or is_named > is_table
        entries = _read(file, for_masks) if fits and not _is_about_images(file) else []
        if not all(_numbers_in(entry.name or "") for entry in entries):  # a palette has no names
            reading.used.add(file)
            return entries
    return []


def is_class_list(file: Path) -> bool:
    return fold(file.name) in _USUAL_NAMES


def declare_classes(reading: Reading) -> Reading:
    """For formats that name each object's class: those declared first, then the rest by name."""
    dataset = reading.dataset
    names = [entry.name for entry in read_class_list(reading)]
    is_cvat = any(fold(file.name) == _CVAT for file in reading.layout.files(".txt"))
    listed = [
        name
        for name in dataset.classes or names
        if name and not is_background_marker(name) and not (is_cvat and name == "background")
    ]
    used = {instance.name for sample in dataset.samples for instance in sample.instances}
    dataset.classes = list(dict.fromkeys([*without_total(listed, used), *sorted(used)]))
    return reading


def without_total(names: list[str], used: Collection[str]) -> list[str]:
    """A table's last row is a sum, unless it labels something, as on receipts."""
    return names[:-1] if names and is_total(names[-1]) and names[-1] not in used else names


def _is_about_images(file: Path) -> bool:
    """`labels.txt` and Roboflow's `_classes.csv` may also give each image its class."""
    return len(re.findall(r"(?i)\.(jpe?g|png|tiff?|bmp)\b", read_start(file, 4096))) > 1


def _read(file: Path, for_masks: bool) -> list[ClassEntry]:
    try:
        if file.suffix.lower() == ".json":
            return _entries(_json_rows(file))
        lines = [line for line in read_lines(file) if line and not re.match(r"#(\s|$)", line)]
        if fold(file.name) == _ADE20K:
            return _ade20k(lines)
        rows = _rows(file, lines)
        if not rows and file.suffix.lower() == ".csv" and re.search("[,;]", "".join(lines)):
            raise ValueError("it needs the columns `name` and `value`, or `name`, `r`, `g` and `b`")
        table = _entries(rows)
    except MALFORMED as error:
        raise DataError(f"{file} cannot be read as a class list ({error}). Fix it.") from None
    # Other numbers are part of the names, as in `30 km/h`, or in `type 1` and `type 2`.
    counts_from_zero = [entry.value for entry in table] == list(range(len(table)))
    has_values = len({name for name, _ in rows}) > 1 or re.search("[,;\t]", "".join(lines))
    if table and (counts_from_zero or (for_masks and has_values)):
        return table
    if len(lines) > 1 and lines[0] == IGNORED_LABEL and is_background_marker(lines[1]):
        lines = lines[1:]  # LabelMe gives it the value -1
    return _entries([(line, []) for line in lines])


def _entries(rows: list[Row]) -> list[ClassEntry]:
    entries = []
    for position, (text, numbers) in enumerate(rows):
        name, rgb = class_name(text), numbers[-3:] if len(numbers) > 1 else []
        value = numbers[0] if len(numbers) in (1, 4) else position
        if not all(0 <= channel <= 255 for channel in rgb):
            raise ValueError(f"the colour {rgb} is not from 0 to 255")
        colour = int.from_bytes(bytes(rgb), "big") if rgb else None
        is_ignored = name == IGNORED_LABEL or value < 0
        entries.append(ClassEntry(None if is_ignored else name, value, colour))
    return entries


def _ade20k(lines: list[str]) -> list[ClassEntry]:
    """Index, three statistics, synonyms. The first synonym is the name that mmseg uses."""
    rows = [line.split(maxsplit=4) for line in lines[1:]]
    names = {int(row[0]): re.split("[,;]", row[4])[0] for row in rows}
    classes = [(_MMSEG_SPELLING.get(name, name), [value]) for value, name in names.items()]
    return _entries([(IGNORED_LABEL, [0]), *classes])


def _json_rows(file: Path) -> list[Row]:
    """A list of names, names by value, or values or colours by name. Anything else gives none."""
    content = read_json(file) if file.stat().st_size < 1 << 20 else {}
    pairs = enumerate(content) if isinstance(content, list) else dict(content).items()
    ordered: list[Any] = [
        (item, key) if str(key).isdecimal() else (key, item) for key, item in pairs
    ]
    rows = [(name, _numbers_in(str(numbers))) for name, numbers in ordered]
    fits = all(isinstance(name, str) and len(numbers) in (1, 3) for name, numbers in rows)
    return sorted(rows, key=lambda row: row[1] if len(row[1]) == 1 else []) if fits else []


def _rows(file: Path, lines: list[str]) -> list[Row]:
    """The rows of a table, or none for a plain list of names. Raises ValueError for a bad row."""
    for pattern in (  # as CVAT writes labelmap.txt and label_colors.txt
        r"(?P<name>.+):(?P<rgb>\d+,\d+,\d+)?:[^:]*:[^:]*",
        r"(?P<rgb>\d+ \d+ \d+) (?P<name>.+)" if fold(file.name) == "label_colors.txt" else "",
    ):
        matches = list(filter(None, (re.fullmatch(pattern, line) for line in lines)))
        if len(matches) == len(lines):
            return [(match["name"], _numbers_in(match["rgb"] or "")) for match in matches]
    if table := find_table(file, _columns):
        cells = [list(fields.values()) for _, fields in table.rows()]
        cells = [row for row in cells if re.search(r"\w", row[0]) or re.search(r"\d", str(row))]
        rows = [(name, [n for cell in rest for n in _numbers_in(cell)]) for name, *rest in cells]
    else:
        cells = [_cells_of(line) for line in lines]
        names = (", ".join(cell for cell in row if cell and not _numbers_in(cell)) for row in cells)
        values = ([n for cell in row for n in _numbers_in(cell)] for row in cells)
        rows = list(zip(names, values, strict=True))
    if len(rows) > 1 and any(map(is_total, cells[-1])) and not _continues(rows[:-1], rows[-1]):
        rows.pop()
    for (name, numbers), row in zip(rows, cells, strict=False):
        if not name or len(numbers) not in (1, 3, 4):
            if table:
                raise ValueError(f"the row {','.join(row)!r} needs a name, and a value or a colour")
            return []
    return rows if table or len({len(numbers) for _, numbers in rows}) == 1 else []


def _continues(above: list[Row], last: Row) -> bool:
    """Whether a last row called Total fits the table as one more class, and so is not its sum."""
    name, numbers = last
    if not (numbers and is_total(name)) or len(numbers) != len(above[0][1]):
        return False
    values = [own[:1] for _, own in above]
    in_order = values == [[value] for value in range(len(above))]
    is_next = numbers[0] == len(above) if in_order else numbers[:1] not in values
    return (len(numbers) == 3 or is_next) and (len(numbers) == 1 or max(numbers[-3:]) <= 255)


def _columns(headings: list[str]) -> Columns:
    found = {
        field: next(headings.index(word) for word in spellings if word in headings)
        for field, spellings in _HEADINGS.items()
        if set(headings) & set(spellings)
    }
    if "red" in found:
        found.pop("colour", None)
    return found if "name" in found and len(found) > 1 else {}


def _cells_of(line: str) -> list[str]:
    if separator := next((mark for mark in "\t;," if mark in line), None):
        return next(split_rows(line, separator))
    if match := _NUMBERS_FIRST.fullmatch(line) or _NUMBERS_LAST.fullmatch(line):
        return [cell.strip(" :.=") for cell in match.groups()]
    return re.split(r"\s+(?=#)", line)


def _numbers_in(cell: str) -> list[int]:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", cell):
        return list(bytes.fromhex(cell[1:]))
    parts = re.split(r"[\s,]+", cell.strip("()[] "))
    return [int(float(part)) for part in parts] if all(map(_INTEGER.fullmatch, parts)) else []
