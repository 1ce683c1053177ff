"""What a dataset's files are, by their names and places, and which image a label belongs to."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from ..errors import DataError
from ..messages import option
from ..progress import tracked
from .description import PANOPTIC, Location
from .names import fold, holds_a_role, holds_labels, is_only_a_split, shows_pictures, split_named
from .text import read_json, read_start

Item = TypeVar("Item")

YAML_SUFFIXES = (".yaml", ".yml")
COCO_TASKS = ("panoptic_", "instances_", "captions_", "person_keypoints_", "stuff_")
_MOST_CHOICES = 5
_FEW_NAMESAKES, _MOST_NAMESAKES = 4, 256


@dataclass(frozen=True, eq=False)
class Layout:
    """The files of a dataset. Readers look at it, and never change it."""

    location: Location
    task: str | None  # what the labels are wanted for
    scratch: Path  # for images that exist only inside a label file, and for merged masks
    images: list[Path]
    label_images: list[Path]  # the images that may be masks
    stuff_maps: list[Path]
    others: dict[str, list[Path]]  # every file that is no image, by its suffix
    named_labels: frozenset[Path] | None  # None unless the user has said which files are labels
    given_file: Path | None  # a label file that was given in place of the folder
    _folders: dict[tuple[str, ...], tuple[str, ...]] = field(default_factory=dict)

    @property
    def root(self) -> Path:
        return self.location.tops[0]

    @property
    def labels_are_named(self) -> bool:
        return self.named_labels is not None

    def files(self, *suffixes: str) -> list[Path]:
        """The files with these suffixes, or with any. Lists count wherever they lie."""
        return [file for suffix in suffixes or self.others for file in self.others.get(suffix, [])]

    def label_files(self, *suffixes: str) -> list[Path]:
        """Those of `files` that may hold labels."""
        named = self.named_labels
        return [file for file in self.files(*suffixes) if named is None or file in named]

    @cached_property
    def json(self) -> dict[Path, Any]:
        """The content of each JSON file that may hold labels, or the DataError that it raises."""
        files = [f for f in self.label_files(".json") if not f.stem.endswith("_polygons")]
        # COCO has a large file for each task, and only one task's files are needed.
        for wanted in COCO_TASKS[:2] if self.task == PANOPTIC else COCO_TASKS[1::-1]:
            if any(file.name.startswith(wanted) for file in files):
                unwanted = tuple(start for start in COCO_TASKS if start != wanted)
                files = [file for file in files if not file.name.startswith(unwanted)]
        contents = {}
        for file in tracked(files, "Reading labels", len(files)):
            if '"swin_dense"' in read_start(file, 32):
                continue  # our own predictions.json
            try:
                contents[file] = content = read_json(file)
            except DataError as error:
                contents[file] = error
            else:
                # LabelMe embeds each image, which is only needed where its file is missing.
                if isinstance(content, dict) and fold(file.stem) in self.image_stems:
                    content.pop("imageData", None)
        return contents

    @cached_property
    def image_stems(self) -> set[str]:
        return {fold(image.stem) for image in self.images}

    @cached_property
    def index(self) -> "ImageIndex":
        return ImageIndex(self, self.images)

    def free_caches(self) -> None:
        """The index refers back to the layout, which would keep gigabytes of JSON alive."""
        for name in ("json", "index"):
            vars(self).pop(name, None)

    def folders(self, file: Path) -> tuple[str, ...]:
        """The names of the folders between the root and `file`."""
        parts = file.parts[:-1]
        if parts not in self._folders:
            tops = (top.parts for top in self.location.tops)
            top = next((top for top in tops if parts[: len(top)] == top), parts)
            self._folders[parts] = parts[len(top) :]
        return self._folders[parts]

    def own_folders(self, file: Path) -> tuple[str, ...]:
        """The folders that name neither a split nor a role: `cam1` in images/train/cam1."""
        names = self.folders(file)
        return tuple(name for name in names if not (holds_a_role(name) or is_only_a_split(name)))

    def split_of(self, file: Path) -> str | None:
        """The split that the innermost such folder above `file` is named for."""
        return next(filter(None, map(split_named, reversed(self.folders(file)))), None)

    def role_folder(self, file: Path) -> str:
        """The innermost folder above `file` that is named for images or for labels."""
        return next(filter(holds_a_role, reversed(self.folders(file))), "")

    def is_picture(self, image: Path) -> bool:
        """Whether it lies among pictures of labels, or among a panoptic file's maps of ids."""
        if "viz" in image.name and holds_labels(image.stem):  # LabelMe's label_viz.png
            return True
        names = self.folders(image)
        return any(shows_pictures(name) or name in self._panoptic_files for name in names)

    def is_among_labels(self, image: Path) -> bool:
        return self.is_picture(image) or holds_labels(self.role_folder(image))

    @cached_property
    def _panoptic_files(self) -> set[str]:
        return {file.stem for file in self.files(".json") if "panoptic" in file.name}

    def short(self, path: Path) -> str:
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def ask_which(
        self, fault: str, name: str, choices: Sequence[tuple[Sequence[Path], str]]
    ) -> DataError:
        """A stop with a command for each value of the option `name`: some files, described."""
        shown = choices[:_MOST_CHOICES]
        lines, commands = [f"{self.root} {fault}:"], []
        for files, what in shown:
            path = path_for(files, [f for other, _ in shown if other is not files for f in other])
            example = "" if path == files[0] else f", such as {files[0].name}"
            lines.append(f"  {self.short(path)}: {what}{example}")
            commands.append(f"  {self.location.command(**{name: path})}")
        lines += ["  ..."] * (len(choices) > len(shown))
        lines.append(f"Say which to use. Training and testing take {option(name)} too:")
        return DataError("\n".join(lines + commands))


