"""Which image belongs to which split."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from ..errors import DataError
from ..messages import option
from .description import CLASSIFICATION, TRAIN, VAL, Dataset, Sample
from .names import fold, split_named
from .problems import ERROR, NOTE, Problems

VAL_SHARE = 0.2
WHOLE = "all"


def mark_unlabelled_splits(dataset: Dataset) -> None:
    """A split in which no image has a label can be predicted, but not scored."""
    for name, samples in dataset.splits().items():
        labelled = any(sample.instances or sample.mask or sample.label for sample in samples)
        if not labelled and name != TRAIN:
            for sample in samples:
                sample.labelled = False


def ensure_val(dataset: Dataset, problems: Problems) -> None:
    """Without a labelled validation split, move a fifth of train there, chosen by file name."""
    splits = dataset.splits()
    if TRAIN not in splits or (VAL in splits and splits[VAL][0].labelled):
        return
    train = splits[TRAIN]
    val = _choose_val(train, by_class=dataset.task == CLASSIFICATION)
    if not val:
        return
    for sample in splits.get(VAL, []):
        sample.split = "unlabelled"
    for sample in val:
        sample.split = VAL
    dataset.made_val = True
    if TRAIN in dataset.category_ids:
        dataset.category_ids[VAL] = dataset.category_ids[TRAIN]
    problems.say(
        NOTE,
        f"There is no labelled validation split, so {len(val):,} of the {len(train):,} images "
        "were set aside as val, chosen by file name: the same ones on every run",
    )


def require_training_splits(dataset: Dataset, problems: Problems) -> None:
    splits = dataset.splits()
    if TRAIN not in splits:
        problems.say(
            ERROR,
            f"There is no train split, only {' and '.join(splits)}",
            "It can be tested as it is. To train, add labelled images in a folder or file "
            "whose name has the word `train`.",
        )
    elif VAL not in splits or not splits[VAL][0].labelled:
        problems.say(
            ERROR,
            "There are too few labelled images to set one aside for validation",
            "Label at least two different images.",
        )


def select_splits(dataset: Dataset, wanted: Sequence[str]) -> list[str]:
    """The dataset's names for the splits that a user asks for. `all` undoes a made split."""
    if WHOLE in wanted and (dataset.made_val or len(dataset.splits()) == 1):
        merged = (TRAIN, VAL) if dataset.made_val else tuple(dataset.splits())
        for sample in dataset.samples:
            if sample.split in merged:
                sample.split = WHOLE
        dataset.category_ids[WHOLE] = dataset.category_ids.get(merged[0], {})
    present = dataset.splits()
    names = [name if name in present else split_named(name) or name for name in wanted]
    for asked, name in zip(wanted, names, strict=True):
        if name not in present:
            raise DataError(
                f"{dataset.root} has no split called {asked!r}. "
                f"Choose one with {option('split')}: {', '.join(present)}."
            )
    return names


def _rank(sample: Sample) -> float:
    """A number in [0, 1) that depends on the name alone, so new images move no others."""
    # Roboflow names the augmented copies of a photo NAME.rf.HASH; they must stay together.
    name = fold(sample.image.stem).partition(".rf.")[0]
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def _choose_val(samples: list[Sample], by_class: bool) -> list[Sample]:
    ranks = {sample: _rank(sample) for sample in samples}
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
