"""A label image for each image: which images are masks, and which image each belongs to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from string import digits

from ...errors import DataError
from ..description import DETECTION, SEGMENTATION, TRAIN, Dataset, Mask, Sample, spread
from ..folder import AMBIGUOUS_IMAGE, Folder
from ..mask_content import MASK, PHOTO, look_at, look_at_some
from ..names import (
    fold,
    holds_a_role,
    holds_images,
    holds_labels,
    shared_ends,
    shows_pictures,
    without_split,
    words,
)
from ..problems import NOTE, Kind, listing
from .choices import Choice, is_many, path_for, undecided
from .class_lists import find_class_list
from .instance_masks import as_instances
from .pairing import ImageIndex, require_one_label_each, sample_for
from .split_lists import apply_split_lists, find_split_lists
from .yolo_settings import UNLISTED, find_settings, stated_images

Affixes = tuple[str, str]

_MARK = "(masks?|labels?|gt|seg|segmentation)"
_MARKED = re.compile(rf"^{_MARK}([-_]|$)|[-_. ]{_MARK}(_?\d)?$")
# Inside a folder of masks, these endings mark one too: CamVid's NAME_L, and NAME.jpg.png.
_ENDING = re.compile(r"(_l|_p|_m|\.jpe?g|\.png|\.tiff?)$")
_OBJECT_WORDS = {"object", "instance", "instances", "inst"}
_BY_AFFIX = Kind(NOTE, "Masks that are paired with their image by a part of the name")


@dataclass(frozen=True)
class Pair:
    mask: Path
    images: list[Path]  # one, if all is well
    naming: str  # the mask's name, with * for the part that it shares with the image
    by_affix: bool = False


def read_mask_pairs(folder: Folder, pairs: list[Pair], task: str | None) -> Dataset:
    objects = [pair for pair in pairs if _numbers_objects(pair, folder)]
    classes = [pair for pair in pairs if not _numbers_objects(pair, folder)]
    as_objects = task == DETECTION or (task is None and not classes)
    chosen = _one_set((objects or classes) if as_objects else (classes or objects), folder)
    samples = []
    for pair in chosen:
        samples.append(sample := sample_for(next(iter(pair.images), None), pair.mask, folder))
        sample.mask = Mask(pair.mask)
        if pair.by_affix:
            folder.problems.add(_BY_AFFIX, sample, f"for {sample.image}", file=True)
        if len(pair.images) > 1:
            folder.problems.add(AMBIGUOUS_IMAGE, pair.mask, " or ".join(map(str, pair.images[:2])))
    require_one_label_each(samples, folder)
    folder.explained.update(pair.mask for pair in pairs)
    samples = _in_splits(samples, folder)
    class_list = find_class_list(folder, for_masks=True)
    dataset = Dataset(folder.root, "semantic masks", SEGMENTATION, samples, class_list=class_list)
    if not as_objects:
        return dataset
    class_masks = {pair.images[0]: pair.mask for pair in classes if objects and pair.images}
    command = folder.command(labels=path_for([pair.mask for pair in chosen]), task=DETECTION)
    stated = folder.settled or bool(objects)
    return as_instances(dataset, class_masks, folder, stated=stated, command=command)


def _in_splits(samples: list[Sample], folder: Folder) -> list[Sample]:
    settings = None if folder.legacy else find_settings(folder)
    splits = stated_images(settings, folder) if settings else {}
    if not any(splits.get(sample.image) == TRAIN for sample in samples):
        return apply_split_lists(samples, find_split_lists(folder, "Segmentation"), folder)
    for sample in samples:
        sample.split = splits.get(sample.image, sample.split)
        if sample.image not in splits:
            folder.problems.add(UNLISTED, sample.image)
            folder.explained.add(sample.image)
    return [sample for sample in samples if sample.image in splits]


def _numbers_objects(pair: Pair, folder: Folder) -> bool:
    names = [*folder.folders(pair.mask), pair.naming]
    shared = folder.folders(pair.images[0]) if pair.images else ()
    return any(_OBJECT_WORDS & set(words(name)) for name in names if name not in shared)


def _one_set(pairs: list[Pair], folder: Folder) -> list[Pair]:
    """Stop if most masks fit several images, or most images have several masks."""
    if folder.legacy:  # the first of an image's masks that is named as one
        named = [pair for pair in pairs if _is_named(pair.mask, folder)] or pairs
        return list({(*p.images, p.mask)[0]: p for p in reversed(named)}.values())[::-1]
    unsure = [pair for pair in pairs if len(pair.images) > 1]
    if unsure and len(unsure) >= len(pairs) / 2:
        images = _grouped(
            (image, _own_folders(image, pair.mask, folder), image.suffix)
            for pair in unsure
            for image in pair.images
        )
        choices = [Choice("images", files, f"{len(files):,} images") for files in images]
        raise undecided(folder, "has several images for each mask", choices)
    paired = [pair for pair in pairs if pair.images]
    masks_of = Counter(pair.images[0] for pair in paired)
    doubled = sum(count > 1 for count in masks_of.values())
    sets = _grouped(
        (pair.mask, _own_folders(pair.mask, pair.images[0], folder), pair.naming) for pair in paired
    )
    if len(sets) < 2 or not (is_many(doubled, len(masks_of)) or doubled == len(masks_of)):
        return pairs
    fault = "has several masks for each image"
    advice = "If each holds one class or one object, merge them into one mask for each image."
    if max(map(len, sets)) < max(len(masks_of) / 10, min(len(masks_of), 2)):  # none labels them all
        image = masks_of.most_common(1)[0][0]
        masks = [folder.name(pair.mask) for pair in paired if pair.images[0] == image]
        raise DataError(f"{folder.root} {fault}, such as {listing(masks, 3)}.\n{advice}")
    choices = [Choice("labels", files, f"{len(files):,} masks") for files in sets]
    raise undecided(folder, fault, choices, advice)


def _grouped(entries: Iterable[tuple[Path, object, str]]) -> list[list[Path]]:
    groups: dict[object, dict[Path, None]] = defaultdict(dict)
    for file, *key in entries:
        groups[tuple(key)][file] = None
    return [list(files) for files in groups.values()]


def _own_folders(file: Path, partner: Path, folder: Folder) -> tuple[str, ...]:
    """What sets a file apart from its partner, in any split."""
    own = (name for name in folder.folders(file) if name not in folder.folders(partner))
    return tuple(
        name if without_split(name) == words(name) else str(without_split(name)) for name in own
    )


def find_masks(folder: Folder) -> list[Pair]:
    """Every mask with its image; none if no mask has one.

    Masks are what the user names, what is named like one, and what looks like one and fits an
    image. As photos can look like masks too, the reading that pairs the most images holds.
    """
    everything = dict.fromkeys([*folder.images, *folder.label_images])
    images = [i for i in everything if not any(map(shows_pictures, folder.folders(i)))]
    panoptic = {f.with_suffix("") for f in folder.all_files(".json") if "panoptic" in f.name}
    if panoptic:  # their colours are ids that only the JSON file explains
        folder.pictures.update(image for image in images if image.parent in panoptic)
        images = [image for image in images if image not in folder.pictures]
    may_be_photos, may_be_masks = set(folder.images), set(folder.label_images)
    every_series = _series(images, may_be_photos, may_be_masks)
    looks = cache(lambda index: look_at_some(every_series[index]))
    firsts = {index: files[0] for index, files in enumerate(every_series)}
    among_images = {i for i, file in firsts.items() if holds_images(_role_folder(file, folder))}
    named = {
        index
        for index, file in firsts.items()
        # `mask` beside `no mask` is a class, if both hold photos.
        if _is_named(file, folder) and (among_images - {index} or looks(index).kind != PHOTO)
    }
    stated = {index for index, file in firsts.items() if file in may_be_masks}
    stated = stated if len(stated) < len(firsts) else set()
    plain = firsts.keys() - named - stated - (among_images if named or stated else set())
    alike = {index for index in plain if looks(index).kind == MASK}
    grey = {index for index in alike if looks(index).channels == 1}
    best: list[Pair] = []
    tried: list[set[int]] = []
    for sure in (named | stated, named):
        for masks in (sure | alike, sure | (alike - among_images), sure | grey, sure):
            if not masks or masks in tried:
                continue
            tried.append(masks)
            photos = [f for i, fs in enumerate(every_series) if i not in masks for f in fs]
            pairing = _Pairing(folder, [photo for photo in photos if photo in may_be_photos])
            pairs = []
            for index in sorted(masks):
                found = pairing.pair(every_series[index])
                if index not in stated and found[0].by_affix and looks(index).kind == PHOTO:
                    continue  # such as a training tool's `val_batch0_labels.jpg`
                if firsts[index] not in may_be_masks:
                    folder.pictures.update(pair.mask for pair in found if pair.images)
                elif index in sure or _fits(found, bool(sure or among_images)):
                    pairs += found
            if _paired(pairs) > _paired(best):
                best = pairs
        if best:
            break
    return sorted(best, key=lambda pair: pair.mask.parts)


def _paired(pairs: list[Pair]) -> int:
    return len({pair.images[0] for pair in pairs if pair.images})


def _fits(pairs: list[Pair], has_roles: bool) -> bool:
    """Where no name tells a role, `sketch/a1` and `photo/b1` may as well be two classes."""
    paired = [
        (pair.mask, image)
        for pair in pairs
        for image in pair.images[:1]
        if has_roles or image.parent == pair.mask.parent or fold(image.stem) in fold(pair.mask.stem)
    ]
    same_size = (look_at(mask).size == look_at(image).size for mask, image in spread(paired, 3))
    return len(paired) >= len(pairs) / 2 and any(same_size)


def _role_folder(file: Path, folder: Folder) -> str:
    return next(filter(holds_a_role, reversed(folder.folders(file))), "")


def _is_named(file: Path, folder: Folder) -> bool:
    return holds_labels(_role_folder(file, folder)) or bool(_MARKED.search(fold(file.stem)))


def _series(images: list[Path], *kinds: set[Path]) -> list[list[Path]]:
    """Files of one folder and file type whose names share a first or last word, or neither."""
    by_folder = defaultdict(list)
    for image in images:
        by_folder[image.parts[:-1]].append(image)
    series = defaultdict(list)
    for place, files in by_folder.items():
        stems = [fold(file.stem) for file in files]
        ends = [
            re.findall(r"(?<=[-_. ])\d*[a-z][^-_. ]*$|(?<=\d)[a-z]{2,}$", s)
            + re.findall("^[a-z]+", s)
            for s in stems
        ]
        shared = Counter(end for found in ends for end in set(found))
        least = 1 if len(files) <= 4 else max(2, len(files) / 10)
        for file, stem, found in zip(files, stems, ends, strict=True):
            mark = _MARKED.search(stem)
            tag = mark[0] if mark else next((end for end in found if shared[end] >= least), "")
            key = (place, file.suffix.lower(), bool(mark), tag, *(file in kind for kind in kinds))
            series[key].append(file)
    return list(series.values())


class _Pairing:
    """Finds masks' images: by the usual names, or else by any prefix and suffix that they share."""

    def __init__(self, folder: Folder, photos: list[Path]) -> None:
        self._folder, self._photos = folder, photos
        self._images = ImageIndex(folder, photos)
        self._plain_folders: set[Path] = set()

    def pair(self, masks: list[Path]) -> list[Pair]:
        pairs = [self._by_usual_names(mask) for mask in masks]
        if any(pair.images for pair in pairs):
            self._plain_folders.add(masks[0].parent)
            return pairs
        some, best, most = spread(masks, 30), pairs, 0
        for own in _common_affixes([fold(mask.stem) for mask in some], share=0.5):
            for theirs, index in self._by_affixes.items():
                # `dog_1` among masks that match by name has lost its image; it is not `cat_1`'s.
                in_plain_folder = any(theirs) and masks[0].parent in self._plain_folders
                if in_plain_folder or any(map(_differ_in_digits, own, theirs)):
                    continue
                paired = _paired([_by_core(mask, own, index) for mask in some])
                if paired > most and paired >= len(some) / 2:
                    best, most = [_by_core(m, own, index) for m in masks], paired
        if most:
            return best
        return [Pair(mask, self._images.alone_with(mask), mask.name) for mask in masks]

    def _by_usual_names(self, mask: Path) -> Pair:
        stem = fold(mask.stem)
        plain = _MARKED.sub("", stem, count=1)
        for core in _usual_stems(stem, plain):
            if core and (images := self._images.candidates(mask, core)):
                naming = fold(mask.name).replace(core if core in stem else plain or "*", "*", 1)
                return Pair(mask, images, naming)
        return Pair(mask, [], mask.name)

    @cached_property
    def _by_affixes(self) -> dict[Affixes, ImageIndex]:
        stems = [fold(photo.stem) for photo in spread(self._photos, 1000)]
        return {
            affixes: ImageIndex(self._folder, self._photos, partial(_core, affixes=affixes))
            for affixes in _common_affixes(stems, share=0)
        }


