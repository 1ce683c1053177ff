"""A dataset in the figures from which a run's sizes, anchors, limits and flips are chosen."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np

from ..errors import DataError
from ..images import read_with_nodata
from .description import SEGMENTATION, Dataset, Sample, spread
from .label_maps import IGNORE, background_of, label_map_record, read_label_map
from .names import fold

_MOST_SIZES, _MOST_BOXES, _MOST_MASKS = 2_000, 20_000, 64
_NORMALISED_IMAGES, _GRID_SIDE = 64, 256
_LEAST_REGION = 9  # pixels; smaller regions of a mask are specks

_SIDE_WORDS = [
    *[("left", "right"), ("lh", "rh"), ("l", "r"), ("links", "rechts"), ("gauche", "droite")],
    *[("izquierda", "derecha"), ("izquierdo", "derecho"), ("左", "右")],
]
_OTHER_SIDE = {**dict(_SIDE_WORDS), **{right: left for left, right in _SIDE_WORDS}}
_WORD = re.compile(r"[左右]|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")
_STEADY_SHARE = 0.9  # of the images, in which a sided class keeps its side
_LEAST_OFFSET = 0.05  # of the image's width
_MOST_CLASSES_COMPARED = 40  # in one image


@dataclass(frozen=True)
class Statistics:
    """Of the training split. Long lists are an evenly spread sample. Sizes are in pixels."""

    image_sizes: list[tuple[int, int]]  # width, height
    # Width and height, and those of the image. In masks, of the regions of all but the main class.
    boxes: list[tuple[float, float, int, int]]
    objects_p99: int  # in one image, of any split
    most_objects: int
    class_counts: list[int]  # pixels for segmentation, else objects or images
    mirror_pairs: list[tuple[str, str]]  # by their names, mirroring turns one into the other
    sided: list[str]  # other classes that are named for a side, or always lie on one
    mean: list[float] | None  # for each channel, in the pixels' units; None for ordinary photos
    std: list[float] | None


def measure(dataset: Dataset, samples: Sequence[Sample]) -> Statistics:
    """`samples` are the training split of `dataset`."""
    counts = _class_counts(dataset, samples)
    has_masks = any(sample.mask for sample in samples)
    main = dataset.classes[int(np.argmax(counts))] if has_masks else None
    boxes, centres = [], []
    for sample in spread(samples, _MOST_MASKS if has_masks else _MOST_SIZES):
        regions = _regions(sample, dataset.classes) if sample.mask else _objects(sample)
        boxes += [(w, h, *sample.size) for name, _, w, h, _ in regions if name != main]
        centres.append(_centres(regions, sample.size[0]))
    pairs, named = _named_sides(dataset.classes)
    sided = (named | _steady_sides(centres)).difference(*pairs)
    objects = [sum(not each.crowd for each in sample.instances) for sample in dataset.samples]
    mean, std = _mean_and_deviation(dataset, samples)
    return Statistics(
        image_sizes=[sample.size for sample in spread(samples, _MOST_SIZES)],
        boxes=list(spread(boxes, _MOST_BOXES)),
        objects_p99=int(np.ceil(np.quantile(objects, 0.99))),
        most_objects=max(objects),
        class_counts=counts,
        mirror_pairs=pairs,
        sided=[name for name in dataset.classes if name in sided],
        mean=mean,
        std=std,
    )


_Region = tuple[str, float, float, float, float]  # class, the centre's x, width, height, area


def _objects(sample: Sample) -> list[_Region]:
    return [
        (each.name, each.box[0] + each.box[2] / 2, each.box[2], each.box[3], each.area or 1)
        for each in sample.instances
        if each.box and not each.crowd
    ]


def _regions(sample: Sample, classes: list[str]) -> list[_Region]:
    import cv2

    labels = read_label_map(label_map_record(sample, {name: n for n, name in enumerate(classes)}))
    step = max(1, max(labels.shape) // 2048)
    labels, regions = labels[::step, ::step], []
    for label in np.flatnonzero(np.bincount(labels.ravel())[:IGNORE]):
        _, _, stats, centres = cv2.connectedComponentsWithStats((labels == label).view(np.uint8))
        regions += [
            (classes[label], x * step, width * step, height * step, area)
            for (_, _, width, height, area), (x, _) in zip(
                stats[1:].tolist(), centres[1:].tolist(), strict=True
            )
            if area * step**2 >= _LEAST_REGION
        ]
    return regions


def _centres(regions: list[_Region], width: int) -> dict[str, float]:
    """Where each class lies in one image, from -0.5 at its left edge to 0.5 at its right."""
    moments, areas = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, x, _, _, area in regions:
        moments[name] += area * (x / width - 0.5)
        areas[name] += area
    return {name: moments[name] / areas[name] for name in areas}


def _steady_sides(images: list[dict[str, float]]) -> set[str]:
    """Classes that keep to one side of the image, or of another class, more than chance allows."""
    offsets = defaultdict[tuple[str, ...], list[float]](list)
    for centres in images:
        for name, x in centres.items():
            offsets[name,].append(x)
        for one, other in combinations(sorted(centres)[:_MOST_CLASSES_COMPARED], 2):
            offsets[one, other].append(centres[one] - centres[other])
    steady = []
    for names, found in offsets.items():
        count = len(found)
        usual = max(sum(sign * x > _LEAST_OFFSET for x in found) for sign in (1, -1))
        if usual >= _STEADY_SHARE * count:
            chance = 2 * sum(comb(count, k) for k in range(usual, count + 1)) / 2**count
            steady += [names] * (chance * len(offsets) < 0.05)
    # A class at the image's edge is to one side of every other, which says nothing of those.
    alone = {names[0] for names in steady if len(names) == 1}
    return alone.union(*(names for names in steady if alone.isdisjoint(names)))


def _named_sides(classes: list[str]) -> tuple[list[tuple[str, str]], set[str]]:
    """The pairs of classes whose names differ only in left and right, and all that name a side."""
    spelled = {tuple(map(fold, _WORD.findall(name))): name for name in classes}
    pairs: list[tuple[str, str]] = []
    named = set()
    for words, name in spelled.items():
        mirrored = spelled.get(tuple(_OTHER_SIDE.get(word, word) for word in words))
        if words in (("l",), ("r",)) and len(classes) > 3:
            mirrored = None  # letters of an alphabet, which must not be mirrored at all
        if mirrored not in (None, name) and (mirrored, name) not in pairs:
            pairs.append((name, str(mirrored)))
        elif _OTHER_SIDE.keys() & words:
            named.add(name)
    return pairs, named


def _class_counts(dataset: Dataset, samples: Sequence[Sample]) -> list[int]:
    counts: Counter[str | None] = Counter()
    background = background_of(dataset.classes)
    for sample in samples:
        if dataset.task != SEGMENTATION:
            counts.update([sample.label, *(o.name for o in sample.instances if not o.crowd)])
        elif sample.mask:
            for value, pixels in sample.mask.pixels.items():
                counts[sample.mask.names[value]] += pixels
        else:  # by the objects' areas, which count an overlap twice
            areas = [(each.name, round(each.area or 0)) for each in sample.instances]
            rest = sample.size[0] * sample.size[1] - sum(area for _, area in areas)
            for name, area in [*areas, (background, max(rest, 0))]:
                counts[name] += area
    return [counts[name] for name in dataset.classes]


def _mean_and_deviation(
    dataset: Dataset, samples: Sequence[Sample]
) -> tuple[list[float], list[float]] | tuple[None, None]:
    """Of each channel, from a grid of pixels in evenly spread images."""
    if (dataset.channels, dataset.pixel_type) == (3, "uint8"):
        return None, None
    grids = []
    for sample in spread(samples, _NORMALISED_IMAGES):
        image, nodata = read_with_nodata(sample.image, dataset.channels)
        step = max(1, max(image.shape[:2]) // _GRID_SIDE)
        grid = image[::step, ::step]
        valid = np.ones(grid.shape[:2], bool) if nodata is None else ~nodata[::step, ::step]
        grids.append(grid[valid])
    channels = np.concatenate(grids).T
    if not channels.size:
        raise DataError(f"The images in {dataset.root} are no-data everywhere. Check their tag.")
    mean = [float(channel.mean(dtype=np.float64)) for channel in channels]
    std = [float(channel.std(dtype=np.float64)) or 1.0 for channel in channels]
    return mean, std
