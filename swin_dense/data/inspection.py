"""Reading a dataset and running every check on it, in order."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..errors import DataError
from . import splitting
from .checks import advice, images, instances, masks
from .checks.matching import match_classes
from .description import (
    COCO_STUFF_CLASSES,
    DETECTION,
    SEGMENTATION,
    TRAIN,
    VAL,
    Dataset,
    check_class_count,
)
from .folder import Folder
from .formats import read_dataset
from .label_maps import background_of
from .problems import Problem


@contextmanager
def paused_collector() -> Iterator[None]:
    """Labels are millions of lists without cycles, which the collector would scan over and over."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@paused_collector()
def inspect_dataset(
    folder: Folder,
    *,
    task: str | None = None,
    classes: Sequence[str] | None = None,
    splits: Sequence[str] | None = None,
    everything: bool = False,
    stuff_classes: int | None = COCO_STUFF_CLASSES,
) -> tuple[Dataset, list[Problem]]:
    """The cleaned dataset with only `splits` (by default train and val), and its problems.

    With `everything`, the other splits are kept and checked too. Raises DataError only where
    there is no dataset to describe.
    """
    dataset = read_dataset(folder, task, labels_needed=splits is None)
    problems, task = folder.problems, task or dataset.task
    check_class_count(len(dataset.classes), task, dataset.root)

    splitting.mark_unlabelled_splits(dataset)
    training = splits is None or list(splits) == [TRAIN, VAL]
    if training:
        splitting.require_train(dataset, problems)
    needed = [TRAIN, VAL] if training else splitting.select_splits(dataset, splits or [])
    uncut = splitting.lacks_val(dataset) and not {TRAIN, VAL}.isdisjoint(needed)
    if uncut and folder.legacy:
        splitting.make_val(dataset, problems, legacy=True)
    # Val is otherwise cut once the classes are known, for which all of train must be read.
    checked = [*needed, TRAIN] if uncut and not folder.legacy else needed
    every_sample = dataset.samples
    if not everything:
        dataset.samples = [sample for sample in every_sample if sample.split in checked]

    images.read_images(dataset, problems)
    if dataset.task == SEGMENTATION:
        masks.read_masks(dataset, every_sample, folder)
    elif dataset.task == DETECTION:
        instances.clean_instances(dataset, problems)
    if not uncut:
        splitting.find_leaks(dataset, problems)
    elif not folder.legacy:
        splitting.make_val(dataset, problems)
    if not everything:
        dataset.samples = [sample for sample in dataset.samples if sample.split in needed]
    if dataset.task == task == DETECTION:
        instances.check_crowds(dataset, problems)
        if stuff_classes:
            masks.attach_stuff_maps(dataset, folder, stuff_classes)
    elif dataset.task == DETECTION:
        _paint_instances(dataset)
    dataset.task = task
    check_class_count(len(dataset.classes), task, dataset.root)

    images.find_duplicates(dataset, problems)
    if classes is not None:
        match_classes(dataset, classes, problems)
    advice.check_coverage(dataset, problems)
    if training:
        advice.suggest_options(dataset, problems)
    return dataset, problems.report(checked, others=everything)


def _paint_instances(dataset: Dataset) -> None:
    if not dataset.has_masks and any(sample.instances for sample in dataset.samples):
        raise DataError(
            f"{dataset.root} has boxes ({dataset.format}), but segmentation needs masks or "
            "polygons. Train a detection model on it, such as mask_rcnn_swin_t_coco."
        )
    background = background_of(dataset.classes)
    dataset.classes = [background, *(name for name in dataset.classes if name != background)]
