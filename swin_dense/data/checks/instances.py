"""Every object ends with a box inside its image, an area, and its outline if it has a sound one."""

import math
from collections import Counter
from operator import sub

from ...images import rle
from ...progress import tracked
from .. import geometry
from ..description import TRAIN, VAL, Dataset, Instance, Polygon, Sample
from ..problems import ERROR, NOTE, WARNING, Kind, Problems, listing
from .placement import check_box_convention, place_labels

_SLACK = 1.5  # pixels by which tools differ in rounding and in whether an edge counts

_DEGENERATE = Kind(WARNING, "Polygons and masks that enclose nothing, which are dropped")
_EMPTY = Kind(WARNING, "Objects with no area inside their image, which are dropped")
_CLIPPED = Kind(WARNING, "Objects that reach past the image's edge, which are clipped")
_REBUILT = Kind(
    WARNING, "Objects whose `bbox` or `area` disagrees with the polygon or mask, and was rebuilt"
)
_INNER_PART = Kind(
    NOTE,
    "Objects with one polygon inside another, which is filled, as COCO defines it",
    "If it is a hole, export the masks as RLE.",
)
_REPEATED = Kind(WARNING, "Objects that are labelled twice", "Remove the copies: both are kept.")
_BOX_ALONE = Kind(
    NOTE,
    "Objects with only a box among outlined ones, whose masks are neither learned nor scored",
)
_ROTATED = Kind(NOTE, "Rotated boxes, each of which is learned as the upright box around it")
_ON_NODATA = Kind(WARNING, "Objects that lie wholly on no-data pixels, which are dropped")
_CROWD_REMEDY = (
    "Crowds are neither learned nor scored. CVAT marks brush masks so. If each is one object, "
    'replace "iscrowd": 1 by "iscrowd": 0 in the label file (in VOC XML, set <difficult> to 0).'
)


def clean_instances(dataset: Dataset, problems: Problems) -> None:
    check_box_convention(dataset.samples, problems)
    for sample in tracked(dataset.samples, "Checking objects", len(dataset.samples)):
        if place_labels(sample, problems):
            sample.instances = [i for i in sample.instances if _clean(i, sample, problems)]
            sample.ignored = [i for i in sample.ignored if _clean(i, sample, problems)]
            _check_repeats(sample, problems)
            _drop_on_nodata(sample, problems)
        else:
            sample.instances, sample.ignored = [], []
        for instance in sample.instances + sample.ignored:
            if instance.rotated and instance.box:
                problems.add(_ROTATED, sample, instance.name)
                instance.outline, instance.area = None, instance.box[2] * instance.box[3]


def check_crowds(dataset: Dataset, problems: Problems) -> None:
    splits = dataset.splits()
    for name, samples in splits.items():
        instances = [instance for sample in samples for instance in sample.instances]
        single = {instance.name for instance in instances if not instance.crowd}
        crowds = Counter(instance.name for instance in instances if instance.crowd)
        if crowds and not single:
            severity = ERROR if name in (TRAIN, VAL) or len(splits) == 1 else WARNING
            problems.say(severity, f"Every object in {name} is marked as a crowd", _CROWD_REMEDY)
        elif name == TRAIN and crowds.total() > len(instances) / 10:
            summary = f"{crowds.total():,} of {len(instances):,} objects in train are crowds"
            problems.say(WARNING, summary, _CROWD_REMEDY)
        elif name == TRAIN and (only := sorted(set(crowds) - single)):
            summary = f"Classes with nothing but crowds in train: {listing(only)}"
            problems.say(WARNING, summary, _CROWD_REMEDY)


def _clean(instance: Instance, sample: Sample, problems: Problems) -> bool:
    """Return whether anything is left of the object."""
    width, height = sample.size
    found = _measure_outline(instance, sample, problems)
    box, area = found or (instance.box, None)
    if box is None or box[2] <= 0 or box[3] <= 0:
        problems.add(_EMPTY, sample, instance.name)
        return False
    if found:
        box, area = _reconciled(instance, *found, sample, problems)

    overhang = max(-box[0], -box[1], box[0] + box[2] - width, box[1] + box[3] - height)
    if overhang > 0:
        box = geometry.clip_box(box, width, height)
    if overhang > _SLACK and isinstance(instance.outline, list):
        parts = (geometry.clip_polygon(part, width, height) for part in instance.outline)
        instance.outline = [part for part in parts if _encloses(part)]
        box = geometry.bounds(instance.outline) if instance.outline else [0, 0, 0, 0]
        area = sum(map(geometry.polygon_area, instance.outline))
    if min(box[2:]) <= 0:
        problems.add(_EMPTY, sample, instance.name)
        return False
    if overhang > _SLACK:
        problems.add(_CLIPPED, sample, instance.name)
    instance.box, instance.area = box, area or box[2] * box[3]
    return True


