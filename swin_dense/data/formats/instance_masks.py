"""Between masks and objects: masks that number objects, Cityscapes, and stuff beside things."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from ...errors import DataError
from ...images import rle
from ...images.orientation import turn_pixels
from ...images.reading import decode
from ..description import (
    DETECTION,
    IGNORED_LABEL,
    MAX_IMAGE_PIXELS,
    PANOPTIC,
    SEGMENTATION,
    TRAIN,
    ClassEntry,
    Instance,
    Mask,
    Sample,
    check_class_count,
    spread,
)
from ..label_maps import IGNORE
from ..layout import ImageIndex, Layout, grouped, path_for
from ..mask_content import NO_VALUE, find_two_tones, may_be_ids, read_values, region_areas
from ..names import BACKGROUND, UNNAMED, loose
from ..parallel import in_threads
from ..problems import NOTE, listing
from . import BAD_LABEL, Reading
from .class_lists import read_class_list

Regions = dict[int, rle.Rle]

_MOST_OBJECTS = 20_000  # in one mask
_VOID_VALUES = {IGNORE, NO_VALUE, 0xE0E0C0}  # the last is the colour of VOC's borders

# Cityscapes' classes by label id. The other ids up to 33 are neither trained nor scored.
_STUFF = {7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole"}
_STUFF |= {19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky"}
_THINGS = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train"}
_THINGS |= {32: "motorcycle", 33: "bicycle"}
_LABEL_IDS = 34
_INSTANCES = 1000  # an object is its label id times this, plus its number; a bare id is a crowd
_CITYSCAPES_MASK = re.compile(r"(.+)_(gt(?:Fine|Coarse)_(?:labelIds|labelTrainIds|instanceIds))")


def read_regions(
    masks: dict[Sample, Path], reading: Reading, *, panoptic: bool = False
) -> Iterator[tuple[Sample, Regions]]:
    """Each sample with the region of each value in its mask."""

    def read(path: Path) -> Regions | str:
        try:
            if panoptic:  # COCO's ids have red as their lowest byte
                stored = decode(path, MAX_IMAGE_PIXELS)
                pixels = stored.pixels
                rgb = pixels[..., :3] if stored.palette is None else stored.palette[pixels[..., 0]]
                values = rgb @ np.array([1, 1 << 8, 1 << 16], np.int32)[: rgb.shape[2]]
            else:
                stored, values = read_values(path)
        except DataError as error:
            return str(error)
        if len(np.unique(values[::4])) > _MOST_OBJECTS:
            return f"{path} has over {_MOST_OBJECTS:,} values: it is a picture."
        return rle.encode_each(turn_pixels(values, stored.orientation))

    found = in_threads(read, list(masks.values()), "Reading masks")
    for sample, regions in zip(masks, found, strict=True):
        if isinstance(regions, str):
            reading.problems.add(BAD_LABEL, sample, regions, file=True)
        else:
            yield sample, regions


def paint_masks(reading: Reading, *, background: bool) -> None:
    """Turn each sample's RLE regions into one mask, in which a smaller region covers a larger.

    The pixels between them are the class `background`, or else are ignored.
    """
    dataset = reading.dataset
    names = list(dict.fromkeys([BACKGROUND] * background + dataset.classes))
    check_class_count(len(names), SEGMENTATION, dataset.root)
    for sample in dataset.samples:
        regions = [(i.outline, i.name) for i in sample.instances if isinstance(i.outline, dict)]
        if regions:
            pixels = np.full(regions[0][0]["size"], 0 if background else IGNORE, np.uint8)
            for outline, name in sorted(regions, key=lambda region: -rle.area(region[0])):
                pixels[rle.decode(outline)] = names.index(name)
            Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
            sample.mask = Mask(reading.save(f"{sample.image.stem}.png", png.getvalue()))
        sample.instances = []
    dataset.task, dataset.classes = SEGMENTATION, []
    dataset.class_list = [ClassEntry(name, value) for value, name in enumerate(names)]
    dataset.class_list.append(ClassEntry(None, IGNORE))


def masks_to_objects(reading: Reading, class_masks: dict[Path, Path], *, stated: bool) -> None:
    """Read each value but 0 as one object. `class_masks`, by image, give the objects their classes.

    Unless the user or a folder's name has `stated` that they number objects, they must look so.
    """
    dataset = reading.dataset
    listed = _names_by_value(dataset.class_list)
    classes = [e.name for e in dataset.class_list if e.name and loose(e.name) != BACKGROUND]
    found = {
        sample: {value: mask for value, mask in regions.items() if value not in (0, NO_VALUE)}
        for sample, regions in read_regions({s: s.source for s in dataset.samples}, reading)
    }
    counted = any(1 in regions for regions in found.values())
    for sample, regions in found.items():
        if counted and IGNORE in regions and IGNORE - 1 not in regions:  # VOC's borders
            sample.add(Instance(IGNORED_LABEL, outline=regions.pop(IGNORE)))
    _require_objects(found, classes if not class_masks else [], reading, stated)
    for sample, regions in found.items():
        names = _classes_by_majority(regions, class_masks.get(sample.image), listed)
        sample.background = not regions
        for value, mask in regions.items():
            name = names.get(value) or (classes[0] if len(classes) == 1 else UNNAMED)
            sample.add(Instance(name, outline=mask))
    for sample in dataset.samples:
        sample.mask = None
    used = sorted({each.name for sample in found for each in sample.instances})
    declared = classes if class_masks and reading.layout.task != PANOPTIC else []
    dataset.classes, dataset.class_list = list(dict.fromkeys([*declared, *used])), []
    dataset.format, dataset.task = "instance masks", DETECTION
    remedy = "To name the class, add classes.txt with its name." if used == [UNNAMED] else ""
    reading.problems.say(NOTE, "Each value in a mask, other than 0, is read as one object", remedy)


def add_stuff(objects: Reading, masks: Reading) -> None:
    """Make a panoptic dataset: the classes of the semantic masks that no object has are stuff."""
    dataset, files = objects.dataset, {s.image: s.source for s in masks.dataset.samples}
    if not masks.dataset.class_list:
        raise DataError(
            f"No class list names the values of the masks in {path_for([*files.values()])}, so "
            "stuff cannot be told from things. Add classes.txt, with lines such as `1 road`."
        )
    things, names = set(map(loose, dataset.classes)), _names_by_value(masks.dataset.class_list)
    stuff = [name for name in dict.fromkeys(names.values()) if name and loose(name) not in things]
    objects.used |= masks.used | set(files.values())
    for sample in dataset.samples:
        if sample.label_file and sample.image not in files:
            objects.problems.add(BAD_LABEL, sample, "it has objects, but no semantic mask")
    own = {sample: files[sample.image] for sample in dataset.samples if sample.image in files}
    for sample, regions in read_regions(own, objects):
        if unknown := sorted(regions.keys() - names.keys() - _VOID_VALUES):
            detail = f"{own[sample]} holds {listing(unknown)}, which the class list lacks"
            objects.problems.add(BAD_LABEL, sample, detail)
        for name, values in grouped(regions, names.get).items():
            if name in stuff:
                pixels = np.any([rle.decode(regions[value]) for value in values], axis=0)
                sample.add(Instance(name, outline=rle.encode(pixels), layer=-1))
    dataset.task, dataset.stuff_classes = PANOPTIC, stuff
    dataset.classes = dataset.classes + stuff


def read_cityscapes(layout: Layout, task: str | None) -> Reading | None:
    """Its 19 training classes for segmentation, or the 8 with instances for detection."""
    matches = {
        f: _CITYSCAPES_MASK.fullmatch(f.stem) for f in layout.label_images if "_gt" in f.name
    }
    frames = {file: match for file, match in matches.items() if match}
    if not (kinds := grouped(frames, lambda file: frames[file][2])):
        return None
    as_objects = task != SEGMENTATION and (task or all("instance" in kind for kind in kinds))
    wanted = ["instanceIds"] if as_objects else ["labelIds", "labelTrainIds"]
    choices = (f"{quality}_{kind}" for quality in ("gtFine", "gtCoarse") for kind in wanted)
    if not (kind := next(filter(kinds.__contains__, choices), None)):
        raise DataError(
            f"{layout.root} is in Cityscapes' format, but lacks the files *_{wanted[0]}.png, "
            f"which {task} needs. Add them."
        )
    reading = Reading(layout, "Cityscapes", DETECTION if as_objects else SEGMENTATION)
    dataset, every_file = reading.dataset, [*layout.images, *layout.files(".json")]
    reading.used.update(file for file in every_file if re.search("_gt(Fine|Coarse)_", file.name))
    photos = [image for image in layout.images if image not in reading.used]
    index = ImageIndex(layout, photos, lambda name: name.partition("_leftimg8bit")[0])
    for file in kinds[kind]:
        sample = reading.sample_of(file, index.find(frames[file][1], file, layout.split_of(file)))
        sample.mask = None if as_objects else Mask(file)
    reading.has_splits = any(sample.split != TRAIN for sample in dataset.samples)

    things, stuff = _THINGS, _STUFF
    entries = [ClassEntry((stuff | things).get(value), value) for value in range(_LABEL_IDS)]
    own = {
        e.value: e.name for e in read_class_list(reading, for_masks=True) if e.colour is not None
    }
    is_standard = any((own.get(i), own.get(i + 1)) == ("road", "sidewalk") for i in (0, 7))
    if own and (own.get(0) == BACKGROUND or not is_standard):
        # CVAT exports any project in this format, with its classes in label_colors.txt.
        entries, stuff = [ClassEntry(name, value) for value, name in own.items()], {}
        things = {value: name for value, name in own.items() if name and name != BACKGROUND}
    elif kind.endswith("labelTrainIds"):
        entries = [ClassEntry(name, i) for i, name in enumerate((stuff | things).values())]
    if not as_objects:
        dataset.class_list = entries
        return reading
    if task == PANOPTIC:
        dataset.task, dataset.stuff_classes = PANOPTIC, list(stuff.values())
    names = things | (stuff if task == PANOPTIC else {})
    dataset.classes = list(names.values())
    for sample, regions in read_regions({s: s.source for s in dataset.samples}, reading):
        for value, mask in regions.items():
            if name := names.get(value // _INSTANCES or value):
                sample.add(Instance(name, outline=mask, crowd=value in things))
        sample.background = not sample.instances
    return reading


def _names_by_value(entries: list[ClassEntry]) -> dict[int, str | None]:
    by_colour = {entry.colour: entry.name for entry in entries if entry.colour}
    return {entry.value: entry.name for entry in entries} | by_colour


def _require_objects(
    found: dict[Sample, Regions], classes: list[str], reading: Reading, stated: bool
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
        labels = path_for(reading.label_files)
        command = reading.layout.location.command(labels=labels, task=DETECTION)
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
