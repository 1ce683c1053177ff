"""The stages that `check` and `prepare` share: read, clean, merge, split once, and validate."""

import gc
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import ConfigError, DataError
from ..messages import option
from .checks import classes as class_checks
from .checks import images as image_checks
from .checks import instances, masks
from .description import (
    COCO_STUFF_CLASSES,
    DETECTION,
    PANOPTIC,
    SEGMENTATION,
    TEST,
    TRAIN,
    VAL,
    Dataset,
    PathLike,
    Sample,
    check_class_count,
)
from .label_maps import background_of
from .merging import match_classes, merge_datasets
from .model_labels import find_model_labels
from .names import split_named, words
from .problems import ERROR, NOTE, WARNING, Kind, Problem, Problems
from .reading import read_dataset
from .split_record import Split, SplitEntry
from .splitting import WHOLE, Relations, leave_out_of_test, split_for_training
from .unlabelled import (
    AS_BACKGROUND,
    SKIP,
    UNLABELLED_SPLIT,
    mark_unlabelled_splits,
    settle_unlabelled,
    states_no_val,
)

# The training images of COCO, ADE20K and ImageNet, by their number of classes.
_PAPER_DATASETS = {80: 118_287, 133: 118_287, 150: 20_210, 1000: 1_281_167}

_SHORT_SPLITS = {"tr": TRAIN, "ts": TEST, "te": TEST}
_HELD_OUT = Kind(
    WARNING,
    "Images whose names suggest a val or test split, and which are mixed with train",
    "To hold them out, move them into a folder called val or test, or list them in val.txt.",
)


@dataclass(frozen=True)
class Inspection:
    dataset: Dataset  # cleaned, with each sample on its final side
    problems: list[Problem]
    earlier: list[SplitEntry]
    is_paper_dataset: bool  # all of COCO, ADE20K or ImageNet, whose split is left as it is

    def require_usable(self) -> None:
        if errors := [problem.message for problem in self.problems if problem.severity == ERROR]:
            raise DataError("\n".join([f"{self.dataset.root} cannot be used as it is.", *errors]))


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
def inspect_datasets(
    roots: Sequence[PathLike] | PathLike | None,
    scratch: Path,
    *,
    task: str | None = None,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    unlabelled: str | None = None,
    classes: Sequence[str] | None = None,
    splits: Sequence[str] | None = None,
    earlier: Split | None = None,
    stuff_classes: int | None = COCO_STUFF_CLASSES,
    everything: bool = False,
) -> Inspection:
    """The datasets as one, with only `splits`. The arguments are those of `prepare`.

    With `everything`, the other splits are kept and checked too. Raises DataError only where there
    is no dataset to describe.
    """
    if unlabelled not in (None, AS_BACKGROUND, SKIP):
        raise ConfigError(f"{option('unlabelled', unlabelled)} is not {AS_BACKGROUND} or {SKIP}.")
    training = splits is None or list(splits) == [TRAIN, VAL]
    datasets, problems = _read(roots, scratch, task, images, labels, labels_needed=splits is None)
    task = task or datasets[0].task
    unsplit = {s for each in datasets if states_no_val(each) for s in each.splits()[TRAIN]}
    needed = [TRAIN, VAL] if training else _select_splits(datasets, splits or [], earlier)
    needs_cut = any(map(states_no_val, datasets)) and VAL in needed and earlier is None
    assigns_sides = TRAIN in needed or needs_cut
    checked = [*needed, TRAIN, VAL] if assigns_sides else needed
    is_paper = len(datasets) == 1 and _is_paper_dataset(datasets[0])

    uncut: list[Sample] = []
    by_model: set[Sample] = set()
    for dataset in datasets:
        settle_unlabelled(dataset, unlabelled, checked, earlier or Split(), problems)
        _clean(dataset, checked, problems, everything=everything, is_paper=is_paper)
        by_model |= set() if is_paper else find_model_labels(dataset)
        if states_no_val(dataset):
            uncut += _release_from_split(dataset, problems)
        if dataset.task == DETECTION != task:
            _paint_instances(dataset)
    dataset = merge_datasets(datasets, problems)
    dataset.task = task
    check_class_count(len(dataset.classes), task, dataset.root)

    stated_none = uncut or [sample for sample in dataset.samples if sample in unsplit]
    history = [] if earlier is None else earlier.recall(dataset.samples, stated_none)
    relations, left_out = Relations(dataset.samples, history), []
    if not assigns_sides:
        left_out = [] if is_paper else leave_out_of_test(relations, by_model, problems)
    elif not is_paper:
        left_out = split_for_training(relations, set(uncut), by_model, problems)
    unused = set(left_out)
    dataset.samples = [
        sample
        for sample in dataset.samples
        if sample not in unused and (everything or sample.split in needed)
    ]
    if assigns_sides:
        # A first round has no other labels. A later one has left out the earlier round's.
        is_first_round = training and not (earlier and earlier.files(VAL))
        severity = NOTE if everything else WARNING if is_first_round else ERROR
        _require_splits(dataset, needed, severity if by_model else None, problems)

    _validate(dataset, classes, stuff_classes, problems)
    if training:
        class_checks.check_names(dataset, problems)
    return Inspection(dataset, problems.report(checked, others=everything), history, is_paper)