def _measure_outline(
    instance: Instance, sample: Sample, problems: Problems
) -> tuple[list[float], float] | None:
    """The box and area of the outline, after dropping its parts that enclose nothing."""
    outline = instance.outline
    if isinstance(outline, dict):
        if area := rle.area(outline):
            return rle.bounds(outline), area
        problems.add(_DEGENERATE, sample, instance.name)
    elif outline:
        kept, area = [], 0.0
        for part in outline:
            own = geometry.polygon_area(part) if len(part) >= 6 and len(part) % 2 == 0 else None
            if own is not None and (own > 1e-6 or not geometry.is_flat(part)):
                kept.append(part)
                area += own
            else:
                problems.add(_DEGENERATE, sample, instance.name)
        if kept:
            instance.outline = kept
            if len(kept) > 1 and geometry.has_inner_part(kept, sample.size):
                problems.add(_INNER_PART, sample, instance.name)
            return geometry.bounds(kept), area
    instance.outline = None
    return None


def _encloses(polygon: Polygon) -> bool:
    return len(polygon) >= 6 and not geometry.is_flat(polygon)


def _reconciled(
    instance: Instance, box: list[float], area: float, sample: Sample, problems: Problems
) -> tuple[list[float], float]:
    """Stated values stay where they are right, so that COCO's own scores are reproduced."""
    stated = instance.box or box
    slack = 2 * _SLACK if instance.crowd else _SLACK
    box_agrees = max(map(abs, map(sub, stated, box))) <= slack + 0.01 * max(box[2:])
    margin = 0.05 * area + box[2] + box[3]  # counted pixels differ from the true area at the rim
    if instance.area is not None and abs(instance.area - area) > margin and instance.outline:
        inside = max(-box[0], -box[1], box[2] - sample.size[0], box[3] - sample.size[1]) <= _SLACK
        if inside and box[0] < sample.size[0] and box[1] < sample.size[1]:
            # Parts may overlap or cross themselves, which only drawing them shows.
            area = rle.area(rle.to_rle(instance.outline, *sample.size[::-1])) or area
    # COCO's own crowds have other areas than their masks. A crowd's area is never used.
    area_agrees = instance.area is None or instance.crowd or abs(instance.area - area) <= margin
    if not (box_agrees and area_agrees):
        problems.add(_REBUILT, sample, instance.name)
    return stated if box_agrees else box, (instance.area or area) if area_agrees else area


def _check_repeats(sample: Sample, problems: Problems) -> None:
    seen: dict[tuple[object, ...], Instance] = {}
    for instance in sample.instances:
        first = seen.setdefault((instance.name, *(instance.box or ())), instance)
        if first is not instance and first.outline == instance.outline:
            problems.add(_REPEATED, sample, instance.name)


def _drop_on_nodata(sample: Sample, problems: Problems) -> None:
    if not (sample.facts and sample.facts.nodata and sample.instances):
        return
    nodata, kept = rle.decode(sample.facts.nodata), []
    for instance in sample.instances:
        x, y, width, height = geometry.box_of(instance)
        if nodata[int(y) : math.ceil(y + height), int(x) : math.ceil(x + width)].all():
            problems.add(_ON_NODATA, sample, instance.name)
        else:
            kept.append(instance)
    sample.instances = kept


def settle_masks(dataset: Dataset, problems: Problems) -> None:
    """A dataset has masks if any object of its first split has an outline."""
    first = next(iter(dataset.splits().values()), [])
    dataset.has_masks = any(each.outline for sample in first for each in sample.instances)
    for sample in dataset.samples if dataset.has_masks else ():
        for instance in sample.instances:
            if not instance.outline:
                problems.add(_BOX_ALONE, sample, instance.name)
