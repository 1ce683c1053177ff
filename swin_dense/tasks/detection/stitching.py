"""Joins the objects found in overlapping tiles, so that one on a seam comes out once.

Two tiles are compared only inside the window that both saw: there the same object has the same
shape, however much of it each tile missed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import shapely

from ...images.rle import Patch
from ...tiles import Tiling, Window
from .result import Detections

SAME_OBJECT_IOU = 0.4
OTHER_CLASS_IOU = 0.75  # tiles that disagree on the class must agree closely on the shape
WHOLE_VIEW_IOU = 0.7
DUPLICATE_IOU = 0.5
COVERED_SHARE = 0.8


@dataclass(frozen=True)
class _Pieces:
    """What all tiles found. Boxes are in the image's coordinates, masks in their tile's."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    windows: np.ndarray  # the box of each piece's tile
    cut: np.ndarray  # whether it reaches a side of its tile where the image goes on
    masks: list[dict] | None

    def tile(self, index: int) -> tuple[int, int]:
        return int(self.windows[index, 0]), int(self.windows[index, 1])

    def patch(self, index: int) -> Patch:
        assert self.masks is not None
        patch, (x, y) = Patch.from_rle(self.masks[index]), self.tile(index)
        return Patch(patch.x + x, patch.y + y, patch.pixels)


def join_objects(
    found: Iterable[tuple[Window, Detections]],
    tiling: Tiling,
    size: tuple[int, int],
    class_names: tuple[str, ...],
) -> Detections:
    """Return the whole image's objects, given those of its tiles. Tiles may be left out."""
    height, width = size
    pieces = _collect_pieces(found, tiling, size)
    groups = [_best_view(group, pieces) for group in _group_pieces(pieces)]
    groups.sort(key=lambda group: -pieces.scores[group].max())
    boxes = np.array([_hull(pieces.boxes[group]) for group in groups], np.float32).reshape(-1, 4)
    leaders = np.array([group[pieces.scores[group].argmax()] for group in groups], np.int64)
    kept = np.flatnonzero(~_find_duplicates(groups, boxes, pieces.labels[leaders], pieces))
    masks = None
    if pieces.masks is not None:
        masks = [_union([pieces.patch(p) for p in groups[i]]).to_rle(height, width) for i in kept]
    return Detections(
        boxes=boxes[kept],
        scores=pieces.scores[leaders[kept]],
        labels=pieces.labels[leaders[kept]],
        masks=masks,
        class_names=class_names,
        height=height,
        width=width,
    )


