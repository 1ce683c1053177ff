"""Reading a dataset and running every check on it, in order."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..errors import DataError
from .checks import advice, images, instances, masks
from .checks.matching import match_classes
from .description import DETECTION, SEGMENTATION, TRAIN, VAL, Dataset, check_class_count
from .folder import Folder
from .formats import read_dataset
from .label_maps import background_of
from .problems import Problem
from .splitting import ensure_val, mark_unlabelled_splits, require_training_splits, select_splits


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
) -> tuple[Dataset, list[Problem]]:
    """The cleaned dataset with only `splits` (by default train and val), and its problems.

    With `everything`, the other splits are kept and checked too. Raises DataError only where
    there is no dataset to describe.
    """
    problems = folder.problems
    dataset = read_dataset(folder, task, labels_needed=splits is None)
    task = task or dataset.task
    check_class_count(len(dataset.classes), task, dataset.root)

    mark_unlabelled_splits(dataset)
    ensure_val(dataset, problems)
    training = splits is None or list(splits) == [TRAIN, VAL]
    if training:
        require_training_splits(dataset, problems)
    needed = [TRAIN, VAL] if training else select_splits(dataset, splits or [])
    every_sample = dataset.samples
    if not everything:
        dataset.samples = [sample for sample in every_sample if sample.split in needed]

    images.read_images(dataset, problems)
    if dataset.task == SEGMENTATION:
        masks.read_masks(dataset, every_sample, problems)
    elif dataset.task == DETECTION:
        instances.clean_instances(dataset, problems)
        if task == SEGMENTATION:
            _paint_instances(dataset)
        else:
            instances.check_crowds(dataset, problems)
            masks.attach_stuff_maps(dataset, folder)
    dataset.task = task
    check_class_count(len(dataset.classes), task, dataset.root)

    images.find_duplicates(dataset, problems)
    if classes is not None:
        match_classes(dataset, classes, problems)
    advice.check_coverage(dataset, problems)
    if training:
        advice.suggest_options(dataset, problems)
    return dataset, problems.report(needed, others=everything)


def _paint_instances(dataset: Dataset) -> None:
    if not dataset.has_masks and any(sample.instances for sample in dataset.samples):
        raise DataError(
            f"{dataset.root} has boxes ({dataset.format}), but segmentation needs masks or "
            "polygons. Train a detection model on it, such as mask_rcnn_swin_t_coco."
        )
    background = background_of(dataset.classes)
    dataset.classes = [background, *(name for name in dataset.classes if name != background)]
