"""Masks that number their objects: each value or colour but 0 is one object."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...errors import DataError
from ...images import rle
from ...images.orientation import turn_pixels
from ..description import DETECTION, IGNORED_LABEL, Dataset, Instance, Sample, spread
from ..folder import Folder
from ..mask_content import NO_VALUE, find_two_tones, may_be_ids, read_values, region_areas
from ..names import BACKGROUND, UNNAMED, loose
from ..parallel import in_threads
from ..problems import NOTE, listing
from .faults import BAD_LABEL

Regions = dict[int, rle.Rle]

_MOST_OBJECTS = 20_000  # in one mask
_VOID = 255


def read_regions(samples: list[Sample], folder: Folder) -> Iterator[tuple[Sample, Regions]]:
    """Each sample with the region of each value in its label file."""

    def read(sample: Sample) -> Regions | str:
        try:
            stored, values = read_values(sample.source)
        except DataError as error:
            return str(error)
        if len(np.unique(values[::4])) > _MOST_OBJECTS:
            return f"{sample.source} has over {_MOST_OBJECTS:,} values: it is a picture."
        return rle.encode_each(turn_pixels(values, stored.orientation))

    for sample, regions in zip(samples, in_threads(read, samples, "Reading masks"), strict=True):
        if isinstance(regions, str):
            folder.problems.add(BAD_LABEL, sample, regions, file=True)
        else:
            yield sample, regions


def as_instances(
    masks: Dataset, class_masks: dict[Path, Path], folder: Folder, *, stated: bool, command: str
) -> Dataset:
    """`stated`: the user or the folder's name says that they number objects.

    `class_masks`, by image, give the objects their classes. `command` would state it.
    """
    listed = {entry.value: entry.name for entry in masks.class_list}
    classes = [name for name in listed.values() if name and loose(name) != BACKGROUND]
    listed |= {entry.colour: entry.name for entry in masks.class_list if entry.colour}
    found = {
        sample: {value: mask for value, mask in regions.items() if value not in (0, NO_VALUE)}
        for sample, regions in read_regions(masks.samples, folder)
    }
    counted = any(1 in regions for regions in found.values())
    for sample, regions in found.items():
        if counted and _VOID in regions and _VOID - 1 not in regions:  # VOC's borders
            sample.add(Instance(IGNORED_LABEL, outline=regions.pop(_VOID)))
    _require_objects(found, classes if not class_masks else [], folder, stated, command)
    for sample, regions in found.items():
        names = _classes_by_majority(regions, class_masks.get(sample.image), listed)
        for value, mask in regions.items():
            name = names.get(value) or (classes[0] if len(classes) == 1 else UNNAMED)
            sample.add(Instance(name, outline=mask))
    for sample in masks.samples:
        sample.mask = None
    used = sorted({each.name for sample in found for each in sample.instances})
    classes = list(dict.fromkeys([*(classes if class_masks else []), *used]))
    remedy = "To name the class, add classes.txt with its name." if classes == [UNNAMED] else ""
    folder.problems.say(NOTE, "Each value in a mask, other than 0, is read as one object", remedy)
    return Dataset(folder.root, "instance masks", DETECTION, masks.samples, classes)


def _require_objects(
    found: dict[Sample, Regions], classes: list[str], folder: Folder, stated: bool, command: str
) -> None:
    """Masks of classes would give a detector one large "object" for each class."""
    showing = {sample: regions for sample, regions in found.items() if regions}
    if not showing:
        return
    where = f"The masks in {next(iter(showing)).source.parent}"
    some = spread(list(showing), 12)
    sampled = [list(showing[sample].values()) for sample in some]
    regions = [mask for own in sampled for mask in spread(own, 20)]
    pieces = [region_areas(rle.Patch.from_rle(mask).pixels) for mask in regions]
    scattered = sum(len(areas) > 1 and areas[1] > areas[0] / 10 for areas in pieces) / len(pieces)
    values = {value for regions in showing.values() for value in regions}
    blurred = len(values) > 2 and find_two_tones([sample.source for sample in some])
    if blurred or scattered > (0.5 if len(values) > 1 else 0.1):
        raise DataError(
            f"{where} give a class for each pixel: one value covers separate objects. This is a "
            "segmentation dataset, for a config such as upernet_swin_t_ade20k. To train a "
            "detector, give each object its own value (scipy.ndimage.label numbers separate ones)."
        )
    like_ids = scattered < 0.3 and (may_be_ids([*showing.values()]) or len(values) > 50)
    covered = all(sum(map(rle.area, own)) == np.prod(own[0]["size"]) for own in sampled)
    if not stated and (len(classes) > 1 or covered or not like_ids):
        said = listing(classes if len(classes) > 1 else sorted(values))
        raise DataError(
            f"{where} seem to give a class for each pixel ({said}). Then this is a segmentation "
            "dataset, for a config such as upernet_swin_t_ade20k.\n"
            f"If each value is one object, say so:\n  {command}"
        )


def _classes_by_majority(
    regions: Regions, class_mask: Path | None, listed: dict[int, str | None]
) -> dict[int, str]:
    if class_mask is None:
        return {}
    stored, values = read_values(class_mask)
    values, names = turn_pixels(values, stored.orientation), {}
    for value, mask in regions.items():
        if list(values.shape) != mask["size"]:
            raise DataError(f"{class_mask} has another size than the mask of its objects.")
        patch = rle.Patch.from_rle(mask)
        left, top, right, bottom = patch.box
        found, counts = np.unique(values[top:bottom, left:right][patch.pixels], return_counts=True)
        most = int(found[counts.argmax()])
        names[value] = listed.get(most) or str(most)
    return names
