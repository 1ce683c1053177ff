"""Formats with one label file for each image: finding the image by the file's name."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from ...messages import option
from ..description import TRAIN, Sample
from ..folder import AMBIGUOUS_IMAGE, Folder
from ..names import fold, holds_a_role, is_only_a_split, split_named
from ..problems import ERROR, Kind

_MOST_CANDIDATES = 64  # enough to see that a name is ambiguous


class ImageIndex:
    """Images by their name without its suffix."""

    def __init__(
        self, folder: Folder, images: Iterable[Path] | None = None, key: Callable[[str], str] = str
    ) -> None:
        """`key` gives the part of a name that counts."""
        self._folder = folder
        self._places: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_parent: dict[tuple[str, str], list[Path]] = defaultdict(list)
        self._by_place: dict[tuple[str, ...], dict[str, list[Path]]] = defaultdict(dict)
        if images is None:
            photos = [image for image in folder.images if not folder.is_among_labels(image)]
            images = photos or folder.images
        for image in images:
            stem = key(fold(image.stem))
            self._by_stem[stem].append(image)
            self._by_parent[image.parts[-2], stem].append(image)
            self._by_place[self._place(image)].setdefault(stem, []).append(image)

    def candidates(self, label_file: Path, stem: str | None = None) -> list[Path]:
        stem = fold(stem or label_file.stem)
        if found := self._by_place.get(self._place(label_file), {}).get(stem):
            return found
        split = self._folder.split_of(label_file)
        near = self._folder.in_split(self._by_parent.get((label_file.parts[-2], stem), []), split)
        return near or self._folder.in_split(self._by_stem.get(stem, [])[:_MOST_CANDIDATES], split)

    def alone_with(self, label_file: Path) -> list[Path]:
        """The image in a folder of its own, whatever its name, as in `case1/rgb.png`."""
        place = self._place(label_file)
        images = [*islice(self._by_place.get(place, {}).values(), 2)]
        is_own = not all(map(split_named, place))
        return images[0] if is_own and len(images) == 1 else []

    def find(self, label_file: Path, stem: str | None = None, hint: str = "") -> Path | None:
        """The image named as `label_file` is. Of several, the one whose file name is `hint`."""
        found = self.candidates(label_file, stem)
        if len(found) > 1:
            name = fold(hint.replace("\\", "/").rpartition("/")[2])
            found = [image for image in found if fold(image.name) == name] or found
        if len(found) > 1:
            self._folder.problems.add(AMBIGUOUS_IMAGE, label_file, f"{found[0]} or {found[1]}")
        return found[0] if found else None

    def _place(self, file: Path) -> tuple[str, ...]:
        """Equal for images/train/cam1, train/labels/cam1 and train_masks/cam1."""
        names = self._folder.folders(file)
        if names not in self._places:
            neutral = (
                split_named(name) if holds_a_role(name) or is_only_a_split(name) else fold(name)
                for name in names
            )
            self._places[names] = tuple(name for name in neutral if name)
        return self._places[names]


def sample_for(image: Path | None, label_file: Path, folder: Folder) -> Sample:
    """Without an image, the sample names one that the image check will report as missing."""
    split = folder.split_of(label_file) or (image and folder.split_of(image)) or TRAIN
    return Sample(image or label_file.with_suffix(".*"), label_file, split)


def require_one_label_each(samples: list[Sample], folder: Folder) -> None:
    sources: dict[tuple[str, Path], Path] = {}
    for sample in samples:
        other = sources.setdefault((sample.split, sample.image), sample.source)
        if other != sample.source:
            remedy = f"Keep one for each image, or name the ones to use with {option('labels')}."
            kind = Kind(ERROR, "Images with two label files", remedy)
            folder.problems.add(kind, sample, f"{other} and {sample.source}")
