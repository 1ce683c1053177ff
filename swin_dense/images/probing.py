"""Learning an image's size and kind, and whether it is whole, at the least cost."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from . import rle
from .channels import has_opaque_alpha
from .nodata import untagged_marker
from .orientation import swaps_axes
from .reading import (
    decode,
    is_deep_png,
    is_tiff,
    naming_faults,
    open_header,
    orientation_of,
    upright_pixels,
)

_JPEG_END = b"\xff\xd9"
_ORIENTED_BY = {"exif", "xmp", "XML:com.adobe.xmp"}


@dataclass(frozen=True, slots=True)
class ImageFacts:
    width: int  # upright
    height: int
    orientation: int
    channels: int
    pixel_type: str
    opaque_last_channel: bool = False
    transparent: bool = False
    nodata: rle.Rle | None = None  # upright
    untagged_marker: int | None = None
    cut_out: bool = False  # the last of two or four channels is only transparent or opaque
    pages: int = 1
    unread_pages: int = 0


def probe_image(path: Path, max_pixels: int, *, thorough: bool) -> ImageFacts:
    """What `read_image` would give, or its DataError.

    Unless `thorough`, a JPEG with a sound header and end, and a PNG with sound checksums, are
    not decoded.
    """
    with naming_faults(path):
        facts = None if is_tiff(path) else _probe_ordinary(path, max_pixels, thorough)
    if facts:
        return facts
    stored = decode(path, max_pixels)
    (pixels, nodata), alpha = upright_pixels(stored), stored.alpha
    height, width, channels = pixels.shape
    return ImageFacts(
        width,
        height,
        stored.orientation,
        channels=channels,
        pixel_type=pixels.dtype.name,
        opaque_last_channel=has_opaque_alpha(pixels),
        transparent=alpha is not None and bool(alpha.min() < np.iinfo(alpha.dtype).max),
        nodata=None if nodata is None else rle.encode(nodata),
        untagged_marker=untagged_marker(pixels),
        cut_out=_is_cut_out(pixels),
        pages=stored.pages,
        unread_pages=stored.unread_pages,
    )


def _is_cut_out(pixels: np.ndarray) -> bool:
    if pixels.shape[2] not in (2, 4) or pixels.dtype.kind != "u":
        return False
    hidden = pixels[..., -1] == 0
    return bool(hidden.any() and (hidden | (pixels[..., -1] == np.iinfo(pixels.dtype).max)).all())


def _probe_ordinary(path: Path, max_pixels: int, thorough: bool) -> ImageFacts | None:
    with open_header(path, max_pixels) as image:
        if image.mode not in ("L", "RGB"):
            return None
        (width, height), channels = image.size, len(image.mode)
        if image.format in ("JPEG", "MPO"):
            orientation = orientation_of(image) if image.info.keys() & _ORIENTED_BY else 1
            if thorough or not _ends_as_jpeg(image):
                image.draft(None, (1, 1))  # every coefficient is read, at an eighth of the size
                image.load()
        elif image.format == "PNG" and not thorough and not is_deep_png(path):
            if b"eXIf" in (content := path.read_bytes()) or b"Raw profile type exif" in content:
                return None
            image.verify()
            orientation = 1
        else:
            return None
    return ImageFacts(*_upright(width, height, orientation), channels=channels, pixel_type="uint8")


def _ends_as_jpeg(image: Image.Image) -> bool:
    assert isinstance(image, JpegImageFile) and image.fp
    image.fp.seek(-len(_JPEG_END), os.SEEK_END)
    return image.fp.read(len(_JPEG_END)) == _JPEG_END


def _upright(width: int, height: int, orientation: int) -> tuple[int, int, int]:
    return (height, width, orientation) if swaps_axes(orientation) else (width, height, orientation)
