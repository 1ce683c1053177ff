"""From a user's folder to a `Dataset`: scan it, try each format's reader, and choose a reading."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..images.probing import probe_image
from ..messages import on_command_line, option
from . import geometry
from .accounting import account_for_class_folders, account_for_files, find_unread, no_labels_error
from .description import (
    CLASSIFICATION,
    DETECTION,
    MAX_IMAGE_PIXELS,
    PANOPTIC,
    SEGMENTATION,
    TEST,
    Dataset,
    PathLike,
    Sample,
)
from .formats import Reading
from .formats.box_tables import read_box_tables
from .formats.class_folders import class_folders_command, read_class_folders
from .formats.coco import read_coco
from .formats.cvat import read_cvat
from .formats.instance_masks import add_stuff, read_cityscapes
from .formats.label_studio import read_label_studio
from .formats.labelme import read_labelme
from .formats.masks import read_masks
from .formats.split_lists import apply_split_lists
from .formats.via import read_via
from .formats.voc import read_voc
from .formats.yolo import read_yolo
from .layout import Layout, grouped, path_for
from .names import fold, holds_a_role, split_named, words
from .problems import NOTE, WARNING, Problems, listing
from .scanning import scan

# Of several copies of the same labels, the first is read.
_OBJECT_READERS = (
    read_coco,
    read_labelme,
    read_voc,
    read_yolo,
    read_cvat,
    read_label_studio,
    read_via,
    read_box_tables,
)
_HOLDS = {
    DETECTION: ("labelled objects", "mask_rcnn_swin_t_coco"),
    SEGMENTATION: ("a class for each pixel", "upernet_swin_t_ade20k"),
    CLASSIFICATION: ("one label for each image", "swin_t_imagenet"),
}
_MOST_DATASETS = 12  # more folders than this are videos, cases or classes


def read_dataset(
    data: PathLike | None,
    *,
    scratch: Path,
    task: str | None = None,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    labels_needed: bool = True,
) -> tuple[Dataset, Problems]:
    """The labels that suit `task`, as their files state them, and what is wrong in those files.

    Images that exist only inside a label file, and merged masks, are written to `scratch`. Without
    `labels_needed`, a folder of bare images is a dataset too. Raises DataError where there is no
    dataset to describe.
    """
    layout = scan(data, scratch, task, images, labels)
    try:
        reading = _read(layout) or _without_labels(layout, labels_needed)
    except DataError as error:
        raise _side_by_side_error(layout) or error from None
    layout.free_caches()
    dataset = reading.dataset
    if task not in (None, dataset.task) and (dataset.task, task) != (DETECTION, SEGMENTATION):
        raise _other_task_error(dataset, layout)
    maps = {(layout.split_of(file), fold(file.stem)): file for file in layout.stuff_maps}
    for sample in dataset.samples if maps else ():
        stem = fold(sample.image.stem)
        sample.stuff_map = maps.get((layout.split_of(sample.image), stem)) or maps.get((None, stem))
    return dataset, reading.problems


def _read(layout: Layout) -> Reading | None:
    stated = layout.task == CLASSIFICATION and layout.labels_are_named
    reading = read_class_folders(layout, stated=True) if stated else None
    reading = reading or _read_objects_or_masks(layout) or read_class_folders(layout)
    if reading is None:
        return None
    is_classes = reading.dataset.task == CLASSIFICATION
    parts = {} if is_classes else _separate_parts(reading)
    apply_split_lists(reading)
    if is_classes:
        account_for_class_folders(reading, stated=stated)
    elif layout.task != CLASSIFICATION:
        strays = account_for_files(reading)
        # A class list numbers the classes of its own dataset only.
        has_numbers = reading.dataset.format in ("YOLO", "semantic masks")
        may_differ = has_numbers and len(set(parts.values())) > 1
        if (strays or may_differ) and (error := _side_by_side_error(layout)):
            raise error
    if parts:
        summary = f"{listing(parts)} are datasets side by side, which are read as one"
        reading.problems.say(NOTE, summary, f"That is the same as {_as_options(layout, [*parts])}.")
    return reading


def _read_objects_or_masks(layout: Layout) -> Reading | None:
    """Objects and masks suit different tasks, so they are not rivals: a segmentor takes masks."""
    task = layout.task
    readings: list[Reading] = []
    failures, first_failed = [], False
    for read in _OBJECT_READERS:
        try:
            readings += filter(None, [read(layout)])
        except DataError as error:
            failures.append(error)
            first_failed |= not readings
    # No image that these readings label, or read themselves, is a mask.
    photos = {s.image for each in readings for s in each.dataset.samples if s.label_file}
    photos.update(*(each.used for each in readings))
    reading = None
    if task == SEGMENTATION or not (readings or failures):
        wanted = DETECTION if task == PANOPTIC else task
        reading = read_cityscapes(layout, task) or read_masks(layout, wanted, photos)
    if reading:
        for other in readings:
            # Boxes cannot stand in for a missing mask, but outlines could.
            if not any(i.outline for sample in other.dataset.samples for i in sample.instances):
                reading.used.update(sample.image for sample in other.dataset.samples)
            _set_aside(other, reading, "are not read, as a segmentor learns from the masks")
    elif first_failed:
        raise failures[0]
    elif readings:
        reading = _choose(readings)
    else:
        return None
    if task == PANOPTIC and reading.dataset.task == DETECTION:
        masks = read_cityscapes(layout, SEGMENTATION) or read_masks(layout, SEGMENTATION, photos)
        are_classes = masks and masks.dataset.task == SEGMENTATION
        if masks and are_classes and masks.label_files != reading.label_files:
            add_stuff(reading, masks)
    for failure in failures:
        reading.problems.say(WARNING, "Other labels are there, and cannot be read", str(failure))
    return reading


def _choose(readings: list[Reading]) -> Reading:
    """Labels are often converted in place, and then only one copy is kept up to date."""
    showing = [each for each in readings if any(s.instances for s in each.dataset.samples)]
    first, *others = showing or readings[:1]
    if differing := [other for other in others if not _repeats(other.dataset, first.dataset)]:
        choices = []
        for each in (first, *differing):
            samples = each.dataset.samples
            count = sum(len(sample.instances) for sample in samples)
            what = f"{each.dataset.format}, with {count:,} objects in {len(samples):,} images"
            choices.append((each.label_files, what))
        fault = "holds labels in several formats, and they differ"
        raise first.layout.ask_which(fault, "labels", choices)
    for other in others:
        first.used.update(sample.image for sample in other.dataset.samples)
        _set_aside(other, first, "repeat those that are read")
    return first


def _set_aside(other: Reading, chosen: Reading, why: str) -> None:
    chosen.used.update(files := other.label_files, other.used)
    if files:
        where = chosen.layout.short(path_for(files, chosen.layout.images[:1]))
        chosen.problems.say(NOTE, f"The labels in {where} ({other.dataset.format}) {why}")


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
        if not sample.label_file:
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


def _without_labels(layout: Layout, labels_needed: bool) -> Reading:
    if broken := [content for content in layout.json.values() if isinstance(content, DataError)]:
        raise broken[0]
    if labels_needed or layout.labels_are_named or not (layout.images and layout.task):
        raise no_labels_error(layout)
    reading = Reading(layout, "images without labels", layout.task)
    for image in layout.images:
        split = layout.split_of(image) or TEST
        reading.dataset.samples.append(Sample(image, image, split, labelled=False))
    for each in find_unread(layout, ()):
        reading.problems.say(WARNING, f"Not read: {each.line.rstrip('.')}")
    return reading


def _other_task_error(dataset: Dataset, layout: Layout) -> DataError:
    labels, config = _HOLDS[dataset.task]
    message = (
        f"{layout.root} is a {dataset.task} dataset ({dataset.format}: {labels}), but the "
        f"config is for {layout.task}. Use a config such as {config}."
    )
    if layout.task == CLASSIFICATION:
        message += f"\nIf its folders are classes, say so:\n  {class_folders_command(layout)}"
    elif layout.task == PANOPTIC:
        message += "\nIt needs COCO's panoptic files, or objects with semantic masks beside them."
    return DataError(message)


def _top_folder(file: Path, layout: Layout) -> str:
    """The outermost folder above `file`, unless it is named for a split, or is just `images`."""
    name = "".join(layout.folders(file)[:1])
    return "" if split_named(name) or (holds_a_role(name) and len(words(name)) == 1) else name


def _separate_parts(reading: Reading) -> dict[str, bool]:
    """If a few folders each hold their own images and labels: whether each has a class list."""
    layout, samples = reading.layout, reading.dataset.samples
    if layout.labels_are_named or not (samples and _top_folder(samples[0].image, layout)):
        return {}
    parts = grouped(
        samples, lambda s: (_top_folder(s.image, layout), _top_folder(s.source, layout))
    )
    are_whole = all(ours == theirs != "" and len(own) > 1 for (ours, theirs), own in parts.items())
    if not (are_whole and 1 < len(parts) <= _MOST_DATASETS):
        return {}
    lists = reading.used.intersection(layout.files()) - {sample.source for sample in samples}
    with_lists = {_top_folder(file, layout) for file in lists}
    return {name: name in with_lists for name, _ in parts}


def _side_by_side_error(layout: Layout) -> DataError | None:
    """A stop that names the folders which are datasets of their own, if there are several."""
    folders = sorted({_top_folder(image, layout) for image in layout.images} - {""})
    if layout.labels_are_named or not 1 < len(folders) <= _MOST_DATASETS:
        return None
    found = {}
    for name in folders:
        with suppress(DataError):
            reading = _read(scan(layout.root / name, layout.scratch, None))
            # The subfolders of `JPEGImages` would pass for classes.
            is_role = holds_a_role(name) and reading and not reading.label_files
            if reading and len(reading.dataset.samples) > 1 and not is_role:
                found[name] = reading.dataset
    if len(found) < 2:
        return None
    lines = [f"{layout.root} holds {len(found)} datasets side by side:"]
    lines += [f"  {name}: {d.format}, with {len(d.samples):,} images" for name, d in found.items()]
    lines.append("Give one of them, or give them all, and their classes are merged by name:")
    options = _as_options(layout, list(found))
    lines.append(f"  swin-dense train CONFIG {options}" if on_command_line() else f"  {options}")
    if all(dataset.task == CLASSIFICATION for dataset in found.values()):
        lines.append(f"If these folders are the classes:\n  {class_folders_command(layout)}")
    return DataError("\n".join(lines))


def _as_options(layout: Layout, folders: list[str]) -> str:
    paths = [str(layout.root / name) for name in folders]
    return (
        " ".join(option("data", p) for p in paths) if on_command_line() else option("data", paths)
    )
