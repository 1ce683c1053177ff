"""One decoder for checking, training and prediction. A file's content decides, not its suffix."""

import io
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from ..errors import DataError, UserError
from .channels import match_channels
from .nodata import fill_hidden, is_transparency, split_nodata
from .orientation import EXIF_ORIENTATION, known_orientation, turn_pixels

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif"}
    | {".pgm", ".ppm", ".pbm"}
)
MAX_PIXELS = 400_000_000
MAX_CHANNELS = 64

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# `Image.open` has a process-wide size limit, which aerial images pass. Its plugins have none.
_PLUGINS: dict[bytes, Callable[[Any], Image.Image]] = {
    b"\xff\xd8\xff": JpegImageFile,
    b"\x89PNG": PngImageFile,
    b"BM": BmpImageFile,
    b"RIFF": WebPImageFile,
    b"GIF8": GifImageFile,
    b"P": PpmImageFile,
    **dict.fromkeys(_TIFF_SIGNATURES, TiffImageFile),
}
_PNG_BIT_DEPTH_OFFSET = 24
_MIN_IS_BLACK, _RGB, _PALETTE, _YCBCR = 1, 2, 3, 6  # TIFF's colour models
_TIFF_JPEG, _GDAL_NODATA = 7, 42113
_TIFF_ALPHA = {1, 2}  # kinds of extra sample: premultiplied, and not

# tifffile logs an error, for each file, about GDAL's usual no-data value. The tag is parsed here.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in str(record.msg))


@dataclass(frozen=True)
class Stored:
    """Pixels as the file holds them: HxWxC, not yet upright, in the file's sample type."""

    pixels: np.ndarray
    orientation: int
    alpha: np.ndarray | None = None  # HxW; a TIFF's stays in `pixels`
    palette: np.ndarray | None = None  # Nx3; `pixels` then holds indices into it
    nodata_value: float | None = None
    masked: np.ndarray | None = None  # HxW, hidden by a TIFF's mask or by a transparent colour
    pages: int = 1  # of a TIFF: those read as channels
    unread_pages: int = 0  # further pages or frames
    ends_in_alpha: bool = False  # the last channel of a TIFF's `pixels` is its alpha


def read_image(path: str | os.PathLike[str], channels: int | None = None) -> np.ndarray:
    """An upright HxWxC array of uint8, uint16 or float32, with colour in RGB order.

    Alpha is not a channel: what it hides is no-data. No-data pixels are filled.
    With `channels`, the result goes through `match_channels`.
    """
    return read_with_nodata(path, channels)[0]


