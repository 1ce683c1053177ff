"""Recognising an image under another name, also after it was encoded again or resized."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

HASH_SIDE = 16  # the perceptual hash has 256 bits
THUMBNAIL_SIDE = 16
SOURCE_SIDE = 4 * HASH_SIDE  # what the hash is computed from

_DETAIL_SIDE = 32
_SMOOTH = Image.Resampling.BILINEAR
_LUMA = np.array([0.299, 0.587, 0.114])
_JPEG_PIECE = 1 << 15
# JPEG at quality 30, or halving, changes at most 12 bits in photos and microscope images.
# Unrelated ones differ in 80 or more.
_COPY_BITS = 32


@dataclass(frozen=True, slots=True)
class Appearance:
    """What an upright image looks like."""

    perceptual_hash: int
    short_side: int  # of the image, in pixels
    thumbnail: np.ndarray  # grey
    detail: np.ndarray | None = None  # a larger one in colour, which is not stored with a run

    @classmethod
    def of_shrunk(cls, image: Image.Image, short_side: int) -> "Appearance":
        """`image` is what `shrink` gives."""
        import imagehash

        grey = image.convert("L")
        bits = np.packbits(imagehash.phash(grey, HASH_SIDE).hash).tobytes()
        thumbnail = np.asarray(grey.resize((THUMBNAIL_SIDE,) * 2, _SMOOTH))
        detail = np.asarray(image.resize((_DETAIL_SIDE,) * 2, _SMOOTH).convert("RGB"))
        return cls(int.from_bytes(bits, "big"), short_side, thumbnail, detail)

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> "Appearance":
        """For HxWxC pixels of any type. Deeper ones are stretched to 8 bits."""
        if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
            small = shrink(Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]))
        else:
            mean = Image.fromarray(pixels.mean(axis=2, dtype=np.float32))
            levels = np.asarray(mean.resize((SOURCE_SIDE,) * 2, _SMOOTH), float)
            levels = (levels - levels.min()) / (np.ptp(levels) or 1)
            small = Image.fromarray((np.nan_to_num(levels) * 255).round().astype(np.uint8))
        return cls.of_shrunk(small, min(pixels.shape[:2]))

    def hash_distance(self, other: "Appearance") -> int:
        return (self.perceptual_hash ^ other.perceptual_hash).bit_count()

    def is_copy_of(self, other: "Appearance") -> bool:
        """The hash alone cannot tell two parts on one belt apart, so the thumbnails must agree too.

        A thumbnail's pixel averages fewer of a small image's, and keeps more of JPEG's noise.
        """
        if self.hash_distance(other) > _COPY_BITS:
            return False
        if self.detail is None or other.detail is None:
            change = self.thumbnail.astype(np.int16) - other.thumbnail
        else:  # JPEG keeps colour at half the resolution, and more coarsely
            colours = self.detail.astype(np.int16) - other.detail
            change = np.maximum(np.abs(colours @ _LUMA), np.abs(colours).max(axis=2) / 3)
        tolerance = 3 + 24 * len(change) / min(self.short_side, other.short_side)
        return bool(np.abs(change).max() <= tolerance)


def shrink(image: Image.Image, box: tuple[float, float, float, float] | None = None) -> Image.Image:
    """The input of `Appearance.of_shrunk`, from all of an 8-bit image or its `box`."""
    return image.resize((SOURCE_SIDE, SOURCE_SIDE), _SMOOTH, box)


def content_hash(path: Path) -> str:
    """Equal for identical files. Of a large JPEG, the length, start and end stand for the whole.

    Any change to a JPEG's pixels shifts the bits after it, and COCO's are 19 GB to read in full.
    """
    with path.open("rb", buffering=0) as file:
        digest = hashlib.sha256(start := file.read(_JPEG_PIECE))
        if start.startswith(b"\xff\xd8") and len(start) == _JPEG_PIECE:
            digest.update(b"%d" % file.seek(-_JPEG_PIECE, os.SEEK_END))
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.hexdigest()[:16]
