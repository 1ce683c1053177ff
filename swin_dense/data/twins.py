"""Finding images that show the same thing, and so must not be on two sides of a split.

Each finder gives links: pairs of positions in a list of images.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from os.path import commonprefix
from statistics import median

import numpy as np

from ..images.fingerprints import Appearance
from .description import Sample, spread
from .names import fold, split_named

Link = tuple[int, int]

# How slicing and augmenting tools end a file's name, after the name of the photo.
_PIECE = re.compile(
    r"(?:__[\d.]+__\d+___\d+"  # DOTA's tools
    r"|(?:[-_](?:tile|patch|crop|slice|chip|aug|augmented|rot|rotated)(?:[-_]?\d+)+)+"
    r"|[-_](?:x|r|row)[-_]?\d+[-_]?(?:y|c|col)[-_]?\d+|[-_](?:y|c|col)[-_]?\d+[-_]?(?:x|r|row)[-_]?\d+"
    r"|[-_](?:[hv]?flip|flipped))$"
)
_CORNERS = re.compile(r"_(\d+)_(\d+)_(\d+)_(\d+)$")  # SAHI's x0, y0, x1, y1
_GRID = re.compile(r"[-_](\d+)[-_](\d+)$")
_LEAST_STRIDE = 16  # pixels
_LONGEST_STRIP = 8  # slices in a single row or column

_ROBOFLOW_SUFFIX = re.compile(r"_(jpe?g|png|tiff?)$")
_VIDEO = re.compile(r"(?<![a-z])(frames?|frm|vid|video|clip|seq|mp4|avi|mov|mkv|webm)(?![a-z])")
_VIDEO_NUMBER = re.compile(r"(?<![a-z])(vid|video|clip|seq)[-_ ]?$")  # `clip_7` is no 7th frame
_LAG = 4  # frames this far apart in a video differ clearly more than neighbours do
_LEAST_LAGS = 8  # pairs of such frames, to tell a video from chance
_STRETCHES = 5

_INDEX_DIMENSIONS, _NEIGHBOURS = 12, 6
_SCENE_BITS = 48  # of the perceptual hash's 256
_MOST_VARIANTS = 8  # different files that may be one picture, even in a small dataset


def connected_groups(count: int, links: Iterable[Link]) -> list[int]:
    """For each of `count` images, the position of one image that stands for its group."""
    leaders = list(range(count))

    def leader(position: int) -> int:
        while leaders[position] != position:
            leaders[position] = leaders[leaders[position]]
            position = leaders[position]
        return position

    for one, other in links:
        leaders[leader(other)] = leader(one)
    return [leader(position) for position in range(count)]


def equal_keys(keys: Iterable[Hashable]) -> Iterator[Link]:
    first: dict[Hashable, int] = {}
    for position, key in enumerate(keys):
        if key and first.setdefault(key, position) != position:
            yield first[key], position


def similar_pictures(
    hashes: Sequence[str], looks: Sequence[Appearance | None]
) -> tuple[list[Link], list[Link]]:
    """The links between copies, and between near views of one scene, from content hashes and looks.

    Where over a third of all images would be one picture or one scene, they are merely alike, as
    parts on a belt are, and are not linked.
    """
    identical = list(equal_keys(hashes))
    repeated = {second for _, second in identical}
    known = {n: look for n, look in enumerate(looks) if look and n not in repeated}
    near = [
        (one, other)
        for one, other in _nearest_neighbours(known)
        if known[one].hash_distance(known[other]) <= _SCENE_BITS
    ]
    copies = [(one, other) for one, other in near if known[one].is_copy_of(known[other])]

    def without_crowds(links: list[Link]) -> list[Link]:
        groups = connected_groups(len(looks), links)
        sizes, most = Counter(groups), max(_MOST_VARIANTS, len(known) / 3)
        return [link for link in links if sizes[groups[link[0]]] <= most]

    return identical + without_crowds(copies), without_crowds(near)


def _nearest_neighbours(looks: dict[int, Appearance]) -> set[Link]:
    """From a k-d tree over the directions in which these images' thumbnails differ most."""
    if len(looks) < 2:
        return set()
    from scipy.spatial import KDTree

    positions, vectors = list(looks), np.stack([_unit_vector(look) for look in looks.values()])
    some = vectors[list(spread(range(len(vectors)), 2000))]
    axes = np.linalg.eigh(np.cov(some.T))[1][:, -_INDEX_DIMENSIONS:]
    # Equal points would share one leaf, in which every pair is compared.
    points, firsts, which = np.unique(vectors @ axes, True, True, axis=0)
    ranks = list(range(1, min(_NEIGHBOURS + 1, len(points)) + 1))
    nearest = firsts[KDTree(points).query(points, ranks, eps=1)[1]][which.ravel()]
    return {
        (positions[min(one, other)], positions[max(one, other)])
        for one, others in enumerate(nearest.tolist())
        for other in others
        if one != other
    }


