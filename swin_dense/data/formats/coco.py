"""COCO JSON, as COCO, CVAT, Roboflow, Label Studio and scripts write it."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from ...errors import DataError
from ...images import rle
from .. import geometry
from ..description import DETECTION, IGNORED_LABEL, TEST, TRAIN, Dataset, Instance, Outline, Sample
from ..folder import Folder
from ..names import class_name, is_background_marker, split_named, words
from ..problems import ERROR, WARNING, Kind, Problems
from ..text import flag, number, numbers, stated_size
from .faults import BAD_LABEL, MALFORMED, cause_of, report_broken_json

Content = dict[str, Any]

_NO_SUCH_IMAGE = Kind(
    WARNING,
    "Annotations whose `image_id` is not in `images`, which are dropped",
    "If their images should be used, list those in `images`.",
)
_UNUSED_FILE = Kind(
    WARNING,
    "COCO files that are not read, as the splits have their own",
    "To use one instead, give its path in place of the folder's.",
)
_TWO_FILES = Kind(
    ERROR,
    "Images that two files of one split both label",
    "Keep one of the files, or give its path in place of the folder's.",
)


def read_coco(folder: Folder) -> Dataset | None:
    files = {
        file: content
        for file, content in folder.json_files.items()
        if isinstance(content, dict) and isinstance(content.get("images"), list)
    }
    if not files:
        return None
    report_broken_json(folder)
    dataset = Dataset(folder.root, "COCO JSON", DETECTION, [])
    for split, chosen in _by_split(list(files), folder).items():
        sources: dict[Path, Path] = {}
        for file in chosen:
            try:
                samples = _read_file(file, files[file], split, folder, dataset)
            except MALFORMED as error:
                raise DataError(
                    f"{file} is not valid COCO JSON: {cause_of(error)}. Fix it or export it again."
                ) from None
            for sample in samples:
                if (other := sources.setdefault(sample.image, file)) != file:
                    folder.problems.add(_TWO_FILES, sample, f"in {other} and {file}")
            dataset.samples += samples
    dataset.classes = list(dict.fromkeys(dataset.classes))
    del folder.json_files  # as large as the labels themselves
    return dataset


def _by_split(files: list[Path], folder: Folder) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = defaultdict(list)
    general = []  # all.json or trainval.json, which train.json may be a part of
    for file in files:
        split = split_named(file.stem) or folder.split_of(file)
        if split is None or "trainval" in words(file.stem):
            general.append(file)
        else:
            found["test-dev" if split == TEST and "dev" in words(file.stem) else split].append(file)
    if TRAIN in found:
        for file in general:
            folder.problems.add(_UNUSED_FILE, file)
    elif general:
        found[TRAIN] = general
    return dict(sorted(found.items(), key=lambda item: item[0] != TRAIN))


def _read_file(
    file: Path, content: Content, split: str, folder: Folder, dataset: Dataset
) -> list[Sample]:
    annotations = content.get("annotations") or []
    names = _categories(content.get("categories") or [], annotations)
    classes = {key: name for key, name in names.items() if name != IGNORED_LABEL}
    dataset.classes += classes.values()
    ids = {name: key for key, name in reversed(classes.items()) if isinstance(key, int)}
    # Two files of one split may give one id to different classes.
    dataset.category_ids[split] = {} if split in dataset.category_ids else ids

    samples: dict[int | str, Sample] = {}
    for image in content["images"]:
        key = _key(image["id"])
        if key in samples:
            raise ValueError(f"two images have the id {key!r}")
        samples[key] = Sample(
            folder.find_image(str(image["file_name"]), file, split),
            file,
            split,
            id=key if isinstance(key, int) else None,
            stated_size=stated_size(image.get("width"), image.get("height")),
        )
    _add_annotations(file, annotations, samples, names, folder.problems)
    return list(samples.values())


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
