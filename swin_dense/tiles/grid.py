"""Where tiles lie along one side of an image."""

from dataclasses import dataclass
from math import ceil

from ..errors import ConfigError

MIN_TILE = 32


@dataclass(frozen=True)
class Tiling:
    size: int
    overlap: int

    @classmethod
    def of(cls, size: int, overlap: int | None = None) -> "Tiling":
        if size < MIN_TILE:
            raise ConfigError(f"--tile is {size}; a tile needs at least {MIN_TILE} pixels.")
        overlap = size // 4 if overlap is None else overlap
        if not 8 <= overlap <= size // 2:
            raise ConfigError(
                f"--tile-overlap is {overlap}; give from 8 pixels to half the tile ({size // 2})."
            )
        return cls(size, overlap)

    def spans(self, length: int) -> list[slice]:
        """The fewest full tiles that overlap by at least `overlap`, evenly spread."""
        if length <= self.size:
            return [slice(0, length)]
        steps = ceil((length - self.size) / (self.size - self.overlap))
        starts = ((length - self.size) * step // steps for step in range(steps + 1))
        return [slice(start, start + self.size) for start in starts]
