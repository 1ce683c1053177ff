"""What a reading leaves unexplained. A few strays are named; more than that stop the run."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ...errors import DataError
from ..description import TEST, VAL, Dataset, Sample
from ..folder import Folder
from ..mask_content import MASK, look_at_some
from ..names import fold, holds_labels, says_unlabelled, shows_pictures, split_named
from ..problems import NOTE, WARNING, Kind
from .choices import is_many, path_for
from .unread import Unread, find_unread, image_stem

_NOT_LABELLED = Kind(
    WARNING,
    "Images that no label file mentions, which are left out",
    "If they show nothing of interest, save an empty label for each to use them as background.",
)
_PICTURES = Kind(NOTE, "Masks and pictures of labels that are not read")
_MOST_LINES = 6


def account_for_files(dataset: Dataset, folder: Folder) -> None:
    """A split's folder without labels is added, to be predicted. Other images are left out."""
    labelled = [sample for sample in dataset.samples if sample.source is not sample.image]
    explained = folder.explained | {s.image for s in dataset.samples} | {s.source for s in labelled}
    named = {fold(sample.image.stem) for sample in labelled}
    splits, strays = set(dataset.splits()), []
    for image in folder.images if not folder.chosen else ():
        if image in explained:
            continue
        split = folder.split_of(image)
        if image in folder.pictures or _among_labels(image, named, folder):
            folder.problems.add(_PICTURES, image)
        elif split and split not in splits:
            dataset.samples.append(Sample(image, image, split, labelled=False))
        else:
            strays.append(image)

    # Unread files matter where they may be the labels of images that have none.
    unread = find_unread(folder, explained)
    bare = [sample for sample in dataset.samples if sample.source is sample.image]
    stems = {fold(image.stem) for image in [*strays, *(s.image for s in bare if s.split != TEST)]}
    stems -= named
    has_bare_val = VAL not in splits and any(sample.split == VAL for sample in bare)
    missed = [
        each
        for each in unread
        if is_many(sum(image_stem(file, folder) in stems for file in each.files), len(labelled))
        or (has_bare_val and any(_is_of_val(file, folder) for file in each.files))
    ]
    unsaid = sum(not any(map(says_unlabelled, folder.folders(image))) for image in strays)
    too_many = is_many(unsaid, unsaid + len(dataset.samples))
    if (too_many or missed) and not (folder.settled or folder.legacy):
        raise _unexplained(dataset, labelled, strays, unread, folder)
    for image in strays:
        folder.problems.add(_NOT_LABELLED, image)
    for each, line in zip(unread, describe_unread(unread, folder), strict=False):
        claims = each.are_images or any(image_stem(file, folder) in stems for file in each.files)
        folder.problems.say(
            WARNING if claims or each in missed else NOTE, f"Not read: {line.rstrip('.')}"
        )


def describe_unread(unread: list[Unread], folder: Folder) -> list[str]:
    lines = []
    for each in unread[:_MOST_LINES]:
        more = f" and {len(each.files) - 1:,} more" if len(each.files) > 1 else ""
        lines.append(f"{folder.name(each.files[0])}{more}: {each.what}. {each.remedy}")
    return lines


def describe_images(images: Iterable[Path], folder: Folder, what: str = "images") -> list[str]:
    """A line for each folder, the largest first."""
    by_folder = defaultdict(list)
    for image in images:
        by_folder[image.parent].append(image)
    lines = []
    for place in sorted(by_folder, key=lambda each: -len(by_folder[each]))[:_MOST_LINES]:
        files = by_folder[place]
        looks = " that look like masks" if look_at_some(files).kind == MASK else ""
        lines.append(f"{folder.name(place)}: {len(files):,} {what}{looks}, such as {files[0].name}")
    return lines + ["..."] * (len(by_folder) > _MOST_LINES)


def _among_labels(image: Path, stems: set[str], folder: Folder) -> bool:
    names = folder.folders(image)
    if shows_pictures(image.stem) and holds_labels(image.stem):  # LabelMe's label_viz.png
        return True
    return any(map(shows_pictures, names)) or (
        any(map(holds_labels, names)) and fold(image.stem) in stems
    )


def _is_of_val(file: Path, folder: Folder) -> bool:
    return (folder.split_of(file) or split_named(file.stem)) == VAL


def _unexplained(
    dataset: Dataset,
    labelled: list[Sample],
    strays: list[Path],
    unread: list[Unread],
    folder: Folder,
) -> DataError:
    images, labels = [s.image for s in dataset.samples], [s.source for s in labelled]
    settled = dict(labels=path_for(labels, images[:1] + strays[:1]) if labels else folder.root)
    lines = [
        f"{folder.root} reads as {dataset.format}, with {len(labelled):,} labelled images. "
        "That leaves unexplained:",
        *(f"  {line}" for line in describe_images(strays, folder, "unlabelled images")),
        *(f"  {line}" for line in describe_unread(unread, folder)),
    ]
    lost = [image for image in images if not image.exists()]
    if is_many(len(lost), len(images)):
        lines += [f"The labels name {len(lost):,} images that are missing, such as {lost[0].name}."]
        return DataError("\n".join([*lines, "If these are the images, give them those names."]))
    lines += [
        "Add their labels, or move them out of the folder. To leave them out, name the labels "
        "(training and testing take the same options):",
        f"  {folder.command(**settled)}",
    ]
    stems = {fold(image.stem) for image in images}
    if twins := [image for image in strays if fold(image.stem) in stems]:
        lines += ["If the labels belong to the other images of the same names:"]
        lines += [f"  {folder.command(images=path_for(twins, images), **settled)}"]
    return DataError("\n".join(lines))
