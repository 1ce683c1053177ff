"""Which image belongs to which split."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from os.path import commonprefix

from ..errors import DataError
from ..messages import option
from .description import CLASSIFICATION, TEST, TRAIN, VAL, Dataset, Sample
from .names import fold, split_named, words
from .problems import ERROR, NOTE, WARNING, Kind, Problems

VAL_SHARE = 0.2
WHOLE = "all"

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
_MOST_TRIES = 40  # photos that are tried for each class that a side lacks

_ON_BOTH_SIDES = Kind(
    WARNING,
    "Images named as slices or copies of a photo that is also in train, which flatters the scores",
    "Keep all pieces of a photo in one split.",
)
_SHORT_SPLITS = {"tr": TRAIN, "ts": TEST, "te": TEST}
_HELD_OUT = Kind(
    WARNING,
    "Images whose names suggest a val or test split, and which are mixed with train",
    "To hold them out, move them into a folder called val or test, or list them in val.txt.",
)


def mark_unlabelled_splits(dataset: Dataset) -> None:
    """A split in which no image has a label can be predicted, but not scored."""
    for name, samples in dataset.splits().items():
        labelled = any(sample.instances or sample.mask or sample.label for sample in samples)
        if not labelled and name != TRAIN:
            for sample in samples:
                sample.labelled = False


def lacks_val(dataset: Dataset) -> bool:
    splits = dataset.splits()
    return TRAIN in splits and not (VAL in splits and splits[VAL][0].labelled)


def make_val(dataset: Dataset, problems: Problems, *, legacy: bool = False) -> None:
    """Move about a fifth of train to val, chosen by file name."""
    splits = dataset.splits()
    train = splits.get(TRAIN, [])
    by_class = dataset.task == CLASSIFICATION
    val = _legacy_val(train, by_class) if legacy else _choose_val(train, problems)
    if not val:
        if train:
            summary = "There are too few labelled images to set one aside for validation"
            problems.say(ERROR, summary, "Label at least two different images.")
        return
    _note_held_out_names(train, problems)
    for sample in splits.get(VAL, []):
        sample.split = "unlabelled"
    for sample in val:
        sample.split = VAL
    if TRAIN in dataset.category_ids:
        dataset.category_ids[VAL] = dataset.category_ids[TRAIN]
    problems.say(
        NOTE,
        f"There is no labelled validation split, so {len(val):,} of the {len(train):,} images "
        "were set aside as val, chosen by file name: the same ones on every run",
    )


def _note_held_out_names(train: list[Sample], problems: Problems) -> None:
    """As in `train_1.png` with `test_1.png`, or `imagesTr` with `imagesTs`."""
    named = defaultdict(list)
    for sample in train:
        above, name = sample.image.parent.name, sample.image.stem
        ending = _SHORT_SPLITS.get("".join(words(above)[-1:]))
        named[ending or (not name[0].isdigit() and split_named(name))].append(sample)
    for sample in named[VAL] + named[TEST] if named[TRAIN] else ():
        problems.add(_HELD_OUT, sample)


def require_train(dataset: Dataset, problems: Problems) -> None:
    splits = [name for name, own in dataset.splits().items() if name != TRAIN or own[0].labelled]
    if TRAIN not in splits:
        problems.say(
            ERROR,
            f"There is no labelled train split, only {' and '.join(splits)}",
            "It can be tested as it is. To train, add labelled images in a folder or file "
            "whose name has the word `train`.",
        )


def select_splits(dataset: Dataset, wanted: Sequence[str]) -> list[str]:
    """The dataset's names for the splits that a user asks for. `all` is one that was never cut."""
    present = list(dataset.splits())
    if WHOLE in wanted and (lacks_val(dataset) or len(present) == 1):
        dataset.category_ids[WHOLE] = dataset.category_ids.get(present[0], {})
        for sample in dataset.splits()[present[0]]:
            sample.split = WHOLE
    present = list(dict.fromkeys([*dataset.splits(), *([VAL] if lacks_val(dataset) else [])]))
    names = [name if name in present else split_named(name) or name for name in wanted]
    for asked, name in zip(wanted, names, strict=True):
        if name not in present:
            raise DataError(
                f"{dataset.root} has no split called {asked!r}. "
                f"Choose one with {option('split')}: {', '.join(present)}."
            )
    return names


