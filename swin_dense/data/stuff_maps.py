"""Draws the label maps of HTC's semantic branch from COCO's and COCO-Stuff's JSON files.

As in COCO-Stuff's own `stuffthingmaps`, a pixel holds its category's id minus 1, or 255.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from ..errors import DataError
from ..images import rle
from ..outputs import atomic_path
from .description import COCO_STUFF_CLASSES
from .label_maps import IGNORE
from .parallel import in_threads
from .text import MALFORMED, numbers, read_json

_SIDES = ("height", "width")
_OTHER = COCO_STUFF_CLASSES  # the last category, which covers the things and all that has no label


@dataclass(frozen=True)
class DrawnSplit:
    folder: Path
    drawn: int
    kept: int  # maps that were there already


def draw_stuff_maps(coco: Path, out: Path) -> Iterator[DrawnSplit]:
    """Writes `out/SPLIT/IMAGE.png` for each split with a stuff file. Existing maps are kept."""
    annotations = coco / "annotations"
    stuff_files = sorted(annotations.glob("stuff_*.json"))
    if not stuff_files:
        raise DataError(
            f"{annotations} has no stuff_SPLIT.json. Unpack stuff_annotations_trainval2017.zip, "
            "from cocodataset.org, so that it lies beside instances_train2017.json."
        )
    for stuff_file in stuff_files:
        split = stuff_file.stem.removeprefix("stuff_")
        yield _draw_split(stuff_file, annotations / f"instances_{split}.json", out / split)


def _draw_split(stuff_file: Path, things_file: Path, folder: Path) -> DrawnSplit:
    regions = defaultdict(list)
    for source in (stuff_file, things_file):
        with _as_published(source):
            content = read_json(source)
            # Small objects are painted last, to stay visible on large ones.
            for found in sorted(content["annotations"], key=lambda found: -found.get("area", 0)):
                if not 1 <= (category := int(found["category_id"])) <= _OTHER:
                    raise ValueError(f"category {category} is outside COCO-Stuff's 1 to {_OTHER}")
                regions[found["image_id"]].append((source, category, found["segmentation"]))
    with _as_published(things_file):
        maps = [
            (folder / _map_name(image["file_name"]), image["id"], [int(image[s]) for s in _SIDES])
            for image in content["images"]
        ]

    def draw(label_map: tuple[Path, Any, list[int]]) -> None:
        file, image_id, size = label_map
        pixels = np.full(size, IGNORE, np.uint8)
        for source, category, segmentation in regions[image_id]:
            with _as_published(source, f" for {file.stem}"):
                if category != _OTHER and segmentation:
                    pixels[_mask(segmentation, size)] = category - 1
        with atomic_path(file) as partial:
            Image.fromarray(pixels).save(partial, "PNG")

    missing = [label_map for label_map in maps if not label_map[0].exists()]
    drawn = sum(1 for _ in in_threads(draw, missing, f"drawing {folder.name}"))
    return DrawnSplit(folder, drawn, len(maps) - drawn)


def _map_name(file_name: str) -> PurePosixPath:
    name = PurePosixPath(file_name.replace("\\", "/"))
    if name.is_absolute() or ".." in name.parts:
        raise ValueError(f"the file name {file_name!r} leads out of the image folder")
    return name.with_suffix(".png")


def _mask(segmentation: Any, size: list[int]) -> np.ndarray:
    if not isinstance(segmentation, dict):
        return rle.decode(rle.to_rle([numbers(points) for points in segmentation], *size))
    if segmentation["size"] != size:
        raise ValueError(f"a mask's size is {segmentation['size']}, but its image's is {size}")
    return rle.decode(rle.validated(size, segmentation["counts"]))


@contextmanager
def _as_published(source: Path, place: str = "") -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        message = f"{source} is not as COCO publishes it{place}: {cause}. Download it again."
        raise DataError(message) from None
