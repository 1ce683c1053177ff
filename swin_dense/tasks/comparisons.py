"""For each task, the two pictures of an evaluated image: its labels, and its prediction.

Each function takes a prediction that holds its pixels, and the image's place in a dataset.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ..images import rle
from ..images.box_matching import Matches, Objects
from ..images.drawing import draw_caption, draw_instances, draw_label_map
from ..results import DRAWN_SCORE

Pair = tuple[Image.Image, Image.Image]

# Blue against yellow and red stays distinct for the colour-blind. Errors are also named in words.
MARKS = {
    "missed": (255, 208, 0),
    "false": (255, 48, 48),
    "found": (0, 144, 255),
    "crowd": (170, 170, 170),
}
_MOST_TAGS = 20  # more would hide what they name


def of_detections(
    found: Any, dataset: Any, index: int, max_side: int, score_thr: float | None = None
) -> Pair:
    """Coloured by outcome: missed objects among the labels, false detections in the prediction."""
    instances = dataset.get_data_info(index).get("instances", [])
    objects = Objects.of_rows(
        [(*each["bbox"], each["bbox_label"], each.get("ignore_flag", 0)) for each in instances]
    )
    threshold = DRAWN_SCORE if score_thr is None else score_thr
    outcome = Matches(objects, found.boxes, found.labels, found.scores).at(threshold)

    classes = found.class_names if len(found.class_names) > 1 else [""]  # shorter tags hide less
    marks = np.where(objects.crowds, "crowd", "found").astype(object)
    marks[outcome.missed] = "missed"
    names = [classes[label] for label in objects.labels]
    size = found.image.shape[:2]
    masks = [rle.to_rle(each["mask"], *size) if each.get("mask") else None for each in instances]
    labelled = _marked(found.image, objects.boxes, names, masks, marks, max_side)

    shown = np.flatnonzero(found.scores >= threshold)
    marks = np.full(len(found), "crowd", object)
    marks[outcome.found], marks[outcome.false] = "found", "false"
    names = [f"{classes[found.labels[i]]} {found.scores[i]:.2f}" for i in shown]
    masks = [None if found.masks is None else found.masks[i] for i in shown]
    return labelled, _marked(found.image, found.boxes[shown], names, masks, marks[shown], max_side)


def _marked(
    image: np.ndarray,
    boxes: np.ndarray,
    names: Sequence[str],
    masks: Sequence[Any],
    marks: np.ndarray,
    max_side: int,
) -> Image.Image:
    wrong = np.isin(marks, ("missed", "false"))
    order = np.argsort(~wrong, kind="stable")  # errors' tags get the best places, and lie on top
    tagged = len(order) if len(order) <= _MOST_TAGS else min(wrong.sum(), _MOST_TAGS)
    tags = [names[i] if marks[i] == "found" else f"{marks[i]} {names[i]}" for i in order[:tagged]]
    return draw_instances(
        image,
        boxes[order],
        range(len(order)),
        tags + [""] * (len(order) - tagged),
        masks=[masks[i] for i in order],
        colours=[MARKS[marks[i]] for i in order],
        max_side=max_side,
    )


def of_label_maps(found: Any, dataset: Any, index: int, max_side: int, **_: Any) -> Pair:
    sample = dataset[index]["data_samples"]
    sample = sample[0] if isinstance(sample, list) else sample  # TTA: all views have the labels
    if "gt_sem_seg" in sample:
        labels = sample.gt_sem_seg.data[0].numpy()
        labelled = draw_label_map(found.image, labels, found.class_names, max_side=max_side)
    else:
        labelled = draw_caption(found.image, ["no labels"], max_side=max_side)
    return labelled, found.draw(max_side=max_side)


def of_classes(found: Any, dataset: Any, index: int, max_side: int, **_: Any) -> Pair:
    name = found.class_names[dataset.get_data_info(index)["gt_label"]]
    return draw_caption(found.image, [name], max_side=max_side), found.draw(max_side=max_side)
