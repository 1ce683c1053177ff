"""Turns what each task's metric kept into the report's tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...results import names_for

WORST_IMAGES = 6
_MATRIX_CLASSES = 30  # the most that stay readable


@dataclass
class Confusion:
    names: list[str]
    shares: np.ndarray  # of each true class (row) given to each predicted class (column)
    left_out: int  # classes


@dataclass
class Findings:
    columns: list[str] = field(default_factory=list)
    scores: dict[str, list[float]] = field(default_factory=dict)  # class -> columns; NaN: absent
    decimals: int = 1
    curves: dict[str, np.ndarray] = field(default_factory=dict)  # title -> classes x recall steps
    confusion: Confusion | None = None
    worst: dict[str, str] = field(default_factory=dict)  # image path -> what went wrong


def findings_of(task: str, details: Any, classes: Sequence[str]) -> Findings:
    if details is None:  # a metric of the user's own
        return Findings()
    if task == "detection":
        return _of_detection(details, classes)
    if task == "segmentation":
        return _of_segmentation(details, classes)
    return _of_classification(details, classes)


def _of_detection(details: Any, classes: Sequence[str]) -> Findings:
    columns, curves = {}, {}
    for kind, scores in details.scores.items():
        name = "box" if kind == "bbox" else "mask"
        columns.update({f"{name} AP": scores.ap, f"{name} AP50": scores.ap50})
        curves[name] = scores.precision50
    faulty = [image for image in details.images if image.missed or image.false]
    faulty.sort(key=lambda image: -(image.missed + image.false))
    worst = {
        image.path: f"{image.matched} found, {image.missed} missed, {image.false} false"
        for image in faulty[:WORST_IMAGES]
    }
    return Findings(list(columns), _by_class(classes, columns.values()), 3, curves, worst=worst)


def _of_segmentation(details: Any, classes: Sequence[str]) -> Findings:
    true, predicted = np.nonzero(details.confusion)
    findings = _of_counts(true, predicted, details.confusion[true, predicted], classes, iou=True)
    ranked = sorted(details.wrong_share.items(), key=lambda item: -item[1])[:WORST_IMAGES]
    findings.worst = {path: f"{share:.0%} of pixels wrong" for path, share in ranked if share}
    return findings


def _of_classification(details: Any, classes: Sequence[str]) -> Findings:
    true, predicted = np.array(list(details.confusion)).T
    classes = names_for(predicted.max() + 1, classes)
    findings = _of_counts(true, predicted, np.array(list(details.confusion.values())), classes)
    findings.worst = {
        guess.path: f"{classes[guess.label]} taken for {classes[guess.best[0]]} ({guess.score:.0%})"
        for guess in details.mistakes[:WORST_IMAGES]
    }
    return findings


def _of_counts(
    true: np.ndarray,
    predicted: np.ndarray,
    counts: np.ndarray,
    classes: Sequence[str],
    iou: bool = False,
) -> Findings:
    """From a sparse confusion matrix: 22,000 classes would make a dense one 4 GB."""
    labelled, given, right = (
        np.bincount(index, weights, len(classes))
        for index, weights in (
            (true, counts),
            (predicted, counts),
            (true, counts * (true == predicted)),
        )
    )
    present = np.where(labelled > 0, 100.0, np.nan)
    columns = {"IoU": present * right / (labelled + given - right).clip(1)} if iou else {}
    columns["recall"] = present * right / labelled.clip(1)
    columns["precision"] = present * right / given.clip(1)

    errors = labelled + given - 2 * right
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MATRIX_CLASSES])
    inside = np.isin(true, shown) & np.isin(predicted, shown)
    shares = np.zeros((len(shown), len(shown)))
    cells = np.searchsorted(shown, true[inside]), np.searchsorted(shown, predicted[inside])
    shares[cells] = counts[inside] / labelled[true[inside]]
    confusion = Confusion([classes[i] for i in shown], shares, len(classes) - len(shown))
    return Findings(list(columns), _by_class(classes, columns.values()), confusion=confusion)


def _by_class(classes: Sequence[str], columns: Iterable[np.ndarray]) -> dict[str, list[float]]:
    return dict(zip(classes, np.column_stack(list(columns)).tolist(), strict=True))
