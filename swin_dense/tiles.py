"""Where the tiles of an image lie, which of them an epoch trains on, and the objects in each.

For training, an image is divided into cells that are smaller than a tile. A tile lies anywhere
around its cell, so an epoch shows every pixel, and the next one cuts the objects elsewhere.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import ceil
from typing import Any, TypeVar

import numpy as np

from .errors import ConfigError
from .messages import option

MIN_TILE = 32
EMPTY_PER_FULL = 0.5  # so at most a third of an epoch is empty
LEAST_SHARE = 0.25  # of an object, for its part in a tile to be a target

Cell = TypeVar("Cell")
Window = tuple[slice, slice]  # rows and columns


@dataclass(frozen=True)
class Tiling:
    size: int
    overlap: int

    @classmethod
    def of(cls, size: int, overlap: int | None = None) -> "Tiling":
        if size < MIN_TILE:
            raise ConfigError(
                f"{option('tile', size)} is too small: a tile needs at least {MIN_TILE} pixels."
            )
        overlap = size // 4 if overlap is None else overlap
        if not 8 <= overlap <= size // 2:
            raise ConfigError(
                f"{option('tile_overlap', overlap)} cannot be used: "
                f"give from 8 pixels to half the tile ({size // 2})."
            )
        return cls(size, overlap)

    def spans(self, length: int) -> list[slice]:
        """The fewest full tiles that overlap by at least `overlap`, evenly spread."""
        if length <= self.size:
            return [slice(0, length)]
        steps = ceil((length - self.size) / (self.size - self.overlap))
        starts = ((length - self.size) * step // steps for step in range(steps + 1))
        return [slice(start, start + self.size) for start in starts]

    def windows(self, size: tuple[int, int]) -> list[Window]:
        """The tiles of an image of this height and width, row by row."""
        return list(product(self.spans(size[0]), self.spans(size[1])))


def cells_of(size: tuple[int, int], tiling: Tiling) -> list[Window]:
    def spans(length: int) -> list[slice]:
        count = 1 if length <= tiling.size else ceil(length / (tiling.size - tiling.overlap))
        return [slice(*edges) for edges in pairwise(length * i // count for i in range(count + 1))]

    return list(product(spans(size[0]), spans(size[1])))


def tile_around(cell: Window, size: tuple[int, int], tile: int, place: Sequence[float]) -> Window:
    """One of the tiles that hold `cell`. `place` chooses, with a number in [0, 1) for each axis."""

    def span(inner: slice, length: int, share: float) -> slice:
        first, last = max(0, inner.stop - tile), min(inner.start, max(0, length - tile))
        start = first + int(share * (last - first + 1))
        return slice(start, min(start + tile, length))

    rows, columns = map(span, cell, size, place)
    return rows, columns


def epoch_of(full: Sequence[Cell], empty: Sequence[Cell]) -> list[Sequence[Cell]]:
    """For each sample of an epoch, the cells to choose from. Surplus empty cells take turns."""
    samples = min(len(empty), ceil(EMPTY_PER_FULL * len(full)) or len(empty))
    return [*([cell] for cell in full), *(empty[i::samples] for i in range(samples))]


def touching(boxes: np.ndarray, window: Window) -> np.ndarray:
    rows, columns = window
    starts, stops = (columns.start, rows.start), (columns.stop, rows.stop)
    return np.all((boxes[:, 2:] > starts) & (boxes[:, :2] < stops), axis=1)


def part_in_tile(
    instance: Mapping[str, Any], window: Window, size: tuple[int, int], tiling: Tiling
) -> dict[str, Any] | None:
    """An object in mmdet's form, as a tile shows it. None if its mask misses the tile.

    A cut object's box fits what is left of its mask. A sliver is neither target nor background:
    it cannot be recognised, and in prediction the next tile shows more of it.
    """
    from .images import rle  # on use: `swin_dense.openmmlab` imports this with only mmengine

    rows, columns = window
    origin, extent = (columns.start, rows.start), (columns.stop, rows.stop)
    whole = np.reshape(instance["bbox"], (2, 2)).astype(float)
    box = whole.clip(origin, extent)
    is_cut = bool((box != whole.clip(0, size[::-1])).any())
    share = np.prod(box[1] - box[0]) / max(np.prod(whole[1] - whole[0]), 1e-9)
    box -= origin
    part = dict(instance)
    if instance.get("mask"):
        patch = rle.Patch.from_rle(rle.to_rle(instance["mask"], *size))
        part["mask"] = rle.encode(patch.within(*origin, *extent))
        if is_cut:
            if not (area := rle.area(part["mask"])):
                return None
            x, y, width, height = rle.bounds(part["mask"])
            box, share = np.array([[x, y], [x + width, y + height]]), area / patch.pixels.sum()
    # Stitching needs the parts of a large object, however small a share of it they are.
    cut_sides = (box[1] - box[0])[((whole[0] < origin) | (whole[1] > extent))]
    if is_cut and share < LEAST_SHARE and cut_sides.max() < tiling.overlap:
        part["ignore_flag"] = 1
    return {**part, "bbox": box.ravel().tolist()}
