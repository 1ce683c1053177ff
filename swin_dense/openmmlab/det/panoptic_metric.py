"""Panoptic quality (Kirillov et al., 2019), under mmdet's keys, with the report's findings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS

from ...errors import ConfigError, DataError
from ...images.colours import strips
from ..findings import NO_CLASS, WORST_IMAGES, Confusion, Findings, ImageRow
from .panoptic import TRUE_SEGMENTS, predicted_segments

_NO_SEGMENT = -1  # as a label, it is the last name of the confusion matrix


@dataclass
class _Scored:
    path: str
    pairs: np.ndarray  # the true and the predicted label of each segment that counts
    ious: np.ndarray  # of each pair
    prediction: dict[str, Any] | None  # a result's fields, while it is among the worst

    def counts(self) -> dict[str, int]:
        true, predicted = self.pairs.T
        missed, false = (int(((true != predicted) & (x >= 0)).sum()) for x in (true, predicted))
        return dict(found=int((true == predicted).sum()), missed=missed, false=false)

    @property
    def loss(self) -> float:
        """What the image adds to PQ's denominator and not to its numerator."""
        counts, right = self.counts(), self.pairs[:, 0] == self.pairs[:, 1]
        return float((1 - self.ious[right]).sum()) + (counts["missed"] + counts["false"]) / 2


def pair_segments(
    true_map: np.ndarray,
    true_labels: np.ndarray,
    crowds: np.ndarray,
    found_map: np.ndarray,
    found_labels: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The true and the predicted label of each segment that counts, and the IoUs of those pairs.

    The maps count segments from 1. Segments that overlap by more than half are a pair, which is
    right if its labels are equal. Any other segment is paired with `_NO_SEGMENT`.
    """
    shape = len(true_labels) + 1, len(found_labels) + 1
    cells = np.zeros(shape[0] * shape[1], np.int64)
    for rows in strips(*true_map.shape):
        codes = true_map[rows].astype(np.int64) * shape[1] + found_map[rows]
        cells += np.bincount(codes.ravel(), minlength=len(cells))
    table = cells.reshape(shape)
    shared, on_void = table[1:, 1:], table[0, 1:]
    true_areas, found_areas = table[1:].sum(axis=1), table[:, 1:].sum(axis=0)
    ious = shared / (true_areas[:, None] + found_areas - on_void - shared).clip(1)
    same = true_labels[:, None] == found_labels
    # An unmatched prediction does not count if it lies mostly on void, or on a crowd of its class.
    excused = 2 * (on_void + (shared * same)[crowds].sum(axis=0)) > found_areas
    paired = (ious > 0.5) & ~crowds[:, None] & (same | ~excused)
    true, found = np.nonzero(paired)
    missed = true_labels[~paired.any(axis=1) & ~crowds]
    false = found_labels[~paired.any(axis=0) & ~excused]
    pairs = [
        *zip(true_labels[true], found_labels[found], strict=True),
        *((label, _NO_SEGMENT) for label in missed),
        *((_NO_SEGMENT, label) for label in false),
    ]
    return np.array(pairs, int).reshape(-1, 2), np.pad(ious[paired], (0, len(pairs) - len(true)))


@METRICS.register_module()
class PanopticQualityMetric(BaseMetric):
    """PQ, SQ and RQ in percent, of all classes, of things (`_th`) and of stuff (`_st`).

    Each is a mean over the classes that are labelled or predicted. The labels come from
    LoadPanopticLabels, through the meta key `true_segments`.
    """

    default_prefix = "coco_panoptic"
    findings: Findings | None = None

    def __init__(self, things: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._things = things

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        self.results.extend(map(self._scored, data_samples))
        kept = [image for image in self.results if image.prediction is not None]
        for image in sorted(kept, key=lambda image: -image.loss)[WORST_IMAGES:]:
            image.prediction = None

    def _scored(self, sample: dict) -> _Scored:
        from ...data.segments import paint_segments  # on use: registering needs only OpenMMLab

        if TRUE_SEGMENTS not in sample:
            raise ConfigError(
                "The metric has no labels. The test pipeline needs the step LoadPanopticLabels, "
                f"and {TRUE_SEGMENTS!r} among the meta_keys of PackDetInputs."
            )
        names, truth = tuple(self.dataset_meta["classes"]), sample[TRUE_SEGMENTS]
        found: dict[str, Any] = predicted_segments(sample, len(names))
        height, width = found["segment_map"].shape
        pairs, ious = pair_segments(
            paint_segments(truth, height, width),
            np.array([each["label"] for each in truth], int),
            np.array([each["crowd"] for each in truth], bool),
            found["segment_map"],
            found["labels"],
        )
        found.update(things=self._things, class_names=names, height=height, width=width)
        return _Scored(sample["img_path"], pairs, ious, found | {"image": Path(sample["img_path"])})

    def compute_metrics(self, results: list[_Scored]) -> dict[str, float]:
        names = self.dataset_meta["classes"]
        pairs = np.concatenate([np.zeros((0, 2), int), *(image.pairs for image in results)])
        if not (pairs[:, 0] != _NO_SEGMENT).any():
            raise DataError("There are no labelled segments to score. Choose a split with some.")
        confusion = Confusion.of_pairs([*names, NO_CLASS], pairs % (len(names) + 1))
        labelled, given, found = confusion.totals()[:, :-1]
        right = pairs[:, 0] == pairs[:, 1]
        ious = np.concatenate([image.ious for image in results])[right]
        occurs = labelled + given > 0
        segmentation = np.bincount(pairs[right, 0], ious, len(names)) / found.clip(1)
        recognition = 2 * found / (labelled + given).clip(1)
        shares = dict(PQ=segmentation * recognition, SQ=segmentation, RQ=recognition)
        scores = {name: np.where(occurs, 100 * values, np.nan) for name, values in shares.items()}
        self.findings = Findings(
            names,
            scores | dict(found=found, missed=labelled - found, false=given - found),
            _image_rows(results),
            confusion,
            note=(
                "A segment is found by one of its class with an IoU above 0.5. SQ is the mean IoU "
                "of those, RQ their F1, and PQ the product. Void and crowds are not scored."
            ),
            confusion_note=(
                f"It counts segments. The column {NO_CLASS} holds those that no prediction "
                f"matches, and the row {NO_CLASS} the predictions that match none."
            ),
            picture_note="Colours are classes, white lines enclose things, and void is bare.",
        )
        is_thing = np.arange(len(names)) < self._things
        groups = {"": occurs, "_th": occurs & is_thing, "_st": occurs & ~is_thing}
        return {
            name + ending: float(values[group].mean())
            for ending, group in groups.items()
            for name, values in scores.items()
            if group.any()
        }


def _image_rows(images: Sequence[_Scored]) -> list[ImageRow]:
    rows = []
    for rank, image in enumerate(sorted(images, key=lambda image: -image.loss)):
        counts = image.counts()
        fault = ", ".join(f"{count} {name}" for name, count in counts.items())
        drawn = image.prediction if image.loss and rank < WORST_IMAGES else None
        rows.append(ImageRow(image.path, counts, fault, drawn))
    return rows
