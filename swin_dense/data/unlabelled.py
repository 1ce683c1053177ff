"""Images and splits without labels. What nobody has labelled is not taken for background."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from ..errors import DataError
from ..messages import option
from .description import DETECTION, TRAIN, VAL, Dataset, Sample
from .layout import is_many
from .problems import NOTE, WARNING, Kind, Problems, listing
from .split_record import Split

AS_BACKGROUND, SKIP = "background", "skip"
UNLABELLED_SPLIT = "unlabelled"
_LEAST_IMAGES = 3

_BACKGROUND = Kind(NOTE, "Images without labels, which are taken to show no object")
_SKIPPED = Kind(NOTE, "Images without labels, which are left out")


def mark_unlabelled_splits(dataset: Dataset) -> None:
    """A split in which no image has a label can be predicted, but not scored."""
    for name, samples in dataset.splits().items():
        if name != TRAIN and not any(s.instances or s.mask or s.label for s in samples):
            for sample in samples:
                sample.labelled = False


def states_no_val(dataset: Dataset) -> bool:
    splits = dataset.splits()
    return TRAIN in splits and not (VAL in splits and splits[VAL][0].labelled)


def settle_unlabelled(
    dataset: Dataset,
    choice: str | None,
    needed: Collection[str],
    earlier: Split,
    problems: Problems,
) -> None:
    """Keep as background, or leave out, the images of the `needed` splits that have no labels.

    Without a `choice`, a few that the labels list are background, a few that they do not mention
    are left out, and many stop the run. Those that an `earlier` run used stay background.
    """
    if dataset.task != DETECTION:
        return
    samples = [sample for sample in dataset.samples if sample.split in needed and sample.labelled]
    splits = {sample.split for sample in samples}
    unmentioned = [sample for sample in dataset.unmentioned if sample.split in splits]
    empty = [s for s in samples if not (s.instances or s.ignored or s.background)]
    if choice is None and not problems.has_errors:  # unreadable labels leave images empty too
        doubtful = [sample for sample in empty if not earlier.side_of(sample.image)]
        given = dataset.location.given
        if not (given.get("labels") or Path(given.get("data") or "").is_file()):
            doubtful += unmentioned  # whoever names the label files means those images only
        _refuse_many(dataset, doubtful, samples + unmentioned)
    if choice == SKIP:
        left_out = set(empty)
        dataset.samples = [sample for sample in dataset.samples if sample not in left_out]
    elif choice == AS_BACKGROUND:
        dataset.samples += unmentioned
    for sample in empty:
        if choice or sample.label_file is None:
            problems.add(_SKIPPED if choice == SKIP else _BACKGROUND, sample)
    not_mentioned = Kind(
        WARNING,
        "Images that no label file mentions, which are left out",
        f"If they show no object, give {option('unlabelled', AS_BACKGROUND)}.",
    )
    kind = {None: not_mentioned, SKIP: _SKIPPED, AS_BACKGROUND: _BACKGROUND}[choice]
    for sample in unmentioned:
        problems.add(kind, sample)


def _refuse_many(dataset: Dataset, doubtful: list[Sample], samples: list[Sample]) -> None:
    """Many is at least 3 images, and over a fifth of all or over half of one split."""
    sizes, counts = (Counter(sample.split for sample in each) for each in (samples, doubtful))
    in_one = any(count >= _LEAST_IMAGES and count > sizes[n] / 2 for n, count in counts.items())
    if in_one or is_many(len(doubtful), len(samples)):
        command = dataset.location.command
        raise DataError(
            f"{len(doubtful):,} of the {len(samples):,} images in {dataset.root} have no labels: "
            f"{listing([sample.image.name for sample in doubtful], 3)}.\n"
            f"Say what they are. Training and testing take {option('unlabelled')} too.\n"
            f"If they show no object:\n  {command(unlabelled=AS_BACKGROUND)}\n"
            f"If they are not labelled yet:\n  {command(unlabelled=SKIP)}"
        )
