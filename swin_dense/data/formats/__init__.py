"""A reader for each format: a pure function from a `Layout` to a `Reading`.

It gives the labels as their files state them, or None if it finds no file of its format.
This module holds what the readers share; `data.reading` lists them and chooses among their results.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import DataError
from ...messages import option
from ...outputs import claim_output
from ..description import DETECTION, TEST, TRAIN, Dataset, Sample
from ..layout import Layout, grouped
from ..names import fold, split_named, words
from ..problems import ERROR, NOTE, WARNING, Kind, Problems
from ..text import MALFORMED, cause_of

Content = dict[str, Any]  # a JSON object

BAD_LABEL = Kind(ERROR, "Labels that cannot be read", "Fix them, or export the dataset again.")
NO_AREA = Kind(
    WARNING,
    "Points and lines, and other labels that enclose nothing, which are dropped",
    "Draw objects as polygons, rectangles or circles.",
)
KEYPOINTS = Kind(NOTE, "Label files with keypoints, which are not learned; their boxes are")
UNAPPLIED = Kind(
    WARNING,
    "Objects with a field that may change their shape, and that is not applied",
    "Look at them with `swin-dense check DIR --show-dir OUT`. Polygons in COCO JSON are exact.",
)
IMAGE_TAGS = Kind(
    WARNING,
    "Tags of whole images, which are not read",
    "To train a classifier, sort the images into a folder per class.",
)
SEVERAL_ANNOTATIONS = Kind(
    WARNING,
    "Tasks with several annotations, of which only the latest is read",
    "To choose another, delete the rest, or mark it as ground truth and export JSON.",
)
_AMBIGUOUS = Kind(
    ERROR,
    "Labels that fit more than one image",
    "Give those images different names, or remove the copies.",
)
_UNUSED_FILE = Kind(
    WARNING,
    "Label files that are not read, as the splits have their own",
    "To use one instead, give its path in place of the folder's.",
)
_OTHER_SUBSET = Kind(
    WARNING, "Images in a subset that is not train, val or test", "Rename it to set them apart."
)
_MERGED = Kind(NOTE, "Images that a label file lists more than once, whose objects are merged")
_SHAPING = frozenset(
    {"rotation", "rotate", "rotated", "angle", "theta", "rbox", "rbbox", "obb"}
    | {"hole", "holes", "interior", "flipped", "ignore"}
)


class Reading:
    """What one reader finds: a dataset, the files that it used, and their problems."""

    def __init__(self, layout: Layout, format: str, task: str = DETECTION) -> None:
        self.layout = layout
        self.dataset = Dataset(layout.root, format, task, [], location=layout.location)
        self.problems = Problems(layout.root)
        self.used: set[Path] = set()  # besides the samples' own images and label files
        self.has_splits = False  # the labels state the splits, so that no list applies
        self.listed: dict[Path, str] = {}  # the split of each image that a data.yaml lists
        self.lost_splits: set[str] = set()  # those for which data.yaml states no path that exists
        self._file_splits: dict[Path, str | None] = {}
        self._first: dict[tuple[str, Path], tuple[Sample, str]] = {}  # with its reference
        self._repeated: dict[Sample, None] = {}

    @property
    def label_files(self) -> list[Path]:
        return list({s.source: None for s in self.dataset.samples if s.label_file})

    def sample_of(self, label_file: Path, images: list[Path]) -> Sample:
        """The sample of a label file for one image. `images` are those that fit it."""
        split_of = self.layout.split_of
        split = split_of(label_file) or (split_of(images[0]) if images else None) or TRAIN
        return self._add_sample(label_file, f"{label_file.stem}.*", images, split)

    def sample_in(
        self,
        label_file: Path,
        reference: str,
        size: tuple[int, int] | None = None,
        subset: str | None = None,
    ) -> Sample:
        """The sample of an entry in a label file for many images. `subset` may name its split."""
        stated = split_named(subset or "") or self._file_splits[label_file]
        split = stated or TRAIN
        if subset and subset != "default" and not split_named(subset):
            self.problems.add(_OTHER_SUBSET, label_file, f"`{subset}` is read as {split}")
        anywhere = not self._file_splits[label_file]
        images = self.layout.index.find(reference, label_file, stated, anywhere=anywhere)
        return self._add_sample(label_file, reference, images, split, size)

    def read_each(self, files: Collection[Path], read: Callable[[Path], None]) -> None:
        """Call `read` on label files for many images, whose names or folders may name a split."""
        self.used.update(files)
        by_split = grouped(files, self._split_named_by)
        if TRAIN in by_split:  # all.json or trainval.json repeats it; CVAT's default does not
            for file in by_split.pop(None, []):
                if "default" in words(file.stem):
                    by_split[TRAIN].append(file)
                else:
                    self.problems.add(_UNUSED_FILE, file)
        self.has_splits = any(by_split)
        for split in sorted(by_split, key=lambda split: split not in (TRAIN, None)):
            for file in by_split[split]:
                self._file_splits[file] = split
                try:
                    read(file)
                except MALFORMED as error:
                    raise DataError(
                        f"{file} is not valid {self.dataset.format}: {cause_of(error)}. "
                        "Fix it or export it again."
                    ) from None
        for sample in self._repeated:
            self.problems.add(_MERGED, sample)
            sample.instances = list({repr(each): each for each in sample.instances}.values())
        if not self.has_splits:  # one file may label all splits, which the images' folders state
            samples, split_of = self.dataset.samples, self.layout.split_of
            splits = [s.split if s.split != TRAIN else split_of(s.image) for s in samples]
            for sample, split in zip(samples, splits, strict=True) if TRAIN in splits else ():
                sample.split = split or TRAIN

    def json_files(self, fits: Callable[[Any], object]) -> dict[Path, Any]:
        """One format's JSON files. Beside them, a file that does not parse is probably one too."""
        contents = self.layout.json
        found = {file: content for file, content in contents.items() if fits(content)}
        for file, content in contents.items() if found else ():
            if isinstance(content, DataError):
                self.problems.add(BAD_LABEL, file, str(content))
        return found

    def save(self, name: str, content: bytes) -> Path:
        """Write an image that the dataset has no file for to the scratch folder."""
        path = self.layout.scratch / "images" / hashlib.sha256(content).hexdigest()[:16] / name
        claim_output(self.layout.scratch)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    @contextmanager
    def reporting(self, where: Sample | Path, place: str = "") -> Iterator[None]:
        """Record a fault in a label file and go on, so that one check shows them all."""
        try:
            yield
        except DataError as error:
            self.problems.add(BAD_LABEL, where, str(error), file=True)
        except MALFORMED as error:
            self.problems.add(BAD_LABEL, where, f"{place}{cause_of(error)}", file=True)

    def _split_named_by(self, file: Path) -> str | None:
        split = split_named(file.stem) or self.layout.split_of(file)
        if split == TEST and "dev" in words(file.stem):
            return "test-dev"
        return None if "trainval" in words(file.stem) else split

    def _add_sample(
        self,
        label_file: Path,
        reference: str,
        images: list[Path],
        split: str,
        size: tuple[int, int] | None = None,
    ) -> Sample:
        if len(images) > 1:
            self.problems.add(_AMBIGUOUS, label_file, f"{images[0]} or {images[1]}")
        # An image that was not found may lie outside the folder. If not, it is reported as missing.
        reference = reference.strip().replace("\\", "/")
        image = images[0] if images else Path(os.path.normpath(label_file.parent / reference))
        sample = Sample(image, label_file, split, stated_size=size)
        first, first_reference = self._first.setdefault((split, image), (sample, reference))
        if first is not sample and first.source == label_file:
            tails = (reversed(fold(each).split("/")) for each in (first_reference, reference))
            same = all(a == b or "." in (a, b) for a, b in zip(*tails, strict=False))
            if same and size in (None, first.stated_size):
                self._repeated[first] = None
            else:
                detail = f"the entries {first_reference} and {reference} both lead to {image}"
                self.problems.add(_AMBIGUOUS, label_file, detail)
            return first
        if first is not sample:
            remedy = f"Keep one for each image, or name the ones to use with {option('labels')}"
            if first.source in self._file_splits:
                remedy += f":\n  {self.layout.location.command(labels=first.source)}"
            kind = Kind(ERROR, "Images with two label files", remedy)
            self.problems.add(kind, sample, f"{first.source} and {label_file}")
        self.dataset.samples.append(sample)
        return sample


def changes_shape(field: str) -> bool:
    """Whether a field's name suggests a rotation or a hole, whose meaning varies by tool."""
    return not _SHAPING.isdisjoint(words(field))
