"""What a sound dataset may still lack, and the options that it calls for."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from ...errors import DataError
from ...messages import option
from ..description import (
    DETECTION,
    SEGMENTATION,
    TRAIN,
    Dataset,
    Sample,
    count_classes,
    most_objects,
    spread,
)
from ..label_maps import label_map_record, read_label_map
from ..mask_content import region_areas
from ..names import BACKGROUND, loose, words
from ..problems import ERROR, WARNING, Kind, Problem, Problems, listing

_DEFAULT_MAX_DETS = 100
_SIDES = {"left", "right", "lh", "rh", "links", "rechts", "gauche", "droite"}
_SIDES |= {"izquierda", "izquierdo", "derecha", "derecho"}

# By task: the shipped configs' test size (long side, short side), and the least object size that
# their models find well, in pixels.
_TEST_SIZES = {DETECTION: (1333, 800), SEGMENTATION: (2048, 512)}
_LEAST_OBJECT = {DETECTION: 16, SEGMENTATION: 10}
_SAMPLED_MASKS = 8


@dataclass(frozen=True)
class TypicalSizes:
    """Medians, in pixels."""

    width: int
    height: int
    object: float | None  # the square root of an object's area, in an image of that size


def typical_sizes(dataset: Dataset) -> TypicalSizes:
    """In masks, an object is a connected region of any class but the largest."""
    samples = next(iter(dataset.splits().values()), [])
    sizes = sorted((sample.size for sample in samples), key=lambda size: size[0] * size[1])
    width, height = sizes[len(sizes) // 2] if sizes else (0, 0)
    shares = [
        area**0.5 / max(sample.size)
        for sample in spread(samples, _SAMPLED_MASKS if samples and samples[0].mask else 2000)
        for area in _object_areas(sample)
    ]
    return TypicalSizes(width, height, median(shares) * max(width, height) if shares else None)


def small_objects_warning(
    sizes: TypicalSizes, task: str, test_size: Sequence[int] | None = None
) -> Problem | None:
    """For images that are resized to fit `test_size`, by default that of the shipped configs."""
    if not sizes.object or task not in _TEST_SIZES:
        return None
    fitted, sides = test_size or _TEST_SIZES[task], (sizes.width, sizes.height)
    scale = min(max(fitted) / max(sides), min(fitted) / min(sides))
    if scale > 2 / 3 or sizes.object * scale >= _LEAST_OBJECT[task]:
        return None
    return Problem(
        WARNING,
        f"Resizing shrinks the {sizes.width}x{sizes.height} images to {scale:.0%}, and a typical "
        f"object from {sizes.object:.0f} pixels across to {sizes.object * scale:.0f}",
        f"Train with {option('tile', min(fitted))} to keep their resolution.",
        "tile",
    )


def _object_areas(sample: Sample) -> list[float]:
    if sample.mask is None:
        return [each.area or 0 for each in sample.instances if not each.crowd]
    shown = Counter[str]()
    for value, name in sample.mask.names.items():
        shown.update({name: sample.mask.pixels[value]} if name else {})
    index = {name: position for position, (name, _) in enumerate(shown.most_common(16))}
    try:
        labels = read_label_map(label_map_record(sample, index))
    except DataError:
        return []  # among the problems already
    regions = (region_areas(labels == position) for position in range(1, len(index)))
    return [float(area) for areas in regions for area in areas if area > 8]  # not specks


def check_coverage(dataset: Dataset, problems: Problems) -> None:
    painted = dataset.task != DETECTION and dataset.has_masks  # the first class is what is left
    for name, samples in dataset.splits().items():
        if not samples[0].labelled:
            continue
        counts = count_classes(samples)
        absent = [each for each in dataset.classes[painted:] if not counts[each]]
        if name != TRAIN:
            if absent:
                problems.say(WARNING, f"Classes not in {name}, with no score: {listing(absent)}")
        elif not counts:
            problems.say(ERROR, "No image in train has a label that can be learned from")
        elif dataset.task != DETECTION and len(counts) + painted < 2:
            problems.say(
                ERROR,
                f"All of train is one class, {listing(counts)}: there is nothing to tell apart",
                "Check the class list. In masks, 255 is ignored unless the list gives it a class.",
            )
        elif absent:
            problems.say(WARNING, f"Classes not in train, and so not learned: {listing(absent)}")


def suggest_options(dataset: Dataset, problems: Problems) -> None:
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[loose(name)].append(name)
    for names in spellings.values():
        if len(names) > 1:
            summary = f"Separate classes that differ only in spelling: {listing(names)}"
            problems.say(WARNING, summary, "If they are one class, give them one name.")
    if sided := [name for name in dataset.classes if _has_a_side(name)]:
        summary = f"Classes with a left and a right that mirroring would swap: {listing(sided, 4)}"
        problems.add(Kind(WARNING, summary, f"Train with {option('no_flip', True)}.", "no_flip"))
    if dataset.task == DETECTION and BACKGROUND in spellings:
        summary = f"`{spellings[BACKGROUND][0]}` is a class of objects, and cuts no hole in others"
        problems.say(WARNING, summary, "If it is meant to, export the masks, or COCO's RLE.")
    most = most_objects(dataset.samples)
    if dataset.task == DETECTION and most > _DEFAULT_MAX_DETS:
        summary = f"An image has {most:,} objects; only {_DEFAULT_MAX_DETS} are found and scored"
        remedy = f"Train and test with {option('max_dets', -(-most // 100) * 100)}."
        problems.add(Kind(WARNING, summary, remedy, "max_dets", most))


def _has_a_side(name: str) -> bool:
    return bool(_SIDES & set(words(name)) or re.search("[左右]|^[LR][_ -]|[_ -][LR]$", name))
