"""For each task, the two pictures of an evaluated image: its labels, and its prediction.

Each function takes a prediction that holds its pixels, and the image's place in a dataset.
"""

from typing import Any

from PIL import Image

from ..images import rle
from ..images.drawing import draw_caption, draw_instances, draw_label_map

Pair = tuple[Image.Image, Image.Image]


def of_detections(found: Any, dataset: Any, index: int, max_side: int) -> Pair:
    objects = dataset.get_data_info(index).get("instances", [])
    size = found.image.shape[:2]
    labelled = draw_instances(
        found.image,
        [each["bbox"] for each in objects],
        [each["bbox_label"] for each in objects],
        found.class_names,
        masks=[rle.to_rle(each["mask"], *size) if each.get("mask") else None for each in objects],
        max_side=max_side,
    )
    return labelled, found.draw(max_side=max_side)


def of_label_maps(found: Any, dataset: Any, index: int, max_side: int) -> Pair:
    sample = dataset[index]["data_samples"]
    sample = sample[0] if isinstance(sample, list) else sample  # TTA: all views have the labels
    if "gt_sem_seg" in sample:
        labels = sample.gt_sem_seg.data[0].numpy()
        labelled = draw_label_map(found.image, labels, found.class_names, max_side=max_side)
    else:
        labelled = draw_caption(found.image, ["no labels"], max_side=max_side)
    return labelled, found.draw(max_side=max_side)


def of_classes(found: Any, dataset: Any, index: int, max_side: int) -> Pair:
    name = found.class_names[dataset.get_data_info(index)["gt_label"]]
    return draw_caption(found.image, [name], max_side=max_side), found.draw(max_side=max_side)
