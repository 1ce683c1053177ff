"""Cityscapes: its 19 training classes for segmentation, or the 8 with instances for detection."""

import re
from pathlib import Path

from ...errors import DataError
from ..description import DETECTION, SEGMENTATION, TRAIN, ClassEntry, Dataset, Instance, Mask
from ..folder import Folder
from ..names import BACKGROUND
from ..text import read_start
from .class_lists import find_class_list
from .instance_masks import read_regions
from .pairing import require_one_label_each, sample_for
from .split_lists import apply_split_lists, find_split_lists

# By label id, from cityscapesScripts. The other ids up to 33 are neither trained nor scored.
_STUFF = {7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole"}
_STUFF |= {19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky"}
_THINGS = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train"}
_THINGS |= {32: "motorcycle", 33: "bicycle"}
_LABEL_IDS = 34
_INSTANCES = 1000  # an object is its label id times this, plus its number; a bare id is a crowd
_LABEL_FILE = re.compile(r"(.+)_(gtFine|gtCoarse)_(labelIds|labelTrainIds|instanceIds)")


def read_cityscapes(folder: Folder, task: str | None) -> Dataset | None:
    kinds: dict[tuple[str, str], dict[Path, str]] = {}
    for file in folder.label_images:
        if "_gt" in file.name and (match := _LABEL_FILE.fullmatch(file.stem)):
            kinds.setdefault((match[2], match[3]), {})[file] = match[1]
    if not kinds:
        return None
    if task != SEGMENTATION and any(map(_is_coco_copy, folder.files(".json"))):
        folder.pictures.update(filter(_is_ground_truth, folder.images))
        return None
    as_objects = task == DETECTION or (not task and {kind for _, kind in kinds} == {"instanceIds"})
    wanted = ["instanceIds"] if as_objects else ["labelIds", "labelTrainIds"]
    choices = ((quality, kind) for quality in ("gtFine", "gtCoarse") for kind in wanted)
    if not (choice := next(filter(kinds.__contains__, choices), None)):
        raise DataError(
            f"{folder.root} is in Cityscapes' format, but lacks the files *_{wanted[0]}.png, "
            f"which {task} needs. Add them."
        )
    images = {image.stem.partition("_leftImg8bit")[0]: image for image in folder.images}
    samples = [sample_for(images.get(frame), file, folder) for file, frame in kinds[choice].items()]
    require_one_label_each(samples, folder)
    every_file = [*folder.images, *folder.all_files(".json")]
    folder.explained.update(filter(_is_ground_truth, every_file))
    if {sample.split for sample in samples} == {TRAIN}:
        samples = apply_split_lists(samples, find_split_lists(folder), folder)
    names, things = _STUFF | _THINGS, _THINGS
    entries = [ClassEntry(names.get(value), value) for value in range(_LABEL_IDS)]
    own = find_class_list(folder, for_masks=True)
    listed = {entry.value: entry.name for entry in own if entry.colour is not None}
    if listed and list(listed.values())[:2] != ["road", "sidewalk"] and listed.get(7) != "road":
        # CVAT exports any project in this format, with its classes in label_colors.txt.
        entries = [ClassEntry(name, value) for value, name in listed.items()]
        things = {value: name for value, name in listed.items() if name and name != BACKGROUND}
    elif choice[1] == "labelTrainIds":
        entries = [ClassEntry(name, value) for value, name in enumerate(names.values())]
    if as_objects:
        for sample, regions in read_regions(samples, folder):
            for value, mask in regions.items():
                if name := things.get(value // _INSTANCES or value):
                    sample.add(Instance(name, outline=mask, crowd=value < _INSTANCES))
        return Dataset(folder.root, "Cityscapes", DETECTION, samples, [*things.values()])
    for sample in samples:
        sample.mask = Mask(sample.source)
    return Dataset(folder.root, "Cityscapes", SEGMENTATION, samples, class_list=entries)


def _is_ground_truth(file: Path) -> bool:
    return bool(re.search("_gt(Fine|Coarse)_", file.name))


def _is_coco_copy(file: Path) -> bool:
    """As mmdet's converter writes beside the masks. Labelled objects come before masks."""
    return not file.stem.endswith("_polygons") and '"file_name"' in read_start(file)
