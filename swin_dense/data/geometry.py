"""Boxes and polygons, as COCO defines them."""

import math
from operator import mul

import numpy as np

from .description import Polygon


def polygon_area(polygon: Polygon) -> float:
    xs, ys = polygon[0::2], polygon[1::2]
    forward = sum(map(mul, xs, ys[1:])) + xs[-1] * ys[0]
    backward = sum(map(mul, ys, xs[1:])) + ys[-1] * xs[0]
    return abs(forward - backward) / 2


def is_flat(polygon: Polygon) -> bool:
    """Whether all points lie on one line. A bow tie has no signed area either, but is not flat."""
    points = np.reshape(polygon, (-1, 2))
    return bool(np.linalg.matrix_rank(points - points[0], tol=1e-6) < 2)


def bounds(polygons: list[Polygon]) -> list[float]:
    """x, y, width, height."""
    flat = polygons[0] if len(polygons) == 1 else [value for part in polygons for value in part]
    xs, ys = flat[0::2], flat[1::2]
    left, top = min(xs), min(ys)
    return [left, top, max(xs) - left, max(ys) - top]


def rectangle(box: list[float]) -> Polygon:
    left, top, width, height = box
    return [left, top, left + width, top, left + width, top + height, left, top + height]


def around_turned(box: list[float], angle: float) -> list[float]:
    """The upright box around `box` after it has turned about its centre."""
    left, top, width, height = box
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    across, down = width * cos + height * sin, width * sin + height * cos
    return [left + (width - across) / 2, top + (height - down) / 2, across, down]


def clip_box(box: list[float], width: int, height: int) -> list[float]:
    left, top = max(box[0], 0), max(box[1], 0)
    return [left, top, min(box[0] + box[2], width) - left, min(box[1] + box[3], height) - top]


def clip_polygon(polygon: Polygon, width: int, height: int) -> Polygon:
    """The part inside the image (Sutherland and Hodgman), which may be empty."""
    points = list(zip(polygon[0::2], polygon[1::2], strict=True))
    for axis, edge, sign in ((0, 0, 1), (0, width, -1), (1, 0, 1), (1, height, -1)):
        kept: list[tuple[float, float]] = []
        for start, end in zip(points[-1:] + points[:-1], points, strict=True):
            before, after = sign * (start[axis] - edge), sign * (end[axis] - edge)
            if before * after < 0:
                other = start[1 - axis] + (end[1 - axis] - start[1 - axis]) * before / (
                    before - after
                )
                kept.append((other, edge) if axis else (edge, other))
            if after >= 0:
                kept.append(end)
        points = kept
    return [value for point in points for value in point]
