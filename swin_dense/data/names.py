"""What the names of folders, files and classes say."""

import re
import unicodedata
from functools import lru_cache

from .description import TEST, TRAIN, VAL

BACKGROUND = "background"
UNNAMED = "object"  # the class of objects whose labels name none

# Terminal colour codes, other control characters that are no spaces, and zero-width marks.
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff]")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainval", "trainannot"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "valannot", "eval"), VAL),
    **dict.fromkeys(("test", "testing", "testset", "testannot"), TEST),
}
_IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "photos", "frames"})
_LABEL_WORDS = frozenset(
    {"label", "labels", "mask", "masks", "annotation", "annotations", "ann", "anns", "annot", "gt"}
    | {"groundtruth", "truth", "trainannot", "valannot", "testannot", "trimaps", "instances"}
    | {"segmentationclass", "segmentationobject", "segmentation", "segmentations", "seg"}
)
_PICTURE_WORDS = frozenset(
    {"visualization", "visualizations", "visualisation", "visualisations", "viz", "overlay"}
    | {"overlays", "preview", "previews", "thumbnails", "thumbs"}
)


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """The words of `instances_Train2017` or `JPEGImages`, in lower case, without digits."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


@lru_cache(maxsize=4096)
def split_named(name: str) -> str | None:
    """The split that a folder's or file's name stands for, if exactly one."""
    splits = {_SPLIT_WORDS[word] for word in words(name) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


@lru_cache(maxsize=4096)
def without_split(name: str) -> tuple[str, ...]:
    """Equal for `train_masks` and `val_masks`."""
    return tuple(word for word in words(name) if word not in _SPLIT_WORDS)


def is_only_a_split(name: str) -> bool:
    """True for `valid` and `train2017`, false for `train_masks` and `blood test`."""
    return len(words(name)) == 1 and split_named(name) is not None


@lru_cache(maxsize=4096)
def holds_images(folder: str) -> bool:
    return bool(_IMAGE_WORDS & {*words(folder), "".join(words(folder))})


@lru_cache(maxsize=4096)
def holds_labels(folder: str) -> bool:
    """True for `masks` and `train_labels`, false for `mask_images` and `face mask data`."""
    own = [word for word in words(folder) if word not in _SPLIT_WORDS or word in _LABEL_WORDS]
    ends = {*own[-1:], *own[:1]} if len(own) < 3 else {own[-1]}
    return bool(_LABEL_WORDS & {*ends, "".join(own[:2])}) and not holds_images(folder)


def holds_a_role(folder: str) -> bool:
    return holds_images(folder) or holds_labels(folder)


def shows_pictures(folder: str) -> bool:
    """A folder of labels drawn for people to look at. `vis` alone may mean visible light."""
    said = set(words(folder))
    return bool(said & _PICTURE_WORDS or (said & {"vis", "npy"} and holds_labels(folder)))


def says_unlabelled(folder: str) -> bool:
    return not {"unlabeled", "unlabelled", "unannotated"}.isdisjoint(words(folder))


def is_total(name: str) -> bool:
    """The label of a spreadsheet's last row."""
    return bool(re.fullmatch(r"((grand |sub ?)?totals?|sum)( .*)?:?", loose(name)))


def is_background_marker(name: str) -> bool:
    """The placeholder that LabelMe and older detectors list ahead of the real classes."""
    return name in ("_background_", "__background__")


def fold(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def class_name(value: object) -> str:
    """A class name without the differences that cannot be seen."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value))
    return " ".join(_INVISIBLE.sub("", text).split())


def loose(name: str) -> str:
    """Equal for `Traffic light`, `traffic_light` and `traffic-light`."""
    plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
    return " ".join(re.sub(r"(?<=\w)-(?=\w)|_", " ", plain).split())
