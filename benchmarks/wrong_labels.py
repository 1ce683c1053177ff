"""How many planted label errors `check --model` ranks in the top tenth.

python -m benchmarks.wrong_labels DATA RUN [--cache predictions.pkl] [--share 0.04] [--seeds 10]

The model predicts once. Each seed then spoils a share of the labels in a copy, with every kind of
error in equal parts, and the review ranks that copy. The top tenth is as many rows as a tenth of
the labelled objects or regions, and an error is found if one of those rows lies on it. The labels
that were wrong already compete with the planted ones.

Splits are reviewed and reported apart, since the model was trained on the right labels of one. The
model never sees a planted label. One that was trained on wrong labels would have learnt some.
"""

import argparse
import copy
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from swin_dense import Predictor
from swin_dense.data.description import Instance, Mask, Sample
from swin_dense.data.label_maps import IGNORE, label_map_record, read_label_map
from swin_dense.evaluation.loop import predictions
from swin_dense.evaluation.review import read_labelled
from swin_dense.images import rle
from swin_dense.tasks import TASKS
from swin_dense.tasks.review import KINDS, LOOSE, MISSING, NO_EVIDENCE, SWAPPED, Suspect
from swin_dense.tasks.segmentation.review import regions_of

LEAST_PLANTED = 0.002  # the least share of a label map's pixels that an error changes


@dataclass(frozen=True)
class Planted:
    kind: str
    image: Path
    is_found_by: Callable[[Suspect], bool]


class Planter:
    """Spoils the labels of `samples` in place. Each method returns None where it cannot."""

    def __init__(self, samples: list[Sample], classes: Sequence[str], seed: int, scratch: Path):
        self.samples, self.classes, self.scratch = samples, list(classes), scratch
        self.random = np.random.default_rng(seed)
        self._objects = [(s, each) for s in samples for each in s.instances if not each.crowd]
        self._used: set[int] = set()  # the ids of the objects or samples that are spoilt already
        self._spoilt: dict[Sample, np.ndarray] = {}  # the changed pixels of label maps

    def plant(self, task: str, count: int) -> list[Planted]:
        """`count` errors, of the kinds in turn. One class cannot be swapped, nor a class loose."""
        kinds = [kind for kind in KINDS if kind != SWAPPED or len(self.classes) > 1]
        kinds = [SWAPPED] if task == "classification" else kinds
        kinds = self.random.permutation(kinds).tolist()
        spoil = getattr(self, task)
        planted: list[Planted] = []
        for number in range(count):
            attempts = (spoil(kinds[number % len(kinds)]) for _ in range(200))
            planted += filter(None, [next(filter(None, attempts), None)])
        return planted

    def _pick(self, items: Sequence[Any]) -> Any:
        return items[int(self.random.integers(len(items)))]

    def _other_class(self, name: str) -> str:
        return self._pick([each for each in self.classes if each != name])

    def classification(self, kind: str) -> Planted | None:
        sample = self._pick(self.samples)
        if id(sample) in self._used:
            return None
        self._used.add(id(sample))
        sample.label = self._other_class(sample.label)
        return Planted(kind, sample.image, lambda _: True)

    def detection(self, kind: str) -> Planted | None:
        """Removes an object, copies its box to an empty place, renames it, or widens its box."""
        sample, chosen = self._pick(self._objects)
        if id(chosen) in self._used:
            return None
        corners, limit = _corners(chosen), np.tile(sample.size, 2)
        sides = np.tile(corners[2:] - corners[:2], 2)
        if kind == NO_EVIDENCE:
            corners += np.tile(
                self.random.uniform(0, limit[:2] - sides[:2] + 1e-6) - corners[:2], 2
            )
            if any(_iou(corners, _corners(each)) > 0.1 for each in sample.instances):
                return None
            sample.instances.append(chosen := Instance(chosen.name))
        elif kind == LOOSE:  # Each side moves out by 10% to 40% of the box, for an IoU near 0.45.
            wider = (corners + sides * self.random.uniform(0.1, 0.4, 4) * [-1, -1, 1, 1]).clip(
                0, limit
            )
            if _iou(corners, wider) > 0.6:  # The image's edge is in the way.
                return None
            corners = wider
        elif kind == SWAPPED:
            chosen.name = self._other_class(chosen.name)
        else:
            sample.instances = [each for each in sample.instances if each is not chosen]
        chosen.box = [*corners[:2], *(corners[2:] - corners[:2])]
        self._used.add(id(chosen))

        def is_found_by(suspect: Suspect) -> bool:
            if kind == MISSING:
                return suspect.label is None and _iou(np.array(suspect.box), corners) >= 0.5
            return suspect.label is not None and _iou(np.array(suspect.box), corners) > 0.99

        return Planted(kind, sample.image, is_found_by)

    def segmentation(self, kind: str) -> Planted | None:
        """Gives a region to its surroundings, copies it elsewhere, renames it, or widens it."""
        sample = self._pick(self.samples)
        index = {name: label for label, name in enumerate(self.classes)}
        labels = read_label_map(label_map_record(sample, index))
        least = LEAST_PLANTED * labels.size
        present = [label for label in np.unique(labels).tolist() if label != IGNORE]
        regions = [(label, each) for label in present for each in regions_of(labels == label)]
        regions = [(label, each) for label, each in regions if each.pixels.sum() >= least]
        if not regions:
            return None
        label, patch = self._pick(regions)
        height, width = labels.shape
        if kind == NO_EVIDENCE:
            x, y = self.random.integers(np.subtract((width, height), patch.pixels.shape[::-1]) + 1)
            patch = replace(patch, x=int(x), y=int(y))
        changed = patch.within(0, 0, width, height)
        distance = cv2.distanceTransform((~changed).view(np.uint8), cv2.DIST_L2, 3)
        if kind == SWAPPED:
            label = index[self._other_class(self.classes[label])]
        elif kind == LOOSE:  # The outline moves out by a quarter of the region's size.
            changed = distance <= np.sqrt(changed.sum()) / 4
        elif kind == MISSING:
            around = labels[(distance > 0) & (distance < 3) & (labels != IGNORE)]
            label = int(np.bincount(around).argmax()) if len(around) else label
        changed = changed & (labels != label) & (labels != IGNORE)
        spoilt = self._spoilt.setdefault(sample, np.zeros_like(changed))
        if changed.sum() < least or (spoilt & changed).any():
            return None
        spoilt |= changed
        path = self.scratch / f"{id(sample)}.png"
        Image.fromarray(np.where(changed, np.uint8(label), labels)).save(path, compress_level=1)
        sample.mask = Mask(path, names=dict([*enumerate(self.classes), (IGNORE, None)]))

        def is_found_by(suspect: Suspect) -> bool:
            assert suspect.pixels is not None
            return bool(changed[rle.decode(suspect.pixels)].mean() >= 0.5)

        return Planted(kind, sample.image, is_found_by)


