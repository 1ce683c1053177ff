"""From a segmentor's scores to a label map, never holding every class at full size.

150 classes on an 8000x4000 photo would be 19 GB. The arithmetic is mmseg's. Tensors stay on their
device until they are labels; arrays need no torch.
"""

from collections.abc import Iterator

import cv2
import numpy as np

from ..tiles.blending import Scores, like
from ..tiles.grid import Window
from .model import ClassScores

WHOLE_VALUES = 1 << 27  # scores up to this many (512 MB) are resized in one piece
STRIP_VALUES = 1 << 22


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


def _taps(source: int, target: int, align_corners: bool) -> tuple[np.ndarray, ...]:
    """For each new index: the old one before it, the one after it, and the latter's weight."""
    if align_corners:
        places = np.linspace(0, source - 1, target)
    else:
        places = ((np.arange(target) + 0.5) * source / target - 0.5).clip(0)
    before = places.astype(np.int64)
    return before, np.minimum(before + 1, source - 1), (places - before).astype(np.float32)
