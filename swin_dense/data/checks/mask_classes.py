"""Deciding, for a whole dataset, which class each value or colour in its masks stands for."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from ..description import ClassEntry
from ..mask_content import GREY, MaskContent
from ..names import BACKGROUND, loose
from ..problems import NOTE, WARNING, Problems, listing

Key = int | str  # a pixel value, or a colour as #rrggbb

_VOID: tuple[Key, ...] = (255, 65535, -1, "#e0e0c0")  # the last is VOC's border
_NAME_THEM = "To name them, add classes.txt with a line for each, such as `1 road`."


@dataclass(frozen=True)
class Reading:
    """How one mask is read: by colour or by index, and what each stored value is called."""

    by_colour: bool
    pixels: dict[int, int]
    keys: dict[int, Key]


def readings_of(contents: list[MaskContent], entries: list[ClassEntry]) -> list[Reading]:
    listed = {entry.colour for entry in entries if entry.colour is not None}
    shown = defaultdict(set)
    for content in contents:
        for index, colour in content.palette.items():
            shown[index].add(colour)
    # PNG optimisers renumber each file's palette, and then only the colours mean anything.
    renumbered = any(len(colours) > 1 for colours in shown.values())
    colourful = renumbered or any(content.indices is None for content in contents)
    colours = {colour for content in contents for colour in content.colours or ()}
    all_grey = all(colour % GREY == 0 for colour in colours)
    voc = {_voc_colour(index): index for index in range(256)}
    in_voc_colours = bool(entries) and not listed and colours <= voc.keys()

    def key_of(colour: int) -> Key:
        if all_grey and colour not in listed:
            return colour // GREY
        return voc[colour] if in_voc_colours else _hex(colour)

    def reading(content: MaskContent) -> Reading:
        if content.colours is not None:
            known = bool(listed) and content.colours.keys() <= {*listed, _voc_colour(255)}
            plain_grey = listed and content.indices is not None and not content.palette
            if known or (colourful and not plain_grey):
                return Reading(True, content.colours, {c: key_of(c) for c in content.colours})
        pixels = content.indices or {}
        return Reading(False, pixels, {value: value for value in pixels})

    return [reading(content) for content in contents]


def is_binary(keys: Collection[Key]) -> bool:
    return set(keys) <= {0, 255}


def name_values(
    keys: set[Key], entries: list[ClassEntry], problems: Problems
) -> tuple[list[str], dict[Key, str | None]]:
    """The classes, and the class of each key that has one. None stands for "ignore"."""
    names: dict[Key, str | None] = {}
    for entry in entries:
        names[entry.value] = entry.name
        if entry.colour is not None:
            names[_hex(entry.colour)] = entry.name
    classes = list(dict.fromkeys(entry.name for entry in entries if entry.name))
    others = keys - {0}
    if len(classes) <= 2 and len(others) == 1 and keys <= {0, 1, 255} and not others <= set(names):
        return _two_classes(others.pop(), classes, problems)
    if not entries:
        return _by_value(keys, problems)
    return classes, {**dict.fromkeys(_VOID), **names}


def _two_classes(
    value: Key, listed: list[str], problems: Problems
) -> tuple[list[str], dict[Key, str | None]]:
    named = [name for name in listed if loose(name) != BACKGROUND]
    classes = listed if len(listed) == 2 else [BACKGROUND, *(named or ["foreground"])]
    problems.say(
        NOTE, f"The masks hold only 0 and {value}: these are read as {classes[0]} and {classes[1]}"
    )
    return classes, {0: classes[0], value: classes[1]}


def _by_value(keys: set[Key], problems: Problems) -> tuple[list[str], dict[Key, str | None]]:
    # 255 beside 0, 1, 2 marks void. Beside 0 and 128 it is one of a few grey levels.
    levels = [key for key in keys if isinstance(key, int) and key not in _VOID]
    spread_out = bool(levels) and len(levels) <= 8 and max(levels) >= 64
    void = keys & (set(_VOID) - ({255} if spread_out else set()))
    classes = sorted(keys - void, key=lambda key: (isinstance(key, str), key))
    ignored = f"; {listing(sorted(map(str, void)))} is ignored" if void else ""
    if keys:
        summary = (
            f"There is no class list, so each value in the masks is a class: {listing(classes)}"
        )
        problems.say(WARNING, summary + ignored, _NAME_THEM)
    return [str(key) for key in classes], {**dict.fromkeys(void), **{k: str(k) for k in classes}}


def _hex(colour: int) -> str:
    return f"#{colour:06x}"


def _voc_colour(index: int) -> int:
    """VOC's palette deals an index's bits out to red, green and blue, from the top bit down."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))
