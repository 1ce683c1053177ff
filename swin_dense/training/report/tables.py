"""The findings for each class and each image as CSV files, worst first."""

import csv
import re
from calendar import month_abbr, month_name
from collections.abc import Iterable, Sequence
from math import isnan
from typing import Any

from ...openmmlab.findings import Findings
from ...outputs import OwnFiles

CLASS_TABLE, IMAGE_TABLE = "per_class.csv", "per_image.csv"

_MONTH = f"({'|'.join([*month_abbr[1:], *month_name[1:], 'sept'])})"
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"\s*([=+\-@'].*|true|false|[$(.]?\d[\d\s.,:/e+-]*[%)]?"
    rf"|{_MONTH}[ ./-]?\d+|\d+[ ./-]?{_MONTH})",
    re.IGNORECASE | re.DOTALL,
)
_PLAIN_INTEGER = re.compile(r"0|[1-9]\d{0,10}")  # looks the same as a number


def write_tables(findings: Findings, out: OwnFiles) -> None:
    columns = [values.tolist() for values in findings.class_scores.values()]
    classes = [
        (findings.classes[label], *(values[label] for values in columns))
        for label in findings.ranked_classes()
    ]
    _write(out, CLASS_TABLE, ("class", *findings.class_scores), classes)
    header = findings.images[0].values if findings.images else ()
    images = ((row.path, *row.values.values()) for row in findings.images)
    _write(out, IMAGE_TABLE, ("image", *header), images)


def _write(out: OwnFiles, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    # Excel needs the byte order mark to read UTF-8. Quotes keep a semicolon from ending a cell.
    with (
        out.writing(name) as path,
        path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerow(header)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        altered = _NOT_TEXT.fullmatch(value) and not _PLAIN_INTEGER.fullmatch(value)
        return f"'{value}" if altered else value
    return "" if isnan(value) else round(value, 8)
