"""YOLO: one text file for each image, a line for each object, in fractions of the image's size."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import DataError
from ...progress import tracked
from ..description import DETECTION, IGNORED_LABEL, TEST, TRAIN, VAL, Dataset, Instance, Sample
from ..folder import Folder
from ..names import class_name, fold, holds_labels, is_only_a_split, split_named
from ..problems import NOTE, WARNING, Kind
from ..text import number, read_lines, read_yaml
from .class_lists import find_class_list, is_class_list
from .faults import BAD_LABEL, reporting
from .pairing import Namesakes, require_one_label_each, sample_for
from .split_lists import apply_split_lists, find_split_lists

_LARGEST_FRACTION = 2.0  # a box may overhang; beyond this, the numbers are pixels

_NO_FILE = Kind(NOTE, "Images without a label file, which count as showing no objects")
_NO_NAMES = Kind(
    WARNING,
    "There is no data.yaml or classes.txt, so the classes are named by their numbers",
    "To name them, add classes.txt with one name on each line.",
)


def read_yolo(folder: Folder) -> Dataset | None:
    texts = [file for file in folder.files(".txt") if not is_class_list(file)]
    if not texts:
        return None
    namesakes = Namesakes(folder)
    images = {file: namesakes.find(file) for file in texts}
    label_folders = {file.parent for file, image in images.items() if image}
    settings_file, settings = _settings(folder)
    names = _names(settings_file, settings) if settings_file else _listed_names(folder)
    if not label_folders or not (names or any(holds_labels(f.name) for f in label_folders)):
        return None

    samples = []
    for file, image in tracked(images.items(), "Reading labels", len(images)):
        if image or (file.parent in label_folders and _is_label_file(file)):
            samples.append(sample := sample_for(image, file, folder))
            sample.relative = True
            with reporting(folder.problems, sample):
                _add_lines(sample, names, "kpt_shape" in settings, folder)
    require_one_label_each(samples, folder)
    samples += _backgrounds(samples, folder)
    lists = find_split_lists(folder)
    if settings_file:
        lists = _apply_settings(samples, settings_file, settings, folder) or lists
    samples = apply_split_lists(samples, lists, folder)
    if not names:
        folder.problems.add(_NO_NAMES)
        used = {int(instance.name) for sample in samples for instance in sample.instances}
        names = {index: str(index) for index in sorted(used)}
    classes = [name for name in dict.fromkeys(names.values()) if name != IGNORED_LABEL]
    return Dataset(folder.root, "YOLO", DETECTION, samples, classes)


def _is_label_file(file: Path) -> bool:
    """Not a README or a split's list that lies among the labels."""
    lines = [line for line in read_lines(file) if line]
    return bool(lines) and bool(re.fullmatch(r"[-+\d.,eE]+(\s+[-+\d.,eE]+){4,}", lines[0]))


def _settings(folder: Folder) -> tuple[Path | None, dict[str, Any]]:
    files = [folder.chosen] if folder.chosen else folder.files(".yaml", ".yml")
    found = {file: read_yaml(file) for file in files if file.suffix.lower() != ".json"}
    found = {f: each for f, each in found.items() if isinstance(each, dict) and "names" in each}
    if not found:
        return None, {}
    first, *others = sorted(found, key=lambda file: (len(file.parts), file.stem != "data"))
    for other in others:
        if _names(other, found[other]) != _names(first, found[first]):
            raise DataError(
                f"{first} and {other} name different classes. "
                "Give the right one's path in place of the folder's."
            )
    return first, found[first]


def _names(file: Path, settings: dict[str, Any]) -> dict[int, str]:
    listed = settings["names"]
    pairs = list(listed.items() if isinstance(listed, dict) else enumerate(listed))
    if isinstance(listed, str) or not all(
        str(key).isdecimal() and isinstance(name, str) and class_name(name) for key, name in pairs
    ):
        raise DataError(f"{file}: `names` is not a list of names, nor names by number. Fix it.")
    return dict(sorted((int(key), class_name(name)) for key, name in pairs))


def _listed_names(folder: Folder) -> dict[int, str]:
    entries = find_class_list(folder, for_masks=False)
    return {entry.value: entry.name or IGNORED_LABEL for entry in entries}


def _add_lines(sample: Sample, names: dict[int, str], keypoints: bool, folder: Folder) -> None:
    for position, line in enumerate(read_lines(sample.source), 1):
        if line := line.partition("#")[0].strip():
            cells = re.split(r"[,;]?\s+", line) if re.search(r"\s", line) else line.split(",")
            try:
                values = [number(cell) for cell in cells]
                sample.add(_instance(values[:5] if keypoints else values, names))
            except ValueError as error:
                folder.problems.add(BAD_LABEL, sample, f"line {position}: {error}", file=True)


def _instance(values: list[float], names: dict[int, str]) -> Instance:
    index, *points = values
    if index < 0 or index % 1 or (names and index not in names):
        known = f"; the classes are numbered {min(names)} to {max(names)}" if names else ""
        raise ValueError(f"there is no class {index:g}{known}")
    name = names.get(int(index), str(int(index)))
    if len(points) < 4 or (len(points) % 2 and len(points) != 5):
        raise ValueError(f"{len(points)} numbers after the class are neither a box nor a polygon")
    if len(points) == 5:
        points.pop()  # a prediction's confidence
    if max(map(abs, points)) > _LARGEST_FRACTION:
        raise ValueError(f"{max(points, key=abs):g} is not a fraction of the image's size")
    if len(points) > 4:
        return Instance(name, outline=[points])
    x, y, width, height = points
    return Instance(name, box=[x - width / 2, y - height / 2, width, height])


def _backgrounds(samples: list[Sample], folder: Folder) -> list[Sample]:
    """By YOLO's convention, an image among labelled ones needs no file if it shows nothing."""
    labelled = {sample.image for sample in samples}
    splits = {sample.image.parent: sample.split for sample in samples}
    added = [
        Sample(image, image, splits[image.parent])
        for image in folder.images
        if image.parent in splits and image not in labelled
    ]
    for sample in added:
        folder.problems.add(_NO_FILE, sample)
    return added


def _apply_settings(
    samples: list[Sample], file: Path, settings: dict[str, Any], folder: Folder
) -> list[tuple[str, Path]]:
    """Give samples the splits of data.yaml's folders, and return its list files."""
    places: dict[Path, str] = {}
    for split in (TRAIN, VAL, TEST):  # a folder given for both train and val is train
        for key, value in settings.items():
            if fold(key) in ("train", "val", "valid", "test") and split_named(key) == split:
                for stated in value if isinstance(value, list) else [value]:
                    if place := _locate(str(stated), file, folder):
                        places.setdefault(place, split)
    for sample in samples:
        sample.split = next((places[p] for p in sample.image.parents if p in places), sample.split)
    return [(split, place) for place, split in places.items() if place.is_file()]


def _locate(stated: str, file: Path, folder: Folder) -> Path | None:
    """Paths in data.yaml are often another machine's: the longest ending that exists counts."""
    parts = [p for p in PurePosixPath(stated.replace("\\", "/")).parts if p not in ("/", "..")]
    for start in range(len(parts)):
        for base in (file.parent, folder.root):
            place = base.joinpath(*parts[start:])
            # A missing `val/images` must not become the `images` that holds everything.
            if place.exists() and not (start and is_only_a_split(parts[start - 1])):
                return place
    return None
