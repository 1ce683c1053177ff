"""YOLO: one text file for each image, a line for each object, in fractions of the image's size."""

import re

import numpy as np

from ...errors import DataError
from ...progress import tracked
from ..description import IGNORED_LABEL, TRAIN, Instance, Sample, spread
from ..layout import YAML_SUFFIXES, Layout, grouped, path_for
from ..names import class_name, holds_labels
from ..problems import WARNING, Kind
from ..text import number, read_json, read_lines, read_start
from . import BAD_LABEL, KEYPOINTS, UNAPPLIED, Reading
from .class_lists import is_class_list, read_class_list, without_total
from .split_lists import find_data_yaml, list_images, ultralytics_label_path

Row = tuple[Sample, int, list[float]]  # with its line number

_LARGEST_FRACTION = 2.0  # a box may overhang; beyond this, the numbers are pixels
_ROW = re.compile(r"(?m)^\s*\d+(\.0*)?([ \t,;]+[-+\d.eE]+){4,}\s*(#.*)?$")
_WHOLE_NUMBERS = re.compile(r"(-?\d+,){7,9}-?\d+,?\s")  # MOT's and VisDrone's rows

_NO_NAMES = Kind(
    WARNING,
    "No data.yaml or classes.txt names the classes, so they are named by their numbers",
    "To name them, add classes.txt with one name on each line.",
)
_SCORED = Kind(
    WARNING,
    "Polygons that end in a confidence score, as a model's predictions do, which is not read",
    "If nobody has checked these labels, scores on them say little.",
)


def read_yolo(layout: Layout) -> Reading | None:
    reading = Reading(layout, "YOLO")
    if settings := find_data_yaml(layout):
        list_images(settings, reading)
    _add_label_files(reading)
    samples = reading.dataset.samples
    if not samples:
        return None
    samples.sort(key=lambda sample: sample.source.parts)
    notes = _label_studio_names(reading)
    names = (settings and settings.names) or _listed_names(reading, notes)
    if not names:
        reading.problems.add(_NO_NAMES)
        names = {index: str(index) for index in range(settings.class_count if settings else 0)}
    _add_objects(reading, names, bool(settings and "kpt_shape" in settings.content))
    for sample in samples:  # Label Studio also writes an empty file for a task that nobody opened
        sample.background = not (sample.instances or notes)

    # By YOLO's convention, an image among labelled ones needs no file if it shows nothing.
    labelled = {sample.image for sample in samples}
    beside = {sample.image.parent: sample.split for sample in samples}
    bare = dict.fromkeys([*(i for i in layout.images if i.parent in beside), *reading.listed])
    for image in (image for image in bare if image not in labelled):
        samples.append(sample := Sample(image, image, beside.get(image.parent, TRAIN)))
        sample.background = image.parent not in beside  # data.yaml lists a folder without labels
    used = {instance.name for sample in samples for instance in sample.instances}
    classes = [name for name in dict.fromkeys(names.values()) if name != IGNORED_LABEL]
    classes = classes if settings else without_total(classes, used)
    reading.dataset.classes = classes or sorted(used, key=int)
    return reading


def _add_label_files(reading: Reading) -> None:
    """A listed image's labels are where Ultralytics looks. Other files go by their names."""
    layout, samples = reading.layout, reading.dataset.samples
    texts = dict.fromkeys(file for file in layout.label_files(".txt") if not is_class_list(file))
    follows_yaml = not layout.location.labels or layout.location.labels.suffix in YAML_SUFFIXES
    for image in reading.listed:
        file = ultralytics_label_path(image, "labels", ".txt")
        if file in texts or (follows_yaml and file.is_file() and not is_class_list(file)):
            reading.sample_of(file, [image])
    done, paired = reading.used | {s.source for s in samples}, {s.image for s in samples}
    label_folders = {sample.source.parent for sample in samples}
    for place, files in grouped((f for f in texts if f not in done), lambda f: f.parent).items():
        images = {file: layout.index.named_as(file) for file in files}
        named = [file for file in files if images[file]]
        if sum(paired.issuperset(images[file]) for file in named) > len(named) / 2:
            continue  # another version of the labels, or predictions
        starts = [text for file in spread(named, 50) if (text := read_start(file, 4096)).strip()]
        all_empty = named and not starts and (reading.listed or holds_labels(place.name) or samples)
        if place in label_folders or all_empty or any(map(_has_rows, starts)):
            for file in files:
                if images[file] or _has_rows(read_start(file, 4096)):  # not a README or a list
                    reading.sample_of(file, images[file])


