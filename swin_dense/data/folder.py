"""A dataset's files, listed once, and finding the image that a label refers to."""

import glob
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import DataError
from ..images import IMAGE_SUFFIXES
from ..messages import on_command_line, option
from ..outputs import OUTPUT_MARKER
from ..progress import tracked
from .names import (
    fold,
    holds_a_role,
    holds_labels,
    is_only_a_split,
    shows_pictures,
    split_named,
    without_split,
)
from .problems import ERROR, Kind, Problems
from .text import read_json, read_start

PathLike = str | os.PathLike[str]

MAX_FILES = 3_000_000
STUFF_FOLDER = "stuffthingmaps"
_NOT_DATA = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "work_dirs"})
YAML_SUFFIXES = (".yaml", ".yml")
_LABEL_SUFFIXES = (".json", ".xml", ".csv", ".tsv", ".geojson", *YAML_SUFFIXES)

# COCO's files for other tasks, which lie beside instances_*.json.
OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_")

AMBIGUOUS_IMAGE = Kind(
    ERROR,
    "Labels that fit more than one image",
    "Give those images different names, or remove the copies.",
)


class Folder:
    """The files under `data`, narrowed to those that `images` and `labels` name, if given.

    A label file in place of `data` is `chosen`, and stands for the folder around it.
    """

    def __init__(
        self,
        data: PathLike | None,
        scratch: Path,
        *,
        images: PathLike | None = None,
        labels: PathLike | None = None,
        legacy: bool = False,
    ) -> None:
        self.scratch = scratch  # for images that exist only inside a label file
        self.legacy = legacy  # decide as the first release did, for a run that it began
        self._given = dict(data=data, images=images, labels=labels)
        path = absolute(data) if data else None
        self.chosen = path if path and path.is_file() else None
        root = _root_of(path) if path else None
        self.images_path, image_places = _named_places("images", images, root, path)
        self.labels_path, label_places = _named_places("labels", labels, root, path)
        label_places = label_places or ([self.chosen] if self.chosen else [])
        self.settled = bool(label_places)  # the user has said which files are the labels
        if not (first := self.labels_path or self.images_path or root):
            raise DataError(
                f"Name a dataset's folder, or {option('images')} and {option('labels')}."
            )
        self.root = root or _above(first)
        # Folder names between one of these and a file may name a split or a role.
        self.tops = [self.root, *map(_above, filter(None, (self.images_path, self.labels_path)))]
        self._folders: dict[tuple[str, ...], tuple[str, ...]] = {}

        named_images, named_labels = list_files(image_places), list_files(label_places)
        whole = root or not images
        around = (
            list_files([self.root]) if whole else _beside(image_places + label_places, self.tops)
        )
        self._by_suffix: dict[str, list[Path]] = defaultdict(list)
        self.images: list[Path] = []
        self.stuff_maps: list[Path] = []
        named = named_images + named_labels
        for file in dict.fromkeys(around + named) if named else around:
            suffix = file.suffix.lower()
            if suffix not in IMAGE_SUFFIXES:
                self._by_suffix[suffix].append(file)
            elif STUFF_FOLDER in self.folders(file):
                self.stuff_maps.append(file)
            else:
                self.images.append(file)
        self.label_images = _images(named_labels) if self.settled else self.images  # may be masks
        if images:
            self.images = _images(named_images)
        self._labels = set(named_labels)
        if any(place.suffix.lower() in YAML_SUFFIXES for place in label_places):
            self._labels.update(self.all_files(".txt"))
        self.broken_json: dict[Path, DataError] = {}
        self.pictures: set[Path] = set()  # masks of these images that are not the labels
        self.begin_reading()

    def begin_reading(self) -> None:
        """Each reader starts with a clean record, as only one reading is kept."""
        self.problems = Problems(self.root)
        self.explained: set[Path] = set()  # beyond the samples' own images and label files

    def files(self, *suffixes: str) -> list[Path]:
        """Those that may hold labels."""
        files = self.all_files(*suffixes)
        return [file for file in files if file in self._labels] if self.settled else files

    def all_files(self, *suffixes: str) -> list[Path]:
        """Class lists and split lists count wherever they lie. With no suffix: all but images."""
        return [
            file for each in suffixes or self._by_suffix for file in self._by_suffix.get(each, [])
        ]

    def folders(self, file: Path) -> tuple[str, ...]:
        """The folders between the root and `file`."""
        parts = file.parts[:-1]
        if parts not in self._folders:
            top = next((t.parts for t in self.tops if parts[: len(t.parts)] == t.parts), parts)
            self._folders[parts] = parts[len(top) :]
        return self._folders[parts]

    def name(self, path: Path) -> str:
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def command(self, **options: object) -> str:
        """The call of `check` that adds `options` to what was given."""
        given = {name: value for name, value in (self._given | options).items() if value}
        data = [str(given.pop("data"))] if "data" in given else []
        spelled = [option(name, value) for name, value in given.items()]
        if on_command_line():
            return " ".join(["swin-dense check", *map(shlex.quote, data), *spelled])
        return f"swin_dense.check({', '.join([*map(repr, data), *spelled])})"

    def split_of(self, file: Path) -> str | None:
        """The split that the innermost such folder above `file` is named for."""
        return next(filter(None, map(split_named, reversed(self.folders(file)))), None)

    def is_among_labels(self, image: Path) -> bool:
        """Whether it lies in a folder of masks, or of pictures of labels."""
        return any(holds_labels(name) or shows_pictures(name) for name in self.folders(image))

    def find_image(
        self, reference: str, label_file: Path, split: str | None, *, anywhere: bool = False
    ) -> Path:
        """The image that a label file names, with a path from any machine. It may not exist."""
        reference = reference.strip().replace("\\", "/")
        parts = [part for part in reference.split("/") if part not in ("", ".", "..")] or [""]
        tail = [fold(part) for part in parts]
        found = self._by_tail.get(tuple(tail[-2:])) if len(tail) > 1 else None
        if not found:
            named = self._by_tail.get((tail[-1],)) or self._by_tail.get((unquote(tail[-1]),))
            named = named or self._by_stem.get(tail[-1], [])  # as CVAT names a video's frames
            found = self.in_split(named, split) or (named if anywhere else [])
        if len(found) > 1:
            found = self._nearest(found, parts, label_file, split)
        if len(found) > 1:
            self.problems.add(AMBIGUOUS_IMAGE, label_file, f"{found[0]} or {found[1]}")
        # Failing that: images without a known suffix, and images outside the dataset's folder.
        return found[0] if found else Path(os.path.normpath(label_file.parent / reference))

    @cached_property
    def json_files(self) -> dict[Path, Any]:
        """The content of each JSON file that may hold labels. The rest go to `broken_json`."""
        files = self.files(".json")
        if any(file.name.startswith("instances_") for file in files):
            files = [file for file in files if not file.name.startswith(OTHER_COCO_TASKS)]
        contents = {}
        for file in tracked(files, "Reading labels", len(files)):
            if '"swin_dense"' in read_start(file, 32):
                continue  # our own predictions.json
            try:
                contents[file] = content = read_json(file)
            except DataError as error:
                self.broken_json[file] = error
            else:
                # LabelMe embeds each image, which is only needed where its file is missing.
                if isinstance(content, dict) and fold(file.stem) in self.image_stems:
                    content.pop("imageData", None)
        return contents

    def take_json(self, fits: Callable[[Any], object]) -> dict[Path, Any]:
        """Hand one format's files to its reader, so that their content is freed after it."""
        files = [file for file, content in self.json_files.items() if fits(content)]
        return {file: self.json_files.pop(file) for file in files}

    @cached_property
    def image_stems(self) -> set[str]:
        return {fold(image.stem) for image in self.images}

    @cached_property
    def images_by_name(self) -> dict[str, Path]:
        """With and without the suffix."""
        return {fold(key): image for image in self.images for key in (image.name, image.stem)}

    def in_split(self, images: Iterable[Path], split: str | None) -> list[Path]:
        """Where a split has its own folder, a namesake in another split's is another image."""
        if split not in self._splits_with_images:
            return list(images)
        return [image for image in images if self.split_of(image) in (split, None)]

    def _nearest(
        self, images: list[Path], parts: list[str], label_file: Path, split: str | None
    ) -> list[Path]:
        def closeness(image: Path) -> tuple[int, ...]:
            return (
                _shared(map(fold, reversed(image.parts)), map(fold, reversed(parts))),
                not self.is_among_labels(image),
                self.split_of(image) == split,
                _shared(image.parts, label_file.parts),
                image.parent.name in label_file.stem,
                image.name == parts[-1],
            )

        scores = [closeness(image) for image in images]
        best = max(scores)
        return [image for image, score in zip(images, scores, strict=True) if score == best]

    @cached_property
    def _by_tail(self) -> dict[tuple[str, ...], list[Path]]:
        index: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image in self.images:
            folder, name = map(fold, image.parts[-2:])
            index[name,].append(image)
            index[folder, name].append(image)
        return dict(index)

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for image in self.images:
            index[fold(image.stem)].append(image)
        return dict(index)

    @cached_property
    def _splits_with_images(self) -> set[str]:
        return set(filter(None, map(self.split_of, self.images)))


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


