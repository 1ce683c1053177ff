"""Label Studio's JSON and JSON-MIN: a list of tasks, with regions in percent of the image."""

import math
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np

from ...images import IMAGE_SUFFIXES, rle
from .. import geometry
from ..description import MAX_IMAGE_PIXELS, TRAIN, Instance, Sample
from ..layout import Layout
from ..names import UNNAMED, class_name
from ..problems import WARNING, Kind, Problems
from ..text import number, numbers, stated_size
from . import IMAGE_TAGS, NO_AREA, SEVERAL_ANNOTATIONS, UNAPPLIED, Content, Reading
from .class_lists import declare_classes

_GEOMETRY = {"x", "y", "width", "height", "radiusX", "radiusY", "points", "vertices", "rle"}
_NO_LABEL = Kind(
    WARNING,
    f"Regions without a label, which are called `{UNNAMED}`",
    "If their class is a choice, export JSON: JSON-MIN does not say which region a choice is for.",
)


def read_label_studio(layout: Layout) -> Reading | None:
    reading = Reading(layout, "Label Studio JSON")
    files = reading.json_files(lambda content: any(map(_is_task, _as_list(content))))

    def read(file: Path) -> None:
        for task in _full_tasks(_as_list(files[file])):
            _read_task(task, file, reading)

    reading.read_each(files, read)
    return declare_classes(reading) if reading.dataset.samples else None