class ImageIndex:
    """Finds the image that a label belongs to, by a path from any machine or by a bare name."""

    def __init__(
        self, layout: Layout, images: list[Path], key: Callable[[str], str] | None = None
    ) -> None:
        """With `key`, images are known by that part of their name."""
        self._layout, self._images = layout, images
        self._by_name = self._indexed(key)
        self._by_folder: dict[int, dict[Hashable, list[Path]]] = {}
        self._splits = set(filter(None, map(layout.split_of, images)))

    def find(
        self, reference: str, label_file: Path, split: str | None, *, anywhere: bool = False
    ) -> list[Path]:
        """The images that fit `reference` best: one, if all is well.

        Where `split` has its own folder, a namesake in another split's folder is another image.
        With `anywhere`, it is taken if there is no better one.
        """
        layout = self._layout
        parts, found = self._namesakes(reference)
        place = split, layout.own_folders(label_file)
        stated_folder = parts[-2] if len(parts) > 1 else None
        if len(found) > _FEW_NAMESAKES:  # as where each video's frames are numbered from 0
            by_folder = self._grouped_by_folder(found)
            keys = (stated_folder, place, fold(label_file.parent.name))
            found = next(filter(None, map(by_folder.get, keys)), found)
        as_stated = stated_folder and [i for i in found if fold(i.parts[-2]) == stated_folder]
        if as_stated:
            found = as_stated
        elif split in self._splits:
            in_split = [image for image in found if layout.split_of(image) in (split, None)]
            found = in_split or (found if anywhere else [])
        if not 1 < len(found) <= _MOST_NAMESAKES:
            return found
        label_words = _joined_words(layout.short(label_file))

        def closeness(image: Path) -> tuple[int, ...]:
            folders = layout.folders(image)
            return (
                _common_length([*map(fold, reversed(image.parts))], parts[::-1]),
                not layout.is_among_labels(image),
                (layout.split_of(image), layout.own_folders(image)) == place,
                layout.split_of(image) == split,
                _common_length(image.parts, label_file.parts),
                sum(len(name) for name in folders if _joined_words(name) in label_words),
                reference.endswith(image.name),  # in upper and lower case too
            )

        scores = [closeness(image) for image in found]
        best = max(scores)
        return [image for image, score in zip(found, scores, strict=True) if score == best]

    def named_as(self, label_file: Path, stated: str = "") -> list[Path]:
        """The images of a label file's own name, masks aside, or else those at the `stated` path.

        The name comes first, since renaming a pair of files leaves the stated path as it was.
        """
        layout = self._layout
        split = layout.split_of(label_file)
        found = [
            image
            for image in self.find(label_file.stem, label_file, split)
            if not layout.is_among_labels(image)
            or image.parent == label_file.parent
            or self._all_among_labels
        ]
        if len(found) == 1 or not stated:
            return found
        if not found:
            outside = Path(os.path.normpath(label_file.parent / stated.replace("\\", "/")))
            return self.find(stated, label_file, split) or [outside] * outside.is_file()
        return [image for image in found if fold(image.name) == _path_parts(stated)[-1]] or found

    def _namesakes(self, reference: str) -> tuple[list[str], list[Path]]:
        """The reference's parts, and the images that its last part may stand for."""
        parts = _path_parts(reference)
        if found := self._by_name.get(parts[-1]):
            return parts, found
        # Label Studio writes URLs: /data/local-files/?d=caf%C3%A9.jpg, or one with a signature.
        parts = _path_parts(unquote(reference.rpartition("?d=")[2].partition("?")[0]))
        name = _as_uploaded(parts[-1])
        before_upload = re.sub(r"^[0-9a-f]{8}-", "", name)
        found = self._by_name.get(parts[-1]) or self._by_uploaded_name.get(name)
        return parts, found or self._by_uploaded_name.get(before_upload, [])

    def _indexed(self, key: Callable[[str], str] | None) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for image in self._images:
            name = fold(image.name)
            for each in name, name.rpartition(".")[0]:
                index[key(each) if key else each].append(image)
        index.pop("", None)
        return {name: list(dict.fromkeys(own)) for name, own in index.items()} if key else index

    def _grouped_by_folder(self, namesakes: list[Path]) -> dict[Hashable, list[Path]]:
        if id(namesakes) not in self._by_folder:
            layout = self._layout
            groups = grouped(namesakes, lambda image: fold(image.parts[-2]))
            groups |= grouped(namesakes, lambda i: (layout.split_of(i), layout.own_folders(i)))
            self._by_folder[id(namesakes)] = groups
        return self._by_folder[id(namesakes)]

    @cached_property
    def _by_uploaded_name(self) -> dict[str, list[Path]]:
        return self._indexed(_as_uploaded)

    @cached_property
    def _all_among_labels(self) -> bool:
        return all(map(self._layout.is_among_labels, self._images))


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def is_many(count: int, total: int) -> bool:
    """True for at least 3 files and over 20%. Fewer are taken for strays."""
    return count >= 3 and count > total / 5


