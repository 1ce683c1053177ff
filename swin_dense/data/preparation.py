"""From a user's folder to the files that training and evaluation load."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from swin_dense.errors import DataError

from ..outputs import claim_output
from .description import DETECTION, SEGMENTATION, Dataset, Sample, most_objects
from .inspection import inspect_dataset, paused_collector
from .label_maps import label_map_record
from .prepared import Prepared, PreparedSplit
from .problems import ERROR, NOTE, WARNING
from .progress import tracked
from .statistics import band_statistics

Record = dict[str, Any]


@paused_collector()
def prepare(
    root: str | os.PathLike[str],
    task: str,
    out_dir: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    splits: Sequence[str] | None = None,
) -> Prepared:
    """Check a dataset, then write `SPLIT.json` and `dataset.json` to `out_dir`.

    `splits` defaults to train and val. With `classes`, a checkpoint's, the labels are matched to
    those by name and numbered in their order. Raises DataError for whatever would stop the run.
    """
    out = Path(out_dir).absolute()
    dataset, problems = inspect_dataset(Path(root), out, task=task, classes=classes, splits=splits)
    if errors := [problem.message for problem in problems if problem.severity == ERROR]:
        raise DataError("\n".join([f"{dataset.root} cannot be used as it is.", *errors]))

    claim_output(out)
    index = {name: position for position, name in enumerate(dataset.classes)}
    by_split = dataset.splits()
    written = {}
    for name, samples in by_split.items():
        file = out / f"{name}.json"
        if task == DETECTION:
            _write_lists(file, _coco_lists(dataset, name, samples))
        else:
            record = label_map_record if task == SEGMENTATION else _class_record
            _write_lists(file, {"samples": (record(sample, index) for sample in samples)})
        instances = sum(len(sample.instances) for sample in samples)
        written[name] = PreparedSplit(name, file, len(samples), instances, samples[0].labelled)

    first = next(iter(by_split.values()))
    mean, std = band_statistics(dataset, first)
    prepared = Prepared(
        task=task,
        format=dataset.format,
        classes=dataset.classes,
        splits=written,
        has_masks=dataset.has_masks,
        has_stuff_maps=all(sample.stuff_map for sample in first),
        bands=dataset.bands,
        pixel_type=dataset.pixel_type,
        mean=mean,
        std=std,
        max_objects=most_objects(dataset.samples),
        warnings=[problem.message for problem in problems if problem.severity == WARNING],
        notes=[problem.message for problem in problems if problem.severity == NOTE],
    )
    prepared.save(out)
    return prepared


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
        for image_id, sample in zip(image_ids, tracked(samples, f"Writing {split}"), strict=True):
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


def _write_lists(file: Path, lists: Mapping[str, Iterable[Record]]) -> None:
    """Write record by record, in ASCII: pycocotools opens files in the locale's encoding."""
    encode = json.JSONEncoder(separators=(",", ":")).encode
    partial = file.with_name(f".{file.name}.{os.getpid()}")
    with partial.open("w", encoding="ascii") as out:
        out.write('{"info":{}')
        for key, records in lists.items():
            out.write(f',\n"{key}":[')
            out.writelines(
                ("," if position else "") + "\n" + encode(record)
                for position, record in enumerate(records)
            )
            out.write("]")
        out.write("}\n")
    partial.replace(file)