def _images(files: list[Path]) -> list[Path]:
    return [file for file in dict.fromkeys(files) if file.suffix.lower() in IMAGE_SUFFIXES]


def _named_places(
    name: str, given: PathLike | None, root: Path | None, data: Path | None
) -> tuple[Path | None, list[Path]]:
    """A path or pattern made absolute, from here, `root` or `data`, and what it stands for."""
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
    top = (
        path.parent.parent
        if is_only_a_split(path.name) and holds_a_role(path.parent.name)
        else path.parent
    )
    is_inner = is_only_a_split(top.name) or (path.is_file() and holds_a_role(top.name))
    return top.parent if is_inner else top


def _beside(places: list[Path], tops: list[Path]) -> list[Path]:
    """The class lists and split lists around `places`, with nothing else that lies there."""
    parents = {parent for place in places for parent in place.parents}
    near = sorted(parent for parent in parents if any(map(parent.is_relative_to, tops)))
    files = [Path(e.path) for directory in near for e in _entries(directory) if e.is_file()]
    files += list_files(filter(Path.is_dir, (directory / "ImageSets" for directory in near)))
    return [file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]


def _shared(first: Iterable[str], second: Iterable[str]) -> int:
    """The length of the common beginning."""
    count = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        count += 1
    return count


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
