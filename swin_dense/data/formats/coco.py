"""COCO JSON, as COCO, CVAT, Roboflow, Label Studio and scripts write it."""

import math
from pathlib import Path
from typing import Any

from ...errors import DataError
from ...images import rle
from .. import geometry
from ..description import IGNORED_LABEL, TRAIN, Dataset, Instance, Outline, Sample
from ..folder import OTHER_COCO_TASKS, Folder
from ..names import class_name, is_background_marker
from ..problems import NOTE, WARNING, Kind, Problems
from ..text import flag, number, numbers, stated_size
from .faults import (
    BAD_LABEL,
    KEYPOINTS,
    MALFORMED,
    UNAPPLIED,
    cause_of,
    changes_shape,
    report_broken_json,
)
from .manifests import Manifest, read_manifests

Content = dict[str, Any]

_NO_SUCH_IMAGE = Kind(
    WARNING,
    "Annotations whose `image_id` is not in `images`, which are dropped",
    "If their images should be used, list those in `images`.",
)
_REPEATED_IDS = Kind(NOTE, "Files with repeated annotation ids, whose annotations are all kept")


def read_coco(folder: Folder) -> Dataset | None:
    files = folder.take_json(_is_coco)
    if not files:
        return None
    report_broken_json(folder)
    folder.explained.update(f for f in folder.files(".json") if f.name.startswith(OTHER_COCO_TASKS))
    ids: dict[str, dict[str, int]] = {}

    def read(manifest: Manifest) -> None:
        found = _read_file(files.pop(manifest.file), manifest)
        # Two files of one split may give one id to different classes.
        ids[manifest.split] = {} if manifest.split in ids else found

    dataset = read_manifests(folder, "COCO JSON", list(files), read)
    dataset.category_ids = {name: ids.get(name, ids.get(TRAIN, {})) for name in dataset.splits()}
    return dataset


def _is_coco(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("images"), list)


def _read_file(content: Content, manifest: Manifest) -> dict[str, int]:
    """Returns the categories' ids."""
    file, problems = manifest.file, manifest.folder.problems
    annotations = content.get("annotations") or []
    for field, kind in (("segments_info", "panoptic"), ("caption", "captions")):
        if annotations and field in annotations[0] and "category_id" not in annotations[0]:
            raise DataError(
                f"{file} is a COCO {kind} file, and those are not read. Use the dataset's "
                "instances_*.json; panopticapi converts panoptic labels to that form or to masks."
            )
    names = _categories(content.get("categories") or [], annotations)
    classes = {key: name for key, name in names.items() if name != IGNORED_LABEL}
    manifest.classes += classes.values()

    samples: dict[int | str, Sample] = {}
    for image in content["images"]:
        key = _key(image["id"])
        if key in samples:
            raise ValueError(f"two images have the id {key!r}")
        name = (
            image["coco_url"]
            if "file_name" not in image and "coco_url" in image
            else image["file_name"]
        )
        size = stated_size(image.get("width"), image.get("height"))
        samples[key] = sample = manifest.sample(str(name), size)
        if sample.id is None and isinstance(key, int):
            sample.id = key
    _add_annotations(file, annotations, samples, names, problems)
    ids = [annotation["id"] for annotation in annotations if "id" in annotation]
    if repeats := len(ids) - len(set(ids)):
        problems.add(_REPEATED_IDS, file, f"{repeats:,} repeats")
    for field in sorted(set().union(*annotations)):
        # 1 is detectron2's number for COCO's own boxes.
        usual: list[object] = [None, 1] if field == "bbox_mode" else [None, 0, "0", "", []]
        matters = field in ("keypoints", "bbox_mode") or changes_shape(field)
        if matters and any(each.get(field) not in usual for each in annotations):
            problems.add(KEYPOINTS if field == "keypoints" else UNAPPLIED, file, f"`{field}`")
    return {name: key for key, name in reversed(classes.items()) if isinstance(key, int)}


def _key(value: Any) -> int | str:
    """Equal for the ids 7, 7.0 and "7"."""
    if type(value) is int:
        return value
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() else text


def _categories(categories: list[Content], annotations: list[Content]) -> dict[int | str, str]:
    """Names by id, in the order of the ids, without the entries that stand for no class."""
    used = {_key(annotation.get("category_id")) for annotation in annotations}
    parents = {category.get("supercategory") for category in categories}
    names: dict[int | str, str] = {}
    for category in categories:
        key, name = _key(category["id"]), class_name(category["name"])
        if not name:
            raise ValueError(f"the category {key!r} has no name")
        roboflow_parent = category.get("supercategory") == "none" and category["name"] in parents
        if key not in used and (roboflow_parent or is_background_marker(name)):
            continue
        if names.setdefault(key, name) != name:
            raise ValueError(f"the categories {names[key]!r} and {name!r} share the id {key!r}")
    return dict(sorted(names.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def _add_annotations(
    file: Path,
    annotations: list[Content],
    samples: dict[int | str, Sample],
    names: dict[int | str, str],
    problems: Problems,
) -> None:
    for annotation in annotations:
        sample = samples.get(_key(annotation["image_id"]))
        if sample is None:
            problems.add(_NO_SUCH_IMAGE, file, f"image_id {annotation['image_id']!r}")
            continue
        try:
            instance = _instance(annotation, names)
        except MALFORMED as error:
            detail = f"annotation {annotation.get('id', '')} of {sample.image.name}"
            problems.add(BAD_LABEL, sample, f"{detail}: {cause_of(error)}", file=True)
        else:
            sample.add(instance)


def _instance(annotation: Content, names: dict[int | str, str]) -> Instance:
    name = names.get(_key(annotation["category_id"]))
    if name is None:
        raise ValueError(f"category_id {annotation['category_id']!r} is not in `categories`")
    box = numbers(annotation["bbox"]) if annotation.get("bbox") else None
    if box and len(box) != 4:
        raise ValueError(f"`bbox` has {len(box)} numbers, not x, y, width and height")
    outline = _outline(annotation.get("segmentation"))
    attributes = annotation.get("attributes")
    if box and not outline and isinstance(attributes, dict) and attributes.get("rotation"):
        instance = geometry.box_instance(name, box, math.radians(number(attributes["rotation"])))
        instance.crowd = flag(annotation.get("iscrowd"))
        return instance  # as CVAT exports a rotated box
    area = number(annotation["area"]) if annotation.get("area") else None
    return Instance(name, box, outline, area, flag(annotation.get("iscrowd")))


def _outline(segmentation: Any) -> Outline | None:
    if not segmentation:
        return None
    if isinstance(segmentation, list) and isinstance(segmentation[0], dict):
        (segmentation,) = segmentation  # an RLE in a list
    if isinstance(segmentation, dict):
        return rle.validated(numbers(segmentation["size"]), segmentation["counts"])
    if not isinstance(segmentation, list):
        raise ValueError("`segmentation` is neither polygons nor RLE")
    one_polygon = not isinstance(segmentation[0], list) or (
        len(segmentation) > 2 and all(_is_point(part) for part in segmentation)
    )
    parts = [segmentation] if one_polygon else segmentation
    return [_flat(part) for part in parts if part] or None


def _is_point(part: list[Any]) -> bool:
    return len(part) == 2 and not isinstance(part[0], list)


def _flat(polygon: list[Any]) -> list[float]:
    if isinstance(polygon[0], list):
        polygon = [value for point in polygon for value in point]
    return numbers(polygon)
