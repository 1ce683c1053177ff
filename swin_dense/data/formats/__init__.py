"""Choosing how to read a folder. Every reader is tried, and every file must be accounted for.

A reader returns a `Dataset`, or None if it finds nothing, and adds to `folder.explained` the files
that it understands besides its samples' own.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import DataError
from ...images.probing import probe_image
from ...messages import option
from .. import geometry
from ..description import (
    CLASSIFICATION,
    DETECTION,
    MAX_IMAGE_PIXELS,
    SEGMENTATION,
    TEST,
    Dataset,
    Sample,
)
from ..folder import Folder
from ..names import fold
from ..problems import NOTE, WARNING, Problems
from .accounting import account_for_files, describe_images, describe_unread
from .box_tables import read_box_tables
from .choices import Choice, path_for, undecided
from .cityscapes import read_cityscapes
from .class_folders import read_class_folders
from .coco import read_coco
from .cvat import read_cvat
from .label_studio import read_label_studio
from .labelme import read_labelme
from .mask_pairs import find_masks, read_mask_pairs
from .unread import find_unread
from .via import read_via
from .voc import read_voc
from .yolo import read_yolo

# Of several copies of the same labels, the first is read.
_OBJECT_READERS: list[Callable[[Folder], Dataset | None]] = [
    read_coco,
    read_labelme,
    read_voc,
    read_yolo,
    read_cvat,
    read_label_studio,
    read_via,
    read_box_tables,
]
_FORMATS = (
    "COCO JSON, LabelMe, YOLO, Pascal VOC XML, CVAT XML, Label Studio JSON, VIA, a CSV of boxes, "
    "Cityscapes, images with masks, or a folder per class"
)
_HOLDS = {
    DETECTION: ("labelled objects", "mask_rcnn_swin_t_coco"),
    SEGMENTATION: ("a class for each pixel", "upernet_swin_t_ade20k"),
    CLASSIFICATION: ("one label for each image", "swin_t_imagenet"),
}


@dataclass
class _Reading:
    dataset: Dataset
    problems: Problems
    explained: set[Path]

    @property
    def label_files(self) -> list[Path]:
        return list({s.source: None for s in self.dataset.samples if s.source is not s.image})


def read_dataset(folder: Folder, task: str | None, *, labels_needed: bool) -> Dataset:
    """The labels in `folder` that suit `task`, as their files state them."""
    is_stated = task == CLASSIFICATION and (folder.settled or folder.legacy)
    dataset = read_class_folders(folder, stated=True) if is_stated else None
    if dataset:
        return dataset
    dataset = read_cityscapes(folder, task) or _read_objects_or_masks(folder, task)
    if dataset is None:
        folder.begin_reading()
        dataset = read_class_folders(folder) or _without_labels(folder, task, labels_needed)
    elif task != CLASSIFICATION:
        account_for_files(dataset, folder)
    if task not in (None, dataset.task) and (dataset.task, task) != (DETECTION, SEGMENTATION):
        labels, config = _HOLDS[dataset.task]
        message = (
            f"{folder.root} is a {dataset.task} dataset ({dataset.format}: {labels}), but the "
            f"config is for {task}. Use a config such as {config}."
        )
        if task == CLASSIFICATION:
            command = folder.command(labels=folder.root, task=task)
            message += f"\nIf its folders are classes, say so:\n  {command}"
        raise DataError(message)
    return dataset


def _read_objects_or_masks(folder: Folder, task: str | None) -> Dataset | None:
    """Objects and masks suit different tasks, so they are not rivals: a segmentor takes masks."""
    readings, failures = [], []
    for read in _OBJECT_READERS:
        folder.begin_reading()
        try:
            if dataset := read(folder):
                readings.append(_Reading(dataset, folder.problems, folder.explained))
        except DataError as error:
            failures.append((error, not readings))
    used = {sample.image for each in readings for sample in each.dataset.samples}
    pairs = find_masks(folder) if task == SEGMENTATION or not used >= set(folder.images) else []
    if pairs and (task == SEGMENTATION or not (readings or failures)):
        folder.begin_reading()
        dataset = read_mask_pairs(folder, pairs, task)
        for other in readings:
            # Boxes cannot stand in for a missing mask, but outlines could.
            if not any(i.outline for sample in other.dataset.samples for i in sample.instances):
                folder.explained.update(sample.image for sample in other.dataset.samples)
            _set_aside(other, folder, "are not read, as a segmentor learns from the masks")
    elif failures and failures[0][1]:
        raise failures[0][0]
    elif readings:
        dataset = _choose(readings, folder)
        if pairs:
            folder.explained.update(pair.mask for pair in pairs)
            where = folder.name(path_for([pair.mask for pair in pairs]))
            summary = f"The masks in {where} are read only with {option('task', SEGMENTATION)}"
            folder.problems.say(NOTE, summary)
    else:
        return None
    for failure, _ in failures:
        folder.problems.say(WARNING, "Other labels are there, and cannot be read", str(failure))
    return dataset


def _choose(readings: list[_Reading], folder: Folder) -> Dataset:
    """Labels are often converted in place, and then only one copy is kept up to date."""
    showing = [each for each in readings if any(s.instances for s in each.dataset.samples)]
    first, *others = showing or readings[:1]
    folder.problems, folder.explained = first.problems, first.explained
    differing = [other for other in others if not _repeats(other.dataset, first.dataset)]
    if differing and not folder.legacy:
        choices = [
            Choice("labels", each.label_files, _in_figures(each.dataset))
            for each in (first, *differing)
        ]
        raise undecided(folder, "holds labels in several formats, and they differ", choices)
    for other in others:
        folder.explained.update(sample.image for sample in other.dataset.samples)
        _set_aside(other, folder, "are not read" if differing else "repeat those that are read")
    return first.dataset


def _in_figures(dataset: Dataset) -> str:
    objects = sum(len(sample.instances) for sample in dataset.samples)
    return f"{dataset.format}, with {objects:,} objects in {len(dataset.samples):,} images"


def _set_aside(other: _Reading, folder: Folder, why: str) -> None:
    folder.explained.update(other.label_files, other.explained)
    if files := other.label_files:
        where = folder.name(path_for(files, folder.images[:1]))
        folder.problems.say(NOTE, f"The labels in {where} ({other.dataset.format}) {why}")


def _repeats(copy: Dataset, original: Dataset) -> bool:
    """Whether each image that `copy` labels has the same classes and boxes in `original`."""
    ours = _boxes(original)
    for stem, boxes in _boxes(copy).items():
        if ours.get(stem, {}).keys() != boxes.keys():
            return False
        for name, found in boxes.items():
            one, other = np.sort(found, axis=0), np.sort(ours[stem][name], axis=0)
            if one.shape != other.shape or not np.allclose(one, other, rtol=0.005, atol=1.5):
                return False
    return True


def _boxes(dataset: Dataset) -> dict[str, dict[str, list[list[float]]]]:
    found: dict[str, dict[str, list[list[float]]]] = {}
    for sample in dataset.samples:
        if sample.source is sample.image:
            continue
        own, scale = found.setdefault(fold(sample.image.stem), defaultdict(list)), np.ones(4)
        if sample.relative and sample.instances:
            try:
                facts = probe_image(sample.image, MAX_IMAGE_PIXELS, thorough=False)
            except DataError:
                continue
            scale = np.array([facts.width, facts.height] * 2)
        for instance in sample.instances:
            own[instance.name].append(list(scale * geometry.box_of(instance)))
    return found


def _without_labels(folder: Folder, task: str | None, labels_needed: bool) -> Dataset:
    if folder.broken_json:
        raise next(iter(folder.broken_json.values()))
    unread = find_unread(folder, folder.explained)
    if folder.images and task and not labels_needed and not folder.settled:
        samples = [
            Sample(image, image, folder.split_of(image) or TEST, labelled=False)
            for image in folder.images
        ]
        for line in describe_unread(unread, folder):
            folder.problems.say(WARNING, f"Not read: {line.rstrip('.')}")
        return Dataset(folder.root, "images without labels", task, samples)
    found = (
        f"{len(folder.images):,} images but no labels" if folder.images else "no images or labels"
    )
    lines = [f"{folder.chosen or folder.root} holds {found} in a format that can be read."]
    seen = describe_unread(unread, folder) or describe_images(folder.images, folder)
    lines += [f"  {line}" for line in seen]
    if folder.labels_path and folder.label_images:
        lines.append(
            f"No name in {folder.labels_path} matches an image's, by any prefix or suffix."
        )
    lines.append(f"The formats are {_FORMATS}.")
    if not unread and not folder.settled:
        lines.append(
            "A mask must share a part of its name with its image. To say which files are which, "
            f"give {option('images')} and {option('labels')}."
        )
        places = {image.parent for image in folder.images}
        if len(places) > 1 and (top := Path(os.path.commonpath(places))) not in folder.tops:
            command = folder.command(labels=top, task=CLASSIFICATION)
            lines.append(f"If the folders in {folder.name(top)} are classes:\n  {command}")
    raise DataError("\n".join(lines))
