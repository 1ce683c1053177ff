"""Recognising a folder's format. Each reader returns a `Dataset`, or None if it finds nothing."""

from collections.abc import Callable

from ...errors import DataError
from ..description import CLASSIFICATION, DETECTION, SEGMENTATION, TEST, Dataset, Sample
from ..folder import Folder
from ..names import holds_labels
from ..problems import WARNING, Kind, Problems
from .class_folders import read_class_folders
from .coco import read_coco
from .labelme import read_labelme
from .mask_pairs import read_mask_pairs
from .voc import read_voc
from .yolo import read_yolo

Reader = Callable[[Folder], Dataset | None]

# In order of preference: formats that can hold more come first.
_READERS: list[Reader] = [
    read_coco,
    read_labelme,
    read_voc,
    read_yolo,
    read_mask_pairs,
    read_class_folders,
]
_HOLDS = {
    DETECTION: ("labelled objects", "mask_rcnn_swin_t_coco"),
    SEGMENTATION: ("a class for each pixel", "upernet_swin_t_ade20k"),
    CLASSIFICATION: ("one label for each image", "swin_t_imagenet"),
}

_NOT_LABELLED = Kind(
    WARNING,
    "Images that no label file mentions, which are left out",
    "If they show nothing of interest, save an empty label for each to use them as background.",
)


def read_dataset(folder: Folder, task: str | None, *, labels_needed: bool) -> Dataset:
    """The labels in `folder` that suit `task`, as their files state them."""
    readers = [read_mask_pairs, *_READERS] if task == SEGMENTATION else _READERS
    dataset = next(filter(None, (read(folder) for read in readers)), None)
    if dataset is None:
        return _without_labels(folder, task, labels_needed)
    if task not in (None, dataset.task) and (dataset.task, task) != (DETECTION, SEGMENTATION):
        labels, config = _HOLDS[dataset.task]
        raise DataError(
            f"{folder.root} is a {dataset.task} dataset ({dataset.format}: {labels}), but the "
            f"config is for {task}. Use a config such as {config}."
        )
    if not folder.chosen and dataset.task != CLASSIFICATION:
        _mention_other_labels(folder, dataset)
        _add_other_images(folder, dataset, folder.problems)
    return dataset


def _without_labels(folder: Folder, task: str | None, labels_needed: bool) -> Dataset:
    if folder.broken_json:
        raise next(iter(folder.broken_json.values()))
    if folder.images and task and not labels_needed:
        samples = [
            Sample(image, image, folder.split_of(image) or TEST, labelled=False)
            for image in folder.images
        ]
        return Dataset(folder.root, "images without labels", task, samples)
    found = f"{len(folder.images):,} images but no labels" if folder.images else "no images"
    raise DataError(
        f"{folder.chosen or folder.root} holds {found} in a format that can be read: COCO JSON, "
        "LabelMe, YOLO, Pascal VOC XML, images/ with masks/, or a folder per class. "
        "Export the labels in one of these, with the images."
    )


def _mention_other_labels(folder: Folder, dataset: Dataset) -> None:
    """Labels are often converted in place, and then only one copy is kept up to date."""
    if dataset.task != DETECTION:
        return
    read = {sample.source for sample in dataset.samples}
    stems = {sample.image.stem for sample in dataset.samples}
    others = [f for f in folder.files(".json", ".xml", ".txt") if f.stem in stems and f not in read]
    kind = Kind(
        WARNING,
        f"Label files in another format than {dataset.format}, which are not read",
        "To train on those instead, keep only them in the folder.",
    )
    for file in others:
        folder.problems.add(kind, file)


def _add_other_images(folder: Folder, dataset: Dataset, problems: Problems) -> None:
    """A split's folder without labels can be predicted. Other unlabelled images are left out."""
    used = {sample.image for sample in dataset.samples} | folder.explained
    used |= {sample.mask.path for sample in dataset.samples if sample.mask}
    splits = set(dataset.splits())
    for image in folder.images:
        if image in used or any(map(holds_labels, folder.folders(image))):
            continue
        split = folder.split_of(image)
        if split and split not in splits:
            dataset.samples.append(Sample(image, image, split, labelled=False))
        else:
            problems.add(_NOT_LABELLED, image)
