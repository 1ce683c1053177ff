"""Paths, PIL images and arrays as the pixels that training would have read."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import DataError
from ..images import MAX_CHANNELS, from_pillow, match_channels, read_image

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray

_DEPTHS = {"uint8": "8-bit", "uint16": "16-bit", "float32": "floating-point"}


def pixels_of(source: ImageSource, bands: int, pixel_type: str | None) -> np.ndarray:
    """H x W x `bands`, upright and in RGB order. `pixel_type` is that of the training images."""
    name = "The image"
    if isinstance(source, str | os.PathLike):
        name, pixels = str(source), read_image(Path(source))
    elif isinstance(source, Image.Image):
        pixels = from_pillow(source)
    elif isinstance(source, np.ndarray):
        pixels = _from_array(source, pixel_type)
    else:
        raise DataError(
            f"An image must be a path, a PIL image or a NumPy array, not {type(source).__name__}."
        )
    if pixel_type is not None and pixels.dtype != pixel_type:
        raise DataError(
            f"{name} has {_DEPTHS[pixels.dtype.name]} pixels, but the model was trained on "
            f"{_DEPTHS[pixel_type]} ones and would misread them. Convert it to {pixel_type}, "
            "with the range of the training images."
        )
    return match_channels(pixels, bands, name)


def _from_array(array: np.ndarray, pixel_type: str | None) -> np.ndarray:
    if array.ndim not in (2, 3) or array.size == 0 or array.dtype.kind not in "uif":
        raise DataError(
            "An image array must hold numbers, as height x width or height x width x bands. "
            f"This one is {array.dtype} of shape {array.shape}."
        )
    if (
        array.ndim == 3
        and array.shape[0] <= 4 < array.shape[1]
        and array.shape[2] > MAX_CHANNELS // 4
    ):
        raise DataError(
            f"The image array's shape is {array.shape}, with the bands first. "
            "Put them last: array.transpose(1, 2, 0)."
        )
    if array.dtype in (np.uint8, np.uint16):
        return array
    if array.dtype.kind != "f" and pixel_type in ("uint8", "uint16"):
        narrowed = array.astype(pixel_type)
        if (narrowed == array).all():  # Python's ints make int64 arrays
            return narrowed
    return np.nan_to_num(array.astype(np.float32), copy=False, posinf=0, neginf=0)
