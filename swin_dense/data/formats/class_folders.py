"""Classification: a folder for each class, with or without folders for the splits above them."""

from collections import Counter, defaultdict
from itertools import permutations
from pathlib import Path

from ...errors import DataError
from ..description import CLASSIFICATION, TRAIN, Dataset, Sample, spread
from ..folder import Folder
from ..mask_content import MASK, PHOTO, UNCLEAR, look_at, look_at_some
from ..names import (
    class_name,
    holds_images,
    is_only_a_split,
    says_unlabelled,
    split_named,
    without_split,
)
from ..problems import WARNING, Kind, listing
from .accounting import describe_images, describe_unread
from .choices import is_many, path_for
from .split_lists import apply_split_lists, find_split_lists
from .unread import find_unread

# Names of roles that hardly any class has. `mask`, `label` and `photo` can be classes.
_ROLES = {"images", "imgs", "jpegimages", "masks", "labels", "annotations", "gt", "groundtruth"}
_ROLES |= {"input", "inputs"}
_MOST_COMPARED = 8  # layouts that are not understood have few folders
_NO_CLASS = Kind(
    WARNING,
    "Images outside any class's folder, which are left out",
    "Move each into its class's folder.",
)


def read_class_folders(folder: Folder, *, stated: bool = False) -> Dataset | None:
    """`stated`: the user has named these folders as the labels of a classifier."""
    images = folder.label_images if folder.settled else folder.images
    places = [folder.folders(image) for image in images]
    if named := folder.labels_path or folder.images_path:  # its own name is no class
        skip = len(folder.folders(named / "*"))
        places = [(*filter(is_only_a_split, place[:skip]), *place[skip:]) for place in places]
    # Only the outermost folder can name a split: `train` is also a vehicle.
    tops = {place[0] for place in places if len(place) > 1}
    worded = {split_named(top) for top in tops} - {None}  # `training_set` beside `test_set`
    has_splits = any(map(is_only_a_split, tops)) or (
        TRAIN in worded and len(worded) > 1 and not folder.legacy
    )
    samples, below = [], defaultdict(set)
    for image, place in zip(images, places, strict=True):
        sample = Sample(image, image)
        if has_splits:
            sample.split = split_named(place[0]) or place[0] if place else TRAIN
            unpacked_twice = place[1:2] == place[:1] and len(place) != 2 and not folder.legacy
            place = place[1 + unpacked_twice :]
        sample.label = class_name(place[0]) if place else None
        if len(place) > 1:
            below[place[0]].add(place[1])
        samples.append(sample)

    classes = sorted({sample.label for sample in samples if sample.label})
    real = [name for name in classes if stated or not holds_images(name)]
    if all(map(is_only_a_split, real)) or (not has_splits and len(real) < 2):
        return None
    splits = {sample.split for sample in samples if sample.label}
    strays = [s.image for s in samples if not s.label and s.split in splits]
    samples = [sample for sample in samples if sample.label or sample.split not in splits]
    if not has_splits and not folder.legacy:
        samples = apply_split_lists(samples, find_split_lists(folder), folder)
    if not (stated or folder.legacy):
        _require_one_level(below, classes, folder)
        _require_only_classes(samples, strays, folder)
    for image in strays:
        folder.problems.add(_NO_CLASS, image)
    return Dataset(folder.root, "a folder per class", CLASSIFICATION, samples, classes)


def _require_one_level(below: dict[str, set[str]], classes: list[str], folder: Folder) -> None:
    """`below`: each class's subfolders. Those that recur could be the classes themselves."""
    counts = Counter(name for names in [classes, *below.values()] for name in names)
    for top, names in below.items():
        if len(inner := sorted(n for n in names - {top} if counts[n] > 1 and not n.isdigit())) > 1:
            raise DataError(
                f"{folder.root} could be a folder per class, of {listing(classes)}, or of "
                f"{listing(inner)}, which lie inside {top}.\nFor the inner ones, name the folder "
                f"that holds them. For the outer ones:\n  {_command(folder)}"
            )
    if several := [top for top, names in below.items() if len(names) > 1]:
        summary = f"Classes with several folders, which are read as one: {listing(several)}"
        folder.problems.say(WARNING, summary, "If those are the classes, move them up a level.")


def _command(folder: Folder) -> str:
    top = folder.labels_path or folder.images_path or folder.root
    return folder.command(labels=top, task=CLASSIFICATION)


def _require_only_classes(samples: list[Sample], strays: list[Path], folder: Folder) -> None:
    """Any layout that is not understood has folders of images, and would pass for this one."""
    by_class = defaultdict(list)
    for sample in samples:
        if sample.label:
            by_class[sample.label].append(sample.image)
    places = {name for sample in samples for name in folder.folders(sample.image)}
    roles = {name for name in places if "".join(without_split(name)) in _ROLES}
    roles = {name for name in roles if name in by_class or not holds_images(name)}
    if len(by_class) > 2 and not any(map(holds_images, by_class)):  # `masks`, `hats` and `gloves`
        roles = {name for name in roles if look_at_some(by_class.get(name, [])).kind != PHOTO}
    paired = _images_and_masks(list(by_class.values())) if len(by_class) <= _MOST_COMPARED else None
    unread = find_unread(folder, folder.explained)
    few = [e for e in unread if (e.per_image or e.are_images) and len(e.files) <= len(samples) / 5]
    for line in describe_unread(few, folder):
        folder.problems.say(WARNING, f"Not read: {line.rstrip('.')}")
    lines = describe_unread([each for each in unread if each not in few], folder)
    if roles or paired or any(map(says_unlabelled, by_class)):
        lines += describe_images((sample.image for sample in samples), folder)
    if is_many(len(strays), len(strays) + len(samples)):
        lines += describe_images(strays, folder, "images outside any class's folder")
    if not lines:
        return
    lines = [
        f"{folder.root} could be a folder per class, but it holds more than that:",
        *(f"  {line}" for line in lines),
    ]
    if paired:
        images, masks = path_for(*paired), path_for(*paired[::-1])
        lines += ["If these are images and their masks, which share a part of their names:"]
        lines += [f"  {folder.command(images=images, labels=masks)}"]
    lines += ["If the folders are the classes (training and testing take the same options):"]
    raise DataError("\n".join([*lines, f"  {_command(folder)}"]))


def _images_and_masks(classes: list[list[Path]]) -> tuple[list[Path], list[Path]] | None:
    """Two folders, of which the second looks like masks or like another view of the first."""
    seen = [(files, look_at_some(files)) for files in classes]
    for (images, first), (masks, second) in permutations(seen, 2):
        fewer_channels = first.channels > second.channels > 0
        if second.kind == MASK and (first.kind == PHOTO or fewer_channels):
            return images, masks
        by_stem = {image.stem: image for image in images}
        twins = [(by_stem[mask.stem], mask) for mask in masks if mask.stem in by_stem]
        if len(twins) > max(len(images), len(masks)) / 2:
            looks = [(look_at(image), look_at(mask)) for image, mask in spread(twins, 4)]
            sizes_vary = len({one.size for one, _ in looks}) > 2
            unlike = sizes_vary or (first.kind, second.kind) == (PHOTO, UNCLEAR)
            unlike |= images[0].suffix != masks[0].suffix
            if all(a.size == b.size and (unlike or a.channels > b.channels) for a, b in looks):
                return images, masks
    return None
