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
IN_MEMORY_PIXELS = 1 << 28  # a larger map is an array on a temporary file
MAX_FADE = 64

Scores = Any  # classes x h x w: a float32 array, or a tensor on any device


@dataclass(frozen=True)
class ClassScores:
    """A segmentor's output, without padding, at any resolution."""

    values: Scores
    align_corners: bool = False  # for resizing them to the image
    are_logits: bool = True  # or else probabilities, which need not sum to one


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
    values, (height, width) = scores.values, size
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


def resize_scores(scores: Scores, size: tuple[int, int], align_corners: bool) -> Scores:
    if scores.shape[1:] == size:
        return scores
    if not isinstance(scores, np.ndarray):
        from torch.nn.functional import interpolate

        return interpolate(scores[None], size, mode="bilinear", align_corners=align_corners)[0]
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
    """Along the classes. Both ways are several times as fast on the CPU as `argmax(0)`."""
    if not isinstance(scores, np.ndarray):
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