def _unit_vector(look: Appearance) -> np.ndarray:
    """The dot product of two is their thumbnails' correlation, whatever the exposure."""
    levels = look.thumbnail.ravel().astype(np.float32)
    levels -= levels.mean()
    return levels / (np.linalg.norm(levels) or 1)


def plain_name(stem: str) -> str:
    """Roboflow names the augmented copies of a photo NAME.rf.HASH."""
    return fold(stem).partition(".rf.")[0]


def photo_names(samples: Sequence[Sample], *, slices: bool = True) -> list[str]:
    """For each image, a name for the photo that it is, or was cut or augmented from."""
    stems = [fold(sample.image.stem) for sample in samples]
    names = [plain_name(stem) for stem in stems]
    names = _without_slice_endings(names) if slices else names
    cut = {name for name, stem in zip(names, stems, strict=True) if name != stem}
    # Whole images of one name in two folders are two photos.
    folders = [
        None if name in cut else sample.image.parts[:-1]
        for name, sample in zip(names, samples, strict=True)
    ]
    repeated = Counter(name for name, _ in set(zip(names, folders, strict=True)))
    depth = len(commonprefix([*filter(None, folders)]))  # noqa: RUF071 (compares parts)
    return [
        f"{folder[depth:]}{name}" if folder and repeated[name] > 1 else name
        for name, folder in zip(names, folders, strict=True)
    ]


def _without_slice_endings(names: list[str]) -> list[str]:
    photos, grids = list(names), defaultdict(list)
    for position, name in enumerate(names):
        if "_" not in name and "-" not in name:
            continue
        name = _ROBOFLOW_SUFFIX.sub("", name)
        piece = _PIECE.search(name)
        if not piece and (corners := _CORNERS.search(name)):
            x0, y0, x1, y1 = map(int, corners.groups())
            piece = corners if x0 < x1 and y0 < y1 else None
        if piece:
            photos[position] = name[: piece.start()] or name
        elif cell := _GRID.search(name):
            grids[name[: cell.start()]].append((position, int(cell[1]), int(cell[2])))
    for name, cells in grids.items():
        # Two numbers are a place in a photo if they fill most of a grid, or are pixel offsets.
        rows, columns = {cell[1] for cell in cells}, {cell[2] for cell in cells}
        fills = max(min(rows), min(columns)) <= 1 and len(cells) > len(rows) * len(columns) / 2
        if min(len(rows), len(columns)) == 1 and len(cells) > _LONGEST_STRIP:
            continue  # numbered images with one ending, such as nnU-Net's `case_007_0000`
        if len(cells) > 1 and (fills or math.gcd(*rows, *columns) >= _LEAST_STRIDE):
            for position, _, _ in cells:
                photos[position] = name
    return photos


def pieces_of_photos(samples: Sequence[Sample], names: Sequence[str]) -> Iterator[Link]:
    """Links by `photo_names`. Splits that share a file name each number their own photos."""
    shared = {name for name, count in Counter(names).items() if count > 1}
    splits_of = defaultdict(set)
    for sample, name in zip(samples, names, strict=True):
        if name in shared:
            splits_of[name, plain_name(sample.image.stem)].add(sample.split)
    apart = {name for (name, _), splits in splits_of.items() if len(splits) > 1}
    return equal_keys(
        name in shared and (name, sample.split if name in apart else "")
        for sample, name in zip(samples, names, strict=True)
    )


