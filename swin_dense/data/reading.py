"""From a user's folder to a `Dataset`: scan it, detect its layout, and read its labels."""

from pathlib import Path

from . import formats
from .description import Dataset, Location, PathLike
from .folder import Folder
from .names import fold
from .problems import Problems


def read_dataset(
    data: PathLike | None,
    *,
    scratch: Path,
    task: str | None = None,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    labels_needed: bool = True,
) -> tuple[Dataset, Problems]:
    """The labels that suit `task`, as their files state them, and what is wrong in those files.

    Images that exist only inside a label file are written to `scratch`. Without `labels_needed`, a
    folder of bare images is a dataset too. Raises DataError where there is no dataset to describe.
    """
    folder = Folder(data, scratch, images=images, labels=labels)
    dataset = formats.read_dataset(folder, task, labels_needed=labels_needed)
    given = dict(data=data, images=images, labels=labels)
    dataset.location = Location(given, folder.images_path, folder.labels_path, tuple(folder.tops))
    maps = {(folder.split_of(file), fold(file.stem)): file for file in folder.stuff_maps}
    own_files = dataset.format in ("YOLO", "LabelMe", "Pascal VOC XML")
    for sample in dataset.samples:
        stem = fold(sample.image.stem)
        sample.stuff_map = maps.get((folder.split_of(sample.image), stem)) or maps.get((None, stem))
        sample.background = own_files and bool(sample.label_file) and not sample.instances
    return dataset, folder.problems
