"""Listing a dataset's files, from the paths that the user gives."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from ..errors import DataError
from ..images import IMAGE_SUFFIXES
from ..messages import option
from ..outputs import OUTPUT_MARKER
from .description import Location, PathLike
from .layout import YAML_SUFFIXES, Layout
from .names import fold, holds_a_role, is_only_a_split, split_named, without_split

MAX_FILES = 3_000_000
_STUFF_FOLDER = "stuffthingmaps"
_NOT_DATA = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "work_dirs"})
_LABEL_SUFFIXES = (".json", ".xml", ".csv", ".tsv", ".geojson", *YAML_SUFFIXES)


def scan(
    data: PathLike | None,
    scratch: Path,
    task: str | None,
    images: PathLike | None = None,
    labels: PathLike | None = None,
) -> Layout:
    """The files under `data`, narrowed to those that `images` and `labels` name, if given.

    A label file in place of `data` names the labels, and stands for the folder around it.
    """
    path = absolute(data) if data else None
    root = _root_of(path) if path else None
    images_path, image_places = _named_places("images", images, root, path)
    labels_path, label_places = _named_places("labels", labels, root, path)
    given_file = path if path and path.is_file() else None
    label_places = label_places or ([given_file] if given_file else [])
    if not (first := labels_path or images_path or root):
        raise DataError(f"Name a dataset's folder, or {option('images')} and {option('labels')}.")
    tops = (root or _above(first), *map(_above, filter(None, (images_path, labels_path))))

    named_images, named_labels = list_files(image_places), list_files(label_places)
    if root or not images:
        files = list_files(tops[:1])
    else:
        files = _lists_beside(image_places + label_places, tops)
    named = named_images + named_labels
    found, stuff_maps, others = [], [], defaultdict(list)
    for file in dict.fromkeys(files + named) if named else files:
        if (suffix := file.suffix.lower()) not in IMAGE_SUFFIXES:
            others[suffix].append(file)
        elif _STUFF_FOLDER in file.parts[len(tops[0].parts) :]:
            stuff_maps.append(file)
        else:
            found.append(file)
    if any(place.suffix.lower() in YAML_SUFFIXES for place in label_places):
        named_labels += others[".txt"]
    given = dict(data=data, images=images, labels=labels)
    return Layout(
        Location(given, images_path, labels_path, tops),
        task,
        scratch,
        images=only_images(named_images) if images else found,
        label_images=only_images(named_labels) if label_places else found,
        stuff_maps=stuff_maps,
        others=dict(others),
        named_labels=frozenset(named_labels) if label_places else None,
        given_file=given_file,
    )


def absolute(path: PathLike) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (links stay unresolved)


def list_files(places: Iterable[Path]) -> list[Path]:
    """The files that `places` are or hold."""
    places = list(places)
    found = (_walk(place, {place.resolve()}) if place.is_dir() else [place] for place in places)
    files = list(islice(chain.from_iterable(found), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise DataError(
            f"{places[0]} holds more than {MAX_FILES:,} files, which is the limit. "
            "Name the dataset's own folder."
        )
    return files


def only_images(files: list[Path]) -> list[Path]:
    return [file for file in dict.fromkeys(files) if file.suffix.lower() in IMAGE_SUFFIXES]


def _named_places(
    name: str, given: PathLike | None, root: Path | None, data: Path | None
) -> tuple[Path | None, list[Path]]:
    """An option's path or pattern made absolute, and the files and folders that it stands for.

    It may start from the working folder, from `root` or from `data`.
    """
    if not given:
        return None, []
    for path in map(absolute, [given, *(top / given for top in (root, data) if top)]):
        if path.exists():
            inside = root and path.is_relative_to(root)
            return path, _in_every_split(path, root) if root and inside else [path]
        pattern = glob.escape(str(path)).replace("[*]", "*")
        if matches := glob.glob(pattern, recursive=True):  # noqa: PTH207 (an absolute pattern)
            return path, sorted(map(Path, matches))
    raise DataError(f"{option(name, given)} does not exist. Name a folder, a file or a pattern.")


def _in_every_split(path: Path, root: Path) -> list[Path]:
    """`train/masks` stands for `val/masks` too."""
    found = [root]
    for part in path.relative_to(root).parts:
        split = split_named(part)
        found = [
            directory / entry.name
            for directory in filter(Path.is_dir, found)
            for entry in _entries(directory)
            if entry.name == part
            or (
                split
                and split_named(entry.name) not in (split, None)
                and without_split(entry.name) == without_split(part)
            )
        ]
    return list(dict.fromkeys([path, *found]))


def _above(path: Path) -> Path:
    """The dataset's folder, for `ds/masks`, `ds/masks/train`, `ds/train/masks` and `ds/*`."""
    if not path.exists():  # a pattern: the first `*` stands for the named place
        path = next(each for each in [path, *path.parents] if each.parent.exists())
        path = path.parent if path.suffix else path
    is_split = is_only_a_split(path.name) and holds_a_role(path.parent.name)
    top = path.parent.parent if is_split else path.parent
    is_inner = is_only_a_split(top.name) or (path.is_file() and holds_a_role(top.name))
    return top.parent if is_inner else top


def _lists_beside(places: list[Path], tops: tuple[Path, ...]) -> list[Path]:
    """The class lists and split lists around `places`, with nothing else that lies there."""
    parents = {parent for place in places for parent in place.parents}
    near = sorted(parent for parent in parents if any(map(parent.is_relative_to, tops)))
    files = [Path(e.path) for directory in near for e in _entries(directory) if e.is_file()]
    files += list_files(filter(Path.is_dir, (directory / "ImageSets" for directory in near)))
    return [file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]


def _root_of(path: Path) -> Path:
    if not path.exists():
        raise DataError(f"{path} does not exist. Name the folder that holds the dataset.")
    if path.is_file():
        if path.suffix.lower() not in _LABEL_SUFFIXES:
            raise DataError(
                f"{path} is a file. Name the dataset's folder; if this is an archive, unpack it."
            )
        return path.parent.parent if fold(path.parent.name) == "annotations" else path.parent
    # Unpacking an archive often adds a folder, whose name must not be taken for a split or a class.
    for _ in range(4):
        entries = _entries(path)
        if len(entries) != 1 or not entries[0].is_dir() or is_only_a_split(entries[0].name):
            break
        path = Path(entries[0].path)
    return path


def _entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        entries = list(os.scandir(directory))
    except OSError as error:
        raise DataError(f"{directory} cannot be listed: {error.strerror}.") from None
    visible = (each for each in entries if each.name[0] != "." and each.name not in _NOT_DATA)
    return sorted(visible, key=lambda entry: entry.name)


def _walk(directory: Path, above: set[Path]) -> Iterator[Path]:
    """Files in name order, through links, without our own output."""
    for entry in _entries(directory):
        path = directory / entry.name
        if not entry.is_dir():
            yield path
        elif not any((path / name).exists() for name in (OUTPUT_MARKER, "last_checkpoint")):
            real = path.resolve()
            if real not in above:
                yield from _walk(path, above | {real})
