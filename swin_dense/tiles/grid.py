"""Where the tiles of an image lie."""

from dataclasses import dataclass
from itertools import product
from math import ceil

from ..errors import ConfigError
from ..messages import option

MIN_TILE = 32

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
