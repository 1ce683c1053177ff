"""From a user's folder to the files that training and evaluation load."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from ..outputs import atomic_file, claim_output
from ..progress import tracked
from .description import (
    COCO_STUFF_CLASSES,
    DETECTION,
    MAX_DECODED_IMAGES,
    PANOPTIC,
    SEGMENTATION,
    TRAIN,
    VAL,
    Dataset,
    PathLike,
    Sample,
)
from .inspection import Inspection, inspect_datasets, paused_collector
from .label_maps import label_map_record
from .problems import Problem
from .segments import segment_record
from .split_record import Split, entries_of
from .statistics import Statistics, measure
from .text import read_bytes

Record = dict[str, Any]

_PATH_KEYS = ("file_name", "stuff_map", "image", "mask")
_RECORDS = {SEGMENTATION: label_map_record, PANOPTIC: segment_record}


@dataclass(frozen=True)
class PreparedSplit:
    name: str
    file: Path
    images: int
    instances: int
    labelled: bool
    has_masks: bool  # at least one object has an outline


@dataclass(frozen=True)
class Prepared:
    """What training and evaluation know about a checked dataset."""

    task: str
    format: str
    classes: list[str]
    stuff_classes: int  # for a panoptic model: so many of the last `classes` are stuff
    splits: dict[str, PreparedSplit]
    split: Split  # the earlier one, and the images that are new in train and val
    statistics: Statistics  # of the first of `splits`
    is_paper_dataset: bool  # all of COCO, ADE20K or ImageNet
    has_masks: bool  # at least one object of the first split has an outline
    partly_outlined: bool  # and others have only a box, and no `segmentation`
    has_stuff_maps: bool
    channels: int
    pixel_type: str  # "uint8", "uint16" or "float32"
    images: str | None  # what `images` and `labels` said, made absolute
    labels: str | None
    fingerprint: str  # of the images and labels, wherever they lie
    problems: list[Problem]  # warnings and notes


@paused_collector()
def prepare(
    roots: Sequence[PathLike] | PathLike | None,
    task: str,
    out_dir: PathLike,
    *,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    unlabelled: str | None = None,
    classes: Sequence[str] | None = None,
    splits: Sequence[str] | None = None,
    earlier: Split | None = None,
    stuff_classes: int | None = COCO_STUFF_CLASSES,
) -> Prepared:
    """Check and merge datasets, then write `SPLIT.json` to `out_dir`.

    Args:
        unlabelled: "background" or "skip", for the images that have no labels.
        classes: a checkpoint's. The labels are matched to them by name, and take their order.
        splits: by default train and val.
        earlier: the split of the run that is resumed, tested or continued. Its images keep their
            sides. Unless train is among `splits`, what it trained on is left out, and a dataset
            that states no val is val as a whole.
        stuff_classes: None for a model that needs no stuff maps.

    Raises DataError for whatever would stop the run.
    """
    out = Path(out_dir).absolute()
    inspection = inspect_datasets(
        roots,
        out,
        task=task,
        images=images,
        labels=labels,
        unlabelled=unlabelled,
        classes=classes,
        splits=splits,
        earlier=earlier,
        stuff_classes=stuff_classes,
    )
    inspection.require_usable()
    dataset = inspection.dataset

    claim_output(out)
    index = {name: position for position, name in enumerate(dataset.classes)}
    by_split = dataset.splits()
    written, digest = {}, hashlib.sha256(json.dumps(dataset.classes).encode())
    for name, samples in by_split.items():
        file = out / f"{name}.json"
        if task == DETECTION:
            lists = _coco_lists(dataset, name, samples)
        else:
            record = _RECORDS.get(task, _class_record)
            lists = {"samples": (record(sample, index) for sample in samples)}
        digest.update(_write_lists(file, lists, thorough=len(samples) <= MAX_DECODED_IMAGES))
        outlined = [bool(each.outline) for sample in samples for each in sample.instances]
        written[name] = PreparedSplit(
            name, file, len(samples), len(outlined), samples[0].labelled, any(outlined)
        )

    first, location = next(iter(by_split.values())), dataset.location
    has_bare_boxes = not all(o.outline for sample in dataset.samples for o in sample.instances)
    return Prepared(
        task=task,
        format=dataset.format,
        classes=dataset.classes,
        stuff_classes=len(dataset.stuff_classes),
        splits=written,
        split=_grown_split(inspection),
        statistics=measure(dataset, first),
        is_paper_dataset=inspection.is_paper_dataset,
        has_masks=dataset.has_masks,
        partly_outlined=dataset.has_masks and has_bare_boxes,
        has_stuff_maps=all(sample.stuff_map for sample in first),
        channels=dataset.channels,
        pixel_type=dataset.pixel_type,
        images=str(location.images) if images else None,
        labels=str(location.labels) if labels else None,
        fingerprint=digest.hexdigest()[:16],
        problems=inspection.problems,
    )


def _grown_split(inspection: Inspection) -> Split:
    """The paper's datasets are not listed: ImageNet's names would add 100 MB to a checkpoint."""
    samples = [sample for sample in inspection.dataset.samples if sample.split in (TRAIN, VAL)]
    known = {(entry.content_hash, entry.side) for entry in inspection.earlier}
    entries = [] if inspection.is_paper_dataset else entries_of(samples)
    return Split(inspection.earlier + [e for e in entries if (e.content_hash, e.side) not in known])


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
    if None in image_ids or len({*map(type, image_ids)}) > 1 or len(set(image_ids)) < len(samples):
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
                if instance.outline:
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
