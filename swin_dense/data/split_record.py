"""The record of which image is on which side, which a run keeps and hands to later runs."""

import base64
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..images.fingerprints import THUMBNAIL_SIDE, Appearance, content_hash
from .description import TRAIN, VAL, Sample

_LINE = re.compile(
    r"(?P<file>.*) \| (?P<width>[1-9]\d{0,8})x(?P<height>[1-9]\d{0,8})"
    r"(?: (?P<content>[0-9a-f]{16})"
    r"(?: (?P<perceptual>[0-9a-f]{64}) (?P<thumbnail>[A-Za-z0-9+/]{342}==))?)?",
    re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class SplitEntry:
    """One image. Without a content hash, as in an old run's list, its name and size identify it."""

    file: str  # with `/`, from the folder that holds all of its round's images
    side: str  # train or val
    size: tuple[int, int]
    content_hash: str = ""
    appearance: Appearance | None = field(default=None, compare=False)

    def names(self, image: Path) -> bool:
        return image.as_posix().endswith(f"/{self.file}")

    def to_line(self) -> str:
        fields = [f"{self.file} | {self.size[0]}x{self.size[1]}", self.content_hash]
        if look := self.appearance:
            thumbnail = base64.b64encode(look.thumbnail.tobytes()).decode()
            fields += [f"{look.perceptual_hash:064x}", thumbnail]
        return " ".join(filter(None, fields))

    @classmethod
    def from_line(cls, line: object, side: str) -> "SplitEntry | None":
        if not (isinstance(line, str) and (found := _LINE.fullmatch(line))):
            return None
        size, look = (int(found["width"]), int(found["height"])), None
        if found["perceptual"]:
            thumbnail = np.frombuffer(base64.b64decode(found["thumbnail"]), np.uint8)
            thumbnail = thumbnail.reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE)
            look = Appearance(int(found["perceptual"], 16), min(size), thumbnail)
        return cls(found["file"], side, size, found["content"] or "", look)


@dataclass(frozen=True, repr=False)
class Split:
    """Every image that a model was trained or validated on, in this round of labels or before."""

    entries: Sequence[SplitEntry] = ()

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"Split({len(self.files(TRAIN))} train, {len(self.files(VAL))} val)"

    def files(self, side: str) -> list[str]:
        return [entry.file for entry in self.entries if entry.side == side]

    def side_of(self, image: Path) -> str | None:
        """The side of a file that has kept its name and content, without decoding it."""
        for entry in self._by_name.get(image.name, ()):
            is_there = entry.names(image) and image.is_file()
            if is_there and entry.content_hash in ("", content_hash(image)):
                return entry.side
        return None

    @cached_property
    def _by_name(self) -> dict[str, list[SplitEntry]]:
        found = defaultdict(list)
        for entry in self.entries:
            found[entry.file.rpartition("/")[2]].append(entry)
        return found

    def to_dict(self) -> dict[str, list[str]]:
        """For each side, lines of `FILE | WxH CONTENT-HASH PERCEPTUAL-HASH THUMBNAIL`."""
        return {
            side: [entry.to_line() for entry in self.entries if entry.side == side]
            for side in (TRAIN, VAL)
        }

    def without_appearances(self) -> "Split":
        """What a checkpoint may hold: it is passed on, and a thumbnail shows a private photo."""
        return Split([replace(entry, appearance=None) for entry in self.entries])

    @classmethod
    def from_dict(cls, stored: Any) -> "Split":
        """Whatever is not as `to_dict` writes it is skipped: a checkpoint may be a stranger's."""
        lists = stored if isinstance(stored, Mapping) else {}
        entries = (
            SplitEntry.from_line(line, side)
            for side in (TRAIN, VAL)
            if isinstance(lists.get(side), list | tuple)
            for line in lists[side]
        )
        return cls([entry for entry in entries if entry])

    def recall(self, samples: Sequence[Sample], uncut: Sequence[Sample]) -> list[SplitEntry]:
        """The entries, with the hashes of `samples` in those that had only a name.

        `uncut` are the samples whose dataset states no val, for a subclass that knows only a rule.
        """
        found = {
            entry: replace(entry, content_hash=facts.content_hash, appearance=facts.appearance)
            for sample in samples
            for entry in self._by_name.get(sample.image.name, ())
            if not entry.content_hash and entry.size == sample.size and entry.names(sample.image)
            if (facts := sample.facts)
        }
        return [found.get(entry, entry) for entry in self.entries]


def entries_of(samples: Sequence[Sample]) -> list[SplitEntry]:
    files = relative_names([str(sample.image) for sample in samples])
    return [
        SplitEntry(file, sample.split, sample.size, facts.content_hash, facts.appearance)
        for sample, file in zip(samples, files, strict=True)
        if (facts := sample.facts)
    ]


def relative_names(paths: Iterable[str]) -> list[str]:
    """Without the folders that all share, so that a checkpoint tells nothing of their machine."""
    paths = [path.replace("\\", "/") for path in paths]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (cut at a separator)
    return [path[start:] for path in paths]
