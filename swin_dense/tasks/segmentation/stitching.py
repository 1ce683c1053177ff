"""From a segmentor's scores to a label map, never holding every class at full size.

150 classes on an 8000x4000 photo would be 19 GB. The arithmetic is mmseg's. Tensors stay on their
device until they are labels; arrays need no torch.
"""

import mmap
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any

import cv2
import numpy as np

from ...results import label_dtype
from ...tiles import Tiling, Window
from ..base import Request
from .result import Segmentation

WHOLE_VALUES = 1 << 27  # scores up to this many (512 MB) are resized in one piece
STRIP_VALUES = 1 << 22
CACHED_VALUES = 1 << 20  # a strip of this many stays in the CPU's cache
_MANY_CLASSES = 32  # from which NumPy finds a pixel's best class sooner than torch
IN_MEMORY_PIXELS = 1 << 28  # a larger map is an array on a temporary file
MAX_FADE = 64

Scores = Any  # classes x h x w: a float32 array, or a tensor on any device


@dataclass(frozen=True)
class ClassScores:
    """A segmentor's output, at any resolution.

    mmseg enlarges a head's scores to its input's size, cuts the padding off, and resizes what is
    left to the image. With `input_size`, all three steps are still to do; without, only the last.
    """

    values: Scores
    align_corners: bool = False  # for resizing them to the image
    are_logits: bool = True  # or else probabilities, which need not sum to one
    input_size: tuple[int, int] | None = None
    unpadded: Window = np.s_[:, :]  # of the input

    def of_input(self) -> Scores:
        """The scores after the first two steps."""
        size = self.input_size or self.values.shape[1:]
        rows, columns = self.unpadded
        return resize_scores(self.values, size, self.align_corners)[:, rows, columns]


class LabelMap:
    """A segmentation in the making, filled in part by part."""

    def __init__(self, size: tuple[int, int], request: Request) -> None:
        self._size, self._names = size, request.class_names
        self._mappings: list[mmap.mmap] = []
        self._labels = self._zeros(label_dtype(len(self._names)))
        self._confidence = self._zeros(np.uint8) if request.confidence else None
        self._wanted = None if request.classes is None else np.isin(self._names, request.classes)

    def fill(self, window: Window, scores: Scores, are_logits: bool) -> None:
        self._labels[window] = labels = arg_max(scores)
        if self._confidence is not None:
            self._confidence[window] = (255 * _top_probability(scores, are_logits)).round()
        if self._wanted is not None:
            self.clear(window, ~self._wanted[labels])

    def clear(self, window: Window, nodata: np.ndarray | None) -> None:
        """End the work on `window`, and give its pixels without a prediction their own label."""
        if nodata is not None:
            self._labels[window][nodata] = np.iinfo(self._labels.dtype).max
            if self._confidence is not None:
                self._confidence[window][nodata] = 0
        for mapping in self._mappings if hasattr(mmap, "MADV_DONTNEED") else ():
            mapping.madvise(mmap.MADV_DONTNEED)  # what was written stays in the file

    def result(self) -> Segmentation:
        return Segmentation(
            label_map=self._labels,
            confidence=self._confidence,
            class_names=self._names,
            height=self._size[0],
            width=self._size[1],
        )

    def _zeros(self, dtype: type) -> np.ndarray:
        height, width = self._size
        if height * width <= IN_MEMORY_PIXELS:
            return np.zeros(self._size, dtype)
        with tempfile.TemporaryFile() as file:
            # Really written, so that a full disk is an error now and not a SIGBUS later.
            file.writelines(repeat(np.zeros(width, dtype).tobytes(), height))
            file.flush()
            self._mappings.append(mmap.mmap(file.fileno(), 0))
        return np.frombuffer(self._mappings[-1], dtype).reshape(self._size)


class Blender:
    """Cross-fades the scores of overlapping tiles, in a band along the middle of each overlap.

    Beyond that band a tile has too little context and is not used. Only the bands wait in memory
    for the next tile or row of tiles; every other pixel is final at once. It takes an image's
    tiles row by row, and a tile that has no valid pixel may be left out.
    """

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
        across = _like(scores, self._rising)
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


