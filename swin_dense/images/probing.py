"""Learning an image's size and kind, and whether it is whole, at the least cost."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from . import rle
from .channels import has_opaque_alpha
from .fingerprints import SOURCE_SIDE, Appearance, content_hash, shrink
from .orientation import swaps_axes, turn_pixels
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
    content_hash: str  # empty unless it was asked for
    appearance: Appearance | None = None  # None unless the probe was thorough
    ends_in_alpha: bool = False  # the last of `channels` is a TIFF's alpha, or opaque everywhere
    nodata: rle.Rle | None = None  # upright
    cut_out: bool = False  # a last channel that is not declared as alpha looks like one
    pages: int = 1
    unread_pages: int = 0


def probe_image(path: Path, max_pixels: int, *, thorough: bool, hashed: bool = False) -> ImageFacts:
    """What `read_image` would give, or its DataError.

    Unless `thorough`, a JPEG with a sound header and end, and a PNG with sound checksums, are
    not decoded.
    """
    with naming_faults(path):
        digest = content_hash(path) if hashed else ""
        if not is_tiff(path) and (facts := _probe_ordinary(path, max_pixels, thorough, digest)):
            return facts
    stored = decode(path, max_pixels)
    pixels, nodata = upright_pixels(stored)
    return ImageFacts(
        pixels.shape[1],
        pixels.shape[0],
        stored.orientation,
        channels=pixels.shape[2] + stored.ends_in_alpha,
        pixel_type=pixels.dtype.name,
        content_hash=digest,
        appearance=Appearance.of_pixels(pixels) if thorough else None,
        ends_in_alpha=stored.ends_in_alpha or has_opaque_alpha(pixels),
        nodata=None if nodata is None else rle.encode(nodata),
        cut_out=_is_cut_out(pixels),
        pages=stored.pages,
        unread_pages=stored.unread_pages,
    )


def _is_cut_out(pixels: np.ndarray) -> bool:
    if pixels.shape[2] not in (2, 4) or pixels.dtype.kind != "u":
        return False
    hidden = pixels[..., -1] == 0
    return bool(hidden.any() and (hidden | (pixels[..., -1] == np.iinfo(pixels.dtype).max)).all())


def _probe_ordinary(path: Path, max_pixels: int, thorough: bool, digest: str) -> ImageFacts | None:
    """None for a file that must be decoded in full."""
    appearance = None
    with open_header(path, max_pixels) as image:
        if image.mode not in ("L", "RGB") or "transparency" in image.info:
            return None
        (width, height), channels = image.size, len(image.mode)
        if image.format in ("JPEG", "MPO"):
            orientation = orientation_of(image) if image.info.keys() & _ORIENTED_BY else 1
            if thorough or not _ends_as_jpeg(image):
                # Every coefficient is read, at down to an eighth of the size.
                _, box = image.draft(None, (SOURCE_SIDE * 3 // 2,) * 2) or (None, None)
                small = turn_pixels(np.asarray(shrink(image, box)), orientation)
                appearance = Appearance.of_shrunk(Image.fromarray(small), min(width, height))
        elif image.format == "PNG" and not thorough and not is_deep_png(path):
            if b"eXIf" in (content := path.read_bytes()) or b"Raw profile type exif" in content:
                return None
            image.verify()
            orientation = 1
        else:
            return None
    if swaps_axes(orientation):
        width, height = height, width
    return ImageFacts(width, height, orientation, channels, "uint8", digest, appearance)


def _ends_as_jpeg(image: Image.Image) -> bool:
    assert isinstance(image, JpegImageFile) and image.fp
    image.fp.seek(-len(_JPEG_END), os.SEEK_END)
    return image.fp.read(len(_JPEG_END)) == _JPEG_END
