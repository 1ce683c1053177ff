"""Text files that list a split's images, such as VOC's ImageSets/Main/val.txt."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ..description import TRAIN, Sample
from ..folder import Folder
from ..names import fold, is_only_a_split, split_named, words
from ..problems import WARNING, Kind
from ..text import read_lines

_LIST_NAME = re.compile(r"(autosplit_)?([A-Za-z]+)(20\d\d)?(_list|_files|_ids)?")
_VOC_SETS = ("Main", "Segmentation", "SegmentationAug", "SegmentationContext", "Layout", "Action")
_UNKNOWN = Kind(
    WARNING,
    "Lines of a split's list that name no labelled image",
    "Add those images and their labels, or remove the lines.",
)
IN_TWO_LISTS = Kind(
    WARNING,
    "Images that the lists put in two splits, which are kept out of train",
    "List each image once.",
)
_UNLISTED = Kind(
    WARNING,
    "Labelled images that are in no split's list, which are left out",
    "Add them to a list to use them.",
)


def find_split_lists(folder: Folder, image_set: str = "") -> list[tuple[str, Path]]:
    """Each list with its split. Of VOC's several sets, only those in ImageSets/`image_set`."""
    folder.explained.update(f for f in folder.all_files(".txt") if "ImageSets" in f.parts[-3:])

    def is_other_set(place: Path) -> bool:
        is_vocs = folder.legacy or place.name in _VOC_SETS
        return place.parent.name == "ImageSets" and place.name != image_set and is_vocs

    return [
        (split_named(file.stem) or TRAIN, file)
        for file in folder.all_files(".txt")
        if (name := _LIST_NAME.fullmatch(file.stem))  # not train_001.txt, an image's labels
        and is_only_a_split(name[2])
        and not (folder.legacy and (name[1] or name[4]))
        and not is_other_set(file.parent)
        and not folder.split_of(file)
        and fold(file.stem) not in folder.image_stems
    ]


def apply_split_lists(
    samples: list[Sample], lists: list[tuple[str, Path]], folder: Folder
) -> list[Sample]:
    """The samples in the splits that the lists give them."""
    if not lists:
        return samples
    folder.explained.update(file for _, file in lists)
    by_stem, by_parent = defaultdict(list), defaultdict(list)
    for sample in samples:
        if not folder.legacy:  # a line may name a sequence's folder, as in DAVIS
            by_parent[sample.image.parent.name].append(sample)
        for stem in {fold(sample.image.stem), fold(sample.source.stem)}:
            by_stem[stem].append(sample)
    has_train = any(split == TRAIN and not _is_trainval(file) for split, file in lists)
    placed: dict[Sample, str] = {}
    for split, file in sorted(lists, key=lambda entry: entry[0] == TRAIN):
        if has_train and _is_trainval(file):
            continue
        for line in filter(None, read_lines(file)):
            named = _named(line, by_stem) or _named(line.split()[0], by_stem) or by_parent[line]
            if not named and not line.startswith("#"):
                folder.problems.add(_UNKNOWN, file, line)
            for sample in named:
                if placed.setdefault(sample, split) != split and not _is_trainval(file):
                    folder.problems.add(IN_TWO_LISTS, sample)
    for sample, split in placed.items():
        sample.split = split
    if not any(split == TRAIN for split in placed.values()):
        return samples
    listed = {split for split, _ in lists}
    for sample in samples:
        if sample.split not in listed and not folder.legacy:  # a split that has a folder instead
            placed.setdefault(sample, sample.split)
        if sample not in placed:
            folder.problems.add(_UNLISTED, sample.image)
            folder.explained.add(sample.image)
    return [sample for sample in samples if sample in placed]


def _is_trainval(file: Path) -> bool:
    return words(file.stem) == ("trainval",)


def _named(line: str, by_stem: dict[str, list[Sample]]) -> list[Sample]:
    path = PurePosixPath(fold(line.strip("\"'")).replace("\\", "/"))
    found = by_stem.get(path.name) or by_stem.get(path.stem) or []
    for depth in range(2, len(path.parts) + 1):  # namesakes in several folders
        if len(found) > 1:
            found = list(_under(found, depth, path.parts[-depth])) or found
    return found


def _under(samples: list[Sample], depth: int, name: str) -> Iterable[Sample]:
    parts = ((sample, sample.image.parts) for sample in samples)
    return (sample for sample, each in parts if len(each) >= depth and fold(each[-depth]) == name)
