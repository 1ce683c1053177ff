"""COCO JSON, as COCO, CVAT, Roboflow, Label Studio, VIA and scripts write it, and panoptic too."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import DataError
from ...images import rle
from .. import geometry
from ..description import IGNORED_LABEL, PANOPTIC, SEGMENTATION, Instance, Outline, Sample
from ..layout import COCO_TASKS, Layout
from ..names import class_name, is_background_marker, loose
from ..problems import NOTE, WARNING, Kind
from ..text import MALFORMED, cause_of, flag, number, numbers, stated_size
from . import BAD_LABEL, KEYPOINTS, SEVERAL_ANNOTATIONS, UNAPPLIED, Content, Reading, changes_shape
from .instance_masks import paint_masks, read_regions

Key = int | str  # an id
Names = dict[Key, str]
Found = Iterator[tuple[Content, Sample]]  # each annotation with its image's sample

_NO_SUCH_IMAGE = Kind(
    WARNING,
    "Annotations whose `image_id` is not in `images`, which are dropped",
    "If their images should be used, list those in `images`.",
)
_REPEATED_IDS = Kind(NOTE, "Files with repeated annotation ids, whose annotations are all kept")
_BRUSHED = Kind(
    NOTE,
    "Brushed masks, which CVAT marks `iscrowd`, and which are learned as single objects",
    "To mark a real crowd, give its label a checkbox attribute called `iscrowd`.",
)


def read_coco(layout: Layout) -> Reading | None:
    reading = Reading(layout, "COCO JSON")
    files = reading.json_files(lambda c: isinstance(c, dict) and isinstance(c.get("images"), list))
    if not files:
        return None
    reading.used.update(f for f in layout.label_files(".json") if f.name.startswith(COCO_TASKS))
    dataset, ids = reading.dataset, {}

    def read(file: Path) -> None:
        ids[file] = _read_file(file, files[file], reading)

    reading.read_each(files, read)
    dataset.classes = list(dict.fromkeys(dataset.classes))
    for split, samples in dataset.splits().items():
        first, *others = (ids[file] for file in dict.fromkeys(sample.source for sample in samples))
        # Two files of one split may give one id to different classes.
        dataset.category_ids[split] = first if all(first == other for other in others) else {}
    if dataset.format != "COCO JSON":
        _fit_panoptic_to_task(reading)
    return reading


def _read_file(file: Path, content: Content, reading: Reading) -> dict[str, int]:
    """Returns the categories' ids."""
    annotations = content.get("annotations") or []
    if annotations and "caption" in annotations[0] and "category_id" not in annotations[0]:
        raise DataError(f"{file} holds COCO's captions. Use the dataset's instances_*.json.")
    is_panoptic = bool(annotations) and "segments_info" in annotations[0]
    segments = [s for each in annotations for s in each["segments_info"]] if is_panoptic else None
    names = _categories(content.get("categories") or [], segments or annotations)
    classes = {key: name for key, name in names.items() if name != IGNORED_LABEL}
    reading.dataset.classes += classes.values()
    samples = _samples(file, content, reading)

    def with_samples() -> Iterator[tuple[Content, Sample]]:
        for annotation in annotations:
            if sample := samples.get(_key(annotation["image_id"])):
                yield annotation, sample
            else:
                reading.problems.add(_NO_SUCH_IMAGE, file, f"image_id {annotation['image_id']!r}")

    (_add_segments if is_panoptic else _add_objects)(file, content, with_samples(), names, reading)
    return {name: key for key, name in reversed(classes.items()) if isinstance(key, int)}


def _samples(file: Path, content: Content, reading: Reading) -> dict[Key, Sample]:
    samples: dict[Key, Sample] = {}
    latest: dict[str, Sample] = {}
    is_label_studio = "Label Studio" in str(content.get("info"))
    for image in content["images"]:
        key = _key(image["id"])
        if key in samples:
            raise ValueError(f"two images have the id {key!r}")
        name = str(image.get("file_name") or image.get("coco_url") or image["file_name"])
        if is_label_studio and name in latest:  # an entry for each annotation, the latest first
            reading.problems.add(SEVERAL_ANNOTATIONS, latest[name])
            samples[key] = Sample(latest[name].image, file)  # which is in no dataset
            continue
        size = stated_size(image.get("width"), image.get("height"))
        samples[key] = latest[name] = sample = reading.sample_in(file, name, size)
        if sample.id is None:  # results must name it as this file does, so "007" stays text
            sample.id = image["id"] if isinstance(image["id"], str) else key
    return samples


def _key(value: Any) -> Key:
    """Equal for the ids 7, 7.0 and "7"."""
    if type(value) is int:
        return value
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() else text


def _categories(categories: list[Content], annotations: list[Content]) -> Names:
    """Names by id, in the order of the ids, without the entries that stand for no class."""
    used = {_key(annotation.get("category_id")) for annotation in annotations}
    parents = {category.get("supercategory") for category in categories}
    names: Names = {}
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


