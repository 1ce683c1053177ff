"""From a segmentor's scores to a label map, never holding every class at full size.

150 classes on an 8000x4000 photo would be 19 GB. The arithmetic is mmseg's. Tensors stay on their
device until they are labels; arrays need no torch.
"""

import mmap
import tempfile
from collections.abc import Iterator
from itertools import repeat

import cv2
import numpy as np

from ..results import label_dtype
from ..tasks.segmentation.result import Segmentation
from ..tasks.segmentation.stitching import Scores, like
from ..tiles import Window
from .model import ClassScores

WHOLE_VALUES = 1 << 27  # scores up to this many (512 MB) are resized in one piece
STRIP_VALUES = 1 << 22
IN_MEMORY_PIXELS = 1 << 28  # a larger map is an array on a temporary file


class LabelMap:
    """A segmentation in the making, filled in part by part."""

    def __init__(self, size: tuple[int, int], names: tuple[str, ...], confidence: bool) -> None:
        self._size, self._names = size, names
        self._mappings: list[mmap.mmap] = []
        self._labels = self._zeros(label_dtype(len(names)))
        self._confidence = self._zeros(np.uint8) if confidence else None

    def fill(self, window: Window, scores: Scores, are_logits: bool) -> None:
        self._labels[window] = arg_max(scores)
        if self._confidence is not None:
            self._confidence[window] = (255 * _top_probability(scores, are_logits)).round()

    def clear(self, window: Window, nodata: np.ndarray | None) -> None:
        """Ends the work on `window`, and gives its pixels without data their own label."""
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


def resized_strips(scores: ClassScores, size: tuple[int, int]) -> Iterator[tuple[Window, Scores]]:
    """The scores after bilinear resizing to `size`, some rows at a time."""
    values, (height, width) = scores.values, size
    if len(values) * height * width <= WHOLE_VALUES:
        yield np.s_[:, :], resized(values, size, scores.align_corners)
        return
    above, below, weights = _taps(values.shape[1], height, scores.align_corners)
    step = max(1, STRIP_VALUES // (len(values) * width))
    for top in range(0, height, step):
        rows = slice(top, top + step)
        weight = like(values, weights[rows, None])
        strip = values[:, above[rows]] * (1 - weight) + values[:, below[rows]] * weight
        yield np.s_[rows, :], resized(strip, (strip.shape[1], width), scores.align_corners)


def resized(scores: Scores, size: tuple[int, int], align_corners: bool) -> Scores:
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
