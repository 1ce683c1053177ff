"""Which image is trained on and which is scored. Twins share a side, which they keep for good."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..images.probing import ImageFacts
from ..messages import option
from . import twins
from .description import TRAIN, VAL, Sample
from .problems import ERROR, NOTE, WARNING, Kind, Problems
from .split_record import SplitEntry
from .val_choice import Group, choose_val, learned_classes

WHOLE = "all"
_LEAST_TRAIN_LEFT = 0.25  # of a stated train, once val's twins have left it

_TWINS = "copies, slices of one photo or frames of one video"
_LEAVES_TRAIN = Kind(
    WARNING, f"Images that leave train, as they have twins in val ({_TWINS})", "Val stays as it is."
)
_LEAVES_VAL = Kind(WARNING, "Images that leave val, as an earlier run was trained on their twins")
_KEEPS_SIDE = Kind(NOTE, "Images that keep the side that they had in the earlier run")
_MODELS_IN_TRAIN = Kind(NOTE, "Images with a model's unedited labels, which are never in val")
_TRAINED_ON = Kind(
    WARNING, f"Images that are not scored, as the model was trained on them or twins ({_TWINS})"
)
_MODELS_NOT_SCORED = Kind(WARNING, "Images that are not scored, as a model made their labels")
_TWIN_IN_TRAIN = Kind(
    WARNING,
    f"Images outside train and val that have twins in train ({_TWINS})",
    "`test` skips them.",
)
_ONE_PHOTO = Kind(
    WARNING,
    "Each class is in one photo or video only, so train and val get different parts of it",
    "The scores will flatter. Add other photos or videos.",
)
_ONE_PICTURE = Kind(
    WARNING, "Val's images are copies of those in train, so the scores say nothing of new images"
)


@dataclass
class Relations:
    """How `samples` are related to each other and to the images of an `earlier` run.

    Positions count the samples first, and then the earlier entries.
    """

    samples: Sequence[Sample]
    earlier: Sequence[SplitEntry]

    @cached_property
    def names(self) -> list[str]:
        return twins.photo_names(self.samples)

    @cached_property
    def _similar(self) -> tuple[list[twins.Link], list[twins.Link]]:
        known: list[ImageFacts | SplitEntry] = [s.facts for s in self.samples if s.facts]
        known += self.earlier
        hashes, looks = [each.content_hash for each in known], [each.appearance for each in known]
        return twins.similar_pictures(hashes, looks)

    @property
    def copies(self) -> list[twins.Link]:
        return self._similar[0]

    @property
    def scenes(self) -> list[twins.Link]:
        return self._similar[1]

    def twin_links(self, *, whole: bool = True) -> list[twins.Link]:
        """Unless `whole`, a photo's slices and a video's stretches are independent."""
        names = self.names if whole else twins.photo_names(self.samples, slices=False)
        pieces = twins.pieces_of_photos(self.samples, names)
        # Datasets reuse names, so an image that is no longer there must look alike as well.
        absent = (
            (one, other)
            for one, other in self.scenes
            if one < len(self.samples) <= other
            and twins.are_of_one_video(
                self.samples[one].image.name, self.earlier[other - len(self.samples)].file
            )
        )
        return [*self.copies, *pieces, *twins.frames_of_videos(self.samples, whole=whole), *absent]

    def groups(self, links: Iterable[twins.Link]) -> list[tuple[list[int], set[str]]]:
        """The positions of each group's samples, and the sides that the group had earlier."""
        leaders = twins.connected_groups(len(self.samples) + len(self.earlier), links)
        members, sides = defaultdict(list), defaultdict(set)
        for position, leader in enumerate(leaders[: len(self.samples)]):
            members[leader].append(position)
        for entry, leader in zip(self.earlier, leaders[len(self.samples) :], strict=True):
            sides[leader].add(entry.side)
        return [(positions, sides.get(leader, set())) for leader, positions in members.items()]

    @cached_property
    def kept_sides(self) -> dict[Sample, str | None]:
        """The earlier side of each image that had one. None for val's copies of trained images."""
        if not self.earlier:
            return {}
        by_content = defaultdict(list)
        for entry in self.earlier:
            by_content[entry.content_hash].append(entry)
        kept: dict[Sample, str | None] = {}
        for positions, sides in self.groups(self.copies):
            copies = [self.samples[position] for position in positions if sides]
            is_stated_val = any(sample.split == VAL for sample in copies)
            for sample in copies:
                same = by_content.get(sample.facts.content_hash if sample.facts else "?", [])
                named = [entry for entry in same if entry.names(sample.image)]
                own = {entry.side for entry in named or same}
                if TRAIN in own:
                    kept[sample] = TRAIN
                # A stated val's copies elsewhere were left out, and have no side to keep.
                elif own and (named or sample.split == VAL or not is_stated_val):
                    kept[sample] = None if TRAIN in sides else VAL
        return kept