def find_leaks(dataset: Dataset, problems: Problems) -> None:
    """In splits that the dataset states. Names that all share one beginning say nothing."""
    photos = _photo_names(dataset.samples)
    pieces = {s: name for s, name in photos.items() if name != fold(s.image.stem)}
    trained = {name for sample, name in pieces.items() if sample.split == TRAIN}
    for sample, name in pieces.items() if len(trained) > 1 else ():
        if sample.split != TRAIN and name in trained and _plain_name(sample) != name:
            problems.add(_ON_BOTH_SIDES, sample)


def _plain_name(sample: Sample) -> str:
    """Roboflow names the augmented copies of a photo NAME.rf.HASH."""
    return fold(sample.image.stem).partition(".rf.")[0]


def _photo_names(samples: list[Sample]) -> dict[Sample, str]:
    """For each image, the name of the photo that it was cut or copied from."""
    names, grids = {}, defaultdict(list)
    for sample in samples:
        name = names[sample] = _plain_name(sample)
        if "_" not in name and "-" not in name:
            continue
        name = re.sub(r"_(jpe?g|png|tiff?)$", "", name)  # Roboflow again
        piece = _PIECE.search(name)
        if not piece and (corners := _CORNERS.search(name)):
            x0, y0, x1, y1 = map(int, corners.groups())
            piece = corners if x0 < x1 and y0 < y1 else None
        if piece:
            names[sample] = name[: piece.start()] or name
        elif cell := _GRID.search(name):
            grids[name[: cell.start()]].append((sample, int(cell[1]), int(cell[2])))
    for name, cells in grids.items():
        # Two numbers are a place in a photo if they fill most of a grid, or are pixel offsets.
        rows, columns = {cell[1] for cell in cells}, {cell[2] for cell in cells}
        fills = max(min(rows), min(columns)) <= 1 and len(cells) > len(rows) * len(columns) / 2
        if min(len(rows), len(columns)) == 1 and len(cells) > _LONGEST_STRIP:
            continue  # numbered images with one ending, such as nnU-Net's `case_007_0000`
        if len(cells) > 1 and (fills or math.gcd(*rows, *columns) >= _LEAST_STRIDE):
            names.update((sample, name) for sample, _, _ in cells)
    return names


def _rank(name: str) -> float:
    """A number in [0, 1) that depends on the name alone, so new images move no others."""
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


@dataclass(eq=False)
class _Photo:
    samples: list[Sample]
    classes: list[str | None]  # None: every photo, so that neither side is empty
    in_val: bool


