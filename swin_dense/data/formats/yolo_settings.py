"""Ultralytics' data.yaml: the classes, and the images of each split."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import DataError
from ...images import IMAGE_SUFFIXES
from ..description import DETECTION, TEST, TRAIN, VAL, check_class_count
from ..folder import YAML_SUFFIXES, Folder, absolute, list_files
from ..names import class_name, fold, is_only_a_split, split_named
from ..problems import WARNING, Kind
from ..text import read_lines, read_start, read_yaml
from .choices import Choice, undecided

_KEYS = re.compile(r"""\b(names|train)["']?\s*:""")
_MISCOUNTED = Kind(WARNING, "YAML files whose `nc` is not the number of their `names`")
_NOT_FOUND = Kind(WARNING, "Paths that data.yaml states and that lead to no image", "Correct them.")
_TWICE = Kind(
    WARNING,
    "Images that data.yaml puts in train and in another split, which are used in the smaller only",
)
UNLISTED = Kind(
    WARNING,
    "Images that data.yaml does not list, which are left out",
    "To use them, add their folder to `train` or `val`.",
)


@dataclass(frozen=True)
class Settings:
    file: Path
    names: dict[int, str]
    numbered: int  # `nc`
    has_keypoints: bool
    base: Path  # what its relative paths start from
    places: list[tuple[Path, str]]  # each folder or list, with its split
    missing: list[tuple[str, str]]  # splits, and what they state that does not exist


def find_settings(folder: Folder) -> Settings | None:
    found = []
    for file in folder.files(*YAML_SUFFIXES) or folder.all_files(*YAML_SUFFIXES):
        # Not a tool's own settings, which may not even parse. UTF-16 is refused by name.
        if _KEYS.search(read_start(file).replace("\0", "")):
            content = read_yaml(file)
            if isinstance(content, dict) and ("names" in content or "train" in content):
                found.append(_settings(file, content, folder))
    named = [each for each in found if each.names or each.numbered]
    found = named or [each for each in found if each.places and not folder.legacy]
    found.sort(key=lambda each: (len(each.file.parts), each.file.stem != "data"))
    if not found:
        return None
    first = found[0]
    rivals = [
        other
        for other in found[1:]
        if other.names != first.names
        or (
            other.places
            and first.places
            and {*other.places} != {*first.places}
            and not folder.legacy
        )
    ]
    if rivals:
        choices = [
            Choice("labels", [each.file], f"{len(each.names) or each.numbered} classes")
            for each in (first, *rivals)
        ]
        raise undecided(folder, "has YAML files that state different classes or splits", choices)
    return first


def stated_images(settings: Settings, folder: Folder) -> dict[Path, str]:
    """The split of each image that the settings list. Where two overlap, the smaller holds."""
    for split, stated in settings.missing:
        if split != TEST:  # Roboflow states one whether or not there is one
            folder.problems.add(_NOT_FOUND, settings.file, f"{split}: {stated}")
    listed, sizes = [], Counter[str]()
    for place, split in settings.places:
        if place.is_dir() or place.suffix.lower() in IMAGE_SUFFIXES:
            images = [f for f in list_files([place]) if f.suffix.lower() in IMAGE_SUFFIXES]
        else:
            folder.explained.add(place)
            lines = [line for line in read_lines(place) if line and line[0] != "#"]
            images = [_listed(line, place, split, settings, folder) for line in lines]
        if not images and split != TEST:
            folder.problems.add(_NOT_FOUND, settings.file, f"{split}: {place}")
        listed.append((place, split, images))
        sizes[split] += len(images)
    if folder.legacy:  # the innermost folder, or a list
        listed.sort(key=lambda each: (each[0].is_file(), len(each[0].parts), each[1] != TRAIN))
    else:
        listed.sort(key=lambda each: (-sizes[each[1]], (TEST, VAL, TRAIN).index(each[1])))
    splits: dict[Path, str] = {}
    for _, split, images in listed:
        for image in images:
            if (other := splits.get(image, split)) != split and TRAIN in (split, other):
                folder.problems.add(_TWICE, image)
            splits[image] = split
    return splits


def _listed(line: str, file: Path, split: str, settings: Settings, folder: Folder) -> Path:
    line = line.strip("\"'").replace("\\", "/")
    for base in (file.parent, settings.base):
        image = absolute(base / line)
        own = image.is_relative_to(folder.root) or not file.is_relative_to(folder.root)
        if own and image.is_file():
            return image
    image = folder.find_image(line, file, split, anywhere=True)
    return image if image.is_file() else absolute(settings.base / line)


def _settings(file: Path, content: dict[str, Any], folder: Folder) -> Settings:
    stated = [
        (split, str(each).replace("\\", "/"))
        for split in (TRAIN, VAL, TEST)
        for key, value in content.items()
        if fold(key) in ("train", "val", "valid", "validation", "test")
        and split_named(key) == split
        for each in (value if isinstance(value, list) else [value])
        if each not in ("", "null", "~", "None")
    ]
    bases = [file.parent] * folder.legacy + _bases(str(content.get("path") or "."), file)
    base = next((b for b in bases if any((b / each).exists() for _, each in stated)), file.parent)
    places: list[tuple[Path, str]] = []
    missing = []
    for split, each in stated:
        if not (place := _locate(each, base, folder)):
            missing.append((split, each))
        elif not (folder.legacy and place in dict(places)):
            places.append((place, split))
    count = str(content.get("nc", 0)).strip()
    names = _names(file, content["names"]) if "names" in content else {}
    if not count.isdecimal() and not names:
        raise DataError(f"{file}: `nc` is not a number of classes. Fix it.")
    if names and count not in ("0", str(len(names))):
        folder.problems.add(_MISCOUNTED, file, f"nc is {count}; the {len(names)} names are used")
    numbered = 0 if names else int(count)
    check_class_count(numbered, DETECTION, file)
    return Settings(file, names, numbered, "kpt_shape" in content, base, places, missing)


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


def _locate(stated: str, base: Path, folder: Folder) -> Path | None:
    """As stated or, since paths are often another machine's, the longest ending that exists."""
    exact = absolute(base / Path(stated).expanduser())
    # Roboflow writes `../train/images` for a folder beside the file.
    if exact.exists() and not stated.startswith("../") and not folder.legacy:
        return exact
    parts = [part for part in PurePosixPath(stated).parts if part not in ("/", "..")]
    for start in range(len(parts)):
        for place in (top.joinpath(*parts[start:]) for top in (base, folder.root)):
            # A missing `val/images` must not become the `images` that holds everything.
            if place.exists() and not (start and is_only_a_split(parts[start - 1])):
                return place
        if exact.exists() and not folder.legacy:
            break
    return exact if exact.exists() else None