def split_for_training(
    relations: Relations,
    uncut: Collection[Sample],
    by_model: Collection[Sample],
    problems: Problems,
) -> list[Sample]:
    """Put the samples of train and val on their sides, and return those that get none.

    `uncut` are those whose dataset states no val, and `by_model` have a model's unedited labels.
    """
    samples = relations.samples
    groups = relations.groups(relations.twin_links())
    used = [[n for n in positions if samples[n].split in (TRAIN, VAL)] for positions, _ in groups]
    whole = _has_a_class_in_two([samples[n] for n in positions] for positions in used)
    if not whole and len(parts := relations.groups(relations.twin_links(whole=False))) > len(
        groups
    ):
        problems.add(_ONE_PHOTO)
        groups = parts
    sides = _assign(relations, groups, uncut, by_model)

    stated = [sample for sample in sides if sample.split == TRAIN and sample not in uncut]
    has_lost_train = sum(sides[s] is not None for s in stated) < _LEAST_TRAIN_LEFT * len(stated)
    has_lost_val = VAL not in sides.values() and any(sample.split == VAL for sample in sides)
    if has_lost_train or has_lost_val:
        uncut = set(sides)
        sides = _assign(relations, groups, uncut, by_model)
        if VAL in sides.values():
            cause = f"Most of train has twins in val ({_TWINS})"
            cause = cause if has_lost_train else "None of the stated val can be scored fairly"
            problems.say(WARNING, f"{cause}, so the stated split is not used")
    if VAL not in sides.values() and len(sides) > 1 and _is_one_picture(relations, sides):
        problems.add(_ONE_PICTURE)
        has_val = any(sample.split == VAL for sample in sides)
        sides = {s: s.split if has_val else TRAIN if n % 5 else VAL for n, s in enumerate(sides)}
        sides.update(dict.fromkeys(sides.keys() & by_model, TRAIN))

    _report(relations, groups, sides, uncut, by_model, problems)
    for sample, side in sides.items():
        sample.split = side or sample.split
    return [sample for sample, side in sides.items() if side is None]


def _has_a_class_in_two(groups: Iterable[list[Sample]]) -> bool:
    seen: set[str] = set()
    for group in groups:
        if seen & (shown := learned_classes(group)):
            return True
        seen |= shown
    return False


def _is_one_picture(relations: Relations, samples: Collection[Sample]) -> bool:
    groups = relations.groups(relations.copies)
    return sum(any(relations.samples[n] in samples for n in group) for group, _ in groups) == 1


def _assign(
    relations: Relations,
    groups: list[tuple[list[int], set[str]]],
    uncut: Collection[Sample],
    by_model: Collection[Sample],
) -> dict[Sample, str | None]:
    """Each sample's side, or None if it can have neither."""
    samples, kept = relations.samples, relations.kept_sides
    sides: dict[Sample, str | None] = {}
    undecided: list[int] = []
    for positions, earlier_sides in groups:
        positions = [n for n in positions if samples[n].split in (TRAIN, VAL)]
        new = [samples[n] for n in positions if samples[n] not in kept]
        stated = {s.split for s in new if s not in uncut and s not in by_model}
        if TRAIN in earlier_sides:
            sides.update({s: TRAIN if s.split == TRAIN or s in uncut else None for s in new})
        elif VAL in earlier_sides or VAL in stated:
            # Another dataset's twins do not join a stated val, which would count them twice.
            joins = not any(samples[n].split == VAL and samples[n] not in uncut for n in positions)
            for sample in new:
                is_val = joins if sample in uncut else sample.split == VAL
                sides[sample] = VAL if is_val and sample not in by_model else None
        elif stated or any(sample in by_model for sample in new):
            sides.update(dict.fromkeys(new, TRAIN))
        else:
            undecided += positions
    for sample, side in kept.items():
        if sample.split in (TRAIN, VAL):
            sides[sample] = None if side == VAL and sample in by_model else side
    if undecided:
        sides.update(_cut(relations, groups, set(undecided), sides))
    return {sample: sides[sample] for sample in samples if sample in sides}


