"""The mark on labels that a model made, which holds only until someone edits them.

Each mark is a checksum of one image's labels, inside their file, so it survives copying.
"""

import json
import mmap
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image

from ..outputs import OwnFiles
from .description import Dataset, Sample

MARK = "model_labelled"  # a key of a COCO image, a LabelMe file, a task's data or a PNG's text

_COCO_FIELDS = ("category_id", "bbox", "segmentation")
_LABELME_FIELDS = ("label", "shape_type", "points")
_STUDIO_FIELDS = ("points", "x", "y", "width", "height", "polygonlabels", "rectanglelabels")
_YOLO_DIGITS = 6
_YOLO_END = re.compile(rb"\.\d{13}\s*\Z")  # seven decimals, and the mark
_SEARCHED_BYTES = 4096  # a PNG's text comes before its pixels


def coco_mark(annotations: Iterable[Mapping[str, Any]]) -> str:
    return _checksum_of_fields(annotations, _COCO_FIELDS)


def labelme_mark(shapes: Iterable[Mapping[str, Any]]) -> str:
    return _checksum_of_fields(shapes, _LABELME_FIELDS)


def label_studio_mark(values: Iterable[Mapping[str, Any]]) -> str:
    return _checksum_of_fields(values, _STUDIO_FIELDS)


def mask_mark(mask: Image.Image) -> str:
    return f"{zlib.crc32(mask.tobytes()):08x}"


def marked_yolo(text: str) -> str:
    """YOLO has no room for a mark but in further decimals of the last number."""
    text = text.rstrip()
    checksum = zlib.crc32(" ".join(text.split()).encode()) % 10**_YOLO_DIGITS
    return f"{text}{checksum:0{_YOLO_DIGITS}}\n" if text else ""


def find_model_labels(dataset: Dataset) -> set[Sample]:
    """The samples whose labels are as `predict` wrote them."""
    by_file = defaultdict(list)
    for sample in dataset.samples:
        if file := sample.mask.path if sample.mask else sample.label_file:
            by_file[file].append(sample)
    own, found = OwnFiles(dataset.root, "predict"), set[Sample]()
    for file, samples in by_file.items():
        # A file that cannot be read has been reported by its reader.
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            found.update(_unedited(file, samples, own))
    return found


def _unedited(file: Path, samples: Sequence[Sample], own: OwnFiles) -> Sequence[Sample]:
    suffix = file.suffix.lower()
    if suffix == ".txt":
        content = file.read_bytes()
        if not content:  # which can hold no mark, so `predict`'s list of its files must tell
            return samples if own.owns(file.relative_to(own.folder).as_posix()) else []
        text = content.decode().rstrip() if _YOLO_END.search(content[-64:]) else ""
        return samples if text and marked_yolo(text[:-_YOLO_DIGITS]).rstrip() == text else []
    if suffix not in (".json", ".png") or not _holds_mark(file):
        return []
    if suffix == ".png":
        with Image.open(file) as mask:
            return samples if mask.info.get(MARK) == mask_mark(mask) else []
    labels = json.loads(file.read_bytes())
    if isinstance(labels, list):
        names = {_task_image(task) for task in labels if _is_unedited_task(task)}
        return [sample for sample in samples if sample.image.name in names]
    if "shapes" in labels:
        return samples if labels.get(MARK) == labelme_mark(labels["shapes"]) else []
    annotations: defaultdict[Any, list] = defaultdict(list)
    for annotation in labels["annotations"]:
        annotations[annotation["image_id"]] += annotation.get("segments_info", [annotation])
    ids = {i["id"] for i in labels["images"] if i.get(MARK) == coco_mark(annotations[i["id"]])}
    return [sample for sample in samples if sample.id in ids]


def _is_unedited_task(task: Mapping[str, Any]) -> bool:
    """Whether a task of Label Studio's JSON, or its JSON-MIN, was submitted as it was predicted."""
    if "data" not in task:
        return task.get(MARK) == label_studio_mark(task.get("label", []))
    results = (annotation["result"] for annotation in task.get("annotations", []))
    marks = {label_studio_mark(region["value"] for region in result) for result in results}
    return marks == {task["data"].get(MARK)}


def _task_image(task: Mapping[str, Any]) -> str:
    return unquote(task.get("data", task)["image"]).rpartition("/")[2]


def _holds_mark(file: Path) -> bool:
    with file.open("rb") as content:
        if file.suffix.lower() == ".png":
            return MARK.encode() in content.read(_SEARCHED_BYTES)
        with mmap.mmap(content.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            return whole.find(MARK.encode()) >= 0


def _checksum_of_fields(records: Iterable[Mapping[str, Any]], fields: Sequence[str]) -> str:
    """The same however a tool lays out the JSON, or rounds its numbers, when it saves it again."""
    text = json.dumps([[record.get(field) for field in fields] for record in records])
    rounded = json.loads(text, parse_int=float, parse_float=lambda number: round(float(number), 4))
    return f"{zlib.crc32(json.dumps(rounded, sort_keys=True).encode()):08x}"
