"""YOLO: one text file for each image, a line for each object, in fractions of the image's size."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from ...errors import DataError
from ...progress import tracked
from ..description import DETECTION, IGNORED_LABEL, TRAIN, Dataset, Instance, Sample, spread
from ..folder import YAML_SUFFIXES, Folder
from ..names import holds_labels
from ..problems import NOTE, WARNING, Kind
from ..text import number, read_lines, read_start
from .choices import is_many, path_for
from .class_lists import find_class_list, is_class_list, without_total
from .faults import BAD_LABEL, KEYPOINTS, reporting
from .pairing import Namesakes, require_one_label_each, sample_for
from .split_lists import apply_split_lists, find_split_lists
from .yolo_settings import Settings, find_settings, stated_images

Row = tuple[Sample, int, list[float]]  # with its line number

_LARGEST_FRACTION = 2.0  # a box may overhang; beyond this, the numbers are pixels
_ROW = re.compile(r"(?m)^\s*\d+(\.0*)?([ \t,;]+[-+\d.eE]+){4,}\s*(#.*)?$")
_WHOLE_NUMBERS = re.compile(r"(-?\d+,){7,9}-?\d+,?\s")  # MOT's and VisDrone's rows

_NO_FILE = Kind(NOTE, "Images without a label file, which count as showing no objects")
_MANY_WITHOUT = Kind(WARNING, _NO_FILE.summary, "If they are not labelled yet, move them out.")
_UNLISTED = Kind(
    WARNING,
    "Images that data.yaml does not list, which are left out",
    "To use them, add their folder to `train` or `val`.",
)
_NO_NAMES = Kind(
    WARNING,
    "No data.yaml or classes.txt names the classes, so they are named by their numbers",
    "To name them, add classes.txt with one name on each line.",
)


def read_yolo(folder: Folder) -> Dataset | None:
    texts = {file: None for file in folder.files(".txt") if not is_class_list(file)}
    if not texts and not folder.all_files(*YAML_SUFFIXES):
        return None
    settings = find_settings(folder)
    splits = stated_images(settings, folder) if settings else {}
    if folder.images_path:
        splits = {image: splits[image] for image in folder.images if image in splits}
    samples = _pair(texts, splits, folder)
    if not samples:
        return None
    require_one_label_each(samples, folder)
    samples = _in_splits(samples, splits, settings, folder)
    names = settings.names if settings else {}
    if not names:
        entries = find_class_list(folder, for_masks=False)
        names = {entry.value: entry.name or IGNORED_LABEL for entry in entries}
    if not names:
        folder.problems.add(_NO_NAMES)
        names = {index: str(index) for index in range(settings.numbered if settings else 0)}
    _add_objects(samples, names, bool(settings and settings.has_keypoints), folder)
    used = {instance.name for sample in samples for instance in sample.instances}
    classes = [name for name in dict.fromkeys(names.values()) if name != IGNORED_LABEL]
    classes = classes if settings else without_total(classes, used)
    return Dataset(folder.root, "YOLO", DETECTION, samples, classes or sorted(used, key=int))


def _pair(texts: dict[Path, None], splits: dict[Path, str], folder: Folder) -> list[Sample]:
    """A listed image's labels are where Ultralytics looks. Other files go by their names."""
    samples = []
    for image in splits:
        parts = list(image.with_suffix(".txt").parts)
        if "images" in parts:
            parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
        file = Path(*parts)
        outside = not folder.labels_path or folder.labels_path.suffix in YAML_SUFFIXES
        if file in texts or (outside and file.is_file() and not is_class_list(file)):
            samples.append(sample_for(image, file, folder))
    done = {sample.source for sample in samples}
    by_folder = defaultdict(list)
    for file in texts:
        if file not in done and file not in folder.explained:
            by_folder[file.parent].append(file)
    if not by_folder:
        return samples
    namesakes = Namesakes(folder)
    label_folders = {file.parent for file in done}
    for place, files in by_folder.items():
        named = [file for file in files if namesakes.candidates(file)]
        starts = [text for file in spread(named, 50) if (text := read_start(file, 4096)).strip()]
        all_empty = named and not starts and (splits or holds_labels(place.name) or samples)
        if place in label_folders or all_empty or any(map(_has_rows, starts)):
            pairs = ((namesakes.find(file), file) for file in files)
            samples += [
                sample_for(image, file, folder)
                for image, file in pairs
                if image or _has_rows(read_start(file, 4096))  # not a README or a split's list
            ]
    return samples


def _has_rows(text: str) -> bool:
    return bool(_ROW.search(text)) and not _WHOLE_NUMBERS.match(text)


