"""Files that list each split's images: Ultralytics' data.yaml, and text files such as val.txt."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import DataError
from ...images import IMAGE_SUFFIXES
from ..description import DETECTION, TEST, TRAIN, VAL, check_class_count
from ..layout import YAML_SUFFIXES, ImageIndex, Layout, grouped
from ..names import class_name, fold, is_only_a_split, split_named, words
from ..problems import ERROR, WARNING, Kind
from ..scanning import absolute, list_files, only_images
from ..text import read_lines, read_start, read_yaml
from . import Content, Reading

_YAML_KEYS = re.compile(r"""\b(names|train)["']?\s*:""")
_LIST_NAME = re.compile(r"(autosplit_)?([A-Za-z]+)(20\d\d)?(_list|_files|_ids)?")
_VOC_SETS = {"Main", "Segmentation", "SegmentationAug", "SegmentationContext", "Layout", "Action"}

_MISCOUNTED = Kind(WARNING, "YAML files whose `nc` is not the number of their `names`")
_NOT_FOUND = Kind(WARNING, "Paths that data.yaml states and that lead to no image", "Correct them.")
_TWICE = Kind(
    WARNING,
    "Images that are listed in train and in another split, which are used in the smaller only",
    "List each image once.",
)
_MISPLACED = Kind(
    ERROR,
    "Labelled images that data.yaml does not list, while it states a path that does not exist",
    "Correct the path, or remove it.",
)
_UNKNOWN_LINE = Kind(
    WARNING,
    "Lines of a split's list that name no labelled image",
    "Add those images and their labels, or remove the lines.",
)


def apply_split_lists(reading: Reading) -> None:
    """Move each sample to the split that lists it. If train is listed, the rest are left out."""
    layout, samples = reading.layout, reading.dataset.samples
    reading.used.update(sample.source for sample in samples if sample.label_file)
    listed, lost = reading.listed, reading.lost_splits
    by_yaml = bool(listed) and TRAIN in {*listed.values(), *lost}
    if not (by_yaml or reading.has_splits):
        listed = listed | _read_text_lists(reading)
    for sample in samples if listed else ():
        sample.split = listed.get(sample.image, sample.split)
    if not (by_yaml or TRAIN in listed.values()):
        return
    # A split that has no list, or whose path is lost, may have a folder of its name instead.
    by_folder = lost if by_yaml else {VAL, TEST} - {*listed.values()}
    label_folders = {sample.source.parent for sample in samples if sample.image in listed}
    kept = reading.dataset.samples = [
        sample
        for sample in samples
        if sample.image in listed
        or layout.split_of(sample.image) in by_folder
        or (sample.image.suffix == ".*" and sample.source.parent in label_folders)  # it is missing
    ]
    still_lost = lost - {sample.split for sample in kept} - {TEST}
    labelled = {sample.image for sample in samples if sample.label_file}
    known = reading.used | listed.keys() | {sample.image for sample in kept}
    others = (image for image in layout.images if not layout.is_among_labels(image))
    why = "data.yaml does not list" if by_yaml else "are in no split's list"
    unlisted = Kind(WARNING, f"Images that {why}, which are left out", "To use them, list them.")
    for image in others if by_yaml else (sample.image for sample in samples):
        if image not in known:
            reading.problems.add(
                _MISPLACED if still_lost and image in labelled else unlisted, image
            )
            reading.used.add(image)


def _merge_lists(lists: list[tuple[str, list[Path]]], reading: Reading) -> dict[Path, str]:
    """Each image's split. Where two overlap, the smaller holds, as the larger includes it."""
    sizes = Counter(split for split, images in lists for _ in images)
    order = sorted(lists, key=lambda each: (-sizes[each[0]], (TEST, VAL, TRAIN).index(each[0])))
    listed: dict[Path, str] = {}
    for split, images in order:
        for image in images:
            if (other := listed.get(image, split)) != split and TRAIN in (split, other):
                reading.problems.add(_TWICE, image)
            listed[image] = split
    return listed