def _has_rows(text: str) -> bool:
    return bool(_ROW.search(text)) and not _WHOLE_NUMBERS.match(text)


def _label_studio_names(reading: Reading) -> dict[int, str]:
    """From its notes.json. A project can set the ids, so classes.txt need not be in their order."""
    for file in reading.layout.files(".json"):
        if file.name == "notes.json" and '"categories"' in read_start(file):
            reading.used.add(file)
            with reading.reporting(file):
                categories = read_json(file)["categories"]
                return {int(number(each["id"])): class_name(each["name"]) for each in categories}
    return {}


def _listed_names(reading: Reading, notes: dict[int, str]) -> dict[int, str]:
    listed = {entry.value: entry.name or IGNORED_LABEL for entry in read_class_list(reading)}
    if notes and set(listed.values()) <= set(notes.values()):
        listed = notes
    elif len(listed) == len(notes):  # the classes were renamed in classes.txt
        listed = dict(zip(notes, listed.values(), strict=True))
    return dict(sorted(listed.items()))


def _add_objects(reading: Reading, names: dict[int, str], has_keypoints: bool) -> None:
    samples, problems = reading.dataset.samples, reading.problems
    rows: list[Row] = []
    for sample in tracked(samples, "Reading labels", len(samples)):
        sample.relative = True
        with reading.reporting(sample):
            for position, line in enumerate(read_lines(sample.source), 1):
                if line := line.partition("#")[0].strip():
                    try:
                        rows.append((sample, position, _numbers(line)))
                    except ValueError as error:
                        problems.add(BAD_LABEL, sample, f"line {position}: {error}", file=True)
    long = [row for row in rows if len(row[2]) > 6 - has_keypoints]
    if long and (has_keypoints or _are_keypoints(long, reading)):
        for sample in dict.fromkeys(sample for sample, _, _ in long):
            problems.add(KEYPOINTS, sample, file=True)
        rows = [(sample, position, values[:5]) for sample, position, values in rows]
    # A model scores every row. One odd row among whole polygons has lost a number.
    unscored = {sample for sample, _, values in long if len(values) % 2 or not 0 < values[-1] <= 1}
    for sample, position, values in rows:
        if len(values) == 6:
            detail = f"line {position}: a sixth number, such as a confidence or an angle"
            problems.add(UNAPPLIED, sample, detail, file=True)
            values.pop()
        elif len(values) > 6 and sample not in unscored:
            problems.add(_SCORED, sample, f"line {position}: {values.pop():g}", file=True)
        try:
            sample.add(_instance(values, names))
        except ValueError as error:
            problems.add(BAD_LABEL, sample, f"line {position}: {error}", file=True)


def _numbers(line: str) -> list[float]:
    cells = re.split(r"[,;]?\s+", line) if re.search(r"\s", line) else line.split(",")
    return [number(cell) for cell in cells]


def _are_keypoints(rows: list[Row], reading: Reading) -> bool:
    """A pose row is a box, then points with or without a visibility. It can pass for a polygon."""
    some = [np.array(values[1:]) for _, _, values in spread(rows, 500)]
    is_odd = any(len(row) % 2 for row in some)  # as no polygon is
    if all(len(row) % 3 == 1 for row in some):
        flags = {value for row in some for value in row[6::3]}
        at_edge = any(value in (0, 1) for row in some for value in row[:4])
        if flags <= {0, 1, 2} and (2 in flags or is_odd or (1 in flags and not at_edge)):
            return True
    step = next((step for step in (2, 3) if _fit_poses(some, step)), None)
    if step is None or is_odd:
        return step is not None
    layout, files = reading.layout, list({sample.source: None for sample, _, _ in rows})
    summary = f"The rows of {files[0]} and its neighbours fit a box with keypoints, or a polygon"
    remedy = f"For keypoints, put `kpt_shape: [{(len(some[0]) - 4) // step}, {step}]` in data.yaml."
    if not layout.labels_are_named:
        command = layout.location.command(labels=path_for(files, layout.images[:1]))
        raise DataError(f"{summary}.\n{remedy} For polygons:\n  {command}")
    reading.problems.say(WARNING, f"{summary}. They are read as polygons", remedy)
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
