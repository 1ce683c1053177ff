"""What can be wrong inside a label file of any format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import DataError
from ..description import Sample
from ..folder import Folder
from ..names import words
from ..problems import ERROR, NOTE, WARNING, Kind, Problems

BAD_LABEL = Kind(ERROR, "Labels that cannot be read", "Fix them, or export the dataset again.")
NO_AREA = Kind(
    WARNING,
    "Points and lines, and other labels that enclose nothing, which are dropped",
    "Draw objects as polygons, rectangles or circles.",
)
KEYPOINTS = Kind(NOTE, "Label files with keypoints, which are not learned; their boxes are")
UNAPPLIED = Kind(
    WARNING,
    "Objects with a field that may change their shape, and that is not applied",
    "Look at them with `swin-dense check DIR --show-dir OUT`. Polygons in COCO JSON are exact.",
)
IMAGE_TAGS = Kind(
    WARNING,
    "Tags of whole images, which are not read",
    "To train a classifier, sort the images into a folder per class.",
)
_SHAPING = frozenset(
    {"rotation", "rotate", "rotated", "angle", "theta", "rbox", "rbbox", "obb"}
    | {"hole", "holes", "interior", "flipped", "ignore"}
)
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)


def changes_shape(field: str) -> bool:
    """Whether a field's name suggests so. Its units and meaning vary by tool."""
    return not _SHAPING.isdisjoint(words(field))


def cause_of(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


@contextmanager
def reporting(problems: Problems, where: Sample | Path, place: str = "") -> Iterator[None]:
    """Record a fault in a label file and go on, so that one check shows them all."""
    try:
        yield
    except DataError as error:
        problems.add(BAD_LABEL, where, str(error), file=True)
    except MALFORMED as error:
        problems.add(BAD_LABEL, where, f"{place}{cause_of(error)}", file=True)


def report_broken_json(folder: Folder) -> None:
    """Among JSON labels, a file that does not parse is probably one of them."""
    for file, error in folder.broken_json.items():
        folder.problems.add(BAD_LABEL, file, str(error))