def _usual_stems(stem: str, plain: str) -> Iterator[str]:
    yield from (stem, plain, _ENDING.sub("", plain))
    yield from (re.sub(_MARK, word, stem) for word in ("image", "img"))


def _by_core(mask: Path, affixes: Affixes, index: ImageIndex) -> Pair:
    core = _core(fold(mask.stem), affixes)
    images = index.candidates(mask, core) if core else []
    return Pair(mask, images, "*".join(affixes) + mask.suffix, by_affix=bool(images))


def _common_affixes(stems: list[str], share: float, most: int = 12) -> list[Affixes]:
    """The prefixes and suffixes that over `share` of the names have, the shortest first."""
    counts: Counter[Affixes] = Counter()
    for stem in stems:
        cuts = [match.start() for match in re.finditer(r"[-_. ]+|(?<=\d)(?=[a-z]{2})", stem)]
        starts = [match.end() for match in re.finditer(r"[-_. ]+|^[a-z]+(?=\d)", stem)]
        glued = [mark.start() for mark in re.finditer(f"{_MARK}$", stem)]
        counts.update(
            (stem[:start], stem[end:])
            for start in {0, *starts[:3]}
            for end in {len(stem), *cuts[-4:], *glued}
            if start < end
        )
    # One file cannot show that a number is a fixed part of the names.
    found = [
        affixes
        for affixes, count in counts.most_common()
        if count > share * len(stems)
        and (count > 1 or not re.search(r"(?<![a-z\d])\d+(?![a-z\d])", " ".join(affixes)))
    ]
    found.sort(key=lambda affixes: (-counts[affixes], len("".join(affixes)), affixes))
    found = sorted(found[:most], key=lambda affixes: len("".join(affixes)))
    if len(set(stems)) > 1:  # last, whatever all the names share, even within a word
        start, end = shared_ends(stems)
        found.append((start.rstrip(digits), end.lstrip(digits)))
    return found


def _core(stem: str, affixes: Affixes) -> str:
    prefix, suffix = affixes
    fits = stem.startswith(prefix) and stem.endswith(suffix)
    return stem[len(prefix) : len(stem) - len(suffix)] if fits else ""


def _differ_in_digits(one: str, other: str) -> bool:
    return one != other and re.sub(r"\d+", "0", one) == re.sub(r"\d+", "0", other)
