"""Draws the label maps of HTC's semantic branch from COCO's and COCO-Stuff's JSON files.

As in COCO-Stuff's own `stuffthingmaps`, a pixel holds its category's id minus 1, or 255.
"""

from collections import defaultdict
from collections.abc import Iterator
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

_OTHER = COCO_STUFF_CLASSES  # the last category, which covers the things and all that has no label


@dataclass(frozen=True)
class DrawnSplit:
    folder: Path
    drawn: int
    kept: int  # maps that were there already


@dataclass(frozen=True)
class _Region:
    source: Path
    category: int
    segmentation: Any


@dataclass(frozen=True)
class _Map:
    file: Path
    width: int
    height: int
    regions: list[_Region]  # in painting order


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
        maps = _plan(stuff_file, annotations / f"instances_{split}.json", out / split)
        missing = [label_map for label_map in maps if not label_map.file.exists()]
        drawn = sum(1 for _ in in_threads(_draw, missing, f"drawing {split}"))
        yield DrawnSplit(out / split, drawn, len(maps) - drawn)


def _plan(stuff_file: Path, things_file: Path, folder: Path) -> list[_Map]:
    regions = defaultdict(list)
    try:
        for source in (stuff_file, things_file):
            content = read_json(source)
            # Small objects come last, to stay visible on large ones.
            for found in sorted(content["annotations"], key=lambda found: -found.get("area", 0)):
                region = _Region(source, _category(found), found["segmentation"])
                regions[found["image_id"]].append(region)
        return [
            _Map(
                folder / _map_name(image["file_name"]),
                int(image["width"]),
                int(image["height"]),
                regions[image["id"]],
            )
            for image in content["images"]
        ]
    except MALFORMED as error:
        raise _malformed(source, error) from error


def _category(annotation: dict[str, Any]) -> int:
    category = int(annotation["category_id"])
    if not 1 <= category <= _OTHER:
        raise ValueError(f"category {category} is outside COCO-Stuff's 1 to {_OTHER}")
    return category


def _map_name(file_name: str) -> PurePosixPath:
    name = PurePosixPath(file_name.replace("\\", "/"))
    if name.is_absolute() or ".." in name.parts:
        raise ValueError(f"the file name {file_name!r} leads out of the image folder")
    return name.with_suffix(".png")


def _draw(label_map: _Map) -> None:
    pixels = np.full((label_map.height, label_map.width), IGNORE, np.uint8)
    for region in label_map.regions:
        try:
            if region.category != _OTHER and region.segmentation:
                pixels[_mask(region.segmentation, label_map)] = region.category - 1
        except MALFORMED as error:
            raise _malformed(region.source, error, f" for {label_map.file.stem}") from error
    with atomic_path(label_map.file) as partial:
        Image.fromarray(pixels).save(partial, "PNG")


def _mask(segmentation: Any, label_map: _Map) -> np.ndarray:
    size = [label_map.height, label_map.width]
    if isinstance(segmentation, dict):
        if segmentation["size"] != size:
            raise ValueError(f"a mask's size is {segmentation['size']}, but its image's is {size}")
        return rle.decode(rle.validated(segmentation["size"], segmentation["counts"]))
    return rle.decode(rle.to_rle([numbers(points) for points in segmentation], *size))


def _malformed(source: Path, error: Exception, place: str = "") -> DataError:
    cause = f"an entry has no {error}" if isinstance(error, KeyError) else str(error)
    return DataError(f"{source} is not as COCO publishes it{place}: {cause}. Download it again.")
