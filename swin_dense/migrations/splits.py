"""The split of a run by a release that stored none."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..data import twins
from ..data.description import MAX_DECODED_IMAGES, MAX_IMAGE_PIXELS, TRAIN, VAL, Sample
from ..data.split_record import Split, SplitEntry, entries_of, relative_names
from ..data.val_choice import VAL_SHARE, Group, choose_val, learned_classes, rank
from ..errors import DataError
from ..images.probing import probe_image


def split_of_old_run(work_dir: Path | None, trained_with: Mapping[str, Any]) -> Split:
    """From the files that the run prepared in `work_dir`, or else by its release's rule.

    `trained_with` is that record of the run's config.
    """
    if not any(trained_with.get(key) for key in ("data", "images", "labels")):
        return Split()
    folders = Path(work_dir, "prepared").glob("train-*") if work_dir else ()
    listed = [image for folder in sorted(folders) for image in _listed_images(folder)]
    if not listed:
        return _SplitByRule(first_release=bool(trained_with.get("legacy", True)))
    entries, thorough = [], len(listed) <= MAX_DECODED_IMAGES
    for entry, path in listed:
        # An image that has moved is known by its name and size, until a run meets it again.
        with suppress(DataError):
            facts = probe_image(path, MAX_IMAGE_PIXELS, thorough=thorough, hashed=True)
            entry = replace(entry, content_hash=facts.content_hash, appearance=facts.appearance)
        entries.append(entry)
    return Split(entries)


def _listed_images(folder: Path) -> list[tuple[SplitEntry, Path]]:
    try:
        found = [
            (side, str(each.get("file_name") or each["image"]), (each["width"], each["height"]))
            for side in (TRAIN, VAL)
            for content in [json.loads((folder / f"{side}.json").read_bytes())]
            for each in content.get("images") or content["samples"]
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
    names = relative_names(path for _, path, _ in found)
    return [
        (SplitEntry(name, side, size), Path(path))
        for name, (side, path, size) in zip(names, found, strict=True)
    ]


@dataclass(frozen=True, repr=False)
class _SplitByRule(Split):
    """Takes the dataset that it meets for the one that the run was trained on."""

    first_release: bool = False

    def recall(self, samples: Sequence[Sample], uncut: Sequence[Sample]) -> list[SplitEntry]:
        val = _first_releases_val(uncut) if self.first_release else _second_releases_val(uncut)
        sides = {sample: sample.split for sample in samples if sample.split in (TRAIN, VAL)}
        sides.update({sample: VAL if sample in val else TRAIN for sample in uncut})
        entries = zip(entries_of(list(sides)), sides.values(), strict=True)
        return [replace(entry, side=side) for entry, side in entries]


def _first_releases_val(samples: Sequence[Sample]) -> set[Sample]:
    ranks = {sample: rank(twins.plain_name(sample.image.stem)) for sample in samples}
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.label].append(sample)
    val = []
    for group in groups.values():
        # Each side needs an image that shows something.
        showing = {ranks[sample] for sample in group if sample.instances}
        order = sorted(showing if len(showing) > 1 else {ranks[sample] for sample in group})
        if len(order) == 1:
            val += group[1::5] if len({sample.image for sample in group}) > 1 else []
            continue
        kept = showing if len(showing) == 1 else {order[-1]}
        first = next(each for each in order if each not in kept)
        val += [
            sample
            for sample in group
            if ranks[sample] == first or (ranks[sample] < VAL_SHARE and ranks[sample] not in kept)
        ]
    return set(val)


def _second_releases_val(samples: Sequence[Sample]) -> set[Sample]:
    """Today's choice, among groups that were made by file name alone."""
    for slices in (True, False):
        photos = defaultdict(list)
        for sample, name in zip(samples, twins.photo_names(samples, slices=slices), strict=True):
            photos[name].append(sample)
        shown = [name for group in photos.values() for name in learned_classes(group)]
        if len(set(shown)) < len(shown):  # a class is in two photos
            break
    return choose_val(Group(group, name) for name, group in photos.items())
