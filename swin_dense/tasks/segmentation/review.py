"""Which regions of a label map are probably wrong."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from PIL import Image

from ...data.description import Sample
from ...data.label_maps import IGNORE, label_map_record, read_label_map
from ...images import rle
from ...images.drawing import draw_instances, draw_label_map
from ..review import (
    LOOSE,
    MISSING,
    NO_EVIDENCE,
    SWAPPED,
    Crop,
    Reviewer,
    Suspect,
)
from .result import Segmentation

LEAST_REGION = 64  # pixels; a smaller patch is neither counted as a label nor reported
_MOST_IN_IMAGE = 50  # suspects, which bounds the memory that a poor model's disputes take
_TELLING_AREA = 300  # pixels; a patch of this size gets half the doubt of a huge one
_SQUARE = np.ones((3, 3), np.uint8)


def regions_of(mask: np.ndarray) -> Iterator[rle.Patch]:
    """The connected parts of a mask that have at least `LEAST_REGION` pixels."""
    _, numbers, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    for number in np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= LEAST_REGION) + 1:
        x, y, width, height = stats[number, :4].tolist()
        yield rle.Patch(x, y, numbers[y : y + height, x : x + width] == number)


class SegmentationReviewer(Reviewer):
    unit = "regions"
    predict_keywords = dict(confidence=True)

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self._disputes: list[Suspect] = []
        self._images: Counter[str | None] = Counter()  # how many show each class

    def label_map(self, sample: Sample) -> np.ndarray:
        return read_label_map(label_map_record(sample, self.index))

    def process(self, sample: Sample, result: Segmentation) -> None:
        count, predicted = len(self.classes), result.label_map
        labels = np.where(predicted < count, self.label_map(sample), IGNORE).astype(np.uint8)
        disputes: list[Suspect] = []
        for label in np.flatnonzero(np.bincount(labels.ravel())[:count]).tolist():
            self._images[self.classes[label]] += 1
            for region in regions_of(labels == label):
                self.labels += 1
                disputes += self._disputes_in(region, label, labels, result, sample)
        self._disputes += sorted(disputes, key=lambda each: -each.doubt)[:_MOST_IN_IMAGE]

    def _disputes_in(
        self, region: rle.Patch, label: int, labels: np.ndarray, result: Any, sample: Sample
    ) -> Iterator[Suspect]:
        """The patches of a labelled region that the model gives to other classes."""
        differs = region.pixels & (result.label_map[_window(region)] != label)
        # Opening removes the slivers along every outline, which would join unrelated patches.
        differs = cv2.morphologyEx(differs.view(np.uint8), cv2.MORPH_OPEN, _SQUARE).view(bool)
        for part in regions_of(differs):
            patch = rle.Patch(region.x + part.x, region.y + part.y, part.pixels)
            votes = result.label_map[_window(patch)][patch.pixels]
            predicted = int(np.bincount(votes).argmax())
            confidence = result.confidence[_window(patch)][patch.pixels] / 255
            share, around = len(votes) / region.pixels.sum(), _labels_around(patch, labels)
            touches = np.mean(around == predicted) if len(around) else 0
            if share > 0.7:
                kind = NO_EVIDENCE if touches > 0.5 else SWAPPED
            else:
                kind = LOOSE if touches > 0.1 else MISSING
            yield Suspect(
                kind=kind,
                doubt=float(confidence.mean() * len(votes) / (len(votes) + _TELLING_AREA)),
                label=self.classes[label],
                predicted=self.classes[predicted],
                score=float(confidence[votes == predicted].mean()),
                box=patch.box,
                pixels=patch.to_rle(*labels.shape),
                sample=sample,
            )

    def _suspects(self) -> list[Suspect]:
        """Lowers each doubt by how often the same two classes are confused as strongly."""
        stronger: Counter[tuple] = Counter()
        suspects = []
        for each in sorted(self._disputes, key=lambda each: -each.doubt):
            stronger[each.label, each.predicted] += 1
            per_image = stronger[each.label, each.predicted] / (self._images[each.label] + 1)
            suspects.append(replace(each, doubt=each.doubt / (1 + 10 * per_image)))
        return suspects

    def draw(self, suspect: Suspect, photo: Image.Image) -> list[Image.Image]:
        assert suspect.pixels is not None and suspect.predicted is not None
        crop = Crop(photo, suspect.box)
        labels = crop.of_image(Image.fromarray(self.label_map(suspect.sample)))
        disputed = rle.encode(crop.of_image(Image.fromarray(rle.decode(suspect.pixels))))
        box, predicted = crop.of_boxes(suspect.box), self.index[suspect.predicted]
        return [
            draw_label_map(crop.pixels, labels, self.classes),
            draw_instances(crop.pixels, box, [predicted], self.classes, masks=[disputed]),
        ]


def _window(patch: rle.Patch) -> tuple[slice, slice]:
    x0, y0, x1, y1 = patch.box
    return np.s_[y0:y1, x0:x1]


def _labels_around(patch: rle.Patch, labels: np.ndarray, reach: int = 2) -> np.ndarray:
    x0, y0, x1, y1 = patch.box
    x0, y0 = max(0, x0 - reach), max(0, y0 - reach)
    near = labels[y0 : y1 + reach, x0 : x1 + reach]
    inside = patch.within(x0, y0, x0 + near.shape[1], y0 + near.shape[0])
    ring = cv2.dilate(inside.view(np.uint8), _SQUARE, iterations=reach).view(bool) & ~inside
    return near[ring & (near != IGNORE)]
