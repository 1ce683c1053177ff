"""A test pipeline's resizing steps, to the pixel, without torch or OpenMMLab."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np
from PIL import Image

_INTERPOLATIONS = dict(
    nearest=cv2.INTER_NEAREST,
    bilinear=cv2.INTER_LINEAR,
    bicubic=cv2.INTER_CUBIC,
    area=cv2.INTER_AREA,
    lanczos=cv2.INTER_LANCZOS4,
)
_LONGEST_ASPECT = 16  # as in CentralAreaCrop


def resizer_for(step: Mapping[str, Any]) -> Callable[[np.ndarray], np.ndarray] | None:
    """The step as a function of H x W x C pixels, or None if it is of another kind."""
    if step["type"] == "Resize" and step.get("backend", "cv2") == "cv2":
        return partial(_resized, step)
    if step["type"] == "CentralAreaCrop":
        return partial(_central_area, _pair(step["crop_size"]), step.get("fraction", 0.875))
    return None


def _resized(step: Mapping[str, Any], pixels: np.ndarray) -> np.ndarray:
    size = pixels.shape[1::-1]
    target = _pair(step["scale"]) if step.get("scale") else _scaled(size, step["scale_factor"])
    if step.get("keep_ratio"):
        target = _scaled(size, min(max(target) / max(size), min(target) / min(size)))
    interpolation = _INTERPOLATIONS[step.get("interpolation", "bilinear")]
    return np.atleast_3d(cv2.resize(pixels, target, interpolation=interpolation))


def _central_area(size: Sequence[int], fraction: float | None, pixels: np.ndarray) -> np.ndarray:
    if fraction is None:
        return _bicubic(pixels, size)
    short, wanted = min(pixels.shape[:2]), int(max(size) / fraction)
    pixels = _middle(pixels, [min(side, _LONGEST_ASPECT * short) for side in pixels.shape[:2]])
    return _middle(_bicubic(pixels, [wanted * side // short for side in pixels.shape[:2]]), size)


def _bicubic(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """torchvision's antialiased resizing is Pillow's."""
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0))
    resized = (plane.resize((size[1], size[0]), Image.Resampling.BICUBIC) for plane in planes)
    return np.dstack([np.asarray(plane) for plane in resized])


def _middle(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    top, left = (round((pixels.shape[axis] - size[axis]) / 2) for axis in (0, 1))
    return pixels[top : top + size[0], left : left + size[1]]


def _scaled(size: Sequence[int], factors: Any) -> tuple[int, ...]:
    return tuple(max(1, int(a * b + 0.5)) for a, b in zip(size, _pair(factors), strict=True))


def _pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value, value)
