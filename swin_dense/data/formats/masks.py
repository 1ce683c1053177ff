"""Label images: which images are masks, which image each belongs to, and what several mean."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import Path
from statistics import median

import numpy as np

from ...errors import DataError
from ...images import rle
from ...images.orientation import turn_pixels
from ..description import DETECTION, SEGMENTATION, ClassEntry, Instance, Mask, Sample, spread
from ..layout import ImageIndex, Layout, grouped, is_many
from ..mask_content import find_two_tones, is_jpeg, read_values
from ..names import (
    BACKGROUND,
    UNNAMED,
    class_name,
    fold,
    holds_images,
    holds_labels,
    is_only_a_split,
    loose,
    without_split,
    words,
)
from ..parallel import in_threads
from ..problems import NOTE, Kind, listing
from . import BAD_LABEL, Reading
from .class_lists import read_class_list
from .instance_masks import masks_to_objects, paint_masks
from .split_lists import DataYaml, find_data_yaml, list_images, ultralytics_label_path

_MARK = "(masks?|labels?|gt|seg|segmentation)"
_MARKED = re.compile(rf"^{_MARK}([-_]|$)|[-_. ]{_MARK}(_?\d+)?$")
_OBJECT_WORDS = {"object", "instance", "instances", "inst"}
# Where no mask holds its image's whole name, they may share all but a word, or their numbers.
_SHARED_PARTS: tuple[Callable[[str], str], ...] = (
    lambda stem: re.sub(r"[-_ ](\d*[a-z][^-_ ]*|0000)$", "", stem),  # 21_manual1 and 21_training
    lambda stem: re.sub(r"^[a-z]+[-_ ]", "", stem),  # mask_cat_1 and img_cat_1
    lambda stem: " ".join(re.findall(r"\d+", stem)),  # man_seg007 and t007
)
_BY_PART = Kind(NOTE, "Masks that are paired with their image by a part of the name")


@dataclass(frozen=True)
class Pair:
    mask: Path
    images: list[Path]  # one, if all is well
    extra: str = ""  # what the mask's name has beyond the image's
    by_part: bool = False  # it does not hold the image's whole name


def read_masks(layout: Layout, task: str | None, photos: Collection[Path] = ()) -> Reading | None:
    """Masks of classes or of objects, as suits `task`. `photos` are known to be no masks."""
    reading = Reading(layout, "semantic masks", SEGMENTATION)
    if settings := find_data_yaml(layout):
        list_images(settings, reading)
    stated = _stated_pairs(settings, reading) if settings else []
    if not (pairs := stated or _named_pairs(layout, photos)):
        return None
    if reading.listed and not any(i in reading.listed for pair in pairs for i in pair.images):
        reading, settings = Reading(layout, "semantic masks", SEGMENTATION), None
    reading.used.update(pair.mask for pair in pairs)
    listed = read_class_list(reading, for_masks=True)
    in_yaml = _yaml_classes(settings) if settings else []
    reading.dataset.class_list = (in_yaml or listed) if stated else (listed or in_yaml)

    by_kind = grouped(pairs, lambda pair: _numbers_objects(pair, layout))
    objects, classes = by_kind.get(True, []), by_kind.get(False, [])
    as_objects = task == DETECTION or (task is None and not classes)
    pairs = (objects or classes) if as_objects else (classes or objects)
    _require_one_image_each(pairs, layout)
    if _read_several_for_each_image(pairs, reading):
        return reading
    for pair in pairs:
        sample = reading.sample_of(pair.mask, pair.images)
        sample.mask = Mask(pair.mask)
        if pair.by_part:
            reading.problems.add(_BY_PART, sample, f"for {sample.image}", file=True)
    if as_objects:
        class_masks = {pair.images[0]: pair.mask for pair in classes if objects and pair.images}
        masks_to_objects(reading, class_masks, stated=layout.labels_are_named or bool(objects))
    return reading


def is_named_as_mask(image: Path, layout: Layout) -> bool:
    return holds_labels(layout.role_folder(image)) or bool(_MARKED.search(fold(image.stem)))


def file_size(files: list[Path]) -> float:
    """The typical size of a few of the files. A mask is far smaller than its photo."""
    return median([file.stat().st_size for file in spread(files, 9) if file.is_file()] or [0])


def may_be_masks_of(masks: list[Path], photos: list[Path]) -> bool:
    """False for two folders of photos with the same names, such as `mask` and `no mask`."""
    return masks[0].suffix != photos[0].suffix or 2.5 * file_size(masks) < file_size(photos)


def _stated_pairs(settings: DataYaml, reading: Reading) -> list[Pair]:
    """The masks in data.yaml's `masks_dir`."""
    folder, labels = settings.content.get("masks_dir"), reading.layout.location.labels
    if not folder or labels not in (None, settings.file):
        return []
    pairs = [Pair(ultralytics_label_path(i, str(folder), ".png"), [i]) for i in reading.listed]
    pairs.sort(key=lambda pair: pair.mask.parts)
    return [pair for pair in pairs if pair.mask not in pair.images and pair.mask.is_file()]