def _read_text_lists(reading: Reading) -> dict[Path, str]:
    """Of VOC's several sets of lists, masks follow Segmentation, and the other labels Main."""
    layout, samples = reading.layout, reading.dataset.samples
    other_sets = _VOC_SETS - {"Segmentation" if "masks" in reading.dataset.format else "Main"}
    files = [
        file
        for file in layout.files(".txt")
        if (name := _LIST_NAME.fullmatch(file.stem))  # not train_001.txt, an image's labels
        and is_only_a_split(name[2])
        and not (file.parent.parent.name == "ImageSets" and file.parent.name in other_sets)
        and not layout.split_of(file)
        and fold(file.stem) not in layout.image_stems
    ]
    if not files:
        return {}
    reading.used.update(files)
    index = ImageIndex(layout, list({sample.image: None for sample in samples}))
    # A line may also name a label file, or the folder of a video's frames, as in DAVIS.
    by_name = grouped(samples, lambda sample: fold(sample.image.parent.name))
    by_name |= grouped(samples, lambda sample: fold(sample.source.stem))

    def images_in(file: Path) -> Iterator[Path]:
        for line in _lines(file):
            paths = [PurePosixPath(each.strip("\"'")) for each in (line, line.split()[0])]
            names = [name for path in paths for name in (path, path.parent / path.stem)]
            tries = (index.find(str(n), file, split_named(file.stem), anywhere=True) for n in names)
            found = next(filter(None, tries), [])
            found = found or [s.image for name in names for s in by_name.get(fold(name.name), [])]
            if not found:
                reading.problems.add(_UNKNOWN_LINE, file, line)
            yield from found

    trainval = [file for file in files if words(file.stem) == ("trainval",)]
    lists = [(split_named(f.stem) or TRAIN, [*images_in(f)]) for f in files if f not in trainval]
    listed = _merge_lists(lists, reading)
    for file in trainval if TRAIN not in listed.values() else ():
        listed = dict.fromkeys(images_in(file), TRAIN) | listed
    return listed


def _lines(file: Path) -> list[str]:
    lines = [line for line in read_lines(file) if line and not line.startswith("#")]
    return [line.strip("\"'").replace("\\", "/") or line for line in lines]


@dataclass(frozen=True)
class DataYaml:
    file: Path
    content: Content
    names: dict[int, str]
    base: Path  # what its relative paths start from
    places: list[tuple[str, str, Path | None]]  # a split, a path as stated, and where that lies

    @property
    def class_count(self) -> int:
        return len(self.names) or int(self.content.get("nc", 0))


def ultralytics_label_path(image: Path, folder: str, suffix: str) -> Path:
    """It looks in `folder`, in place of the last folder that is called `images`."""
    before, found, after = image.with_suffix(suffix).as_posix().rpartition("/images/")
    return Path(f"{before}/{folder}/{after}" if found else after)


def find_data_yaml(layout: Layout) -> DataYaml | None:
    found = []
    for file in layout.label_files(*YAML_SUFFIXES) or layout.files(*YAML_SUFFIXES):
        # Not a tool's own settings, which may not even parse. UTF-16 is refused by name.
        if _YAML_KEYS.search(read_start(file).replace("\0", "")):
            content = read_yaml(file)
            if isinstance(content, dict) and ("names" in content or "train" in content):
                found.append(_parse_yaml(file, content, layout))
    places = {each.file: {(split, at) for split, _, at in each.places if at} for each in found}
    found = [each for each in found if each.class_count] or [e for e in found if places[e.file]]
    found.sort(key=lambda each: (len(each.file.parts), each.file.stem != "data"))
    if not found:
        return None
    first, own = found[0], places[found[0].file]
    rivals = [
        e for e in found if e.names != first.names or (own and places[e.file] not in (own, set()))
    ]
    if rivals:
        choices = [([each.file], f"{each.class_count} classes") for each in (first, *rivals)]
        fault = "has YAML files that state different classes or splits"
        raise layout.ask_which(fault, "labels", choices)
    return first


