"""Classification: a folder for each class, with or without folders for the splits above them."""

from collections import Counter, defaultdict

from ...errors import DataError
from ..description import CLASSIFICATION, TRAIN, Sample
from ..layout import Layout
from ..names import class_name, holds_images, is_only_a_split, split_named
from ..problems import WARNING, listing
from . import Reading


def read_class_folders(layout: Layout, *, stated: bool = False) -> Reading | None:
    """`stated`: the user has named these folders as the labels of a classifier."""
    images = layout.label_images if layout.labels_are_named else layout.images
    places = [layout.folders(image) for image in images]
    if named := layout.location.labels or layout.location.images:  # its own name is no class
        skip = len(layout.folders(named / "*"))
        places = [(*filter(is_only_a_split, place[:skip]), *place[skip:]) for place in places]
    reading = Reading(layout, "a folder per class", CLASSIFICATION)
    # Only the outermost folder can name a split: `train` is also a vehicle.
    tops = {place[0] for place in places if len(place) > 1}
    worded = {split_named(top) for top in tops} - {None}  # `training_set` beside `test_set`
    reading.has_splits = any(map(is_only_a_split, tops)) or (TRAIN in worded and len(worded) > 1)
    samples, subfolders = [], defaultdict(set)
    for image, place in zip(images, places, strict=True):
        sample = Sample(image, image)
        if reading.has_splits:
            sample.split = split_named(place[0]) or place[0] if place else TRAIN
            unpacked_twice = place[1:2] == place[:1] and len(place) != 2
            place = place[1 + unpacked_twice :]
        sample.label = class_name(place[0]) if place else None
        if len(place) > 1:
            subfolders[place[0]].add(place[1])
        samples.append(sample)

    classes = sorted({sample.label for sample in samples if sample.label})
    real = [name for name in classes if stated or not holds_images(name)]
    if all(map(is_only_a_split, real)) or (not reading.has_splits and len(real) < 2):
        return None
    splits = {sample.split for sample in samples if sample.label}
    reading.dataset.samples = [s for s in samples if s.label or s.split not in splits]
    reading.dataset.classes = classes
    if not stated:
        _require_one_level(subfolders, reading)
    return reading


def class_folders_command(layout: Layout) -> str:
    top = layout.location.labels or layout.location.images or layout.root
    return layout.location.command(labels=top, task=CLASSIFICATION)


def _require_one_level(subfolders: dict[str, set[str]], reading: Reading) -> None:
    """Subfolders that recur in several classes could be the classes themselves."""
    classes = reading.dataset.classes
    counts = Counter(name for names in [classes, *subfolders.values()] for name in names)
    for top, names in subfolders.items():
        if len(inner := sorted(n for n in names - {top} if counts[n] > 1 and not n.isdigit())) > 1:
            raise DataError(
                f"{reading.layout.root} could be a folder per class, of {listing(classes)}, or of "
                f"{listing(inner)}, which lie inside {top}.\nFor the inner ones, name the folder "
                f"that holds them. For the outer ones:\n  {class_folders_command(reading.layout)}"
            )
    if several := [top for top, names in subfolders.items() if len(names) > 1]:
        summary = f"Classes with several folders, which are read as one: {listing(several)}"
        reading.problems.say(WARNING, summary, "If those are the classes, move them up a level.")
