"""Masks as polygons, with (0, 0) at the top left corner of the top left pixel."""

from typing import Any

import numpy as np
import shapely
from shapely.ops import orient

from . import rle

Shape = Any  # a shapely Polygon or MultiPolygon

LEAST_IOU = 0.98
_TOLERANCES = (2, 1, 0.75)  # in pixels; the last just straightens a diagonal's steps


def exact_outline(patch: rle.Patch) -> Shape:
    """Along the pixels' edges. Parts that touch only at a corner are separate."""
    padded = np.pad(patch.pixels, ((0, 0), (1, 1)))
    rows, edges = np.nonzero(padded[:, 1:] != padded[:, :-1])
    rows, edges = rows[::2] + patch.y, edges + patch.x
    return shapely.union_all(shapely.box(edges[::2], rows, edges[1::2], rows + 1)).simplify(0)


def editable_outline(patch: rle.Patch) -> Shape:
    """With few enough points to edit, yet within `LEAST_IOU` of the mask as COCO fills it."""
    exact = exact_outline(patch)
    for tolerance in _TOLERANCES:
        shape = exact.simplify(tolerance)
        ring = (single_ring(shape) - (patch.x, patch.y)).ravel().tolist()
        filled = rle.decode(rle.to_rle([ring], *patch.pixels.shape))
        if (filled & patch.pixels).sum() >= LEAST_IOU * (filled | patch.pixels).sum():
            return shape
    return exact


def has_holes(shape: Shape) -> bool:
    return bool(shapely.get_num_interior_rings(shapely.get_parts(shape)).any())


def rings_of(shape: Shape) -> list[np.ndarray]:
    """The N x 2 points of each part and hole. Holes run the other way round."""
    rings = shapely.get_rings(shapely.get_parts(orient(shape)))
    return [shapely.get_coordinates(ring)[:-1] for ring in rings]


def single_ring(shape: Shape) -> np.ndarray:
    """One ring that encloses the same pixels: it visits parts and holes by cuts of no width."""
    main, *others = sorted(rings_of(shape), key=len, reverse=True)
    path = [[point[None]] for point in main]
    for ring in others:
        start = np.square(main - ring.mean(axis=0)).sum(axis=1).argmin()
        ring = np.roll(ring, -np.square(ring - main[start]).sum(axis=1).argmin(), axis=0)
        path[start] += [ring, ring[:1], main[start, None]]
    return np.concatenate([points for stop in path for points in stop])
