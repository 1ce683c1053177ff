"""Stopping where a folder leaves something open, with the commands that would settle it."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ...errors import DataError
from ...messages import option
from ..folder import Folder
from ..names import shared_ends

_MOST_CHOICES = 5


@dataclass(frozen=True)
class Choice:
    option: str  # "images" or "labels"
    files: Sequence[Path]
    what: str


def is_many(count: int, total: int) -> bool:
    """More than strays."""
    return count >= 3 and count > total / 5


def undecided(folder: Folder, fault: str, choices: list[Choice], advice: str = "") -> DataError:
    shown = choices[:_MOST_CHOICES]
    paths = [
        path_for(choice.files, [f for other in shown if other is not choice for f in other.files])
        for choice in shown
    ]
    lines = [f"{folder.root} {fault}:"]
    for choice, path in zip(shown, paths, strict=True):
        example = "" if path == choice.files[0] else f", such as {choice.files[0].name}"
        lines.append(f"  {folder.name(path)}: {choice.what}{example}")
    lines += ["  ..."] * (len(choices) > len(shown))
    lines.append(f"Say which to use. Training and testing take {option(shown[0].option)} too:")
    lines += [
        f"  {folder.command(**{c.option: path})}" for c, path in zip(shown, paths, strict=True)
    ]
    return DataError("\n".join(filter(None, [*lines, advice])))


def path_for(files: Collection[Path], others: Collection[Path] = ()) -> Path:
    """The simplest folder, file or pattern that holds `files` and, if possible, no `others`."""
    if len(set(files)) == 1 and (others or next(iter(files)).suffix != ".png"):
        return next(iter(files))
    places = list({file.parts[:-1] for file in files})
    if len({len(place) for place in places}) > 1:
        place, below = Path(os.path.commonpath([Path(*each) for each in places])), "**"
    else:
        levels = (set(names) for names in zip(*places, strict=True))
        place, below = Path(*(_covering(names) for names in levels)), ""
    name = _covering({file.name for file in files})
    for path in (place, place / below / name[max(name.find("*"), 0) :], place / below / name):
        pattern = glob.escape(str(path)).replace("[*]", "*").replace(f"**{os.sep}", "*")
        patterns = (pattern, f"{pattern}{os.sep}*")
        if not any(fnmatchcase(str(other), each) for other in others for each in patterns):
            break
    return path


def _covering(names: set[str]) -> str:
    """A pattern from the whole words that begin and end all of `names`."""
    if len(names) == 1:
        return next(iter(names))
    start, end = shared_ends(list(names))
    return (
        re.sub(r"(?<![-_. ])\d*$", "", re.sub(r"(?<=[-_. ])[^-_. ]*$", "", start))
        + "*"
        + re.sub(r"^[^-_. ]*", "", end)
    )
