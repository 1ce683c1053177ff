"""What is in a label image: its values, whether they number objects, and whether its edges blur."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..images.reading import Stored, decode
from .description import MAX_IMAGE_PIXELS

GREY = 0x010101
NO_VALUE = -1  # what NaN, and a negative no-data value, read as

_MOST_VALUES = 1024
_JPEG_NOISE = 0.12  # of the full level


@dataclass(frozen=True)
class MaskContent:
    size: tuple[int, int]  # width and height as stored
    orientation: int
    indices: dict[int, int] | None  # pixels for each index or grey level; None for colour
    colours: dict[int, int] | None  # pixels for each 0xRRGGBB; None for more than 8 bits
    palette: dict[int, int]  # the colour of each index in use
    nodata: float | None = None  # the value that the file's tag declares as no label


@dataclass(frozen=True)
class TwoTone:
    """Masks of one colour on black, with shades between the two."""

    colour: tuple[float, ...]
    noise: float  # how far an even area may lie from either, as a share of the colour's level

    @property
    def cut(self) -> float:
        return max(self.colour) / 2


def mask_values(stored: Stored, by_colour: bool, cut: float | None = None) -> np.ndarray:
    """HxW: each pixel's index or grey level, or its colour as 0xRRGGBB. Transparent is 0."""
    pixels = stored.pixels
    if cut is not None:
        values = (_colours(stored).max(axis=2) > cut) * np.uint8(255)
    elif not by_colour:
        values = pixels[..., 0]
    elif stored.palette is not None:
        values = _packed(stored.palette)[pixels[..., 0]]
    else:
        values = _packed(pixels if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]])
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < 2**31, values, NO_VALUE)
    if stored.alpha is None:
        return values
    painted = values[stored.alpha > 0]
    soft_brush = painted.size and not np.ptp(painted)  # one colour, which fades at its edges
    return np.where(stored.alpha > (stored.alpha.max() / 2 if soft_brush else 0), values, 0)


def read_values(path: Path) -> tuple[Stored, np.ndarray]:
    """A mask's values, by colour unless it is grey or has a palette. Raises DataError."""
    stored = decode(path, MAX_IMAGE_PIXELS)
    pixels = stored.pixels
    channels = pixels.shape[2]
    if stored.pages > 1 or channels > 4 or (channels == 2 and np.ptp(pixels[..., 1])):
        raise DataError(f"{path} has {channels} channels or pages, where a mask has one.")
    values = mask_values(stored, _is_colour(stored))
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise DataError(f"{path} holds fractions, not class numbers.")
    return stored, values


def read_mask_content(
    path: Path, tone: TwoTone | None = None, nodata: np.ndarray | None = None
) -> MaskContent | str:
    """The mask's content, or what is wrong with it. Where its image is `nodata`, none counts."""
    try:
        if tone is None:
            stored, values = read_values(path)
        else:
            stored = decode(path, MAX_IMAGE_PIXELS)
            values = mask_values(stored, False, tone.cut)
            if not _has_two_tones(_colours(stored), tone):
                return f"{path} has a third class, where the other masks have two and soft edges."
    except DataError as error:
        return str(error)
    size, orientation = values.shape[::-1], stored.orientation
    counts = _count(values if nodata is None or nodata.shape != values.shape else values[~nodata])
    if len(counts) > _MOST_VALUES:
        return f"{path} has {len(counts):,} different values: it is a picture, or was smoothed."
    if _is_colour(stored) and not tone:
        return MaskContent(size, orientation, None, counts, {})
    if stored.palette is None or tone:
        greys = {level * GREY: n for level, n in counts.items()} if values.itemsize == 1 else None
        return MaskContent(size, orientation, counts, greys, {}, stored.nodata_value)
    packed = _packed(stored.palette)
    palette = {index: int(packed[index]) for index in counts}
    colours: Counter[int] = Counter()
    for index, count in counts.items():
        colours[palette[index]] += count
    return MaskContent(size, orientation, counts, colours, palette, stored.nodata_value)


def find_two_tones(paths: Sequence[Path]) -> TwoTone | None:
    """How to cut these masks, if they are two classes that JPEG or smoothing has blurred."""
    import cv2

    masks = _some_pixels(paths)
    if not masks or len({mask.shape[2] for mask in masks}) > 1:
        return None
    levels = np.unique(np.concatenate([np.unique(mask.max(axis=2)) for mask in masks]))
    top = float(levels[-1])
    # JPEG, also when saved again as PNG, leaves levels just below the top.
    noisy = any(map(is_jpeg, paths)) or (levels > 0.96 * top).sum() > 1
    if len(levels) < (3 if noisy else 4) or 1 < top < 64 or not top > 0:
        return None
    bright = np.concatenate([mask[mask.max(axis=2) > 0.75 * top] for mask in masks])
    colour = np.median(bright, axis=0)
    if np.ptp(colour) < _JPEG_NOISE * top and 200 <= top <= 255:
        colour[:] = 255  # thin lines never reach their full level
    noisy = noisy or top == 1
    tone = TwoTone(tuple(colour.tolist()), _JPEG_NOISE if noisy else 0)
    between = sloping = 0
    for mask in masks:
        level, around = mask.max(axis=2), np.ones((3, 3), np.uint8)
        middle = np.abs(level / top - 0.5) < 0.5 - _JPEG_NOISE
        between += middle.sum()
        sloping += (
            middle & (cv2.erode(level, around) < level) & (level < cv2.dilate(level, around))
        ).sum()
    # A shade lies on a slope. A class of thin lines is a ridge.
    blurred = sloping > between / 2 or (noisy and not between)
    return tone if blurred and all(_has_two_tones(mask, tone) for mask in masks) else None


