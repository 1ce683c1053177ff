"""Cross-fades the class scores of overlapping tiles, in a band along the middle of each overlap.

Beyond that band a tile has too little context and is not used. Only the bands wait in memory for
the next tile or row of tiles; every other pixel is final at once.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from ...tiles import Tiling, Window

MAX_FADE = 64

Scores = Any  # classes x h x w: a float32 array, or a tensor on any device


class Blender:
    """Takes an image's tiles row by row. A tile that has no valid pixel may be left out."""

    def __init__(self, tiling: Tiling, size: tuple[int, int]) -> None:
        self._size, self._fade = size, min(tiling.overlap // 2, MAX_FADE)
        self._used = [_used_parts(tiling.spans(length), self._fade) for length in size]
        self._rising = (np.arange(self._fade, dtype=np.float32) + 0.5) / self._fade
        # The faded band, by the corner at which the tile that needs it starts to be used.
        self._from_left: dict[tuple[int, int], Scores] = {}
        self._from_above: dict[tuple[int, int], Scores] = {}

    def add(self, tile: Window, scores: Scores) -> tuple[Window, Scores]:
        """The part of the image that this tile makes final, and its scores. Changes `scores`."""
        rows, columns = (used[span.start] for used, span in zip(self._used, tile, strict=True))
        scores = scores[:, _inside(rows, tile[0]), _inside(columns, tile[1])]
        top, left, fade = rows.start, columns.start, self._fade
        across = like(scores, self._rising)
        down = across[:, None]
        if (band := self._from_left.pop((top, left), None)) is not None:
            scores[:, :, :fade] = scores[:, :, :fade] * across + band
        if columns.stop < self._size[1]:
            self._from_left = {(top, columns.stop - fade): scores[:, :, -fade:] * (1 - across)}
            scores = scores[:, :, :-fade]
        if (band := self._from_above.pop((top, left), None)) is not None:
            scores[:, :fade] = scores[:, :fade] * down + band
        if rows.stop < self._size[0]:
            self._from_above[rows.stop - fade, left] = scores[:, -fade:] * (1 - down)
            scores = scores[:, :-fade]
        return (slice(top, top + scores.shape[1]), slice(left, left + scores.shape[2])), scores


def like(scores: Scores, values: np.ndarray) -> Scores:
    """`values` as an array or a tensor, whichever `scores` is."""
    return values if isinstance(scores, np.ndarray) else scores.new_tensor(values)


def _used_parts(spans: list[slice], fade: int) -> dict[int, slice]:
    """By each span's start: its part from the start of the band before to the end of the next."""
    bands = [(after.start + before.stop - fade) // 2 for before, after in pairwise(spans)]
    stops = [*(band + fade for band in bands), spans[-1].stop]
    return dict(zip((span.start for span in spans), map(slice, [0, *bands], stops), strict=True))


def _inside(part: slice, span: slice) -> slice:
    return slice(part.start - span.start, part.stop - span.start)
