"""The one description of a dataset that every format is read into."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..errors import DataError
from ..images.probing import ImageFacts
from ..images.rle import Rle
from ..messages import on_command_line, option

DETECTION, SEGMENTATION, CLASSIFICATION = "detection", "segmentation", "classification"
PANOPTIC = "panoptic"
TRAIN, VAL, TEST = "train", "val", "test"
IGNORED_LABEL = "__ignore__"

COCO_STUFF_CLASSES = 183

# Limits, which docs/data.md states too. Label maps hold one byte a pixel, and 255 means "ignore".
MAX_CLASSES = {DETECTION: 5_000, SEGMENTATION: 255, CLASSIFICATION: 30_000, PANOPTIC: 255}
MAX_IMAGE_PIXELS = 100_000_000
MAX_DECODED_IMAGES = 5_000  # up to this many, each image is decoded in full before training

Item = TypeVar("Item")
PathLike = str | os.PathLike[str]
Polygon = list[float]  # x0, y0, x1, y1...
Outline = list[Polygon] | Rle


@dataclass(slots=True)
class Instance:
    """One object. Readers give what the file states; after cleaning, box and area are set."""

    name: str
    box: list[float] | None = None  # x, y, width, height
    outline: Outline | None = None
    area: float | None = None
    crowd: bool = False
    rotated: bool = False  # the outline is only a rotated box
    layer: int = 0  # in a label map, a higher one covers a lower one


@dataclass(slots=True)
class Mask:
    """A label image, and what each of its values means."""

    path: Path
    by_colour: bool = False  # values are 0xRRGGBB, not indices
    orientation: int = 1  # the turn that makes it fit the upright image
    cut: float | None = None  # for soft edges: levels above it read as 255, the rest as 0
    pixels: dict[int, int] = field(default_factory=dict)  # value: how many
    names: dict[int, str | None] = field(default_factory=dict)  # value: class; None is ignored


@dataclass(slots=True, eq=False)
class Sample:
    image: Path
    source: Path  # the file that holds its labels; the image itself if there is none
    split: str = TRAIN  # as the dataset states it; train if it states none
    labelled: bool = True  # False in a split that has no labels, which can only be predicted
    background: bool = False  # its labels state that it shows no object, as an empty file does
    id: int | str | None = None  # its id in a COCO file
    stated_size: tuple[int, int] | None = None  # width, height, according to the labels
    relative: bool = False  # coordinates are fractions of the image's size
    instances: list[Instance] = field(default_factory=list)
    ignored: list[Instance] = field(default_factory=list)  # regions of no class
    mask: Mask | None = None
    label: str | None = None
    stuff_map: Path | None = None
    facts: ImageFacts | None = None  # set once the image has been read

    @property
    def size(self) -> tuple[int, int]:
        """The upright image's width and height."""
        assert self.facts is not None
        return self.facts.width, self.facts.height

    @property
    def label_file(self) -> Path | None:
        return None if self.source == self.image else self.source

    def add(self, instance: Instance) -> None:
        (self.ignored if instance.name == IGNORED_LABEL else self.instances).append(instance)

    def class_names(self) -> list[str]:
        """One name for each object; for a mask, one for each class in it."""
        if self.mask:
            return list(dict.fromkeys(name for name in self.mask.names.values() if name))
        return [self.label] if self.label else [instance.name for instance in self.instances]


@dataclass(frozen=True)
class ClassEntry:
    """A line of a class list."""

    name: str | None  # None: pixels with this value or colour are ignored
    value: int
    colour: int | None = None  # 0xRRGGBB


@dataclass(frozen=True)
class Location:
    """Where the user said that a dataset is."""

    given: dict[str, PathLike | None] = field(default_factory=dict)  # data, images and labels
    images: Path | None = None  # `images` and `labels`, made absolute
    labels: Path | None = None
    tops: tuple[Path, ...] = ()  # the folders that hold all its files; the first is its root

    def command(self, **options: object) -> str:
        """The call of `check` that adds `options` to what was given."""
        given = {name: value for name, value in (self.given | options).items() if value}
        data = [str(given.pop("data"))] if "data" in given else []
        spelled = [option(name, value) for name, value in given.items()]
        if on_command_line():
            return " ".join(["swin-dense check", *map(shlex.quote, data), *spelled])
        return f"swin_dense.check({', '.join([*map(repr, data), *spelled])})"


@dataclass
class Dataset:
    root: Path
    format: str
    task: str  # what its labels were made for
    samples: list[Sample]
    classes: list[str] = field(default_factory=list)
    stuff_classes: list[str] = field(default_factory=list)  # panoptic only: the last of `classes`
    class_list: list[ClassEntry] = field(default_factory=list)  # for masks
    category_ids: dict[str, dict[str, int]] = field(default_factory=dict)  # split: name: id
    has_masks: bool = False
    channels: int = 3
    pixel_type: str = "uint8"
    location: Location = field(default_factory=Location)
    # For objects: images in the folders of the labelled ones that no label file mentions.
    # They are not among `samples`, except in YOLO, whose images need no label file.
    unmentioned: list[Sample] = field(default_factory=list)

    def splits(self) -> dict[str, list[Sample]]:
        """The samples by split: train, val, then the others by name."""
        found: dict[str, list[Sample]] = {}
        for sample in self.samples:
            found.setdefault(sample.split, []).append(sample)
        order = sorted(found, key=lambda name: (name != TRAIN, name != VAL, name))
        return {name: found[name] for name in order}


def spread(items: Sequence[Item], limit: int) -> Sequence[Item]:
    """At most `limit` items, evenly spaced."""
    return items[:: -(-len(items) // limit) or 1]


def count_classes(samples: list[Sample]) -> Counter[str]:
    return Counter(name for sample in samples for name in sample.class_names())


def check_class_count(count: int, task: str, source: object) -> None:
    if count > MAX_CLASSES[task]:
        raise DataError(
            f"{source} has {count:,} classes, past the limit of {MAX_CLASSES[task]:,} for {task}. "
            "Merge or remove classes."
        )
