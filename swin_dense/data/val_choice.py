"""Choosing about a fifth of the images as val, with each class on both sides where possible."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from .description import Sample

VAL_SHARE = 0.2
_MOST_TRIES = 40  # groups that are tried for each class that a side lacks
_ANY = ""  # a class that every group shows, so that neither side is left empty


@dataclass(eq=False)
class Group:
    """Images that go to one side together."""

    samples: list[Sample]
    name: str
    in_val: bool = False

    @cached_property
    def classes(self) -> list[str]:
        return [_ANY, *sorted(learned_classes(self.samples))]


def learned_classes(samples: Iterable[Sample]) -> set[str]:
    names: set[str] = set()
    for sample in samples:
        objects = [each.name for each in sample.instances if not each.crowd]
        names.update(objects if sample.instances else sample.class_names())
    return names


def rank(name: str) -> float:
    """A number in [0, 1) that depends on the name alone, so new images move no others."""
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def choose_val(free: Iterable[Group], fixed: Sequence[Group] = ()) -> set[Sample]:
    """The images of the `free` groups that go to val. The `fixed` ones already have a side."""
    ranks = {group: rank(group.name) for group in free}
    groups = sorted(ranks, key=ranks.__getitem__)
    if len(groups) + len(fixed) < 2:
        return set()
    for group in groups:
        group.in_val = ranks[group] < VAL_SHARE
    sides = _Sides(groups, fixed)
    rarest_first = sorted(sides.movable, key=lambda name: (len(sides.movable[name]), name))
    for moves in (1, 3):
        while sum(sides.improve(name, moves) for name in rarest_first if sides.cost(name)):
            pass
    # In a small dataset chance, or the rare classes, may have taken far more than a fifth.
    size = sum(len(group.samples) for group in groups if group.in_val)
    most = sum(len(group.samples) for group in groups) / 3
    for group in reversed(groups):
        if group.in_val and size > most:
            if sides.move(group) > 0:
                sides.move(group)
            else:
                size -= len(group.samples)
    return {sample for group in groups if group.in_val for sample in group.samples}


class _Sides:
    """Groups on two sides, and what it costs that a side lacks a class."""

    def __init__(self, free: Sequence[Group], fixed: Sequence[Group]) -> None:
        self.movable: dict[str, list[Group]] = defaultdict(list)
        for group in free:
            for name in group.classes:
                self.movable[name].append(group)
        groups = [*free, *fixed]
        self._total = Counter(name for group in groups for name in group.classes)
        self._in_val = Counter(name for group in groups if group.in_val for name in group.classes)

    def cost(self, name: str) -> int:
        """A class that cannot be learned is worse than one that cannot be scored."""
        total, in_val = self._total[name], self._in_val[name]
        cost = 1000 if in_val == total else int(in_val == 0 and total > 1)
        return 10**7 * bool(cost) if name == _ANY else cost

    def move(self, group: Group) -> int:
        """Put a group on the other side, and return the change in cost."""
        before = sum(map(self.cost, group.classes))
        group.in_val = not group.in_val
        for name in group.classes:
            self._in_val[name] += 1 if group.in_val else -1
        return sum(map(self.cost, group.classes)) - before

    def improve(self, name: str, moves: int, so_far: int = 0) -> bool:
        """Lower the cost by moving a group of this class, and others to make up for that."""
        for group in islice(self.movable[name], _MOST_TRIES if so_far == 0 else _MOST_TRIES // 8):
            change = so_far + self.move(group)
            harmed = next((other for other in group.classes if self.cost(other)), name)
            if change < 0 or (
                moves > 1 and self.cost(harmed) and self.improve(harmed, moves - 1, change)
            ):
                return True
            self.move(group)
        return False