def read_with_nodata(
    path: str | os.PathLike[str], channels: int | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """What `read_image` gives, and its no-data pixels as HxW booleans, or None if it has none."""
    image, nodata = upright_pixels(decode(Path(path)), channels)
    return image if channels is None else match_channels(image, channels, path), nodata


def from_pillow_with_nodata(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """What `read_with_nodata` gives, for an image that is already open."""
    with naming_faults(Path(getattr(image, "filename", "") or "The image")):
        return upright_pixels(_decode_with_pillow(image))


def upright_pixels(
    stored: Stored, channels: int | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The image and its no-data. For a model of as many `channels`, a TIFF's alpha is data."""
    pixels, hidden = stored.pixels, stored.masked
    alpha = stored.alpha
    if stored.ends_in_alpha and channels != pixels.shape[2]:
        pixels, alpha = pixels[..., :-1], pixels[..., -1]
    if alpha is not None:
        hidden = alpha == 0 if hidden is None else hidden | (alpha == 0)
    image, nodata = split_nodata(pixels, stored.nodata_value)
    if stored.palette is not None:
        image = stored.palette[pixels[..., 0]]
    if hidden is not None and hidden.any():
        nodata = hidden if nodata is None else nodata | hidden
        image = fill_hidden(image, nodata)
    turn = stored.orientation
    return turn_pixels(image, turn), None if nodata is None else turn_pixels(nodata, turn)


def decode(path: Path, max_pixels: int = MAX_PIXELS) -> Stored:
    with naming_faults(path):
        if is_tiff(path) and (tiff := _decode_tiff(path, max_pixels)):
            return tiff
        with open_header(path, max_pixels) as image:
            if image.format == "PNG" and image.mode in ("RGB", "RGBA") and is_deep_png(path):
                return _decode_deep_png(path, image)
            stored = _decode_with_pillow(image)
            return replace(stored, unread_pages=getattr(image, "n_frames", 1) - 1)


def open_header(path: Path, max_pixels: int) -> Image.Image:
    image = _plugin_for(_first_bytes(path), path)(str(path))
    try:
        _check_size(path, image.width, image.height, 1, max_pixels)
    except DataError:
        image.close()
        raise
    return image


def stated_shape(source: Path | bytes) -> tuple[int, int, int]:
    """The height, width and channels that decoding would take room for, from the header alone."""
    name = source if isinstance(source, Path) else Path("The image")
    with (
        naming_faults(name),
        source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file,
    ):
        start = file.read(32)
        file.seek(0)
        if start.startswith(_TIFF_SIGNATURES):
            import tifffile

            with tifffile.TiffFile(file) as tiff:
                height, width, channels, _ = _tiff_layout(tiff.series[0], name)
                page = tiff.series[0].keyframe
                return max(height, page.tilelength), max(width, page.tilewidth), channels
        image = _plugin_for(start, name)(file)
        return image.height, image.width, len(image.getbands())


def _plugin_for(start: bytes, name: Path) -> Callable[[Any], Image.Image]:
    plugin = next((_PLUGINS[mark] for mark in _PLUGINS if start.startswith(mark)), None)
    if plugin is None:
        cause = "is damaged or not an image" if start else "is empty"
        raise DataError(f"{name} {cause}. Replace it with a JPEG, PNG, TIFF, BMP or WebP file.")
    return plugin


def is_tiff(path: Path) -> bool:
    return _first_bytes(path).startswith(_TIFF_SIGNATURES)


def is_deep_png(path: Path) -> bool:
    return _first_bytes(path)[_PNG_BIT_DEPTH_OFFSET] == 16


def orientation_of(image: Image.Image) -> int:
    return known_orientation(image.getexif().get(EXIF_ORIENTATION))


@contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """Turn whatever a decoder raises on a damaged file into a DataError that names the file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except FileNotFoundError:
        raise DataError(f"{path} does not exist.") from None
    except Image.DecompressionBombError:
        raise DataError(f"{path} is too large for its format. Save it as PNG.") from None
    except Exception as error:  # codecs raise OSError, ValueError, SyntaxError, struct.error...
        raise DataError(f"{path} cannot be read ({error}). Replace or remove it.") from None


def _first_bytes(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(32)


def _check_size(path: Path, width: int, height: int, channels: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise DataError(
            f"{path} is {width}x{height}, past the limit of {max_pixels // 10**6} megapixels. "
            "Cut it into tiles or scale it down."
        )
    if channels > MAX_CHANNELS:
        raise DataError(
            f"{path} has {channels} channels or pages, past the limit of {MAX_CHANNELS}. "
            "Keep the channels that matter, or save each page as an image."
        )


def _decode_with_pillow(image: Image.Image) -> Stored:
    image.load()
    orientation = orientation_of(image)  # after loading, which turns a TIFF and clears its tag
    masked = None
    if "transparency" in image.info and image.mode in ("P", "L", "RGB"):
        masked = np.array(image.convert("RGBA").getchannel("A")) == 0
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
        palette[: len(colours)] = colours
        return Stored(np.array(image)[..., None], orientation, palette=palette, masked=masked)
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode in ("CMYK", "YCbCr", "LAB", "PA"):
        image = image.convert("RGB")
    pixels = np.atleast_3d(np.array(image))
    if image.mode.startswith("I"):  # 16-bit grey, which older Pillows widen to int32
        pixels = pixels.astype(np.uint16)
    if image.mode in ("RGBA", "LA"):
        return Stored(pixels[..., :-1], orientation, alpha=pixels[..., -1])
    return Stored(pixels, orientation, masked=masked)


def _decode_deep_png(path: Path, header: Image.Image) -> Stored:
    """Pillow would keep only the upper 8 bits of 16-bit colour."""
    import cv2

    header.load()  # names the damage, where OpenCV only returns None
    bgr = np.asarray(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED))
    alpha = bgr[..., 3] if bgr.shape[2] == 4 else None
    return Stored(bgr[..., 2::-1], orientation_of(header), alpha=alpha)


def _tiff_layout(series: Any, path: Path) -> tuple[int, int, int, bool]:
    """The height, width and channels, and whether the channels are the last axis."""
    shape, axes = tuple(series.shape), series.axes
    if len(shape) == 2:
        return shape[0], shape[1], 1, True
    if len(shape) != 3:
        raise DataError(f"{path} is a stack of shape {shape}. Save each frame as an image.")
    # An array saved without saying which axis holds the channels is taken for a pile of pages.
    if axes.endswith("S") or (axes[0] == "Q" and shape[2] < shape[0]):
        return shape[0], shape[1], shape[2], True
    return shape[1], shape[2], shape[0], False


def _decode_tiff(path: Path, max_pixels: int) -> Stored | None:
    """Any number of channels and any sample type. None for the colour models left to Pillow."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        as_rgb = (page.photometric, page.compression) == (_YCBCR, _TIFF_JPEG)
        known = as_rgb or page.photometric in (_MIN_IS_BLACK, _RGB, _PALETTE)
        if not known or page.bitspersample == 1:
            return None
        height, width, channels, channels_last = _tiff_layout(series, path)
        _check_size(path, width, height, channels, max_pixels)
        shape = (height, width, channels) if channels_last else (channels, height, width)
        pixels = series.asarray().reshape(shape)
        nodata = str(page.tags.valueof(_GDAL_NODATA, "")).strip().replace(",", ".")
        full_size = [each for each in tiff.pages if not each.aspage().is_reduced]
        masks = [each for each in full_size if each.aspage().is_mask]
        colours = page.colormap if page.photometric == _PALETTE else None
        pages = 1 if "S" in series.axes else channels
        pixels = pixels if channels_last else np.moveaxis(pixels, 0, -1)
        declares_alpha = channels > 1 and not _TIFF_ALPHA.isdisjoint(page.extrasamples[-1:])
        return Stored(
            pixels,
            known_orientation(page.tags.valueof(EXIF_ORIENTATION)),
            palette=None if colours is None else (colours.T >> 8).astype("u1"),
            nodata_value=float(nodata) if nodata else None,
            masked=masks[0].asarray() == 0 if masks and masks[0].shape == (height, width) else None,
            pages=min(pages, len(series.pages)),
            unread_pages=len(full_size) - len(masks) - len(series.pages),
            ends_in_alpha=declares_alpha and is_transparency(pixels[..., -1]),
        )
