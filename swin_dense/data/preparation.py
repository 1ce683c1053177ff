"""From a user's folder to the files that training and evaluation load."""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from ..images import read_with_nodata
from ..outputs import atomic_file, claim_output
from ..progress import tracked
from .checks.advice import TypicalSizes, typical_sizes
from .description import (
    COCO_STUFF_CLASSES,
    DETECTION,
    MAX_DECODED_IMAGES,
    SEGMENTATION,
    Dataset,
    Sample,
    spread,
)
from .folder import Folder, PathLike
from .inspection import inspect_dataset, paused_collector
from .label_maps import background_of, label_map_record
from .problems import ERROR, Problem
from .text import read_bytes

Record = dict[str, Any]

_PATH_KEYS = ("file_name", "stuff_map", "image", "mask")
_STATISTICS_IMAGES, _STATISTICS_SIDE = 64, 256


@dataclass(frozen=True)
class PreparedSplit:
    name: str
    file: Path
    images: int
    instances: int
    labelled: bool


@dataclass(frozen=True)
class Prepared:
    """What training and evaluation know about a checked dataset."""

    task: str
    format: str
    classes: list[str]
    splits: dict[str, PreparedSplit]
    has_masks: bool  # every instance has one; otherwise none has
    has_stuff_maps: bool
    channels: int
    pixel_type: str  # "uint8", "uint16" or "float32"
    mean: list[float] | None  # for each channel, in the pixels' units; None for ordinary photos
    std: list[float] | None
    class_counts: list[int]  # in the first split: pixels for segmentation, else objects or images
    sizes: TypicalSizes
    images: str | None  # what `images` and `labels` said, made absolute
    labels: str | None
    fingerprint: str  # of the images and labels, wherever they lie
    problems: list[Problem]  # warnings and notes


@paused_collector()
def prepare(
    root: PathLike | None,
    task: str,
    out_dir: PathLike,
    *,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    classes: Sequence[str] | None = None,
    splits: Sequence[str] | None = None,
    legacy: bool = False,
    stuff_classes: int | None = COCO_STUFF_CLASSES,
) -> Prepared:
    """Check a dataset, then write `SPLIT.json` to `out_dir`.

    `splits` defaults to train and val. With `classes`, a checkpoint's, the labels are matched to
    those by name and numbered in their order. Raises DataError for whatever would stop the run.

    `legacy` is for a run that the first release began: it keeps that release's automatic split and
    its choice among several readings. `stuff_classes` is None for a model that needs no stuff maps.
    """
    out = Path(out_dir).absolute()
    folder = Folder(root, out, images=images, labels=labels, legacy=legacy)
    dataset, problems = inspect_dataset(
        folder, task=task, classes=classes, splits=splits, stuff_classes=stuff_classes
    )
    if errors := [problem.message for problem in problems if problem.severity == ERROR]:
        raise DataError("\n".join([f"{dataset.root} cannot be used as it is.", *errors]))

    claim_output(out)
    index = {name: position for position, name in enumerate(dataset.classes)}
    by_split = dataset.splits()
    written, digest = {}, hashlib.sha256(json.dumps(dataset.classes).encode())
    for name, samples in by_split.items():
        file = out / f"{name}.json"
        if task == DETECTION:
            lists = _coco_lists(dataset, name, samples)
        else:
            record = label_map_record if task == SEGMENTATION else _class_record
            lists = {"samples": (record(sample, index) for sample in samples)}
        digest.update(_write_lists(file, lists, thorough=len(samples) <= MAX_DECODED_IMAGES))
        instances = sum(len(sample.instances) for sample in samples)
        written[name] = PreparedSplit(name, file, len(samples), instances, samples[0].labelled)

    first = next(iter(by_split.values()))
    mean, std = _channel_statistics(dataset, first)
    return Prepared(
        task=task,
        format=dataset.format,
        classes=dataset.classes,
        splits=written,
        has_masks=dataset.has_masks,
        has_stuff_maps=all(sample.stuff_map for sample in first),
        channels=dataset.channels,
        pixel_type=dataset.pixel_type,
        mean=mean,
        std=std,
        class_counts=_class_counts(dataset, first),
        sizes=typical_sizes(dataset),
        images=str(folder.images_path) if images else None,
        labels=str(folder.labels_path) if labels else None,
        fingerprint=digest.hexdigest()[:16],
        problems=problems,
    )


