"""Opening label files, with errors that name the file and the place."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from ..errors import DataError
from .names import fold

Columns = dict[str, int]  # a field's name: its place in a row

# What code that walks a parsed file raises where the file is not as its format says.
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)


def cause_of(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None


def read_start(path: Path, size: int = 1 << 16) -> str:
    """Enough of any file to tell what it is."""
    try:
        with path.open("rb") as file:
            return file.read(size).decode("utf-8-sig", errors="replace")
    except OSError:
        return ""


def read_lines(path: Path) -> list[str]:
    """Every line, stripped, so that an index gives the line number."""
    return [line.strip() for line in read_text(path).splitlines()]


def read_text(path: Path) -> str:
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise _not_utf8(path) from None
    if "\0" in text:
        raise _not_utf8(path)
    return text


def read_xml(path: Path) -> ElementTree.Element:
    """With tags in lower case and without namespaces."""
    try:
        root = ElementTree.fromstring(read_bytes(path).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DataError(f"{path} is not valid XML in UTF-8 ({error}).") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except UnicodeDecodeError:
        raise _not_utf8(path) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON ({error}). Fix it or export it again.") from None


def read_yaml(path: Path) -> Any:
    """Every value as text, so that classes called `no`, `null` or `010` keep their names."""
    try:
        return yaml.load(read_bytes(path), Loader=yaml.BaseLoader)
    except yaml.reader.ReaderError:
        raise _not_utf8(path) from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise DataError(f"{path} is not valid YAML ({cause}). Fix it.") from None


@dataclass(frozen=True)
class Table:
    """A CSV file as spreadsheets save it: with any separator, and remarks above the headings."""

    file: Path
    separator: str
    start: int  # how many rows lie above the data
    columns: Columns
    others: tuple[str, ...] = ()  # the headings of the remaining columns

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row's number and fields, without empty rows and repeated headings."""
        rows = list(split_rows(read_text(self.file), self.separator))
        for position, cells in enumerate(rows[self.start :], self.start + 1):
            if any(cells) and not (self.start and cells == rows[self.start - 1]):
                if self.separator == ";":  # as where the comma is the decimal mark
                    cells = [re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", cell) for cell in cells]
                yield position, {key: "".join(cells[i : i + 1]) for key, i in self.columns.items()}


def find_table(
    file: Path,
    by_headings: Callable[[list[str]], Columns],
    by_first_row: Callable[[list[str]], Columns] = lambda cells: {},
) -> Table | None:
    """`by_headings` gets each row in lower case, without units, spaces and punctuation."""
    text = read_start(file, 1 << 14).replace("\0", "").lstrip("\ufffd")  # UTF-16 is refused later
    for separator in ",;\t|":
        above = 0  # the most cells in a row so far: a title has one or two
        for position, cells in enumerate(islice(split_rows(text, separator), 20)):
            if columns := by_headings([re.sub(r"\(.*\)|[\W_]", "", fold(cell)) for cell in cells]):
                others = (cell for at, cell in enumerate(cells) if at not in columns.values())
                return Table(file, separator, position + 1, columns, tuple(filter(None, others)))
            if above < 3 and (columns := by_first_row(cells)):
                return Table(file, separator, position, columns)
            above = max(above, sum(map(bool, cells)))
    return None


def split_rows(text: str, separator: str) -> Iterator[list[str]]:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        yield from ([cell.strip() for cell in row] for row in rows)
    except csv.Error as error:
        raise ValueError(str(error)) from None


def number(value: Any) -> float:
    """A finite number, also from text. Raises ValueError for anything else."""
    # 0,25 and 12,5 have a decimal comma; 1,234 may not.
    if isinstance(value, str) and re.fullmatch(r"\s*-?(0,\d+|\d+,(\d{1,2}|\d{4,}))\s*", value):
        value = value.replace(",", ".")
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"{str(value)[:40]!r} is not a number")
    return result


def numbers(values: Any) -> list[float]:
    if not isinstance(values, list):
        raise ValueError(f"{str(values)[:40]!r} is not a list of numbers")
    try:
        if math.isfinite(sum(values)):
            return values
    except (TypeError, OverflowError):
        pass
    return [number(value) for value in values]


def flag(value: Any) -> bool:
    """A yes or no, as 1, "1", true or "True"."""
    if not isinstance(value, str):
        return bool(value)
    word = value.strip().lower()
    if word not in ("", "0", "false", "no", "unspecified", "1", "true", "yes"):
        raise ValueError(f"{value[:40]!r} is neither 0 nor 1")
    return word in ("1", "true", "yes")


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """An image's size as a label file gives it. Some tools write 0 or nothing."""
    size = (round(number(width or 0)), round(number(height or 0)))
    return size if min(size) > 0 else None


def _not_utf8(path: Path) -> DataError:
    return DataError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.")