def _add_objects(
    file: Path, content: Content, found: Found, names: Names, reading: Reading
) -> None:
    annotations, problems = content.get("annotations") or [], reading.problems
    is_via = "VGG Image Annotator" in str(content.get("info"))
    for annotation, sample in found:
        try:
            instance = _instance(annotation, names)
        except MALFORMED as error:
            detail = f"annotation {annotation.get('id', '')} of {sample.image.name}"
            problems.add(BAD_LABEL, sample, f"{detail}: {cause_of(error)}", file=True)
            continue
        if isinstance(instance.outline, dict) and annotation.get("iscrowd") and not instance.crowd:
            problems.add(_BRUSHED, sample, instance.name)
        if is_via and instance.box and instance.outline == [geometry.rectangle(instance.box)]:
            instance.outline = None  # VIA writes a box's corners as its polygon
        sample.add(instance)
    ids = [annotation["id"] for annotation in annotations if "id" in annotation]
    if repeats := len(ids) - len(set(ids)):
        problems.add(_REPEATED_IDS, file, f"{repeats:,} repeats")
    for field in sorted(set().union(*annotations)):
        # 1 is detectron2's number for COCO's own boxes.
        usual: list[object] = [None, 1] if field == "bbox_mode" else [None, 0, "0", "", []]
        matters = field in ("keypoints", "bbox_mode") or changes_shape(field)
        if matters and any(each.get(field) not in usual for each in annotations):
            problems.add(KEYPOINTS if field == "keypoints" else UNAPPLIED, file, f"`{field}`")


def _class_of(annotation: Content, names: Names) -> str:
    name = names.get(_key(annotation["category_id"]))
    if name is None:
        raise ValueError(f"category_id {annotation['category_id']!r} is not in `categories`")
    return name


def _instance(annotation: Content, names: Names) -> Instance:
    name = _class_of(annotation, names)
    box = numbers(annotation["bbox"]) if annotation.get("bbox") else None
    if box and len(box) != 4:
        raise ValueError(f"`bbox` has {len(box)} numbers, not x, y, width and height")
    outline, crowd = _outline(annotation.get("segmentation")), flag(annotation.get("iscrowd"))
    area = number(annotation["area"]) if annotation.get("area") else None
    instance = Instance(name, box, outline, area, crowd)
    if isinstance(attributes := annotation.get("attributes"), dict):  # only CVAT writes these
        if box and not outline and (degrees := number(attributes.get("rotation") or 0)):
            instance = geometry.box_instance(name, box, math.radians(degrees))
        # Its `iscrowd` only says that the outline is an RLE.
        ticked = (
            flag(attributes[key]) for key in attributes if loose(key) in ("iscrowd", "is crowd")
        )
        instance.crowd = any(ticked) or (crowd and not isinstance(outline, dict))
    return instance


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


def _add_segments(
    file: Path, content: Content, found: Found, names: Names, reading: Reading
) -> None:
    """A panoptic annotation is a PNG whose colours are the ids of its `segments_info`."""
    layout, dataset = reading.layout, reading.dataset
    dataset.format = "COCO panoptic"
    stuff = (_key(each["id"]) for each in content["categories"] if not flag(each["isthing"]))
    dataset.stuff_classes += [names[key] for key in stuff if key in names]
    maps, segments = {}, {}
    for annotation, sample in found:
        name = annotation["file_name"]  # COCO keeps the PNGs in a folder of the file's name
        path = file.with_suffix("") / PurePosixPath(name.replace("\\", "/")).name
        others = [] if path.is_file() else layout.index.find(name, file, sample.split)
        maps[sample] = next((other for other in others if other != sample.image), path)
        segments[sample] = annotation["segments_info"]
    reading.used.update(maps.values())
    for sample, regions in read_regions(maps, reading, panoptic=True):
        with reading.reporting(sample, f"{maps[sample].name}: "):
            for segment in segments[sample]:
                if (outline := regions.pop(int(segment["id"]), None)) is None:
                    raise ValueError(f"no pixel has the segment id {segment['id']}")
                crowd = flag(segment.get("iscrowd"))
                sample.add(Instance(_class_of(segment, names), outline=outline, crowd=crowd))
            if unlisted := regions.keys() - {0}:
                raise ValueError(f"the id {min(unlisted)} is not in its `segments_info`")


def _fit_panoptic_to_task(reading: Reading) -> None:
    """A detector gets the things alone, and a segmentor a class for each pixel."""
    dataset, task = reading.dataset, reading.layout.task
    stuff = dict.fromkeys(dataset.stuff_classes)
    things = [name for name in dataset.classes if name not in stuff]
    dataset.classes, dataset.stuff_classes = [*things, *stuff], []
    if task == PANOPTIC:
        dataset.task, dataset.stuff_classes = PANOPTIC, list(stuff)
    elif task == SEGMENTATION or not things:
        paint_masks(reading, background=False)
    else:
        dataset.classes = things
        for sample in dataset.samples:
            sample.background = bool(sample.instances) and all(
                i.name in stuff for i in sample.instances
            )
            sample.instances = [each for each in sample.instances if each.name not in stuff]
