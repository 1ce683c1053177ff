"""Text in any script, set in whichever installed fonts have its characters."""

import logging
import unicodedata
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, features

logger = logging.getLogger("swin_dense")


def set_text(text: str, size: int, max_width: int) -> Image.Image:
    """One line as an 8-bit coverage mask, cut short with an ellipsis if it is too wide.

    Characters that no installed font has are written as code points, with a warning.
    """
    text = " ".join(unicodedata.normalize("NFC", text).split())
    line = _set_line(text, size)
    while line.width > max_width and text:
        text = text[: min(len(text) - 1, len(text) * max_width // line.width)]
        line = _set_line(text + "…", size)
    return line


def line_height(size: int) -> int:
    return round(size * 1.4)


@lru_cache(maxsize=512)
def _set_line(text: str, size: int) -> Image.Image:
    runs = [(_font(path, size), run) for path, run in _runs(text)]
    widths = [round(font.getlength(run)) for font, run in runs]
    margin = max(2, size // 4)
    line = Image.new("L", (sum(widths) + 2 * margin, line_height(size)))
    draw, x = ImageDraw.Draw(line), margin
    for (font, run), width in zip(runs, widths, strict=True):
        draw.text((x, round(size * 1.05)), run, fill=255, font=font, anchor="ls")
        x += width
    return line


def _runs(text: str) -> list[tuple[str, str]]:
    """(font file, text) pieces. One font for the whole line, if any has it, keeps its shaping."""
    if text.isascii():  # spares the import of matplotlib
        return [(_default_font(), text)]
    _warn_if_unshaped(text)
    if path := _font_with(frozenset(text)):
        return [(path, text)]
    runs = []
    for path, group in groupby(text, key=lambda character: _font_with(frozenset(character))):
        run = "".join(group)
        if path is None:
            _warn_once(
                f"No installed font has the characters of {run!r}, so pictures show their code "
                "points. Install a font for that script (Debian: fonts-noto-core, fonts-noto-cjk)."
            )
            path, run = _default_font(), "".join(f"[U+{ord(character):04X}]" for character in run)
        runs.append((path, run))
    return runs


def _warn_if_unshaped(text: str) -> None:
    right_to_left = any(unicodedata.bidirectional(character) in ("R", "AL") for character in text)
    indic = any(0x0900 <= ord(character) <= 0x0DFF for character in text)
    if (right_to_left or indic) and not features.check("raqm"):
        _warn_once(
            "Pillow cannot join or reorder letters here, so Arabic, Hebrew and Indic names will "
            "look wrong in pictures. Install FriBiDi (Debian: libfribidi0)."
        )


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


@lru_cache(maxsize=4096)
def _font_with(characters: frozenset[str]) -> str | None:
    wanted = np.array([ord(character) for character in characters], np.uint32)
    if np.isin(wanted, _code_points(_default_font())).all():
        return _default_font()
    return next(
        (path for path in _installed_fonts() if np.isin(wanted, _code_points(path)).all()), None
    )


@cache
def _default_font() -> str:
    """DejaVu Sans, which comes with matplotlib, so Latin, Greek and Cyrillic always work."""
    package: Any = find_spec("matplotlib")
    return str(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@cache
def _installed_fonts() -> list[str]:
    """Font files, plain upright sans-serif ones first."""
    from matplotlib.font_manager import findSystemFonts

    def rank(path: str) -> tuple[bool, bool, bool, str]:
        name = Path(path).name.lower()
        styled = any(word in name for word in ("bold", "italic", "oblique", "thin", "light"))
        return styled, "sans" not in name, "regular" not in name, name

    # Last Resort maps every character to a box.
    return sorted((p for p in findSystemFonts() if "lastresort" not in p.lower()), key=rank)


@cache
def _code_points(path: str) -> np.ndarray:
    from matplotlib.ft2font import FT2Font

    try:
        face = FT2Font(path)
        return np.fromiter(face.get_charmap() if face.scalable else (), np.uint32)
    except (OSError, RuntimeError):  # a damaged file, or a bitmap font
        return np.empty(0, np.uint32)


@lru_cache(maxsize=64)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
