"""Class colours, and 8-bit colour for images of any depth and number of channels."""

from functools import cache

import cv2
import numpy as np
from PIL import Image

Colour = tuple[int, int, int]

_FIRST_COLOURS = [(255, 64, 64), (0, 144, 255), (48, 208, 80), (255, 208, 0), (192, 80, 255)]
_STRIP_PIXELS = 1 << 20


@cache
def palette() -> np.ndarray:
    """256 RGB colours, each as far in CIELAB as it can be from those before it."""
    steps = np.arange(0, 256, 17, dtype=np.uint8)
    grid = np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(-1, 3)
    rgb = np.concatenate([np.array(_FIRST_COLOURS, np.uint8), grid])
    lab = cv2.cvtColor(rgb[None].astype(np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    # Dark, pale and grey colours vanish on a photo.
    visible = (lab[:, 0] > 42) & (lab[:, 0] < 92) & (np.hypot(lab[:, 1], lab[:, 2]) > 25)
    distance = np.where(visible, np.inf, 0.0)
    chosen = []
    for rank in range(256):
        index = rank if rank < len(_FIRST_COLOURS) else int(distance.argmax())
        distance = np.minimum(distance, np.linalg.norm(lab - lab[index], axis=1))
        chosen.append(index)
    return rgb[chosen]


def colour_of(index: int) -> Colour:
    red, green, blue = palette()[index % 256].tolist()
    return red, green, blue


def ink_on(background: Colour) -> Colour:
    """Black or white, whichever reads better on `background`."""
    red, green, blue = background
    return (0, 0, 0) if 0.299 * red + 0.587 * green + 0.114 * blue > 140 else (255, 255, 255)


def strips(height: int, width: int) -> list[slice]:
    """Runs of rows that are small enough to work on in floating point."""
    rows = max(1, _STRIP_PIXELS // width)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


def to_picture(pixels: np.ndarray) -> Image.Image:
    """An RGB picture of HxW or HxWxC pixels.

    It shows the first three channels, or the first as grey if there are fewer. Pixels deeper than
    8 bits are stretched, since a 12-bit sensor fills only the darkest sixteenth of 16 bits.
    """
    pixels = np.atleast_3d(pixels)
    height, width, channels = pixels.shape
    pixels = pixels[..., : 3 if channels >= 3 else 1]
    low, high = (0.0, 255.0) if pixels.dtype == np.uint8 else _visible_range(pixels)
    picture = Image.new("RGB", (width, height))
    for rows in strips(height, width):
        strip = pixels[rows]
        if strip.dtype != np.uint8:
            stretched = (np.nan_to_num(strip.astype(np.float32), nan=low) - low) / (high - low)
            strip = (stretched.clip(0, 1) * 255).round().astype(np.uint8)
        picture.paste(Image.fromarray(strip if channels >= 3 else strip[..., 0]), (0, rows.start))
    return picture


def _visible_range(pixels: np.ndarray) -> tuple[float, float]:
    step = max(1, min(pixels.shape[:2]) // 500)
    sample = pixels[::step, ::step].astype(np.float32)
    sample = sample[np.isfinite(sample)]
    if sample.size == 0:
        return 0.0, 1.0
    low, high = np.percentile(sample, [0.2, 99.8])
    if low == high:  # a few bright specks on an even ground
        low, high = sample.min(), sample.max()
    return (float(low), float(high)) if low < high else (float(low), float(low) + 1)
