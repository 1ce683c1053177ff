"""Semantic masks: a label image for each image, in a folder of masks or named NAME_mask."""

import re
from pathlib import Path

from ..description import SEGMENTATION, Dataset, Mask
from ..folder import Folder
from ..names import fold, holds_labels, words
from .class_lists import find_class_list
from .pairing import Namesakes, require_one_label_each, sample_for
from .split_lists import apply_split_lists, find_split_lists

_MARK = "(masks?|labels?|gt|seg|segmentation)"
_MARKED = re.compile(rf"^{_MARK}[-_]|[-_. ]{_MARK}$", re.IGNORECASE)
# Inside a folder of masks, these endings mark one too: CamVid's NAME_L, and NAME.jpg.png.
_ENDING = re.compile(r"(_l|_p|_m|\.jpe?g|\.png|\.tiff?)$", re.IGNORECASE)
_NOT_CLASSES = {"object", "instance", "instances", "visualization", "vis", "npy"}


def read_mask_pairs(folder: Folder) -> Dataset | None:
    if folder.chosen:
        return None
    in_folders = {i for i in folder.images if any(map(holds_labels, folder.folders(i)))}
    if len(in_folders) == len(folder.images):
        in_folders = set()
    masks = [
        image
        for image in folder.images
        if (image in in_folders if in_folders else _unmarked(image.stem) != image.stem)
    ]
    photos = set(folder.images) - set(masks)
    namesakes = Namesakes(folder, (image for image in folder.images if image in photos))
    pairs = {mask: _image_of(mask, namesakes) for mask in masks if _shows_classes(mask, folder)}
    if not any(pairs.values()):
        return None

    samples = []
    for mask, image in pairs.items():
        samples.append(sample := sample_for(image, mask, folder))
        sample.mask = Mask(mask)
    require_one_label_each(samples, folder)
    folder.explained.update(masks)
    samples = apply_split_lists(samples, find_split_lists(folder, "Segmentation"), folder)
    class_list = find_class_list(folder, for_masks=True)
    return Dataset(folder.root, "semantic masks", SEGMENTATION, samples, class_list=class_list)


def _unmarked(stem: str) -> str:
    return _MARKED.sub("", stem, count=1)


def _shows_classes(mask: Path, folder: Folder) -> bool:
    """VOC keeps instance maps and pictures of the labels beside its class maps."""
    return not any(_NOT_CLASSES & set(words(name)) for name in folder.folders(mask))


def _image_of(mask: Path, namesakes: Namesakes) -> Path | None:
    plain = _unmarked(mask.stem)
    renamed = (re.sub(_MARK, word, fold(mask.stem)) for word in ("image", "img"))
    stems = (mask.stem, plain, _ENDING.sub("", plain), *renamed)
    return next(filter(None, (namesakes.find(mask, stem) for stem in stems if stem)), None)
