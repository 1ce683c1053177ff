"""A detector's findings: its best threshold, and what it finds, misses and confuses there."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...images.box_matching import MATCH_IOU, Matches, Outcome, best_thresholds
from ...results import DRAWN_SCORE
from ..findings import NO_CLASS, WORST_IMAGES, Confusion, Findings, ImageRow, distinct_names
from .coco_scoring import Curves, ImageDetections
from .coco_truth import CocoTruth

_COLUMNS = {"score_thr": "best threshold", "precision": "precision", "recall": "recall", "f1": "F1"}


def detection_findings(
    truth: CocoTruth, images: Sequence[ImageDetections], scored: Mapping[str, Curves]
) -> Findings:
    """`scored` has the curves of "box", "mask" or both."""
    classes, objects = truth.classes, truth.objects_by_image()
    matches = [
        Matches(objects[truth.number_of(image.image_id)], image.boxes, image.labels, image.scores)
        for image in images
    ]
    best, best_by_class = best_thresholds(matches, len(classes))
    threshold = best.get("score_thr", DRAWN_SCORE)
    outcomes = [each.at(threshold) for each in matches]
    pairs = [
        each.class_pairs(outcome, no_class=len(classes))
        for each, outcome in zip(matches, outcomes, strict=True)
    ]
    confusion = Confusion.of_pairs([*classes, NO_CLASS], np.concatenate(pairs))

    scores, curves = {}, {}
    for name, each in scored.items():
        scores[f"{name} AP"], curves[name] = each.by_class()
        scores[f"{name} AP50"] = curves[name].mean(axis=1)
    for key, column in _COLUMNS.items():
        scores[column] = np.array([values.get(key, np.nan) for values in best_by_class])
    labelled, given, right = confusion.totals()[:, :-1]
    scores.update(found=right, missed=labelled - right, false=given - right)

    named = zip(distinct_names(classes), best_by_class, strict=True)
    return Findings(
        classes,
        scores,
        _image_rows(truth, images, outcomes),
        confusion,
        curves,
        decimals=3,
        note=(
            f"Found, missed and false count the detections that score {threshold} or more. "
            f"They match from a box IoU of {MATCH_IOU}."
        ),
        confusion_note=(
            f"The column {NO_CLASS} holds the objects with no detection, and the row {NO_CLASS} "
            "the detections of no object."
        ),
        picture_note=(
            "Blue is found, yellow is missed, red is false, and grey is a crowd or a detection "
            "in one."
        ),
        thresholds=best and {**best, "per_class": {name: each for name, each in named if each}},
    )


def _image_rows(
    truth: CocoTruth, images: Sequence[ImageDetections], outcomes: Sequence[Outcome]
) -> list[ImageRow]:
    errors = np.array([len(outcome.missed) + len(outcome.false) for outcome in outcomes])
    rows = []
    for rank, i in enumerate(np.argsort(-errors, kind="stable").tolist()):
        counts = outcomes[i].counts()
        fault = ", ".join(f"{count} {name}" for name, count in counts.items())
        drawn = _as_result(images[i], truth) if errors[i] and rank < WORST_IMAGES else None
        rows.append(ImageRow(images[i].path, counts, fault, drawn))
    return rows


def _as_result(image: ImageDetections, truth: CocoTruth) -> dict:
    size = truth.images[truth.number_of(image.image_id)]
    order = np.argsort(-image.scores, kind="stable")
    return dict(
        boxes=image.boxes[order],
        scores=image.scores[order],
        labels=image.labels[order],
        masks=None if image.masks is None else [image.masks[i] for i in order],
        class_names=tuple(truth.classes),
        height=size["height"],
        width=size["width"],
        image=Path(image.path),
    )