def _read(
    roots: Sequence[PathLike] | PathLike | None,
    scratch: Path,
    task: str | None,
    images: PathLike | None,
    labels: PathLike | None,
    *,
    labels_needed: bool,
) -> tuple[list[Dataset], Problems]:
    given = [roots] if isinstance(roots, str | os.PathLike) else list(roots or [])
    places = list({Path(root).expanduser().resolve(): root for root in given}.values())
    if len(places) > 1 and (images or labels):
        raise ConfigError(
            f"{option('images')} and {option('labels')} are for one dataset. To merge several, "
            "name each one's folder, or its label file."
        )

    def read(number: int, root: PathLike | None, task: str | None) -> tuple[Dataset, Problems]:
        own = scratch / f"dataset_{number}" if number else scratch
        return read_dataset(
            root, scratch=own, task=task, images=images, labels=labels, labels_needed=labels_needed
        )

    found = [read(number, root, task) for number, root in enumerate([*places] or [None])]
    if task is None and len(tasks := {dataset.task for dataset, _ in found}) > 1:
        # Objects can train a segmentor. For any other mixture, the reader says what is wrong.
        shared = SEGMENTATION if SEGMENTATION in tasks else DETECTION
        found = [read(number, root, shared) for number, root in enumerate(places)]
        found.sort(key=lambda pair: pair[0].task != shared)
    datasets = [dataset for dataset, _ in found]
    problems = Problems(Path(os.path.commonpath([dataset.root for dataset in datasets])))
    for dataset, own in found:
        problems.extend(own)
        check_class_count(len(dataset.classes), task or dataset.task, dataset.root)
        mark_unlabelled_splits(dataset)
    samples = [sample for dataset in datasets for sample in dataset.samples]
    labelled = {sample.split for sample in samples if sample.labelled}
    for sample in samples:
        if not sample.labelled and sample.split in labelled:  # in another of the datasets
            sample.split = UNLABELLED_SPLIT
    return datasets, problems


def _select_splits(
    datasets: list[Dataset], wanted: Sequence[str], earlier: Split | None
) -> list[str]:
    """The datasets' names for the splits that a user asks for.

    A dataset that states no val is tested as a whole, less what the model was trained on.
    """
    for dataset in datasets:
        splits = dataset.splits()
        whole = VAL if VAL in wanted and TRAIN not in wanted and earlier is not None else None
        whole = WHOLE if WHOLE in wanted else whole
        if whole and splits and (states_no_val(dataset) or len(splits) == 1):
            name, samples = next(iter(splits.items()))
            dataset.category_ids[whole] = dataset.category_ids.get(name, {})
            for sample in splits.get(VAL, []):
                sample.split = UNLABELLED_SPLIT
            for sample in samples:
                sample.split = whole
        elif whole == VAL and earlier:  # the run may have validated on images of the stated train
            for sample in splits.get(TRAIN, []):
                sample.split = VAL if earlier.side_of(sample.image) == VAL else TRAIN
    present = [name for dataset in datasets for name in dataset.splits()]
    present = list(dict.fromkeys(present + [VAL] * any(map(states_no_val, datasets))))
    names = [name if name in present else split_named(name) or name for name in wanted]
    for asked, name in zip(wanted, names, strict=True):
        if name not in present:
            raise DataError(
                f"{datasets[0].root} has no split called {asked!r}. "
                f"Choose one with {option('split')}: {', '.join(present)}."
            )
    return names


