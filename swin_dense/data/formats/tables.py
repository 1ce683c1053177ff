"""CSV files as spreadsheets save them: any separator, and remarks above the headings."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..names import fold
from ..text import read_start, read_text

Columns = dict[str, int]


@dataclass(frozen=True)
class Table:
    file: Path
    separator: str
    start: int  # how many rows lie above the data
    columns: Columns
    others: tuple[str, ...] = ()  # the headings of the remaining columns

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row's number and fields, without empty rows and repeated headings."""
        rows = list(_split(read_text(self.file), self.separator))
        for number, cells in enumerate(rows[self.start :], self.start + 1):
            if any(cells) and not (self.start and cells == rows[self.start - 1]):
                if self.separator == ";":  # as where the comma is the decimal mark
                    cells = [re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", cell) for cell in cells]
                yield number, {key: "".join(cells[at : at + 1]) for key, at in self.columns.items()}


def find_table(
    file: Path,
    by_headings: Callable[[list[str]], Columns],
    by_first_row: Callable[[list[str]], Columns] = lambda cells: {},
) -> Table | None:
    """Headings are given in lower case, without units, spaces and punctuation."""
    text = read_start(file, 1 << 14).replace("\0", "").lstrip("\ufffd")  # UTF-16 is refused later
    for separator in ",;\t|":
        above = 0  # the most cells in a row so far: a title has one or two
        for position, cells in enumerate(islice(_split(text, separator), 20)):
            if columns := by_headings([re.sub(r"\(.*\)|[\W_]", "", fold(cell)) for cell in cells]):
                others = (cell for at, cell in enumerate(cells) if at not in columns.values())
                return Table(file, separator, position + 1, columns, tuple(filter(None, others)))
            if above < 3 and (columns := by_first_row(cells)):
                return Table(file, separator, position, columns)
            above = max(above, sum(map(bool, cells)))
    return None


def _split(text: str, separator: str) -> Iterator[list[str]]:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        yield from ([cell.strip() for cell in row] for row in rows)
    except csv.Error as error:
        raise ValueError(str(error)) from None