def _cut(
    relations: Relations,
    groups: list[tuple[list[int], set[str]]],
    undecided: set[int],
    decided: dict[Sample, str | None],
) -> dict[Sample, str]:
    """Sides for the images that nothing binds. Near views of one scene stay together too."""
    samples = relations.samples
    links = [(positions[0], other) for positions, _ in groups for other in positions[1:]]
    fixed = [
        Group([sample for sample, side in decided.items() if side == each], "", each == VAL)
        for each in (TRAIN, VAL)
    ]
    for scenes in (relations.scenes, []):  # a small dataset may be a single scene
        sides: dict[Sample, str] = {}
        free = []
        for positions, earlier_sides in relations.groups([*links, *scenes]):
            own = [n for n in positions if n in undecided]
            taken = earlier_sides | {decided.get(samples[n]) for n in positions} - {None}
            if own and taken:
                sides.update({samples[n]: TRAIN if TRAIN in taken else VAL for n in own})
            elif own:
                free.append(Group([samples[n] for n in own], min(relations.names[n] for n in own)))
        val = choose_val(free, [group for group in fixed if group.samples])
        sides.update({s: VAL if s in val else TRAIN for group in free for s in group.samples})
        if {TRAIN, VAL} <= {*sides.values(), *decided.values()}:
            break
    return sides


def _report(
    relations: Relations,
    groups: list[tuple[list[int], set[str]]],
    sides: dict[Sample, str | None],
    uncut: Collection[Sample],
    by_model: Collection[Sample],
    problems: Problems,
) -> None:
    kept = relations.kept_sides
    for positions, _ in groups:
        group = [relations.samples[n] for n in positions]
        twins_by_side = {sides.get(sample): sample for sample in reversed(group)}
        for sample in group:
            twin = twins_by_side.get(VAL if sample in sides and sample.split == TRAIN else TRAIN)
            detail = f"a twin of {twin.image}" if twin else ""
            if sample not in sides:
                if twin:
                    problems.add(_TWIN_IN_TRAIN, sample, detail)
            elif sides[sample] is None:
                is_train = sample.split == TRAIN and sample not in kept
                problems.add(_LEAVES_TRAIN if is_train else _LEAVES_VAL, sample, detail)
            elif sample in by_model:
                problems.add(_MODELS_IN_TRAIN, sample)
            elif sides[sample] != sample.split and sample not in uncut:
                problems.add(_KEEPS_SIDE, sample, f"stays in {sides[sample]}")
    new = [side for sample, side in sides.items() if sample in uncut and sample not in kept]
    if kept:
        summary = f"{len(kept):,} images have the side that they had in the earlier run"
        problems.say(NOTE, summary)
    if VAL in new:
        problems.say(
            NOTE,
            f"No validation split is stated for {len(new):,} images, so {new.count(VAL):,} of them "
            "were set aside as val, each with its twins",
        )


def leave_out_of_test(
    relations: Relations, by_model: Collection[Sample], problems: Problems
) -> list[Sample]:
    """The samples that would flatter a model with this history. What it validated on stays."""
    kept, unfair = relations.kept_sides, []
    for positions, sides in relations.groups(relations.twin_links() if relations.earlier else []):
        for sample in (relations.samples[n] for n in positions):
            if sample.labelled and TRAIN in sides and kept.get(sample) != VAL:
                unfair.append((_TRAINED_ON, sample))
            elif sample in by_model:
                unfair.append((_MODELS_NOT_SCORED, sample))
    if len(unfair) == len(relations.samples) and None in kept.values():
        problems.add(_ONE_PICTURE)  # of which training has warned
        unfair = [(kind, sample) for kind, sample in unfair if kept.get(sample, TRAIN)]
    for kind, sample in unfair:
        problems.add(kind, sample)
    if len(unfair) == len(relations.samples) > 0:
        trained = f"To score what it was trained on, give {option('split', TRAIN)}."
        remedy = trained if unfair[0][0] == _TRAINED_ON else "Correct the labels first."
        problems.say(ERROR, f"{unfair[0][0].summary}: all {len(unfair):,}", remedy)
    return [sample for _, sample in unfair]
