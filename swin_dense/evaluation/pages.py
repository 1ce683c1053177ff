"""Tables and self-contained pages, in which a user's text stays text."""

import base64
import csv
import io
import re
from calendar import month_abbr, month_name
from collections.abc import Iterable
from math import isnan
from typing import Any

from PIL import Image

from ..outputs import OwnFiles

_MONTH = f"({'|'.join([*month_abbr[1:], *month_name[1:], 'sept'])})"
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"\s*([=+\-@'].*|true|false|[$(.]?\d[\d\s.,:/e+-]*[%)]?"
    rf"|{_MONTH}[ ./-]?\d+|\d+[ ./-]?{_MONTH})",
    re.IGNORECASE | re.DOTALL,
)
_PLAIN_INTEGER = re.compile(r"0|[1-9]\d{0,10}")  # It looks the same as a number.


def write_table(out: OwnFiles, name: str, header: Iterable[str], rows: Iterable[Iterable]) -> None:
    """Writes a CSV file. None and NaN become empty cells."""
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
    return "" if value is None or isnan(value) else round(value, 8)


def write_page(out: OwnFiles, name: str, template: str, /, **values: Any) -> None:
    """Fills a Jinja template, which is named by its path inside the package."""
    import jinja2

    loader = jinja2.PackageLoader("swin_dense", "")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = templates.get_template(template).render(values)
    with out.writing(name) as path:
        path.write_text(page, encoding="utf-8", errors="replace")


def data_url(image: Image.Image, kind: str, **options: Any) -> str:
    """An image as text, encoded as `image.save` would with this format and these options."""
    file = io.BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
