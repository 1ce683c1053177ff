"""The images and videos in a user's files and folders, each with a name for what is written."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain, count
from pathlib import Path, PurePosixPath

from ..errors import DataError
from ..images import IMAGE_SUFFIXES
from .video import is_video

_log = logging.getLogger("swin_dense")

JSON_NAME = "predictions.json"

_SIGNATURE = b'{"swin_dense": '
_RESULT_FOLDERS = ("pictures", "labels")
_UNREAD_SUFFIXES = {".heic", ".heif", ".avif", ".jp2", ".jxl", ".dng", ".cr2", ".nef", ".arw"}


@dataclass(frozen=True, slots=True)
class InputFile:
    path: str  # as the user wrote it
    name: str  # relative, with forward slashes and no suffix


OnError = Callable[[str, DataError], object]


def holds_predictions(folder: Path) -> bool:
    try:
        with (folder / JSON_NAME).open("rb") as file:
            return file.read(len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False


def find_inputs(
    inputs: Sequence[Path], on_error: OnError, dataset: Path | None = None
) -> list[InputFile]:
    """List each file once, in the inputs' order, and call `on_error` for each unusable input.

    Names mirror the paths below the folder that all inputs share. If they are for a
    `dataset` to be written, they have no subfolders, and that folder is not searched.
    """
    found: dict[str, str] = {}
    folders = []
    for given in inputs:
        if given.is_dir():
            paths = list(_files_below(given, on_error, dataset))
            if not paths:
                kinds = "JPEG, PNG, TIFF, BMP or WebP image, and no video"
                on_error(str(given), DataError(f"{given} holds no {kinds}."))
        elif given.is_file():
            paths = [str(given)]
        else:
            paths = []
            cause = "is neither a file nor a folder" if given.exists() else "does not exist"
            on_error(str(given), DataError(f"{given} {cause}."))
        if paths:
            folders.append(_absolute(given if given.is_dir() else given.parent))
        for path in paths:
            found.setdefault(_absolute(path), path)
    if not found:
        return []
    try:
        root = os.path.commonpath(folders)
    except ValueError:
        raise DataError("The inputs are on different drives. Predict on each by itself.") from None
    names: dict[str, str] = {}
    for videos in (False, True):  # their results have different suffixes
        paths = [path for path in found if is_video(path) == videos]
        parts = (Path(path).relative_to(root).parts for path in paths)
        relative = [PurePosixPath(("_" if dataset else "/").join(each)) for each in parts]
        names.update(zip(paths, _distinct_names(relative), strict=True))
    return [InputFile(given, names[path]) for path, given in found.items()]


def _absolute(path: str | Path) -> str:
    """Make a path absolute. Links are resolved only before a `..`, whose meaning they change."""
    parts = Path(path).absolute().parts
    climb = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return str(Path(*parts[:climb]).resolve().joinpath(*parts[climb:]))


def _files_below(top: Path, on_error: OnError, skip: Path | None) -> Iterator[str]:
    def unlisted(error: OSError) -> None:
        on_error(error.filename, DataError(f"{error.filename} cannot be listed: {error.strerror}."))

    seen = {skip.resolve()} - {top.resolve()} if skip else set()
    unread: Counter[str] = Counter()
    for name, folders, files in os.walk(top, onerror=unlisted, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:  # a link back to a folder above, or to one already read
            folders.clear()
            continue
        seen.add(folder.resolve())
        skipped = ("__MACOSX", *(_RESULT_FOLDERS if holds_predictions(folder) else ()))
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f not in skipped)
        for path in (folder / file for file in sorted(files) if not file.startswith(".")):
            if path.suffix.lower() in IMAGE_SUFFIXES or (is_video(path) and find_spec("av")):
                yield str(path)
            elif path.suffix.lower() in _UNREAD_SUFFIXES or is_video(path):
                unread[path.suffix.lower()] += 1
    for suffix, number in unread.items():
        video = is_video(f"a{suffix}")
        remedy = "Videos need: pip install av" if video else "Save them as JPEG or PNG."
        _log.warning(f"{top}: {number} {suffix} file(s) left out. {remedy}")


def _distinct_names(paths: list[PurePosixPath]) -> Iterator[str]:
    """Name `a/b.jpg` as `a/b`. It keeps its suffix beside an `a/b.png`, or else gets a number."""
    stems = Counter(_fold_name(path.with_suffix("")) for path in paths)
    # A folder called `b.jpg` stands where the picture of `b.png` would go.
    folders = {folder for path in paths for folder in path.parents if folder.suffix}
    taken = {_fold_name(folder.with_suffix("")) for folder in folders}
    for path in paths:
        stem = path.with_suffix("")
        first = stem if stems[_fold_name(stem)] == 1 else path
        choices = chain([str(first)], (f"{path}-{number}" for number in count(2)))
        name = next(choice for choice in choices if _fold_name(choice) not in taken)
        taken.add(_fold_name(name))
        yield name


def _fold_name(name: object) -> str:
    """Return one text for all names that macOS or Windows takes for the same file."""
    return unicodedata.normalize("NFC", str(name)).casefold()
