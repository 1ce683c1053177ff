"""Decoding and drawing of images, without torch."""

from .channels import match_channels
from .reading import IMAGE_SUFFIXES, MAX_CHANNELS, MAX_PIXELS, from_pillow, read_image

__all__ = [
    "IMAGE_SUFFIXES",
    "MAX_CHANNELS",
    "MAX_PIXELS",
    "from_pillow",
    "match_channels",
    "read_image",
]