def list_images(settings: DataYaml, reading: Reading) -> None:
    """Record the split of each image that it lists. Where two splits overlap, the smaller holds."""
    layout, problems, file = reading.layout, reading.problems, settings.file
    reading.used.add(file)
    if (count := settings.content.get("nc", "0")) not in ("0", str(settings.class_count)):
        problems.add(_MISCOUNTED, file, f"nc is {count}; the {len(settings.names)} names are used")
    lists = []
    for split, stated, place in settings.places:
        if place is None or place.is_dir() or place.suffix.lower() in IMAGE_SUFFIXES:
            images = only_images(list_files([place])) if place else []
        else:
            reading.used.add(place)
            images = [_listed_image(line, place, split, settings, layout) for line in _lines(place)]
        if not images and split != TEST:  # Roboflow states one whether or not there is one
            problems.add(_NOT_FOUND, file, f"{split}: {stated}")
        lists.append((split, images))
    listed = _merge_lists(lists, reading)
    if layout.location.images:
        listed = {image: listed[image] for image in layout.images if image in listed}
    reading.listed = listed
    reading.lost_splits = {split for split, _, at in settings.places if not at} - {*listed.values()}


def _listed_image(line: str, file: Path, split: str, settings: DataYaml, layout: Layout) -> Path:
    for base in (file.parent, settings.base):
        image = absolute(base / line)
        own = image.is_relative_to(layout.root) or not file.is_relative_to(layout.root)
        if own and image.is_file():
            return image
    found = layout.index.find(line, file, split, anywhere=True)
    return found[0] if len(found) == 1 else absolute(settings.base / line)


def _parse_yaml(file: Path, content: Content, layout: Layout) -> DataYaml:
    stated = [
        (split_named(key) or TRAIN, str(each).replace("\\", "/"))
        for key, value in content.items()
        if fold(key) in ("train", "val", "valid", "validation", "test")
        for each in (value if isinstance(value, list) else [value])
        if each not in ("", "null", "~", "None")
    ]
    bases = _bases(str(content.get("path") or "."), file)
    base = next((b for b in bases if any((b / each).exists() for _, each in stated)), file.parent)
    names = _names(file, content["names"]) if "names" in content else {}
    if not (names or str(content.get("nc", 0)).strip().isdecimal()):
        raise DataError(f"{file}: `nc` is not a number of classes. Fix it.")
    places = [(split, each, _locate(each, base, layout.root)) for split, each in stated]
    settings = DataYaml(file, content, names, base, places)
    check_class_count(settings.class_count, DETECTION, file)
    return settings


def _bases(stated: str, file: Path) -> list[Path]:
    """Ultralytics starts `path` from the working folder or its `datasets`, which may have moved."""
    if stated == ".":
        return []
    path, here = Path(stated.replace("\\", "/")).expanduser(), file.parent
    starts = (here, here.parent, here / "datasets", here.parent / "datasets")
    endings = (here.joinpath(*path.parts[start:]) for start in range(1, len(path.parts) + 1))
    return [absolute(base) for base in (*(start / path for start in starts), *endings, path)]


def _names(file: Path, listed: Any) -> dict[int, str]:
    pairs = list(listed.items() if isinstance(listed, dict) else enumerate(listed))
    if isinstance(listed, str) or not all(
        str(key).isdecimal() and isinstance(name, str) and class_name(name) for key, name in pairs
    ):
        raise DataError(f"{file}: `names` is not a list of names, nor names by number. Fix it.")
    return dict(sorted((int(key), class_name(name)) for key, name in pairs))


def _locate(stated: str, base: Path, root: Path) -> Path | None:
    """As stated or, since paths are often another machine's, the longest ending that exists."""
    exact = absolute(base / Path(stated).expanduser())
    # Roboflow writes `../train/images` for a folder beside the file.
    if exact.exists() and not stated.startswith("../"):
        return exact
    parts = [part for part in PurePosixPath(stated).parts if part not in ("/", "..")]
    for start in range(1 if exact.exists() else len(parts)):
        for place in (top.joinpath(*parts[start:]) for top in (base, root)):
            # A missing `val/images` must not become the `images` that holds everything.
            if place.exists() and not (start and is_only_a_split(parts[start - 1])):
                return place
    return exact if exact.exists() else None