class _Sides:
    """Photos on two sides, and what it costs that a side lacks a class."""

    def __init__(self, photos: list[_Photo]) -> None:
        self.showing: dict[str | None, list[_Photo]] = defaultdict(list)
        for photo in photos:
            for name in photo.classes:
                self.showing[name].append(photo)
        self._in_val = Counter(name for photo in photos if photo.in_val for name in photo.classes)

    def cost(self, name: str | None) -> int:
        """A class that cannot be learned is worse than one that cannot be scored."""
        total, in_val = len(self.showing[name]), self._in_val[name]
        cost = 1000 if in_val == total else int(in_val == 0 and total > 1)
        return cost if name else 10**7 * bool(cost)

    def move(self, photo: _Photo) -> int:
        """Put a photo on the other side, and return the change in cost."""
        before = sum(map(self.cost, photo.classes))
        photo.in_val = not photo.in_val
        for name in photo.classes:
            self._in_val[name] += 1 if photo.in_val else -1
        return sum(map(self.cost, photo.classes)) - before

    def improve(self, name: str | None, moves: int, so_far: int = 0) -> bool:
        """Lower the cost by moving a photo of this class, and others to make up for that."""
        for photo in islice(self.showing[name], _MOST_TRIES if so_far == 0 else _MOST_TRIES // 8):
            change = so_far + self.move(photo)
            harmed = next((other for other in photo.classes if self.cost(other)), name)
            if change < 0 or (
                moves > 1 and self.cost(harmed) and self.improve(harmed, moves - 1, change)
            ):
                return True
            self.move(photo)
        return False


def _choose_val(samples: list[Sample], problems: Problems) -> list[Sample]:
    photos = _photos(samples, problems)
    if len(photos) < 2:
        return []
    sides = _Sides(photos)
    rarest_first = sorted(sides.showing, key=lambda name: (len(sides.showing[name]), name or ""))
    for moves in (1, 3):
        while sum(sides.improve(name, moves) for name in rarest_first if sides.cost(name)):
            pass
    # In a small dataset chance, or the rare classes, may have taken far more than a fifth.
    size = sum(len(photo.samples) for photo in photos if photo.in_val)
    for photo in reversed(photos):
        if photo.in_val and size > len(samples) / 3:
            if sides.move(photo) > 0:
                sides.move(photo)
            else:
                size -= len(photo.samples)
    return [sample for photo in photos if photo.in_val for sample in photo.samples]


def _photos(samples: list[Sample], problems: Problems) -> list[_Photo]:
    """The images grouped by the photo that they show, in the order of their ranks."""
    names = _photo_names(samples)
    shown = {(name, each) for sample, name in names.items() for each in _learned(sample)}
    is_hopeless = len(shown) == len({each for _, each in shown})  # no class is in two photos
    if is_hopeless and len(set(names.values())) < len(set(map(_plain_name, samples))):
        problems.say(
            WARNING,
            "The images are named as pieces of one photo for each class, which train and val share",
            "If they are, the scores will flatter: add other photos, or a val split of your own.",
        )
        names = {sample: _plain_name(sample) for sample in samples}
    groups = defaultdict(list)
    for sample, name in names.items():
        # Whole images of one name in two folders are two photos.
        groups[name, sample.image.parent if name == fold(sample.image.stem) else None].append(
            sample
        )
    cut = {name for name, parent in groups if parent is None}
    for name, parent in [key for key in groups if key[1] and key[0] in cut]:
        groups[name, None] += groups.pop((name, parent))  # the photo itself, beside its pieces
    repeated = Counter(name for name, _ in groups)
    depth = len(commonprefix([parent.parts for _, parent in groups if parent]))  # noqa: RUF071 (parts)
    ranked = []
    for (name, parent), group in groups.items():
        rank = _rank(f"{parent.parts[depth:]}{name}" if parent and repeated[name] > 1 else name)
        classes = {each for sample in group for each in _learned(sample)}
        ranked.append((rank, _Photo(group, [None, *sorted(classes)], rank < VAL_SHARE)))
    return [photo for _, photo in sorted(ranked, key=lambda pair: pair[0])]


def _learned(sample: Sample) -> list[str]:
    if sample.instances:
        return [instance.name for instance in sample.instances if not instance.crowd]
    return sample.class_names()


def _legacy_val(samples: list[Sample], by_class: bool) -> list[Sample]:
    """The first release's choice. Its runs are resumed and scored on it, so it must not change."""
    ranks = {sample: _rank(_plain_name(sample)) for sample in samples}
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.label if by_class else None].append(sample)
    val = []
    for group in groups.values():
        # Each side needs an image that shows something.
        showing = {ranks[sample] for sample in group if sample.instances}
        order = sorted(showing if len(showing) > 1 else {ranks[sample] for sample in group})
        if len(order) == 1:
            val += group[1::5] if len({sample.image for sample in group}) > 1 else []
            continue
        kept = showing if len(showing) == 1 else {order[-1]}
        first = next(rank for rank in order if rank not in kept)
        val += [
            sample
            for sample in group
            if ranks[sample] == first or (ranks[sample] < VAL_SHARE and ranks[sample] not in kept)
        ]
    return val
