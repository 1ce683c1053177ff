"""Which boxes are probably wrong, and where one is probably missing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...data.description import Instance, Sample
from ...images.drawing import draw_instances
from ..review import (
    LABEL_COLOUR,
    LOOSE,
    MISSING,
    MODEL_COLOUR,
    NO_EVIDENCE,
    SWAPPED,
    Crop,
    Reviewer,
    Suspect,
    mean_in_class,
)
from .result import Detections

_SAME_OBJECT = 0.5  # the IoU from which two boxes are taken for one object, whatever their classes
_LOOSEST = 0.2  # the IoU down to which a detection of a label's class is still paired with it
_OTHER_LABELS = (200, 200, 200)

# A label and its detection, or either of the two alone. A class of -1 stands for none.
_CASE = np.dtype(
    [
        ("image", "i4"),
        ("label", "i4"),
        ("box", "f4", 4),
        ("predicted", "i4"),
        ("predicted_box", "f4", 4),
        ("score", "f4"),
        ("iou", "f4"),
        ("support", "f4"),  # for a label, the best score times IoU of any detection of its class
    ]
)


class DetectionReviewer(Reviewer):
    unit = "objects"
    predict_keywords = dict(score_thr=0.05)  # A weak detection is still evidence for a label.

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self._samples: list[Sample] = []
        self._cases = [np.zeros(0, _CASE)]

    def process(self, sample: Sample, result: Detections) -> None:
        objects = [each for each in sample.instances if not each.crowd]
        excused = _boxes_of([*(each for each in sample.instances if each.crowd), *sample.ignored])
        boxes, labels = _boxes_of(objects), np.array([self.index[o.name] for o in objects], int)
        found = result[np.isfinite(result.scores + result.boxes.sum(axis=1))]
        ious, same_class = _overlaps(found.boxes, boxes), found.labels[:, None] == labels

        # The IoU is squared so that a neighbour's sure detection does not take a label from its
        # own, while a loose label still goes to the sure detection and not to a sloppy weak one.
        may_pair = ious >= np.where(same_class, _LOOSEST, _SAME_OBJECT)
        detections, targets = _best_pairs(found.scores[:, None] * ious**2 * may_pair)
        labelled = np.zeros(len(objects), _CASE)
        labelled["label"], labelled["box"], labelled["predicted"] = labels, boxes, -1
        labelled["support"] = (found.scores[:, None] * ious * same_class).max(axis=0, initial=0)
        labelled["iou"][targets] = ious[detections, targets]

        # A second detection of an object, or one inside a crowd, says nothing about the labels.
        repeats = np.tril(_overlaps(found.boxes, found.boxes), -1).max(axis=1, initial=0)
        in_crowd = _overlaps(found.boxes, excused, of_first=True).max(axis=1, initial=0)
        is_alone = np.max([repeats, in_crowd, ious.max(axis=1, initial=0)], axis=0) < _SAME_OBJECT
        is_alone[detections] = False
        unlabelled = np.zeros(is_alone.sum(), _CASE)
        unlabelled["label"], unlabelled["box"] = -1, found.boxes[is_alone]

        cases = np.concatenate([labelled, unlabelled])
        rows = np.append(targets, np.arange(len(labelled), len(cases)))
        chosen = np.append(detections, np.flatnonzero(is_alone))
        cases["image"] = len(self._samples)
        cases["predicted"][rows], cases["score"][rows] = found.labels[chosen], found.scores[chosen]
        cases["predicted_box"][rows] = found.boxes[chosen]
        self._samples.append(sample)
        self._cases.append(cases)
        self.labels += len(objects)

    def _suspects(self) -> list[Suspect]:
        cases = np.concatenate(self._cases)
        has_label, has_detection = cases["label"] >= 0, cases["predicted"] >= 0
        agrees = cases["label"] == cases["predicted"]
        sides = np.sqrt(_areas(cases["box"]))

        def usual(values: np.ndarray, among: np.ndarray, by: np.ndarray, column: str) -> np.ndarray:
            means = np.zeros(len(cases))
            means[among] = mean_in_class(values[among] * 1.0, by[among], cases[column][among])
            return means

        # How often the labels bear out a detection of this class and score.
        trust = usual(agrees, has_detection, cases["score"], "predicted")
        trust *= 0.9 + 0.1 * cases["score"]

        # How often the model finds a label of this class and size, and with how much support.
        support, is_found = cases["support"], cases["support"] > 0.1
        recall = usual(is_found, has_label, sides, "label")
        recall = (recall * _image_factor(is_found, recall, has_label, cases["image"])).clip(0, 1)
        usual_support = usual(support, has_label, sides, "label").clip(0.01)

        # How far a label usually is from a detection of this class and size.
        misfit, predicted_sides = 1 - cases["iou"], np.sqrt(_areas(cases["predicted_box"]))
        usual_misfit = usual(misfit, agrees, predicted_sides, "label").clip(0.05)
        usual_misfit *= _image_factor(misfit, usual_misfit, agrees, cases["image"])
        looseness = np.tanh(2 * (misfit / usual_misfit - 1).clip(0))
        # A label that is the smaller box is often one of two objects that the model has merged.
        looseness *= np.where(sides > predicted_sides, 1, 0.7)

        lead_of_other_class = 1 - support / (cases["score"] * cases["iou"]).clip(1e-6)
        doubts = {
            # A class that is labelled nowhere is not one that the dataset is about.
            MISSING: ~has_label * trust * np.isin(cases["predicted"], cases["label"]),
            NO_EVIDENCE: has_label * recall * (1 - 2 * support / usual_support).clip(0),
            SWAPPED: (has_label & has_detection & ~agrees) * trust * lead_of_other_class.clip(0),
            LOOSE: agrees * trust * looseness,
        }
        table = np.array(list(doubts.values()))
        # Where the model sees another class, that is the more useful thing to say.
        is_swapped = doubts[SWAPPED] > 0.5
        kinds = np.where(is_swapped, SWAPPED, np.array(list(doubts))[table.argmax(axis=0)])
        doubt = table.max(axis=0)
        return [self._suspect(cases[i], str(kinds[i]), doubt[i]) for i in np.flatnonzero(doubt)]

    def _suspect(self, case: Any, kind: str, doubt: float) -> Suspect:
        is_detected = case["predicted"] >= 0
        return Suspect(
            kind=kind,
            doubt=float(doubt),
            label=self.classes[case["label"]] if case["label"] >= 0 else None,
            predicted=self.classes[case["predicted"]] if is_detected else None,
            score=float(case["score"]) if is_detected else None,
            box=tuple(case["box"].tolist()),
            predicted_box=tuple(case["predicted_box"].tolist()) if is_detected else None,
            sample=self._samples[case["image"]],
        )

    def draw(self, suspect: Suspect, photo: Image.Image) -> list[Image.Image]:
        crop = Crop(photo, suspect.box, suspect.predicted_box)

        def with_boxes(pixels: np.ndarray, boxes: Any, colour: tuple[int, int, int]) -> np.ndarray:
            boxes = crop.of_boxes(boxes)
            boxes = boxes[
                (boxes[:, 2:] > 0).all(axis=1) & (boxes[:, :2] < pixels.shape[1::-1]).all(axis=1)
            ]
            count = len(boxes)
            return np.array(
                draw_instances(pixels, boxes, [0] * count, [""], colours=[colour] * count)
            )

        others = with_boxes(crop.pixels, _boxes_of(suspect.sample.instances), _OTHER_LABELS)
        labelled = with_boxes(others, suspect.box if suspect.label else [], LABEL_COLOUR)
        predicted = with_boxes(crop.pixels, suspect.predicted_box or [], MODEL_COLOUR)
        return [Image.fromarray(labelled), Image.fromarray(predicted)]


def _image_factor(
    values: np.ndarray, usual: np.ndarray, among: np.ndarray, images: np.ndarray
) -> np.ndarray:
    """For each case, how the other values in its image compare with what is usual for them.

    It is bounded, so that an image whose labels are all wrong does not excuse itself.
    """
    prior = 5 * usual[among].mean() + 1e-6 if among.any() else 1
    seen, expected = (np.bincount(images, x * among)[images] - x * among for x in (values, usual))
    return ((seen + prior) / (expected + prior)).clip(0.6, 1.4)


def _boxes_of(instances: Sequence[Instance]) -> np.ndarray:
    boxes = np.array([each.box for each in instances if each.box], float).reshape(-1, 4)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(axis=1)


def _overlaps(first: np.ndarray, second: np.ndarray, of_first: bool = False) -> np.ndarray:
    """Each pair's intersection over its union, or over the first box."""
    low = np.maximum(first[:, None, :2], second[:, :2])
    shared = (np.minimum(first[:, None, 2:], second[:, 2:]) - low).clip(0).prod(axis=2)
    whole = _areas(first)[:, None] + (0 if of_first else _areas(second) - shared)
    return shared / whole.clip(1e-9)


def _best_pairs(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns, each used once, chosen in order of falling positive weight."""
    rows, columns = np.nonzero(weights)
    order = np.argsort(-weights[rows, columns], kind="stable")
    pairs: dict[int, int] = {}
    taken = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return np.array(list(pairs), int), np.array(list(pairs.values()), int)
