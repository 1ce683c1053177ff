"""Label Studio's JSON and JSON-MIN: a list of tasks, with regions in percent of the image."""

import math
import re
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from ...images import IMAGE_SUFFIXES
from .. import geometry
from ..description import Dataset, Instance, Sample
from ..folder import Folder
from ..names import UNNAMED, class_name
from ..problems import WARNING, Kind
from ..text import number, numbers, stated_size
from .class_lists import declare_classes
from .faults import IMAGE_TAGS, NO_AREA, UNAPPLIED, report_broken_json, reporting
from .manifests import Manifest, read_manifests

Content = dict[str, Any]

_NOT_DONE = Kind(WARNING, "Tasks that were skipped or never annotated, which are left out")
_NO_LABEL = Kind(WARNING, f"Regions without a label, which are called `{UNNAMED}`")
_SEVERAL = Kind(
    WARNING,
    "Tasks with several annotations, of which only the latest is read",
    "To choose another, mark it as ground truth or delete the rest.",
)


def read_label_studio(folder: Folder) -> Dataset | None:
    files = folder.take_json(lambda content: any(map(_is_task, _tasks(content)[:1000])))
    if not files:
        return None
    report_broken_json(folder)

    # An upload's name loses its spaces and punctuation.
    uploads = {re.sub(r"[^-\w.]", "", i.name.replace(" ", "_")): i.name for i in folder.images}

    def read(manifest: Manifest) -> None:
        for task in _in_full(_tasks(files[manifest.file])):
            _read_task(task, _reference(task["data"], manifest, uploads), manifest)

    return declare_classes(read_manifests(folder, "Label Studio JSON", files, read), folder)


def _tasks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _is_task(task: Any) -> bool:
    if not isinstance(task, dict):
        return False
    if isinstance(task.get("data"), dict):
        return "annotations" in task or "completions" in task
    return any("original_width" in region for region in _minimal_regions(task))


def _in_full(entries: list[Content]) -> list[Content]:
    """JSON-MIN and cloud storage have an entry for each annotation, not for each task."""
    tasks: dict[object, Content] = {}
    for position, entry in enumerate(entries):
        if "data" in entry:
            tasks[None, position] = entry
        elif isinstance(entry.get("task"), dict):
            task = tasks.setdefault(entry["task"]["id"], dict(entry["task"], annotations=[]))
            task["annotations"].append(entry)
        else:
            task = tasks.setdefault(entry.get("id", position), dict(data=entry, annotations=[]))
            result = [dict(value=region) for region in _minimal_regions(entry)]
            if result or entry.get("annotator") or entry.get("annotation_id"):
                task["annotations"].append(dict(entry, result=result))
    return list(tasks.values())


def _minimal_regions(task: Content) -> list[Content]:
    """JSON-MIN keeps each region's value, under the name of the tool that drew it."""
    lists = (value for value in task.values() if isinstance(value, list))
    return [region for regions in lists for region in regions if isinstance(region, dict)]


def _read_task(task: Content, reference: str, manifest: Manifest) -> None:
    folder = manifest.folder
    done = task.get("annotations", task.get("completions")) or []
    done = [annotation for annotation in done if not annotation.get("was_cancelled")]
    if not done:
        image = folder.find_image(reference, manifest.file, manifest.split, anywhere=True)
        folder.problems.add(_NOT_DONE, manifest.file, image.name)
        folder.explained.add(image)
        return
    done = [annotation for annotation in done if annotation.get("ground_truth")] or done
    regions = _regions(max(reversed(done), key=lambda each: str(each.get("updated_at", ""))))
    sizes = (stated_size(r.get("original_width"), r.get("original_height")) for r in regions)
    sample = manifest.sample(reference, next(filter(None, sizes), None))
    sample.relative = sample.stated_size is None
    if len(done) > 1:
        folder.problems.add(_SEVERAL, sample)
    for region in regions:
        with reporting(folder.problems, sample, f"{sample.image.name}: "):
            _add_region(sample, region, folder)


def _reference(data: Content, manifest: Manifest, uploads: dict[str, str]) -> str:
    """From `/data/upload/1/8a3f1c2e-cat.jpg`, `/data/local-files/?d=cat.jpg` or a signed URL."""
    paths = {}
    for key, value in data.items():
        url = unquote(str(value).rpartition("?d=")[2].partition("?")[0])
        if (path := PurePosixPath(url.replace("\\", "/"))).suffix.lower() in IMAGE_SUFFIXES:
            paths[key] = path
    if "image" not in paths and len({path.name[-12:] for path in paths.values()}) != 1:
        raise ValueError("a task's `data` must name exactly one image, or one under `image`")
    path = paths.get("image") or next(iter(paths.values()))
    if manifest.folder.find_image(str(path), manifest.file, None).is_file():
        return str(path)
    name = re.sub(r"^[0-9a-f]{8}-", "", path.name)  # added on upload
    return str(path.with_name(uploads.get(name, name)))


def _regions(annotation: Content) -> list[Content]:
    """A shape and its label may be two results with one id."""
    regions: dict[object, Content] = {}
    for position, result in enumerate(annotation["result"]):
        if "value" in result:  # not a relation
            key, region = result.get("id", position), result | result["value"]
            shape = (each for each in ("x", "y", "width", "height", "points") if each in region)
            if any(regions.get(key, {}).get(each, region[each]) != region[each] for each in shape):
                key = key, position  # a script has given two shapes one id
            regions.setdefault(key, {}).update(region)
    return list(regions.values())


def _add_region(sample: Sample, region: Content, folder: Folder) -> None:
    names = [name for key, value in region.items() if key.endswith("labels") for name in value]
    names = names or region.get("choices") or [path[-1] for path in region.get("taxonomy", [])]
    if len(set(names)) > 1 and region.keys() & {"x", "points"}:
        raise ValueError(f"a region has several labels: {', '.join(names)}")
    name = class_name(names[0]) if names else UNNAMED
    width, height = (side / 100 for side in sample.stated_size or (1, 1))
    if region.keys() & {"rle", "imageDataURL", "radiusX", "vertices"}:
        raise ValueError(
            "brush masks, ellipses and vectors are not read. Export brush labels as COCO or PNG, "
            "and redraw the others as polygons"
        )
    if not names and region.keys() & {"points", "height"}:
        folder.problems.add(_NO_LABEL, sample)
    if region.get("image_rotation"):
        folder.problems.add(UNAPPLIED, sample, "`image_rotation`")
    if "points" in region:
        points = (numbers(point) for point in region["points"])
        sample.add(
            Instance(name, outline=[[v for x, y in points for v in (x * width, y * height)]])
        )
    elif "height" in region:
        x, y, across, down = (number(region[key]) for key in ("x", "y", "width", "height"))
        box = [x * width, y * height, across * width, down * height]
        angle = math.radians(number(region.get("rotation") or 0))  # about the top left corner
        if angle and sample.relative:
            raise ValueError("a rotated box needs `original_width` and `original_height`")
        sample.add(geometry.box_instance(name, box, angle, box[:2]))
    else:
        kind = NO_AREA if "x" in region else IMAGE_TAGS
        folder.problems.add(kind, sample, str(region.get("type", name)), file=True)