def path_for(files: Collection[Path], others: Collection[Path] = ()) -> Path:
    """The simplest folder, file or pattern that holds `files` and, if possible, no `others`."""
    if len(set(files)) == 1 and (others or next(iter(files)).suffix != ".png"):
        return next(iter(files))
    places = list({file.parts[:-1] for file in files})
    if len({len(place) for place in places}) > 1:
        place, below = Path(os.path.commonpath([Path(*each) for each in places])), "**"
    else:
        levels = (set(names) for names in zip(*places, strict=True))
        place, below = Path(*(_pattern_for(names) for names in levels)), ""
    name = _pattern_for({file.name for file in files})
    for path in (place, place / below / name[max(name.find("*"), 0) :], place / below / name):
        pattern = glob.escape(str(path)).replace("[*]", "*").replace(f"**{os.sep}", "*")
        patterns = (pattern, f"{pattern}{os.sep}*")
        if not any(fnmatchcase(str(other), each) for other in others for each in patterns):
            break
    return path


def _pattern_for(names: set[str]) -> str:
    """A pattern from the whole words that begin and end all of `names`."""
    if len(names) == 1:
        return next(iter(names))
    start, end = map(commonprefix, (list(names), [name[::-1] for name in names]))
    start = re.sub(r"(?<![-_. ])\d*$", "", re.sub(r"(?<=[-_. ])[^-_. ]*$", "", start))
    return start + "*" + re.sub(r"^[^-_. ]*", "", end[::-1])


def _path_parts(reference: str) -> list[str]:
    parts = fold(reference.strip()).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".", "..")] or [""]


def _as_uploaded(name: str) -> str:
    """Label Studio drops an upload's punctuation, and begins a download's name with a hash."""
    return re.sub(r"^[0-9a-f]{8}__|[^-\w.]", "", name.replace(" ", "_"))


def _joined_words(text: str) -> str:
    return re.sub(r"[\W_]+", " ", f" {text} ")


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((at for at, (one, other) in enumerate(pairs) if one != other), len(pairs))