def frames_of_videos(samples: Sequence[Sample], *, whole: bool = True) -> Iterator[Link]:
    """Links between neighbouring frames. Unless `whole`, a video is cut into a few stretches.

    Numbered images are a video if their name says so, or if neighbours are clearly more alike than
    those further apart, which is not so for cells, or for parts on a belt.
    """
    series = list(_numbered_series(samples))
    steps = [(_changes(samples, run, 1), _changes(samples, run, _LAG)) for _, run in series]
    # Short clips cannot be judged one by one.
    short = [(near, far) for near, far in steps if 0 < len(far) < _LEAST_LAGS]
    are_clips = _drifts(*([change for each in short for change in each[k]] for k in (0, 1)))
    for (is_named, run), (near, far) in zip(series, steps, strict=True):
        links = list(pairwise(run))
        kept = [True] * len(links)
        if not is_named:
            if not (far and (_drifts(near, far) or (are_clips and len(far) < _LEAST_LAGS))):
                continue
            cut = min(0.5, max(0.1, 3 * median(near)))  # to another scene
            kept = [change <= cut for change in near]
        crossings = [samples[one].split != samples[other].split for one, other in links]
        # A split that the dataset has cut in time stands, unless other videos can take its place.
        is_cut_in_time = sum(crossings) <= 2 and not (is_named and whole)
        for n, link in enumerate(links):
            ends_stretch = n * _STRETCHES // len(run) != (n + 1) * _STRETCHES // len(run)
            if kept[n] and not (is_cut_in_time and crossings[n]) and (whole or not ends_stretch):
                yield link


def _numbered_series(samples: Sequence[Sample]) -> Iterator[tuple[bool, list[int]]]:
    """Whether each series of one name, folder and size is named as a video, and its images."""
    by_start = defaultdict(list)
    for position, sample in enumerate(samples):
        name = _ROBOFLOW_SUFFIX.sub("", plain_name(sample.image.stem))
        if (start := name.rstrip("0123456789")) != name:
            frame = int(name[len(start) :]), position
            by_start[start, sample.image.parts[:-1], sample.size].append(frame)
    across_splits = defaultdict(list)
    for (start, folders, size), frames in by_start.items():
        place = tuple(folder for folder in folders if not split_named(folder))
        across_splits[start, place, size].append(frames)
    for (start, _, _), parts in across_splits.items():
        is_named = bool(_VIDEO.search(start) and not _VIDEO_NUMBER.search(start))
        numbers = [number for frames in parts for number in {number for number, _ in frames}]
        # Splits that each count from the beginning hold different videos.
        if len(set(numbers)) == len(numbers):
            parts = [[frame for frames in parts for frame in frames]]
        for frames in parts:
            yield is_named, [position for _, position in sorted(frames)]


def _changes(samples: Sequence[Sample], run: list[int], lag: int) -> list[float]:
    """One minus the correlation of each image with the one that is `lag` places later."""
    looks = [facts.appearance for n in run if (facts := samples[n].facts) and facts.appearance]
    if len(looks) < len(run) or len(run) <= _LAG:
        return []
    vectors = np.stack([_unit_vector(look) for look in looks])
    return (1 - (vectors[lag:] * vectors[:-lag]).sum(axis=1)).tolist()


def _drifts(near: list[float], far: list[float]) -> bool:
    return len(far) >= _LEAST_LAGS and median(near) < 0.6 * median(far)


def are_of_one_video(*files: str) -> bool:
    """Whether these file names differ only in a frame's number."""
    stems = (plain_name(file.rpartition("/")[2].rpartition(".")[0]) for file in files)
    start, *others = {_ROBOFLOW_SUFFIX.sub("", stem).rstrip("0123456789") for stem in stems}
    return not others and bool(_VIDEO.search(start))