def count_shades(paths: Sequence[Path]) -> int:
    """How many more values never fill 3x3 pixels in these masks than do."""
    seen, solid = set[float](), set[float]()
    for mask in _some_pixels(paths):
        values = mask @ np.array([65536.0, 256.0, 1.0])[-mask.shape[2] :]
        seen.update(np.unique(values))
        solid.update(np.unique(values[_is_even(mask, 0)]))
    return len(seen) - 2 * len(solid) if solid else 0


def may_be_ids(masks: Sequence[Collection[Hashable]]) -> bool:
    """Whether each mask's values are the first few of one series, or mostly its own."""
    values = Counter(value for mask in masks for value in mask)
    first = [value for value, _ in values.most_common()]
    counting = sum(set(mask) == set(first[: len(mask)]) for mask in masks)
    return counting >= 0.8 * len(masks) or values.total() < 1.5 * len(values)


def region_areas(mask: np.ndarray) -> np.ndarray:
    """The pixels in each connected region of a boolean mask, largest first."""
    import cv2

    stats = cv2.connectedComponentsWithStats(np.ascontiguousarray(mask, np.uint8))[2]
    return np.sort(stats[1:, cv2.CC_STAT_AREA])[::-1]


def _has_two_tones(mask: np.ndarray, tone: TwoTone) -> bool:
    """Whether the even areas are all black or of the one colour."""
    import cv2

    level, colour = max(tone.colour), np.array(tone.colour, np.float32)
    even = mask[_is_even(mask, level / 100 if tone.noise else 0)]
    off = np.minimum(np.abs(even).max(axis=1), np.abs(even - colour).max(axis=1))
    third = (off > tone.noise * level).sum()
    if np.ptp(mask, axis=2).any():  # JPEG leaves few even pixels in a small area of another hue
        hue = np.abs(mask - mask.max(axis=2, keepdims=True) * colour / level).max(axis=2)
        third += cv2.erode((hue > level / 3).astype(np.uint8), np.ones((5, 5), np.uint8)).sum()
    shaded = (np.abs(mask.max(axis=2) / level - 0.5) < 0.5 - _JPEG_NOISE).sum()
    return bool(third <= (max(16, shaded / 100) if tone.noise else 0))  # a wide blur has flat spots


def _is_even(mask: np.ndarray, tolerance: float) -> np.ndarray:
    import cv2

    around = np.ones((3, 3), np.uint8)
    spread = cv2.morphologyEx(mask.astype(np.float32), cv2.MORPH_GRADIENT, around)
    return np.atleast_3d(spread).max(axis=2) <= tolerance


def _some_pixels(paths: Sequence[Path]) -> list[np.ndarray]:
    """As float32, with grey in one channel. Files that cannot be read are reported elsewhere."""
    masks = []
    for path in paths:
        try:
            mask = _colours(decode(path, MAX_IMAGE_PIXELS))
        except DataError:
            continue
        masks.append(np.nan_to_num(mask[:2048, :2048].astype(np.float32)))
    if all(not np.ptp(mask, axis=2).any() for mask in masks):
        return [np.ascontiguousarray(mask[..., :1]) for mask in masks]
    return [mask if mask.shape[2] == 3 else mask[..., [0, 0, 0]] for mask in masks]


def _colours(stored: Stored) -> np.ndarray:
    """HxWx1 or HxWx3, as a viewer shows them."""
    pixels = stored.pixels
    if stored.palette is not None:
        return stored.palette[pixels[..., 0]]
    return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]


def _is_colour(stored: Stored) -> bool:
    pixels = stored.pixels
    return pixels.shape[2] >= 3 and not (pixels[..., 1:3] == pixels[..., :1]).all()


def is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg")


def _packed(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _count(values: np.ndarray) -> dict[int, int]:
    # Masks are long runs, so counting the runs is quicker than counting the pixels.
    flat = values.ravel()
    starts = np.flatnonzero(np.append(flat.size > 0, flat[1:] != flat[:-1]))
    found, which = np.unique(flat[starts], return_inverse=True)
    pixels = np.bincount(which, weights=np.diff(starts, append=len(flat)))
    return {int(value): int(count) for value, count in zip(found, pixels, strict=True)}