def _is_paper_dataset(dataset: Dataset) -> bool:
    classes = dataset.classes or [entry.name for entry in dataset.class_list if entry.name]
    images = _PAPER_DATASETS.get(len(classes), 0)
    train = sum(sample.split == TRAIN for sample in dataset.samples) if images else 0
    return 0.9 * images < train <= images and not states_no_val(dataset)


def _clean(
    dataset: Dataset, checked: list[str], problems: Problems, *, everything: bool, is_paper: bool
) -> None:
    """Read the images and masks of the `checked` splits, and repair their labels."""
    every_sample = dataset.samples
    if not everything:
        dataset.samples = [sample for sample in every_sample if sample.split in checked]
    image_checks.read_images(dataset, problems, identify=not is_paper)
    if dataset.task == SEGMENTATION:
        masks.read_masks(dataset, every_sample, problems)
    elif dataset.task in (DETECTION, PANOPTIC):
        instances.clean_instances(dataset, problems)


def _release_from_split(dataset: Dataset, problems: Problems) -> list[Sample]:
    """The samples from which val is to be cut. A stated val without labels makes way for it."""
    splits = dataset.splits()
    for sample in splits.get(VAL, []):
        sample.split = UNLABELLED_SPLIT
    if TRAIN in dataset.category_ids:
        dataset.category_ids[VAL] = dataset.category_ids[TRAIN]
    named = defaultdict(
        list
    )  # as in `train_1.png` with `test_1.png`, or `imagesTr` with `imagesTs`
    for sample in splits[TRAIN]:
        above, name = sample.image.parts[-2], sample.image.name
        ending = _SHORT_SPLITS.get("".join(words(above)[-1:]))
        named[ending or (not name[0].isdigit() and split_named(name))].append(sample)
    for sample in named[VAL] + named[TEST] if named[TRAIN] else ():
        problems.add(_HELD_OUT, sample)
    return splits[TRAIN]


def _paint_instances(dataset: Dataset) -> None:
    objects = [instance for sample in dataset.samples for instance in sample.instances]
    if objects and not any(instance.outline for instance in objects):
        raise DataError(
            f"{dataset.root} has boxes ({dataset.format}), but segmentation needs masks or "
            "polygons. Train a detection model on it, such as mask_rcnn_swin_t_coco."
        )
    background = background_of(dataset.classes)
    dataset.classes = [background, *(name for name in dataset.classes if name != background)]


def _require_splits(
    dataset: Dataset, needed: list[str], of_model_labels: str | None, problems: Problems
) -> None:
    """`of_model_labels` is the severity of having no val because a model has made the labels."""
    splits = [name for name, own in dataset.splits().items() if name != TRAIN or own[0].labelled]
    if TRAIN in needed and TRAIN not in splits:
        problems.say(
            ERROR,
            f"There is no labelled train split{', only ' * bool(splits)}{' and '.join(splits)}",
            "It can be tested as it is. To train, add labelled images in a folder or file "
            "whose name has the word `train`.",
        )
    elif VAL in needed and VAL not in splits and of_model_labels:
        problems.say(
            of_model_labels,
            "A model's unedited labels are never used for validation, and there are no others",
            "So no score can be given. Correct the labels of some images, or give the dataset of "
            f"an earlier round with another {option('data')}.",
        )
    elif VAL in needed and VAL not in splits:
        problems.say(
            ERROR,
            "There are too few labelled images to set one aside for validation",
            "Label at least two different images, on which no earlier run was trained.",
        )


def _validate(
    dataset: Dataset, classes: Sequence[str] | None, stuff_classes: int | None, problems: Problems
) -> None:
    image_checks.settle_pixels(dataset, problems)
    instances.settle_masks(dataset, problems)
    if dataset.task in (DETECTION, PANOPTIC):
        instances.check_crowds(dataset, problems)
    if dataset.task == DETECTION and stuff_classes:
        masks.check_stuff_maps(dataset, stuff_classes, problems)
    else:
        for sample in dataset.samples:
            sample.stuff_map = None
    if classes is not None:
        match_classes(dataset, classes, problems)
    class_checks.check_coverage(dataset, problems)
