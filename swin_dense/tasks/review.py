"""What the tasks share for finding wrong labels: a suspect, and the base of their reviewers.

A model disagrees with right labels all the time, most of all on small objects and rare classes.
So a disagreement is doubted by how large it is, and by how rare it is in comparable cases of the
same dataset.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from ..data.description import Sample
from ..images.rle import Rle

MISSING, NO_EVIDENCE, SWAPPED, LOOSE = "missing label", "no evidence", "swapped class", "loose"
KINDS = (MISSING, NO_EVIDENCE, SWAPPED, LOOSE)
LABEL_COLOUR, MODEL_COLOUR = (255, 208, 0), (0, 144, 255)  # distinct for the colour-blind too

Box = tuple[float, float, float, float]  # x0, y0, x1, y1

_CROP_SIDE = 256
_LEAST_VIEW = 64  # pixels of the image that a crop shows on each side, so that there is context


@dataclass(frozen=True, kw_only=True)
class Suspect:
    """A label that may be wrong, or a place where one may be missing."""

    kind: str  # one of KINDS
    doubt: float  # from 0 to 1; it orders the suspects, and is no probability
    label: str | None  # the labelled class
    predicted: str | None = None  # the model's class
    score: float | None = None  # the model's confidence in it
    box: Box  # of the label; of the prediction if there is no label
    predicted_box: Box | None = field(default=None, repr=False)
    pixels: Rle | None = field(default=None, repr=False)  # the part of a label map in dispute
    sample: Sample = field(repr=False)

    @property
    def image(self) -> Path:
        return self.sample.image

    @property
    def split(self) -> str:
        return self.sample.split


class Reviewer(ABC):
    """Is given each labelled sample with its prediction, then ranks the suspects among them."""

    unit: ClassVar[str]  # what a label is in this task, in the plural
    predict_keywords: ClassVar[dict[str, Any]] = {}  # what it needs of `Predictor.predict`

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self.index = {name: label for label, name in enumerate(classes)}
        self.labels = 0  # how many it has seen

    @abstractmethod
    def process(self, sample: Sample, result: Any) -> None: ...

    def evaluate(self) -> list[Suspect]:
        """The most doubtful first."""
        suspects = (each for each in self._suspects() if each.doubt > 0)
        return sorted(suspects, key=lambda each: -each.doubt)

    @abstractmethod
    def _suspects(self) -> list[Suspect]: ...

    @abstractmethod
    def draw(self, suspect: Suspect, photo: Image.Image) -> list[Image.Image]:
        """Crops of the suspect's photo: as it is labelled, and as the model sees it."""


class Crop:
    """A view of a photo around some boxes, at the size of the review page's pictures."""

    def __init__(self, photo: Image.Image, *boxes: Box | None) -> None:
        corners = np.reshape([box for box in boxes if box], (-1, 2))
        low, high = corners.min(axis=0), corners.max(axis=0)
        size = np.minimum(max(_LEAST_VIEW, 1.5 * (high - low).max()), photo.size).astype(int)
        self._start = ((low + high - size) / 2).clip(0, photo.size - size).astype(int)
        self._scale = _CROP_SIDE / size.max()
        self._window = (*self._start.tolist(), *(self._start + size).tolist())
        self._size = tuple((size * self._scale).round().clip(1).astype(int).tolist())
        self.pixels = self.of_image(photo, Image.Resampling.BICUBIC)

    def of_image(self, image: Image.Image, resampling: int = Image.Resampling.NEAREST) -> Any:
        return np.array(image.resize(self._size, resampling, self._window))

    def of_boxes(self, boxes: Any) -> np.ndarray:
        return (np.reshape(boxes, (-1, 4)) - np.tile(self._start, 2)) * self._scale


def mean_of_neighbours(values: np.ndarray, order_by: np.ndarray, prior: float) -> np.ndarray:
    """For each value, the mean of the others that are next to it in `order_by`.

    They are a tenth of all, and at least 40. `prior` counts as two more, which steadies the mean
    of a handful.
    """
    order, count = np.argsort(order_by, kind="stable"), len(values)
    width = min(count, max(40, count // 10))
    starts = (np.arange(count) - width // 2).clip(0, count - width)
    sums = np.append(0, np.cumsum(values[order]))
    means = np.empty(count)
    means[order] = (sums[starts + width] - sums[starts] - values[order] + 2 * prior) / (width + 1)
    return means


def mean_in_class(values: np.ndarray, order_by: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`mean_of_neighbours` within each class. A class with few cases leans on all classes."""
    means = np.empty(len(values))
    overall = mean_of_neighbours(values, order_by, values.mean() if len(values) else 0)
    order = np.argsort(labels, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else ():
        weight = len(own) / (len(own) + 20)
        within = mean_of_neighbours(values[own], order_by[own], overall[own].mean())
        means[own] = weight * within + (1 - weight) * overall[own]
    return means