def _in_splits(
    samples: list[Sample], splits: dict[Path, str], settings: Settings | None, folder: Folder
) -> list[Sample]:
    """By YOLO's convention, an image among labelled ones needs no file if it shows nothing."""
    labelled = {sample.image for sample in samples}
    beside = {sample.image.parent: sample.split for sample in samples}
    images = dict.fromkeys([*splits, *(i for i in folder.images if i.parent in beside)])
    samples += [
        Sample(image, image, beside.get(image.parent, TRAIN))
        for image in images
        if image not in labelled
    ]
    for sample in samples:
        sample.split = splits.get(sample.image, sample.split)
    if settings and TRAIN in splits.values() and not (folder.legacy and not _has_list(settings)):
        # A split whose stated place is missing may still have a folder of its name.
        lost = {split for split, _ in settings.missing} - set(splits.values())
        used = {sample.source.parent for sample in samples if sample.image in splits}
        orphans = {s for s in samples if s.image.suffix == ".*" and s.source.parent in used}
        folder.explained.update(sample.source for sample in samples)
        samples = [s for s in samples if s.image in splits or s.split in lost or s in orphans]
        kept = {sample.image for sample in samples}
        for image in folder.images:
            if image not in kept and not any(map(holds_labels, folder.folders(image))):
                folder.problems.add(_UNLISTED, image)
                folder.explained.add(image)
    else:
        samples = apply_split_lists(samples, find_split_lists(folder), folder)
    with_labels = {sample.split for sample in samples if sample.source is not sample.image}
    bare = [s for s in samples if s.source is s.image and s.split in with_labels]
    for sample in bare:
        folder.problems.add(_MANY_WITHOUT if is_many(len(bare), len(samples)) else _NO_FILE, sample)
    return samples


def _has_list(settings: Settings) -> bool:
    return any(place.is_file() for place in settings.places)


def _add_objects(
    samples: list[Sample], names: dict[int, str], has_keypoints: bool, folder: Folder
) -> None:
    rows: list[Row] = []
    for sample in tracked(samples, "Reading labels", len(samples)):
        sample.relative = True
        with reporting(folder.problems, sample):
            lines = read_lines(sample.source) if sample.source is not sample.image else []
            for position, line in enumerate(lines, 1):
                if line := line.partition("#")[0].strip():
                    try:
                        rows.append((sample, position, _numbers(line)))
                    except ValueError as error:
                        detail = f"line {position}: {error}"
                        folder.problems.add(BAD_LABEL, sample, detail, file=True)
    long = [row for row in rows if len(row[2]) > 6]
    if long and (has_keypoints or _are_keypoints(long, folder)):
        for sample in dict.fromkeys(sample for sample, _, _ in long):
            folder.problems.add(KEYPOINTS, sample, file=True)
        rows = [(sample, position, values[:5]) for sample, position, values in rows]
    for sample, position, values in rows:
        try:
            sample.add(_instance(values, names))
        except ValueError as error:
            folder.problems.add(BAD_LABEL, sample, f"line {position}: {error}", file=True)


def _numbers(line: str) -> list[float]:
    cells = re.split(r"[,;]?\s+", line) if re.search(r"\s", line) else line.split(",")
    return [number(cell) for cell in cells]


def _are_keypoints(rows: list[Row], folder: Folder) -> bool:
    """A pose row is a box, then points with or without a visibility. It can pass for a polygon."""
    if len({len(values) for _, _, values in rows}) > 1:
        return False
    table = np.array([values[1:] for _, _, values in spread(rows, 2000)])
    centres, sizes, rest = table[:, :2], table[:, 2:4], table[:, 4:]
    if rest.shape[1] % 3 == 0:
        visibility = rest[:, 2::3]
        if np.isin(visibility, (0, 1, 2)).all() and ((visibility == 2).any() or table.shape[1] % 2):
            return True
        is_flag = np.isin(visibility, (0, 1)).all() and not np.isin(table[:, :4], (0, 1)).any()
        if is_flag and visibility.any():
            return True
    if rest.shape[1] % 2 or folder.settled or folder.legacy:
        return False
    points = rest.reshape(len(rest), -1, 2)
    points = np.where((points == 0).all(axis=2, keepdims=True), centres[:, None], points)  # hidden
    in_box = (np.abs(points - centres[:, None]) <= 0.55 * sizes[:, None]).all(axis=(1, 2))
    in_image = (np.abs(centres - 0.5) + sizes / 2 <= 0.51).all(axis=1)
    # A polygon's first corner is not amid the others, and its second is not far from them all.
    low, high = points.min(axis=1), points.max(axis=1)
    amid = (np.abs(centres - (low + high) / 2) < (high - low) / 4).all(axis=1)
    extent = np.linalg.norm(np.maximum(high, centres) - np.minimum(low, centres), axis=1)
    apart = np.linalg.norm(sizes - centres, axis=1) > 1.5 * extent
    if (in_box & in_image).mean() > 0.9 and (amid | apart).mean() >= 0.5:
        files = list({sample.source: None for sample, _, _ in rows})
        count = points.shape[1]
        raise DataError(
            f"The rows of {files[0]} and its neighbours fit two readings: a box with {count} "
            f"keypoints, or a polygon with {count + 2} corners.\n"
            f"For keypoints, put `kpt_shape: [{count}, 2]` in data.yaml. For polygons:\n"
            f"  {folder.command(labels=path_for(files, folder.images[:1]))}"
        )
    return False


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