def _collect_pieces(
    tiles: Iterable[tuple[Window, Detections]], tiling: Tiling, size: tuple[int, int]
) -> _Pieces:
    rows, columns = map(tiling.spans, size)
    margin = min(max(tiling.overlap // 8, 2), 16)  # boxes stop a little short of a tile's side
    none = np.zeros((0, 4), np.float32)
    arrays = [[none, none[:, 0], np.zeros(0, int), none.astype(int), np.zeros(0, bool)]]
    masks: list[dict] | None = []
    for (ys, xs), found in tiles:
        window = np.array([xs.start, ys.start, xs.stop, ys.stop])
        boxes = found.boxes + np.tile(window[:2], 2).astype(np.float32)
        cut_x, spare_x = _cut_along(boxes[:, 0], boxes[:, 2], columns, columns.index(xs), margin)
        cut_y, spare_y = _cut_along(boxes[:, 1], boxes[:, 3], rows, rows.index(ys), margin)
        kept = np.flatnonzero(~(spare_x | spare_y))
        windows = np.tile(window, (len(boxes), 1))
        fields = boxes, found.scores, found.labels, windows, cut_x | cut_y
        arrays.append([values[kept] for values in fields])
        if found.masks is None or masks is None:
            masks = None
        else:
            masks += [found.masks[i] for i in kept]
    boxes, scores, labels, windows, cut = map(np.concatenate, zip(*arrays, strict=True))
    return _Pieces(boxes, scores, labels, windows, cut, masks)


def _cut_along(
    starts: np.ndarray, stops: np.ndarray, spans: list[slice], index: int, margin: int
) -> tuple[np.ndarray, np.ndarray]:
    """Which boxes the tile cuts on this axis, and which of those the next tile sees all of."""
    cut, spare = np.zeros((2, len(starts)), bool)
    if index > 0:
        at_start = starts < spans[index].start + margin
        cut |= at_start
        spare |= at_start & (stops < spans[index - 1].stop - 2 * margin)
    if index + 1 < len(spans):
        at_stop = stops > spans[index].stop - margin
        cut |= at_stop
        spare |= at_stop & (starts > spans[index + 1].start + 2 * margin)
    return cut, spare


def _group_pieces(pieces: _Pieces) -> list[list[int]]:
    """Group the pieces by object, with at most one from a tile. The surest match comes first."""
    group_of = [{pieces.tile(index): index} for index in range(len(pieces.scores))]
    for _, a, b, needed in sorted(_candidate_pairs(pieces), reverse=True):
        first, second = group_of[a], group_of[b]
        if first.keys().isdisjoint(second) and _masks_agree(a, b, needed, pieces):
            first.update(second)
            for index in second.values():
                group_of[index] = first
    return [list(group.values()) for group in {id(g): g for g in group_of}.values()]


def _candidate_pairs(pieces: _Pieces) -> Iterator[tuple[float, int, int, float]]:
    """Yield (priority, piece, piece, the IoU that they need) where two may be one object."""
    for a, b in _touching_pairs(pieces.boxes):
        windows = _intersection(pieces.windows[a], pieces.windows[b])
        iou = _iou(_intersection(pieces.boxes[a], windows), _intersection(pieces.boxes[b], windows))
        same_class = pieces.labels[a] == pieces.labels[b]
        needed = np.where(same_class, SAME_OBJECT_IOU, OTHER_CLASS_IOU)
        # The boxes of a slanting object's two halves share little, though its masks agree.
        masks_decide = (pieces.masks is not None) & same_class & (pieces.cut[a] | pieces.cut[b])
        likely = iou >= np.where(masks_decide, needed / 4, needed)
        likely &= (pieces.windows[a] != pieces.windows[b]).any(axis=1)
        priority = same_class + iou * np.minimum(pieces.scores[a], pieces.scores[b])
        yield from zip(*(part[likely].tolist() for part in (priority, a, b, needed)), strict=True)


def _masks_agree(a: int, b: int, needed: float, pieces: _Pieces) -> bool:
    if pieces.masks is None:
        return True
    patches = pieces.patch(a), pieces.patch(b)
    window = _intersection(pieces.windows[a], pieces.windows[b])
    window = _intersection(window, _hull(np.array([patch.box for patch in patches])))
    first, second = (patch.within(*window.tolist()) for patch in patches)
    return bool(np.count_nonzero(first & second) >= needed * np.count_nonzero(first | second))


def _best_view(group: list[int], pieces: _Pieces) -> list[int]:
    """The surest piece that shows the whole object, or all of them if no tile saw it whole."""
    boxes = pieces.boxes[group]
    whole = ~pieces.cut[group]
    if not whole.all():
        whole &= _iou(boxes, _hull(boxes)) >= WHOLE_VIEW_IOU
    return (
        [group[int(np.where(whole, pieces.scores[group], -1).argmax())]] if whole.any() else group
    )


def _find_duplicates(
    groups: list[list[int]], boxes: np.ndarray, labels: np.ndarray, pieces: _Pieces
) -> np.ndarray:
    """Flag the duplicates and the cut-off parts of objects that no single tile's NMS could see.

    The objects are in order of falling score.
    """
    firsts = np.array([group[0] for group in groups], np.int64)
    single = np.array([len(group) == 1 for group in groups], bool)
    duplicate = np.zeros(len(groups), bool)
    for a, b in _touching_pairs(boxes):
        one_tile = (pieces.windows[firsts[a]] == pieces.windows[firsts[b]]).all(axis=1)
        covered = _area(_intersection(boxes[a], boxes[b])) >= COVERED_SHARE * _area(boxes[b])
        is_part = covered & single[b] & pieces.cut[firsts[b]]
        repeats = is_part | (_iou(boxes[a], boxes[b]) > DUPLICATE_IOU)
        repeats &= (labels[a] == labels[b]) & ~(one_tile & single[a] & single[b])
        for better, worse in zip(a[repeats], b[repeats], strict=True):
            duplicate[worse] |= not duplicate[better]
    return duplicate


def _touching_pairs(boxes: np.ndarray, batch: int = 512) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The pairs a < b of boxes that touch, in order of a, without comparing all with all."""
    shapes = shapely.box(*boxes.T)
    tree = shapely.STRtree(shapes)
    for start in range(0, len(boxes), batch):
        a, b = tree.query(shapes[start : start + batch])
        a = a + start
        yield a[a < b], b[a < b]


def _union(patches: list[Patch]) -> Patch:
    patches = [patch for patch in patches if patch.pixels.size] or patches
    x0, y0, x1, y1 = _hull(np.array([patch.box for patch in patches])).tolist()
    pixels = np.zeros((y1 - y0, x1 - x0), bool)
    for patch in patches:
        left, top, right, bottom = patch.box
        pixels[top - y0 : bottom - y0, left - x0 : right - x0] |= patch.pixels
    return Patch(x0, y0, pixels)


def _hull(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    starts = np.maximum(a[..., :2], b[..., :2])
    return np.concatenate([starts, np.maximum(starts, np.minimum(a[..., 2:], b[..., 2:]))], axis=-1)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(axis=-1)


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shared = _area(_intersection(a, b))
    return shared / np.maximum(_area(a) + _area(b) - shared, 1e-6)