def _as_list(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _is_task(task: Any) -> bool:
    if not isinstance(task, dict):
        return False
    if isinstance(task.get("data"), dict):
        return "annotations" in task or "completions" in task
    if isinstance(task.get("task"), dict):
        return "result" in task
    lists = (value[:1] for value in task.values() if isinstance(value, list))
    return any(isinstance(each, dict) and "original_width" in each for own in lists for each in own)


def _full_tasks(entries: list[Content]) -> list[Content]:
    """JSON-MIN and cloud storage have an entry for each annotation, not for each task."""
    tasks: dict[object, Content] = {}
    for position, entry in enumerate(entries):
        if isinstance(entry.get("data"), dict):
            tasks[None, position] = entry
        elif isinstance(entry.get("task"), dict):
            task = tasks.setdefault(entry["task"]["id"], dict(entry["task"], annotations=[]))
            task["annotations"].append(entry)
        else:
            task = tasks.setdefault(entry.get("id", position), dict(data=entry, annotations=[]))
            result = _minimal_results(entry)
            if result or entry.get("annotator") or entry.get("annotation_id"):
                task["annotations"].append(dict(entry, result=result))
    return list(tasks.values())


def _minimal_results(entry: Content) -> list[Content]:
    """JSON-MIN repeats a region under each tool that touched it, with only its shape in common."""
    results = []
    for values in entry.values():
        seen = Counter[str]()
        for value in values if isinstance(values, list) else ():
            if isinstance(value, dict) and ("original_width" in value or "x" in value):
                seen[shape := _shape_of(value)] += 1
                results.append(dict(id=(shape, seen[shape]), value=value))
    return results


def _shape_of(region: Content) -> str:
    return repr([region.get(key) for key in _GEOMETRY] + [region.get("rotation") or 0])


def _read_task(task: Content, file: Path, reading: Reading) -> None:
    done = task.get("annotations", task.get("completions")) or []
    done = [each for each in done if not (each.get("was_cancelled") or each.get("skipped"))]
    done = [annotation for annotation in done if annotation.get("ground_truth")] or done
    references = _references(task["data"])
    if not done:
        found = (reading.layout.index.find(reference, file, None) for reference in references)
        for image in (images[0] for images in found if images):
            split = reading.layout.split_of(image) or TRAIN
            reading.dataset.unmentioned.append(Sample(image, image, split))
        return
    latest = max(reversed(done), key=lambda each: str(each.get("updated_at", "")))
    regions = _regions(latest["result"] or [])
    drawn = [region for region in regions if "original_width" in region]
    if len({region.get("to_name") for region in drawn} - {None}) > 1:
        raise ValueError(
            "a task has regions on several <Image> tags, and does not say on which file"
        )
    if len(references) > 1 and not all("item_index" in region for region in drawn):
        raise ValueError("a task has several images, and only JSON says which one a region is on")
    for position, reference in enumerate(references):
        own = [region for region in regions if region.get("item_index", 0) == position]
        sizes = (stated_size(r.get("original_width"), r.get("original_height")) for r in own)
        sample = reading.sample_in(file, reference, next(filter(None, sizes), None))
        if len(done) > 1:
            reading.problems.add(SEVERAL_ANNOTATIONS, sample)
        for region in own:
            with reading.reporting(sample, f"{sample.image.name}: "):
                _add_region(sample, region, reading.problems)
        sample.relative, sample.background = sample.stated_size is None, not sample.instances


def _references(data: Content) -> list[str]:
    """The paths or URLs of a task's image, or of its list of images."""
    found = {}
    for key, value in data.items():
        urls = [url for url in _as_list(value) if isinstance(url, str)]
        paths = [PurePosixPath(unquote(url.rpartition("?d=")[2].partition("?")[0])) for url in urls]
        if paths and all(path.suffix.lower() in IMAGE_SUFFIXES for path in paths):
            found[key] = urls, paths[0].name[-12:]  # one image's path and name end alike
    if "image" not in found and len({ending for _, ending in found.values()}) != 1:
        raise ValueError("a task's `data` must name exactly one image, or one under `image`")
    return found.get("image", next(iter(found.values())))[0]


def _regions(results: list[Content]) -> list[Content]:
    """A shape and each of its labels are results with one id."""
    regions: dict[object, Content] = {}
    for position, result in enumerate(results):
        if "value" in result:  # not a relation
            key, region = result.get("id", position), result | result["value"]
            first = regions.get(key, {})
            if any(
                first[each] != region[each] for each in first.keys() & region.keys() & _GEOMETRY
            ):
                key, first = (key, position), {}  # a script has given two shapes one id
            labels = [name for each in region if each.endswith("labels") for name in region[each]]
            regions[key] = first | region | dict(names=first.get("names", []) + labels)
    return list(regions.values())


def _add_region(sample: Sample, region: Content, problems: Problems) -> None:
    taxonomy = [path[-1] for path in region.get("taxonomy", [])]
    names = list(dict.fromkeys(region["names"] or region.get("choices") or taxonomy))
    name = class_name(names[0]) if names else UNNAMED
    if (instance := _instance(name, region, sample.stated_size)) is None:
        kind = NO_AREA if region.keys() & _GEOMETRY else IMAGE_TAGS
        problems.add(kind, sample, str(region.get("type", name)), file=True)
        return
    if len(names) > 1:
        raise ValueError(f"a region has several labels: {', '.join(names)}")
    if not names:
        problems.add(_NO_LABEL, sample)
    if region.get("image_rotation"):
        problems.add(UNAPPLIED, sample, "`image_rotation`")
    sample.add(instance)


def _instance(name: str, region: Content, size: tuple[int, int] | None) -> Instance | None:
    def pixels(*values: Any) -> list[float]:
        return [number(value) * (size or (1, 1))[at % 2] / 100 for at, value in enumerate(values)]

    angle = math.radians(number(region.get("rotation") or 0))
    vertices = region.get("vertices", []) if region.get("closed") else []
    if "imageDataURL" in region or any(vertex.get("isBezier") for vertex in vertices):
        raise ValueError("bitmasks and curved vectors are not read. Use the brush or polygons")
    if size is None and (angle or "rle" in region):
        raise ValueError("a rotated or brushed region needs `original_width` and `original_height`")
    if size and "rle" in region:
        return Instance(name, outline=rle.encode(_brushed_pixels(region["rle"], *size)))
    if points := region.get("points") or [(vertex["x"], vertex["y"]) for vertex in vertices]:
        return Instance(name, outline=[pixels(*(value for x, y in points for value in (x, y)))])
    if "radiusX" in region:  # x and y are its centre, though the manual calls them a corner
        x, y, across, down = pixels(*(region[key] for key in ("x", "y", "radiusX", "radiusY")))
        return Instance(name, outline=[geometry.ellipse(x, y, across, down, angle)])
    if "height" in region:
        box = pixels(*(region[key] for key in ("x", "y", "width", "height")))
        return geometry.box_instance(name, box, angle, pivot=box[:2])
    return None


def _brushed_pixels(code: Any, width: int, height: int) -> np.ndarray:
    """HxW booleans from a brush's `rle`, which packs an RGBA image as a stream of bits.

    It begins with the number of values, the bits in a value, and four sizes for a run's length.
    Each run says whether it repeats one value, which of the sizes its length has, and its length.
    """
    packed = np.array(numbers(code), np.uint8)
    bits, at = np.unpackbits(packed), 0

    def take(size: int, count: int = 1) -> np.ndarray:
        nonlocal at
        at += size * count
        return bits[at - size * count : at].reshape(count, size) @ (1 << np.arange(size)[::-1])

    total, value_size, length_sizes = int(take(32)[0]), int(take(5)[0]) + 1, take(4, 4) + 1
    if total != 4 * width * height or width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"a brush's `rle` is not for an image of {width}x{height}")
    values, filled = np.zeros(total, np.uint8), 0
    while filled < total:
        repeats, size_index = divmod(int(take(3)[0]), 4)
        length = int(take(int(length_sizes[size_index]))[0]) + 1
        values[filled : filled + length] = take(value_size, 1 if repeats else length)
        filled += length
    alpha = values[3::4].reshape(height, width)
    return alpha > alpha.max() / 2