def _corners(instance: Instance) -> np.ndarray:
    assert instance.box is not None
    x, y, width, height = instance.box
    return np.array([x, y, x + width, y + height], float)


def _iou(first: np.ndarray, second: np.ndarray) -> float:
    shared = (np.minimum(first, second)[2:] - np.maximum(first, second)[:2]).clip(0).prod()
    return shared / (sum((box[2:] - box[:2]).prod() for box in (first, second)) - shared)


def _review(task: str, classes: Sequence[str], samples: list[Sample], results: dict) -> Any:
    reviewer = TASKS[task].reviewer(classes)
    for sample in samples:
        reviewer.process(sample, results[sample.image])
    return reviewer


def count_found(
    task: str,
    classes: Sequence[str],
    samples: list[Sample],
    results: dict,
    share: float,
    seeds: range,
) -> tuple[int, Counter[str], Counter[str]]:
    """The number of labels, and by kind the errors that were planted and that were found."""
    labels = _review(task, classes, samples, results).labels
    planted: Counter[str] = Counter()
    found: Counter[str] = Counter()
    for seed in seeds:
        spoilt = copy.deepcopy(samples)
        with tempfile.TemporaryDirectory() as scratch:
            planter = Planter(spoilt, classes, seed, Path(scratch))
            errors = planter.plant(task, max(1, round(share * labels)))
            top = _review(task, classes, spoilt, results).evaluate()[: labels // 10]
        for error in errors:
            planted[error.kind] += 1
            found[error.kind] += any(s.image == error.image and error.is_found_by(s) for s in top)
    return labels, planted, found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("--cache", type=Path, help="a pickle of the predictions, made if missing")
    parser.add_argument("--share", type=float, default=0.04, help="of the labels to spoil")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.cache and args.cache.exists():
            task, classes, results = pickle.loads(args.cache.read_bytes())
            samples = read_labelled(args.data, Path(scratch), task=task, classes=classes).samples
        else:
            predictor = Predictor(args.model)
            task, classes = predictor.task, predictor.class_names
            samples = read_labelled(args.data, Path(scratch), task=task, classes=classes).samples
            keywords = TASKS[task].reviewer(classes).predict_keywords
            pairs = predictions(predictor, samples, lambda sample: sample.image, **keywords)
            results = {sample.image: result for sample, result in pairs}
            if args.cache:
                args.cache.write_bytes(pickle.dumps((task, classes, results)))
        print(
            "| split | labels |", " | ".join(KINDS), "| all |\n" + "|---" * (len(KINDS) + 3) + "|"
        )
        for split in dict.fromkeys(sample.split for sample in samples):
            own = [sample for sample in samples if sample.split == split]
            labels, planted, found = count_found(
                task, classes, own, results, args.share, range(args.seeds)
            )
            counts = [*((found[k], planted[k]) for k in KINDS), (found.total(), planted.total())]
            cells = [f"{hits / total:.0%} of {total}" if total else "" for hits, total in counts]
            print(f"| {split} | {labels} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