def _channel_statistics(
    dataset: Dataset, samples: list[Sample]
) -> tuple[list[float], list[float]] | tuple[None, None]:
    """Each channel's mean and standard deviation, from a grid of pixels in evenly spread images."""
    if (dataset.channels, dataset.pixel_type) == (3, "uint8"):
        return None, None
    grids = []
    for sample in spread(samples, _STATISTICS_IMAGES):
        image, nodata = read_with_nodata(sample.image, dataset.channels)
        step = max(1, max(image.shape[:2]) // _STATISTICS_SIDE)
        grid = image[::step, ::step]
        valid = np.ones(grid.shape[:2], bool) if nodata is None else ~nodata[::step, ::step]
        grids.append(grid[valid])
    channels = np.concatenate(grids).T
    if not channels.size:
        raise DataError(f"The images in {dataset.root} are no-data everywhere. Check their tag.")
    mean = [float(channel.mean(dtype=np.float64)) for channel in channels]
    std = [float(channel.std(dtype=np.float64)) or 1.0 for channel in channels]
    return mean, std


def _class_counts(dataset: Dataset, samples: list[Sample]) -> list[int]:
    counts: Counter[str | None] = Counter()
    background = background_of(dataset.classes)
    for sample in samples:
        if dataset.task != SEGMENTATION:
            counts.update([sample.label, *(o.name for o in sample.instances if not o.crowd)])
        elif sample.mask:
            for value, pixels in sample.mask.pixels.items():
                counts[sample.mask.names[value]] += pixels
        else:  # by the objects' areas, which count an overlap twice
            areas = [(each.name, round(each.area or 0)) for each in sample.instances]
            rest = sample.size[0] * sample.size[1] - sum(area for _, area in areas)
            for name, area in [*areas, (background, max(rest, 0))]:
                counts[name] += area
    return [counts[name] for name in dataset.classes]


def _class_record(sample: Sample, index: Mapping[str, int]) -> Record:
    width, height = sample.size
    record: Record = {"image": str(sample.image), "width": width, "height": height}
    return {**record, "label": index[sample.label]} if sample.label else record


def _coco_lists(dataset: Dataset, split: str, samples: list[Sample]) -> dict[str, Iterable[Record]]:
    # The user's own ids are kept, so that a results file fits the file that they came from.
    stated = dataset.category_ids.get(split, {})
    spare = count(max(stated.values(), default=0) + 1)
    category_ids = {n: stated[n] if n in stated else next(spare) for n in dataset.classes}
    image_ids = [sample.id for sample in samples]
    if None in image_ids or len(set(image_ids)) < len(samples):
        image_ids = list(range(1, len(samples) + 1))

    def images() -> Iterator[Record]:
        for image_id, sample in zip(image_ids, samples, strict=True):
            width, height = sample.size
            image = dict(id=image_id, file_name=str(sample.image), width=width, height=height)
            yield {**image, "stuff_map": str(sample.stuff_map)} if sample.stuff_map else image

    def annotations() -> Iterator[Record]:
        ids = count(1)  # pycocotools takes the id 0 for "unmatched"
        pairs = zip(image_ids, samples, strict=True)
        for image_id, sample in tracked(pairs, f"Writing {split}", len(samples)):
            for instance in sample.instances:
                annotation: Record = dict(
                    id=next(ids),
                    image_id=image_id,
                    category_id=category_ids[instance.name],
                    bbox=instance.box,
                    area=instance.area,
                    iscrowd=int(instance.crowd),
                )
                if dataset.has_masks:
                    annotation["segmentation"] = instance.outline
                yield annotation

    categories = [{"id": number, "name": name} for name, number in category_ids.items()]
    return {"categories": categories, "images": images(), "annotations": annotations()}


def _write_lists(file: Path, lists: Mapping[str, Iterable[Record]], *, thorough: bool) -> bytes:
    """Write record by record, in ASCII: pycocotools opens files in the locale's encoding.

    Returns a digest of the records in which each file's content, or its size, stands for its path.
    """
    encode, digest = json.JSONEncoder(separators=(",", ":")).encode, hashlib.sha256()

    def content(path: Path) -> int:
        return zlib.crc32(read_bytes(path)) if thorough else path.stat().st_size

    with atomic_file(file) as out:
        out.write(b'{"info":{}')
        for key, records in lists.items():
            out.write(f',\n"{key}":['.encode())
            for position, record in enumerate(records):
                text = encode(record).encode()
                out.write((b",\n" if position else b"\n") + text)
                files = {key: content(Path(record[key])) for key in _PATH_KEYS if key in record}
                digest.update(encode(record | files).encode() if files else text)
            out.write(b"]")
        out.write(b"}\n")
    return digest.digest()