def _yaml_classes(settings: DataYaml) -> list[ClassEntry]:
    """A value is an index of `names`, unless `label_mapping` gives it another, or ignores it."""
    names = settings.names
    names = {0: BACKGROUND, 1: names[0]} if list(names) == [0] else names  # one class is binary
    entries = [ClassEntry(name, value) for value, name in names.items()]
    try:
        for value, index in (settings.content.get("label_mapping") or {}).items():
            is_ignored = index in ("ignore_label", "255", "null", "~", "")
            entries.append(ClassEntry(None if is_ignored else names[int(index)], int(value)))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(
            f"{settings.file}: `label_mapping` must give each pixel value an index of `names`, "
            "or `ignore_label`. Fix it."
        ) from None
    return entries


def _named_pairs(layout: Layout, known_photos: Collection[Path]) -> list[Pair]:
    """The masks that the user names, or that have usual names, each with its image."""
    files = [f for f in layout.label_images if f not in known_photos and not layout.is_picture(f)]
    masks = [file for file in files if is_named_as_mask(file, layout)]
    if layout.labels_are_named and not masks and not set(files) >= set(layout.images):
        masks = files
    if not masks:
        return []
    excluded = set(masks)
    photos = [image for image in layout.images if image not in excluded]
    if not layout.location.images:
        photos = [i for i in photos if not (is_named_as_mask(i, layout) or layout.is_picture(i))]
    in_image_folders = [image for image in photos if holds_images(layout.role_folder(image))]
    pairs = pair_masks(masks, in_image_folders, layout)
    if not all(pair.images for pair in pairs) and len(in_image_folders) < len(photos):
        pairs = max(pairs, pair_masks(masks, photos, layout), key=count_paired)
    paired = [pair for pair in pairs if pair.images]
    if not paired:
        return []
    is_clear = layout.labels_are_named or in_image_folders or layout.task == SEGMENTATION
    is_clear = is_clear or paired[0].mask.parent == paired[0].images[0].parent
    are_unlike = may_be_masks_of([p.mask for p in paired], [p.images[0] for p in paired])
    return pairs if is_clear or are_unlike else []


def count_paired(pairs: list[Pair]) -> int:
    return sum(bool(pair.images) for pair in pairs)


