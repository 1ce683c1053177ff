"""A dataset's files, listed once, and finding the image that a label refers to."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import DataError
from ..images import IMAGE_SUFFIXES
from ..outputs import OUTPUT_MARKER
from ..progress import tracked
from .names import fold, is_only_a_split, split_named
from .problems import ERROR, Kind, Problems
from .text import read_json

MAX_FILES = 3_000_000
STUFF_FOLDER = "stuffthingmaps"
_NOT_DATA = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "work_dirs"})
_LABEL_SUFFIXES = (".json", ".yaml", ".yml")

# COCO's files for other tasks, which lie beside instances_*.json.
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_")

AMBIGUOUS_IMAGE = Kind(
    ERROR,
    "Labels that fit more than one image",
    "Give those images different names, or remove the copies.",
)


class Folder:
    """Everything under `root`. Given a label file, its folder, with that file as `chosen`."""

    def __init__(self, path: Path, scratch: Path) -> None:
        path = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100 (links stay unresolved)
        self.chosen = path if path.is_file() else None
        self.root = _root_of(path)
        self.scratch = scratch  # for images that exist only inside a label file
        self.problems = Problems(self.root)
        self._depth = len(self.root.parts)
        self._by_suffix: dict[str, list[Path]] = defaultdict(list)
        self.images: list[Path] = []
        self.stuff_maps: list[Path] = []
        self.broken_json: dict[Path, DataError] = {}
        self.set_aside: set[Path] = set()  # images that a reader has left out, and said so
        for count, file in enumerate(_walk(self.root, {self.root.resolve()})):
            if count == MAX_FILES:
                raise DataError(
                    f"{self.root} holds more than {MAX_FILES:,} files, which is the limit. "
                    "Name the dataset's own folder."
                )
            suffix = file.suffix.lower()
            if suffix not in IMAGE_SUFFIXES:
                self._by_suffix[suffix].append(file)
            elif STUFF_FOLDER in self.folders(file):
                self.stuff_maps.append(file)
            else:
                self.images.append(file)

    def files(self, *suffixes: str) -> list[Path]:
        return [file for suffix in suffixes for file in self._by_suffix.get(suffix, [])]

    def folders(self, file: Path) -> tuple[str, ...]:
        """The folders between the root and `file`."""
        return file.parts[self._depth : -1]

    def split_of(self, file: Path) -> str | None:
        """The split that the innermost such folder above `file` is named for."""
        return next(filter(None, map(split_named, reversed(self.folders(file)))), None)

    def find_image(self, reference: str, label_file: Path, split: str | None) -> Path:
        """The image that a label file names, with a path from any machine. It may not exist."""
        reference = reference.strip().replace("\\", "/")
        parts = [part for part in reference.split("/") if part not in ("", ".", "..")] or [""]
        tail = [fold(part) for part in parts]
        found = self._by_tail.get(tuple(tail[-2:])) if len(tail) > 1 else None
        if not found:
            named = self._by_tail.get((tail[-1],)) or self._by_tail.get((unquote(tail[-1]),), [])
            found = self.in_split(named, split)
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
        if self.chosen:
            files = [file for file in files if file == self.chosen]
        elif any(file.name.startswith("instances_") for file in files):
            files = [file for file in files if not file.name.startswith(_OTHER_TASKS)]
        contents = {}
        for file in tracked(files, "Reading labels", len(files)):
            try:
                contents[file] = content = read_json(file)
            except DataError as error:
                self.broken_json[file] = error
            else:
                # LabelMe embeds each image, which is only needed where its file is missing.
                if isinstance(content, dict) and fold(file.stem) in self.image_stems:
                    content.pop("imageData", None)
        return contents

    @cached_property
    def image_stems(self) -> set[str]:
        return {fold(image.stem) for image in self.images}

    def in_split(self, images: Iterable[Path], split: str | None) -> list[Path]:
        """Where a split has its own folder, a namesake in another split's is another image."""
        if split not in self._splits_with_images:
            return list(images)
        return [image for image in images if self.split_of(image) in (split, None)]

    def _nearest(
        self, images: list[Path], parts: list[str], label_file: Path, split: str | None
    ) -> list[Path]:
        def closeness(image: Path) -> tuple[int, bool, int, bool, bool]:
            return (
                _shared(map(fold, reversed(image.parts)), map(fold, reversed(parts))),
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
    def _splits_with_images(self) -> set[str]:
        return set(filter(None, map(self.split_of, self.images)))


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