def resize_in_strips(scores: ClassScores, size: tuple[int, int]) -> Iterator[tuple[Window, Scores]]:
    """The scores after bilinear resizing to `size`, some rows at a time."""
    if not isinstance(scores.values, np.ndarray) and scores.values.is_cpu:
        yield from _resize_in_cache(scores, size)
        return
    values, (height, width) = scores.of_input(), size
    if len(values) * height * width <= WHOLE_VALUES:
        yield np.s_[:, :], resize_scores(values, size, scores.align_corners)
        return
    above, below, weights = _taps(values.shape[1], height, scores.align_corners)
    step = max(1, STRIP_VALUES // (len(values) * width))
    for top in range(0, height, step):
        rows = slice(top, top + step)
        weight = _like(values, weights[rows, None])
        strip = values[:, above[rows]] * (1 - weight) + values[:, below[rows]] * weight
        yield np.s_[rows, :], resize_scores(strip, (strip.shape[1], width), scores.align_corners)


def _resize_in_cache(scores: ClassScores, size: tuple[int, int]) -> Iterator[tuple[Window, Scores]]:
    """Takes all the steps at once, and keeps a pixel's classes side by side in memory.

    Along each axis, a new value is a weighted sum of a few of the head's: an embedding bag.
    """
    from torch import from_numpy
    from torch.nn.functional import embedding_bag

    def sums(table: Any, indices: np.ndarray, weights: np.ndarray) -> Any:
        return embedding_bag(
            from_numpy(indices), table, mode="sum", per_sample_weights=from_numpy(weights)
        )

    (classes, _, head_width), (height, width) = scores.values.shape, size
    head_rows = scores.values.permute(1, 2, 0).contiguous().flatten(1)
    above_below, left_right = (_joined_taps(scores, axis, size[axis]) for axis in (0, 1))
    step = min(height, max(1, CACHED_VALUES // (classes * width)))
    columns = np.concatenate([left_right[0] + row * head_width for row in range(step)])
    column_weights = np.tile(left_right[1], (step, 1))
    for top in range(0, height, step):
        rows = slice(top, top + step)
        narrow = sums(head_rows, above_below[0][rows], above_below[1][rows])
        pixels = len(narrow) * width
        strip = sums(narrow.view(-1, classes), columns[:pixels], column_weights[:pixels])
        yield np.s_[rows, :], strip.view(-1, width, classes).permute(2, 0, 1)


def _joined_taps(scores: ClassScores, axis: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of the image's rows or columns: those of the head that it reads, and the weights."""

    def one_step(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
        before, after, weight = _taps(source, target, scores.align_corners)
        count = 1 if source == target else 2
        return np.c_[before, after][:, :count], np.c_[1 - weight, weight][:, :count]

    of_head = scores.values.shape[1 + axis]
    of_input = scores.input_size[axis] if scores.input_size else of_head
    first, first_weights = (each[scores.unpadded[axis]] for each in one_step(of_head, of_input))
    last, last_weights = one_step(len(first), length)
    weights = first_weights[last] * last_weights[..., None]
    return first[last].reshape(length, -1), weights.reshape(length, -1)


def resize_scores(scores: Scores, size: tuple[int, int], align_corners: bool) -> Scores:
    if scores.shape[1:] == size:
        return scores
    if not isinstance(scores, np.ndarray):
        from torch.nn.functional import interpolate

        # With `scores[None]`, torch would overlook that the classes lie side by side.
        batch = scores.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
        return interpolate(batch, size, mode="bilinear", align_corners=align_corners)[0]
    result = np.empty((len(scores), *size), np.float32)
    for plane, target in zip(scores, result, strict=True):
        if align_corners:  # which OpenCV lacks
            for length in size:
                before, after, weight = _taps(len(plane), length, True)
                plane = plane[before].T * (1 - weight) + plane[after].T * weight
            target[:] = plane
        else:
            cv2.resize(plane, size[::-1], target, interpolation=cv2.INTER_LINEAR)
    return result


def arg_max(scores: Scores) -> np.ndarray:
    """Along the classes. Each way is the CPU's fastest for its layout, often by several times."""
    if not isinstance(scores, np.ndarray):
        if scores.is_cpu and scores.stride(0) == 1 and len(scores) >= _MANY_CLASSES:
            return scores.numpy().argmax(axis=0)
        return scores.max(dim=0).indices.cpu().numpy()
    best, labels = scores.max(axis=0), np.zeros(scores.shape[1:], np.uint16)
    for label in reversed(range(len(scores))):
        np.copyto(labels, label, where=scores[label] == best)
    return labels


def _top_probability(scores: Scores, are_logits: bool) -> np.ndarray:
    if isinstance(scores, np.ndarray):
        best = scores.max(axis=0)
        total = sum(np.exp(plane - best) for plane in scores) if are_logits else scores.sum(axis=0)
    else:
        best = scores.amax(dim=0)
        total = (scores - best).exp_().sum(dim=0) if are_logits else scores.sum(dim=0)
        best, total = best.cpu().numpy(), total.cpu().numpy()
    return (1 if are_logits else best) / np.maximum(total, 1e-12)


def _taps(source: int, target: int, align_corners: bool) -> tuple[np.ndarray, ...]:
    """For each new index: the old one before it, the one after it, and the latter's weight."""
    if align_corners:
        places = np.linspace(0, source - 1, target)
    else:
        places = ((np.arange(target) + 0.5) * source / target - 0.5).clip(0)
    before = places.astype(np.int64)
    return before, np.minimum(before + 1, source - 1), (places - before).astype(np.float32)


def _like(scores: Scores, values: np.ndarray) -> Scores:
    """`values` as an array or a tensor, whichever `scores` is."""
    return values if isinstance(scores, np.ndarray) else scores.new_tensor(values)


def _used_parts(spans: list[slice], fade: int) -> dict[int, slice]:
    """By each span's start: its part from the start of the band before to the end of the next."""
    bands = [(after.start + before.stop - fade) // 2 for before, after in pairwise(spans)]
    stops = [*(band + fade for band in bands), spans[-1].stop]
    return dict(zip((span.start for span in spans), map(slice, [0, *bands], stops), strict=True))


def _inside(part: slice, span: slice) -> slice:
    return slice(part.start - span.start, part.stop - span.start)
