"""Boxes and polygons, as COCO defines them."""

import math
from collections.abc import Sequence
from operator import mul

import numpy as np

from ..images import rle
from .description import Instance, Polygon

_ELLIPSE_POINTS = 48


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


def rotated(polygon: Polygon, angle: float, pivot: Sequence[float] | None = None) -> Polygon:
    """Turned clockwise on the screen by `angle` radians, about `pivot` or its mean point."""
    points = np.reshape(polygon, (-1, 2))
    centre = points.mean(axis=0) if pivot is None else np.array(pivot)
    cos, sin = math.cos(angle), math.sin(angle)
    turned = (points - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre
    return turned.round(2).ravel().tolist()


def ellipse(x: float, y: float, radius_x: float, radius_y: float, angle: float = 0) -> Polygon:
    steps = np.linspace(0, 2 * math.pi, _ELLIPSE_POINTS, endpoint=False)
    points = np.stack([x + radius_x * np.cos(steps), y + radius_y * np.sin(steps)], axis=1)
    polygon = points.ravel().tolist()
    return rotated(polygon, angle) if angle else polygon


def box_instance(
    name: str, box: list[float], angle: float = 0, pivot: Sequence[float] | None = None
) -> Instance:
    """A rotated box keeps its corners, from which the checks take the upright box around it."""
    if not angle:
        return Instance(name, box)
    return Instance(name, outline=[rotated(rectangle(box), angle, pivot)], rotated=True)


def box_of(instance: Instance) -> list[float]:
    """As the labels state it, before any check."""
    if isinstance(instance.outline, dict):
        return rle.bounds(instance.outline)
    polygons = [part for part in instance.outline or () if len(part) >= 6]
    return bounds(polygons) if polygons else instance.box or [0, 0, 0, 0]


def joined(parts: list[Instance], size: tuple[int, int] | None) -> Instance:
    """One object from a group of shapes, in an image of this width and height."""
    if len(parts) == 1:
        return parts[0]
    outlines = [part.outline for part in parts if part.outline and not part.rotated]
    if not outlines:
        return Instance(parts[0].name, bounds([rectangle(box_of(part)) for part in parts]))
    polygons = [each for outline in outlines if isinstance(outline, list) for each in outline]
    masks = [rle.decode(outline) for outline in outlines if isinstance(outline, dict)]
    if not masks or size is None:
        return Instance(parts[0].name, outline=polygons)
    masks.append(rle.decode(rle.to_rle(polygons, size[1], size[0])))
    return Instance(parts[0].name, outline=rle.encode(np.any(masks, axis=0)))


def has_inner_part(polygons: list[Polygon], size: tuple[int, int]) -> bool:
    """Whether the largest polygon covers another, as where a tool means it for a hole."""
    *others, outer = sorted(polygons, key=polygon_area)
    left, top, width, height = bounds([outer])
    for part in others:
        x, y, across, down = bounds([part])
        if left < x < x + across < left + width and top < y < y + down < top + height:
            both = rle.to_rle([outer, part], *size[::-1])
            if across * down >= 16 and both == rle.to_rle([outer], *size[::-1]):
                return True
    return False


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
