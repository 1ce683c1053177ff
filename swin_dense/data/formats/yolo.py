"""YOLO: one text file for each image, a line for each object, in fractions of the image's size."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from ...errors import DataError
from ...progress import tracked
from ..description import DETECTION, IGNORED_LABEL, TEST, TRAIN, Dataset, Instance, Sample, spread
from ..folder import YAML_SUFFIXES, Folder
from ..names import holds_labels
from ..problems import ERROR, NOTE, WARNING, Kind
from ..text import number, read_lines, read_start
from .choices import is_many, path_for
from .class_lists import find_class_list, is_class_list, without_total
from .faults import BAD_LABEL, KEYPOINTS, UNAPPLIED, reporting
from .pairing import ImageIndex, require_one_label_each, sample_for
from .split_lists import apply_split_lists, find_split_lists
from .yolo_settings import UNLISTED, Settings, find_settings, stated_images

Row = tuple[Sample, int, list[float]]  # with its line number

_LARGEST_FRACTION = 2.0  # a box may overhang; beyond this, the numbers are pixels
_ROW = re.compile(r"(?m)^\s*\d+(\.0*)?([ \t,;]+[-+\d.eE]+){4,}\s*(#.*)?$")
_WHOLE_NUMBERS = re.compile(r"(-?\d+,){7,9}-?\d+,?\s")  # MOT's and VisDrone's rows

_NO_FILE = Kind(NOTE, "Images without a label file, which count as showing no objects")
_MANY_WITHOUT = Kind(WARNING, _NO_FILE.summary, "If they are not labelled yet, move them out.")
_MISPLACED = Kind(
    ERROR,
    "Labelled images that data.yaml does not list, while it states a path that does not exist",
    "Correct the path, or remove it.",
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
    samples.sort(key=lambda sample: sample.source.parts)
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
    classes = classes if settings or folder.legacy else without_total(classes, used)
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
    images = ImageIndex(folder)
    label_folders, paired = {file.parent for file in done}, {sample.image for sample in samples}
    for place, files in by_folder.items():
        named = [file for file in files if images.candidates(file)]
        again = sum(paired.issuperset(images.candidates(file)) for file in named) if paired else 0
        if again > len(named) / 2:
            continue  # another version of the labels, or predictions
        starts = [text for file in spread(named, 50) if (text := read_start(file, 4096)).strip()]
        all_empty = named and not starts and (splits or holds_labels(place.name) or samples)
        if place in label_folders or all_empty or any(map(_has_rows, starts)):
            pairs = ((images.find(file), file) for file in files)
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
    images = dict.fromkeys(image for image in folder.images if image.parent in beside)
    images.update(dict.fromkeys({} if folder.legacy else splits))
    samples += [
        Sample(image, image, beside.get(image.parent, TRAIN))
        for image in images
        if image not in labelled
    ]
    for sample in samples:
        sample.split = splits.get(sample.image, sample.split)
    lost = {split for split, _ in settings.missing} - set(splits.values()) if settings else set()
    if splits and TRAIN in {*splits.values(), *lost} and not folder.legacy:
        used = {sample.source.parent for sample in samples if sample.image in splits}
        folder.explained.update(sample.source for sample in samples)
        samples = [
            sample
            for sample in samples
            if sample.image in splits
            or folder.split_of(sample.image) in lost  # its folder has the lost split's name
            or (sample.image.suffix == ".*" and sample.source.parent in used)  # a missing image
        ]
        kept, unsure = {sample.image for sample in samples}, lost - {s.split for s in samples}
        for image in folder.images:
            if image not in kept and not folder.is_among_labels(image):
                misplaced = image in labelled and unsure - {TEST}
                folder.problems.add(_MISPLACED if misplaced else UNLISTED, image)
                folder.explained.add(image)
    else:
        places = settings.places if settings else []
        lists = [(split, place) for place, split in places if place.suffix == ".txt"]
        samples = apply_split_lists(samples, lists or find_split_lists(folder), folder)
    with_labels = {sample.split for sample in samples if sample.source is not sample.image}
    bare = [s for s in samples if s.source is s.image and s.split in with_labels]
    for sample in bare:
        folder.problems.add(_MANY_WITHOUT if is_many(len(bare), len(samples)) else _NO_FILE, sample)
    return samples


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
    long = [row for row in rows if len(row[2]) > 6 - has_keypoints]
    if long and (has_keypoints or _are_keypoints(long, folder)):
        for sample in dict.fromkeys(sample for sample, _, _ in long):
            folder.problems.add(KEYPOINTS, sample, file=True)
        rows = [(sample, position, values[:5]) for sample, position, values in rows]
    for sample, position, values in rows:
        if len(values) == 6:
            detail = f"line {position}: a sixth number, such as a confidence or an angle"
            folder.problems.add(UNAPPLIED, sample, detail, file=True)
            values.pop()
        try:
            sample.add(_instance(values, names))
        except ValueError as error:
            folder.problems.add(BAD_LABEL, sample, f"line {position}: {error}", file=True)


def _numbers(line: str) -> list[float]:
    cells = re.split(r"[,;]?\s+", line) if re.search(r"\s", line) else line.split(",")
    return [number(cell) for cell in cells]


def _are_keypoints(rows: list[Row], folder: Folder) -> bool:
    """A pose row is a box, then points with or without a visibility. It can pass for a polygon."""
    some = [np.array(values[1:]) for _, _, values in spread(rows, 500)]
    if all(len(row) % 3 == 1 for row in some):
        flags = {value for row in some for value in row[6::3]}
        at_edge = any(value in (0, 1) for row in some for value in row[:4])
        is_odd = any(len(row) % 2 for row in some)  # as no polygon is
        if flags <= {0, 1, 2} and (2 in flags or is_odd or (1 in flags and not at_edge)):
            return True
    step = next((step for step in (2, 3) if _fit_poses(some, step)), None)
    if step is None or folder.legacy:
        return False
    if any(len(row) % 2 for row in some):
        return True
    files = list({sample.source: None for sample, _, _ in rows})
    summary = f"The rows of {files[0]} and its neighbours fit a box with keypoints, or a polygon"
    remedy = f"For keypoints, put `kpt_shape: [{(len(some[0]) - 4) // step}, {step}]` in data.yaml."
    if not folder.settled:
        command = folder.command(labels=path_for(files, folder.images[:1]))
        raise DataError(f"{summary}.\n{remedy} For polygons:\n  {command}")
    folder.problems.say(WARNING, f"{summary}. They are read as polygons", remedy)
    return False


def _fit_poses(rows: list[np.ndarray], step: int) -> bool:
    """Whether the first four numbers of the rows are a box around the points that follow."""
    boxed = unlike_corners = 0
    for row in rows:
        centre, size = row[:2], row[2:4]
        if (len(row) - 4) % step:
            return False
        points = row[4:].reshape(-1, step)[:, :2]
        points = np.where((points > 0).any(axis=1, keepdims=True), points, centre)  # or hidden
        in_image = (np.abs(centre - 0.5) + size / 2 <= 0.51).all()
        boxed += in_image and (np.abs(points - centre) <= 0.55 * size).all()
        # A polygon's first corner is not amid the others, and its second is not far from them all.
        low, high = points.min(axis=0), points.max(axis=0)
        amid = (np.abs(centre - (low + high) / 2) < (high - low) / 4).all()
        extent = np.linalg.norm(np.maximum(high, centre) - np.minimum(low, centre))
        unlike_corners += amid or -1 in row or np.linalg.norm(size - centre) > 1.5 * extent
    return boxed > 0.9 * len(rows) and unlike_corners >= len(rows) / 2


def _instance(values: list[float], names: dict[int, str]) -> Instance:
    index, *points = values
    if index < 0 or index % 1 or (names and index not in names):
        known = f"; the classes are numbered {min(names)} to {max(names)}" if names else ""
        raise ValueError(f"there is no class {index:g}{known}")
    name = names.get(int(index), str(int(index)))
    if len(points) < 4 or len(points) % 2:
        raise ValueError(f"{len(points)} numbers after the class are neither a box nor a polygon")
    if max(map(abs, points)) > _LARGEST_FRACTION:
        raise ValueError(f"{max(points, key=abs):g} is not a fraction of the image's size")
    if len(points) > 4:
        return Instance(name, outline=[points])
    x, y, width, height = points
    return Instance(name, box=[x - width / 2, y - height / 2, width, height])