def pair_masks(masks: list[Path], photos: list[Path], layout: Layout) -> list[Pair]:
    """A mask's name or folder holds its image's name, or the two are alone in a folder."""
    index_by = cache(lambda part: ImageIndex(layout, photos, part))
    stems = {fold(photo.stem) for photo in photos}
    folders = {fold(name) for mask in masks for name in layout.folders(mask)}
    has_folder_each = len(stems & folders) > len(photos) / 2
    by_place = grouped(photos, layout.own_folders)

    def may_differ_in_name(mask: Path) -> bool:
        """A JPEG may be a training tool's picture, such as `val_batch0_labels.jpg`."""
        return layout.labels_are_named or not is_jpeg(mask)

    def by_name(mask: Path) -> Pair:
        stem, split = fold(mask.stem), layout.split_of(mask)
        for name in reversed(layout.folders(mask)) if has_folder_each else ():
            if images := index_by(None).find(name, mask, split):
                return Pair(mask, images, stem.removeprefix(f"{fold(name)}_"))
        for part in _parts_of_name(stem):
            if images := index_by(None).find(part, mask, split):
                return Pair(mask, images, stem.replace(part, "", 1))
        place = layout.own_folders(mask)
        beside = by_place.get(place, []) if place and may_differ_in_name(mask) else []
        return Pair(mask, beside if len(beside) == 1 else [], stem)

    def by_part(mask: Path, part: Callable[[str], str]) -> Pair:
        stem = fold(mask.stem)
        tries = (
            index_by(part).find(key, mask, layout.split_of(mask)) for key in (stem, part(stem))
        )
        images = next(filter(None, tries), [])
        extra = stem.replace(part(stem), "", 1) if part(stem) in stem else re.sub(r"\d", "", stem)
        return Pair(mask, images, extra, by_part=True)

    pairs = []
    for files in grouped(masks, lambda mask: mask.parent).values():
        found = [by_name(mask) for mask in files]
        # Among masks that match by name, `dog_1` has lost its image, and is not `cat_1`'s.
        if not count_paired(found) and may_differ_in_name(files[0]):
            tries = ([by_part(mask, part) for mask in files] for part in _SHARED_PARTS)
            found = next((each for each in tries if count_paired(each) >= len(files) / 2), found)
        pairs += found
    return pairs


def _parts_of_name(stem: str) -> Iterator[str]:
    """The name, then the name without words at its ends, the longest first."""
    yield stem
    starts = [0, *(match.end() for match in re.finditer(rf"[-_. ]+|^{_MARK}", stem))][:4]
    ends = [*(match.start() for match in re.finditer(rf"[-_. ]+|{_MARK}$", stem)), len(stem)][-5:]
    parts = [stem[start:end] for start in starts for end in ends if start < end]
    # Leading words are dropped only if they hold no number: `cam2_7` is not the mask of `7`.
    parts = [part for part in parts if not re.search(r"\d", stem[: stem.index(part)])]
    yield from sorted(parts, key=len, reverse=True)[1:]


def _folders_beyond(file: Path, partner: Path, layout: Layout) -> tuple[str, ...]:
    """The folders of `file` that its partner does not lie in, spelled alike in every split."""
    shared = {*layout.folders(partner), partner.stem}
    own = [n for n in layout.folders(file) if n not in shared and not is_only_a_split(n)]
    return tuple(n if without_split(n) == words(n) else " ".join(without_split(n)) for n in own)


def _numbers_objects(pair: Pair, layout: Layout) -> bool:
    names = _folders_beyond(pair.mask, (pair.images or [Path()])[0], layout)
    return any(_OBJECT_WORDS & set(words(name)) for name in (*names, pair.extra))


def _require_one_image_each(pairs: list[Pair], layout: Layout) -> None:
    masks = {image: pair.mask for pair in pairs if len(pair.images) > 1 for image in pair.images}
    if len(set(masks.values())) >= len(pairs) / 2:
        sets = grouped(masks, lambda i: (_folders_beyond(i, masks[i], layout), i.suffix))
        choices = [(files, f"{len(files):,} images") for files in sets.values()]
        raise layout.ask_which("has several images for each mask", "images", choices)


