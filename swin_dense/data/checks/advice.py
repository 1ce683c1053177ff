"""What a sound dataset may still lack, and the options that it calls for."""

import re
from collections import defaultdict

from ...messages import option
from ..description import DETECTION, TRAIN, Dataset, count_classes, most_objects
from ..names import loose, words
from ..problems import ERROR, WARNING, Kind, Problems, listing

_DEFAULT_MAX_DETS = 100
_SIDES = {"left", "right", "lh", "rh", "links", "rechts", "gauche", "droite"}
_SIDES |= {"izquierda", "izquierdo", "derecha", "derecho"}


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
    most = most_objects(dataset.samples)
    if dataset.task == DETECTION and most > _DEFAULT_MAX_DETS:
        summary = f"An image has {most:,} objects; only {_DEFAULT_MAX_DETS} are found and scored"
        remedy = f"Train and test with {option('max_dets', -(-most // 100) * 100)}."
        problems.add(Kind(WARNING, summary, remedy, "max_dets", most))


def _has_a_side(name: str) -> bool:
    return bool(_SIDES & set(words(name)) or re.search("[左右]|^[LR][_ -]|[_ -][LR]$", name))
