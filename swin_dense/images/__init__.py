"""Decoding and drawing of images, without torch."""

from .channels import match_channels
from .nodata import fill_nodata, split_nodata
from .reading import (
    IMAGE_SUFFIXES,
    MAX_CHANNELS,
    MAX_PIXELS,
    from_pillow_with_nodata,
    read_image,
    read_with_nodata,
)

__all__ = [
    "IMAGE_SUFFIXES",
    "MAX_CHANNELS",
    "MAX_PIXELS",
    "fill_nodata",
    "from_pillow_with_nodata",
    "match_channels",
    "read_image",
    "read_with_nodata",
    "split_nodata",
]