def _read_several_for_each_image(pairs: list[Pair], reading: Reading) -> bool:
    """Where images have several masks, read each as one class or object, or ask which to use."""
    layout, dataset = reading.layout, reading.dataset
    paired = [pair for pair in pairs if pair.images]
    by_image = grouped(paired, lambda pair: pair.images[0])
    doubled = [own for own in by_image.values() if len(own) > 1]
    folders = {pair.mask: _folders_beyond(pair.mask, pair.images[0], layout) for pair in paired}
    has_class_folders = len({*folders.values()}) > 1 == len({own[:-1] for own in folders.values()})
    has_class_folders &= all(len(own) > 1 and not holds_labels(own[-1]) for own in folders.values())
    is_usual = is_many(len(doubled), len(by_image)) or len(doubled) == len(by_image)
    if not doubled or not (is_usual or has_class_folders):
        return False
    extras = {pair.mask: _MARKED.sub(r"\4", pair.extra).strip("-_. ") for pair in paired}
    are_objects = any(re.search(r"\d", extra) for extra in extras.values())
    if has_class_folders:
        names = {mask: class_name(mask.parent.name) for mask in folders}
    elif are_objects:  # NAME_cat_1.png is a cat
        listed = [e.name for e in dataset.class_list if e.name and loose(e.name) != BACKGROUND]
        stated = {mask: re.fullmatch(r"(\D+)[-_ ]\d+", extra) for mask, extra in extras.items()}
        default = listed[0] if len(listed) == 1 else UNNAMED
        names = {mask: match[1] if match else default for mask, match in stated.items()}
    else:
        names = extras
    in_one_folder = has_class_folders or len(set(folders.values())) == 1
    if not (in_one_folder and all(names.values())) or _are_versions(doubled):
        sets = grouped(paired, lambda pair: (folders[pair.mask], pair.extra, pair.mask.suffix))
        choices = [([pair.mask for pair in own], f"{len(own):,} masks") for own in sets.values()]
        raise layout.ask_which("has several masks for each image", "labels", choices)

    samples = {i: reading.sample_of(own[0].mask, own[0].images) for i, own in by_image.items()}
    for pair in pairs:
        if not pair.images:
            reading.sample_of(pair.mask, [])
    regions = in_threads(lambda pair: _foreground(pair.mask), paired, "Reading masks")
    sizes: dict[Sample, list[int]] = {}
    for pair, region in zip(paired, regions, strict=True):
        sample = samples[pair.images[0]]
        if isinstance(region, str):
            reading.problems.add(BAD_LABEL, sample, region, file=True)
        elif sizes.setdefault(sample, region["size"]) != region["size"]:
            reading.problems.add(BAD_LABEL, sample, f"{pair.mask} has another size", file=True)
        elif not are_objects or rle.area(region):
            sample.add(Instance(names[pair.mask], outline=region))
    dataset.classes, dataset.class_list = sorted(set(names.values())), []
    what = "one object" if are_objects else f"one class: {listing(dataset.classes)}"
    reading.problems.say(NOTE, f"Each of an image's masks is read as {what}")
    if are_objects:
        dataset.format, dataset.task = "instance masks", DETECTION
    else:
        paint_masks(reading, background=True)
    return True


def _foreground(path: Path) -> rle.Rle | str:
    """The region that a mask of two values marks, or what is wrong with the mask."""
    try:
        stored, values = read_values(path)
    except DataError as error:
        return str(error)
    marked = values != 0
    if marked.any() and np.ptp(values[marked]):
        if not (tone := find_two_tones([path])):
            return f"{path} has several values, where it should mark one class or one object."
        marked = stored.pixels[..., :3].max(axis=2) > tone.cut
    return rle.encode(turn_pixels(marked, stored.orientation))


def _are_versions(masks_by_image: list[list[Pair]]) -> bool:
    """Whether most images' masks mark much the same region, or hold several classes themselves."""
    alike = []
    for pairs in spread(masks_by_image, 9):
        regions = [_foreground(pair.mask) for pair in pairs[:8]]
        if any(isinstance(region, str) for region in regions):
            return True
        masks = [rle.decode(each) for each in regions if isinstance(each, dict) and rle.area(each)]
        both = [(a, b) for a, b in combinations(masks, 2) if a.shape == b.shape]
        alike += [any((a & b).sum() > (a | b).sum() / 2 for a, b in both)] if both else []
    return sum(alike) > len(alike) / 2
