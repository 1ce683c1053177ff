"""Per-pixel labels as training sees them, from a mask file or from instances."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from ..images import rle
from ..images.orientation import turn_pixels
from ..images.reading import decode
from .description import MAX_IMAGE_PIXELS, Instance, Outline, Sample
from .geometry import box_of, rectangle
from .mask_content import mask_values
from .names import BACKGROUND, loose

IGNORE = 255


def read_label_map(sample: Mapping[str, Any]) -> np.ndarray:
    """HxW uint8 class indices, 255 where ignored, for a sample of a prepared segmentation file."""
    width, height = sample["width"], sample["height"]
    if "mask" in sample:
        labels = _read_mask(sample)
    else:
        labels = np.full((height, width), sample.get("background", IGNORE), np.uint8)
    for label, outline in sample.get("shapes", []):
        labels[rle.decode(rle.to_rle(outline, height, width))] = label
    if labels.dtype != np.uint8 and labels.min() < 0:
        raise _changed(sample["mask"])
    return labels.astype(np.uint8, copy=False)


def label_map_record(sample: Sample, index: Mapping[str, int]) -> dict[str, Any]:
    """What `read_label_map` needs. Classes that `index` lacks are ignored."""
    width, height = sample.size
    record: dict[str, Any] = {"image": str(sample.image), "width": width, "height": height}
    if mask := sample.mask:
        record["mask"] = str(mask.path)
        record["by_colour"] = mask.by_colour
        record["cut"] = mask.cut
        record["orientation"] = mask.orientation
        record["values"] = [
            [value, index.get(name or "", IGNORE)] for value, name in sorted(mask.names.items())
        ]
    elif sample.labelled:
        # Small objects are painted last, so that none is hidden by the one behind it.
        instances = sorted(sample.instances, key=lambda each: (each.layer, -(each.area or 0)))
        record["background"] = index.get(background_of(list(index)), IGNORE)
        # A box does not say which of its pixels are the object's, so it is ignored.
        record["shapes"] = [
            *((IGNORE, shape_of(each)) for each in instances if not each.outline),
            *((index.get(each.name, IGNORE), each.outline) for each in instances if each.outline),
            *((IGNORE, shape_of(region)) for region in sample.ignored),
        ]
    if sample.facts and sample.facts.nodata:
        record.setdefault("shapes", []).append((IGNORE, sample.facts.nodata))
    return record


def shape_of(instance: Instance) -> Outline:
    return instance.outline or [rectangle(box_of(instance))]


def background_of(classes: list[str]) -> str:
    """The class for the pixels between instances."""
    return next((name for name in classes if loose(name) == BACKGROUND), BACKGROUND)


def _read_mask(sample: Mapping[str, Any]) -> np.ndarray:
    """-1 for values that the check did not see, as it sees none under no-data."""
    path = Path(sample["mask"])
    values = mask_values(decode(path, MAX_IMAGE_PIXELS), sample["by_colour"], sample.get("cut"))
    known, labels = np.array(sample["values"] or [[0, IGNORE]]).T
    if values.dtype == np.uint8:
        table = np.full(256, -1, np.int16)
        table[known] = labels
        found = table[values]
    else:
        places = np.searchsorted(known, values).clip(max=len(known) - 1)
        found = np.where(known[places] == values, labels[places], -1)
    found = turn_pixels(found, sample["orientation"])
    if found.shape != (sample["height"], sample["width"]):
        raise _changed(path)
    return found


def _changed(path: object) -> DataError:
    return DataError(f"{path} has changed since the dataset was checked. Start the run again.")
