"""Formats with one label file for many images: the splits, and one sample for each image."""

from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path

from ...errors import DataError
from ..description import DETECTION, TEST, TRAIN, Dataset, Instance, Sample
from ..folder import AMBIGUOUS_IMAGE, Folder
from ..names import fold, split_named, words
from ..problems import ERROR, NOTE, WARNING, Kind
from .faults import MALFORMED, cause_of
from .split_lists import apply_split_lists, find_split_lists

_UNUSED_FILE = Kind(
    WARNING,
    "Label files that are not read, as the splits have their own",
    "To use one instead, give its path in place of the folder's.",
)
_OTHER_SUBSET = Kind(
    WARNING, "Images in a subset that is not train, val or test", "Rename it to set them apart."
)
_MERGED = Kind(NOTE, "Images that a label file lists more than once, whose objects are merged")


class Manifest:
    """One label file while it is read."""

    def __init__(self, file: Path, split: str | None, folder: Folder) -> None:
        self.file, self.folder, self._split = file, folder, split
        self.split = split or TRAIN
        self.classes: list[str] = []  # those that it declares
        self.samples: dict[Path, Sample] = {}
        self.repeated: set[Sample] = set()
        self._references: dict[Path, str] = {}

    def sample(
        self, reference: str, size: tuple[int, int] | None = None, subset: str | None = None
    ) -> Sample:
        """The sample of the image that an entry names. Its own `subset` may name a split."""
        split = split_named(subset or "") or self.split
        if subset and subset != "default" and not split_named(subset):
            self.folder.problems.add(_OTHER_SUBSET, self.file, f"`{subset}` is read as {split}")
        image = self.folder.find_image(reference, self.file, split, anywhere=not self._split)
        if image not in self.samples:
            self._references[image] = reference
            self.samples[image] = Sample(image, self.file, split, stated_size=size)
            return self.samples[image]
        sample, first = self.samples[image], self._references[image]
        tails = (reversed(fold(each).replace("\\", "/").split("/")) for each in (first, reference))
        same = all(a == b or "." in (a, b) for a, b in zip(*tails, strict=False))
        if same and size in (None, sample.stated_size):
            self.repeated.add(sample)
        else:
            detail = f"the entries {first} and {reference} differ, but both lead to {image}"
            self.folder.problems.add(AMBIGUOUS_IMAGE, self.file, detail)
        return sample


def read_manifests(
    folder: Folder, format: str, files: Collection[Path], read: Callable[[Manifest], None]
) -> Dataset:
    dataset = Dataset(folder.root, format, DETECTION, [])
    folder.explained.update(files)
    sources: dict[tuple[str, Path], Path] = {}
    by_split = _by_split(files, folder)
    for split, file in by_split:
        manifest = Manifest(file, split, folder)
        try:
            read(manifest)
        except MALFORMED as error:
            raise DataError(
                f"{file} is not valid {format}: {cause_of(error)}. Fix it or export it again."
            ) from None
        for sample in manifest.samples.values():
            if sample in manifest.repeated:
                folder.problems.add(_MERGED, sample)
                sample.instances = _without_copies(sample.instances)
            if (other := sources.setdefault((sample.split, sample.image), file)) != file:
                folder.problems.add(_two_files(other, folder), sample, f"in {other} and {file}")
        dataset.samples += manifest.samples.values()
        dataset.classes += manifest.classes
    if not folder.legacy and not any(split for split, _ in by_split):
        _split_by_other_means(dataset, folder)
    dataset.classes = list(dict.fromkeys(dataset.classes))
    return dataset


def _two_files(first: Path, folder: Folder) -> Kind:
    remedy = f"Keep one of the files, or name the one to use:\n  {folder.command(labels=first)}"
    return Kind(ERROR, "Images that two files of one split both label", remedy)


def _by_split(files: Collection[Path], folder: Folder) -> list[tuple[str | None, Path]]:
    """Train first. None stands for train, in files that name no split."""
    found: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        split = split_named(file.stem) or folder.split_of(file)
        if split == TEST and "dev" in words(file.stem):
            split = "test-dev"
        found[None if "trainval" in words(file.stem) else split].append(file)
    if TRAIN in found:  # beside all.json or trainval.json, which it may be a part of
        for file in found.pop(None, []):
            folder.problems.add(_UNUSED_FILE, file)
    order = sorted(found, key=lambda split: split not in (TRAIN, None))
    return [(split, file) for split in order for file in found[split]]


def _split_by_other_means(dataset: Dataset, folder: Folder) -> None:
    """One file may label all splits, which its entries, the images' folders or lists then state."""
    splits = [s.split if s.split != TRAIN else folder.split_of(s.image) for s in dataset.samples]
    if TRAIN in splits:
        for sample, split in zip(dataset.samples, splits, strict=True):
            sample.split = split or TRAIN
    if lists := find_split_lists(folder, "Main"):
        dataset.samples = apply_split_lists(dataset.samples, lists, folder)


def _without_copies(instances: list[Instance]) -> list[Instance]:
    return list({repr(instance): instance for instance in instances}.values())
