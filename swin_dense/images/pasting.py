"""A mask head's small maps of probabilities as run-length masks of the whole image.

Down each column of pixels, a map that is stretched bilinearly over its box is a broken line with
one corner for each of the map's rows. The runs start and end where that line crosses the threshold,
so no pixel is ever computed.
"""

from itertools import pairwise

import numpy as np

from .rle import Rle, to_rle

_COLUMNS_AT_ONCE = 4096  # of all boxes together, so that their lines stay in cache


def paste_masks(
    maps: np.ndarray, boxes: np.ndarray, height: int, width: int, threshold: float
) -> list[Rle]:
    """Stretches each of the (N, h, w) maps over its xyxy box, and keeps what reaches the threshold.

    As in mmdet, a mask may reach one pixel past its box, and a side of no length reads the map's
    middle. A box that is not finite gives an empty mask.
    """
    boxes = np.where(np.isfinite(boxes).all(1, keepdims=True), boxes, -9).astype(np.float64)
    first = np.clip(np.floor(boxes[:, :2]) - 1, 0, (width, height)).astype(np.int64)
    last = np.clip(np.ceil(boxes[:, 2:]) + 1, first, (width, height)).astype(np.int64)
    flat = boxes[:, 2:] <= boxes[:, :2]
    if threshold <= 0:  # every pixel near the box
        maps, threshold, flat = np.ones_like(maps), 0.5, np.ones_like(flat)
    middle = 1e12  # a side this long reads the middle of its map at every pixel
    start, length = np.where(flat, -middle / 2, boxes[:, :2]), boxes[:, 2:] - boxes[:, :2]
    cell = np.where(flat, middle, length) / maps.shape[:0:-1]
    # The maps get a border of zeros. Their cell (0, 0) then has its centre at `origin`.
    columns = np.pad(maps.astype(np.float32).transpose(0, 2, 1), ((0, 0), (1, 1), (1, 1)))
    origin = start - cell / 2

    rounds = np.cumsum(last[:, 0] - first[:, 0]) // _COLUMNS_AT_ONCE
    cuts = [0, *(np.flatnonzero(np.diff(rounds)) + 1), len(boxes)]
    masks = []
    for some in (slice(*ends) for ends in pairwise(cuts)):
        owners, x, y = _edges(
            columns[some], origin[some], cell[some], first[some], last[some], threshold
        )
        # Two edges in one place cancel: a run has no pixel, or goes on in the next column.
        pixels = height * width
        edges, times = np.unique(owners * (pixels + 1) + x * height + y, return_counts=True)
        owners, edges = np.divmod(edges[times % 2 == 1], pixels + 1)
        bounds = np.searchsorted(owners, np.arange(some.stop - some.start + 1))
        for begin, end in pairwise(bounds):
            own = np.concatenate([[0], edges[begin:end], [pixels]])
            runs = (own[1:] - own[:-1]).tolist()
            counts = runs if runs[-1] else runs[:-1]
            masks.append(to_rle(dict(size=[height, width], counts=counts), height, width))
    return masks


def _edges(
    columns: np.ndarray,
    origin: np.ndarray,
    cell: np.ndarray,
    first: np.ndarray,
    last: np.ndarray,
    threshold: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mask, the column and the row of each pixel that differs from the one above it."""
    widths = last[:, 0] - first[:, 0]
    owner = np.repeat(np.arange(len(widths)), widths)
    x = np.arange(len(owner)) - np.repeat(np.cumsum(widths) - last[:, 0], widths)
    place = np.clip((x + 0.5 - origin[owner, 0]) / cell[owner, 0], 0, columns.shape[1] - 1)
    left = np.minimum(place.astype(np.int64), columns.shape[1] - 2)
    lines, right = columns[owner, left], columns[owner, left + 1]
    right -= lines
    right *= (place - left).astype(np.float32)[:, None]
    lines += right

    values = lines.ravel()
    inside = values >= threshold
    corner = np.flatnonzero(inside[1:] != inside[:-1])  # each line starts and ends outside
    above, below = values[corner].astype(np.float64), values[corner + 1]
    line, row = np.divmod(corner, columns.shape[2])
    owner = owner[line]
    share = np.nan_to_num((threshold - above) / (below - above))
    y = origin[owner, 1] + (row + share) * cell[owner, 1] - 0.5
    y = np.where(inside[corner], np.floor(y) + 1, np.ceil(y))
    return owner, x[line], np.clip(y, first[owner, 1], last[owner, 1]).astype(np.int64)
