"""Each class can be learned and scored, and none looks like a slip of the keyboard."""

from collections import defaultdict

from ..description import DETECTION, TRAIN, Dataset, count_classes
from ..names import BACKGROUND, loose
from ..problems import ERROR, WARNING, Problems, listing


def check_coverage(dataset: Dataset, problems: Problems) -> None:
    # Between outlines lies the background class, which no label names.
    painted = dataset.task != DETECTION and dataset.has_masks
    named = [name for name in dataset.classes if not (painted and loose(name) == BACKGROUND)]
    for name, samples in dataset.splits().items():
        if not samples[0].labelled:
            continue
        counts = count_classes(samples)
        absent = [each for each in named if not counts[each]]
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


def check_names(dataset: Dataset, problems: Problems) -> None:
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[loose(name)].append(name)
    for names in spellings.values():
        if len(names) > 1:
            summary = f"Separate classes that differ only in spelling: {listing(names)}"
            problems.say(WARNING, summary, "If they are one class, give them one name.")
    if dataset.task == DETECTION and BACKGROUND in spellings:
        summary = f"`{spellings[BACKGROUND][0]}` is a class of objects, and cuts no hole in others"
        problems.say(WARNING, summary, "If it is meant to, export the masks, or COCO's RLE.")
