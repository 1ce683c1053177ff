"""`check`: a dataset in figures, for a person or for a program."""

import logging
import os
import tempfile
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from pathlib import Path
from statistics import median
from typing import Any

from ..errors import ConfigError, DataError
from ..messages import option
from .description import (
    CLASSIFICATION,
    DETECTION,
    MAX_CLASSES,
    VAL,
    Dataset,
    PathLike,
    Sample,
    count_classes,
)
from .inspection import inspect_datasets, paused_collector
from .problems import ERROR, Problem

_SMALL, _LARGE = 32**2, 96**2  # COCO's bounds on an object's area


@dataclass(frozen=True)
class SplitCounts:
    images: int
    instances: int
    per_class: dict[str, int]  # objects; for masks and class folders, the images that show it


@dataclass(frozen=True, repr=False)
class CheckResult:
    """What `check` found. `format` is None if the labels could not be read at all."""

    problems: list[Problem]
    task: str | None = None
    format: str | None = None
    classes: list[str] = field(default_factory=list)
    splits: dict[str, SplitCounts] = field(default_factory=dict)
    _overview: str = ""

    @classmethod
    def of_error(cls, error: DataError) -> "CheckResult":
        summary, _, remedy = str(error).partition("\n")
        return cls([Problem(ERROR, summary.rstrip("."), remedy)])

    @property
    def ok(self) -> bool:
        """Whether training would start."""
        return all(problem.severity != ERROR for problem in self.problems)

    def to_dict(self) -> dict[str, Any]:
        """What `swin-dense check --json` prints."""
        return {
            "task": self.task,
            "format": self.format,
            "classes": self.classes,
            "splits": {name: asdict(counts) for name, counts in self.splits.items()},
            "problems": [{"severity": p.severity, "message": p.message} for p in self.problems],
        }

    def __repr__(self) -> str:
        errors = sum(problem.severity == ERROR for problem in self.problems)
        verdict = "Ready to train." if VAL in self.splits else "Ready to add to another dataset."
        verdict = f"{errors} kind(s) of error stop training." if errors else verdict
        return "\n\n".join([self._overview, *map(str, self.problems), verdict]).lstrip()


@paused_collector()
def check(
    data: Sequence[PathLike] | PathLike | None = None,
    *,
    task: str | None = None,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    unlabelled: str | None = None,
    show_dir: PathLike | None = None,
    show_limit: int = 200,
) -> CheckResult:
    """Read a dataset as training would, and report what it holds and what is wrong with it.

    Several datasets are merged. `images` and `labels` say which files are which, where the folder
    leaves that open, and `unlabelled` whether images without labels are "background" or to "skip".
    With `show_dir`, up to `show_limit` images of each split are drawn there with their labels.
    """
    if task not in (None, *MAX_CLASSES):
        raise ConfigError(f"{option('task', task)} is none of {', '.join(MAX_CLASSES)}.")
    if not isinstance(show_limit, int) or show_limit < 1:
        raise ConfigError(f"{option('show_limit', show_limit)} is not a positive whole number.")
    roots: list[Any] = [] if data is None else [data]
    if isinstance(data, list | tuple):
        roots = list(data)
    paths = [*(("data", root) for root in roots), ("images", images), ("labels", labels)]
    for name, path in [*paths, ("show_dir", show_dir)]:
        if not isinstance(path, str | os.PathLike | None) or (name, path) == ("data", None):
            raise ConfigError(f"{option(name)} must be a path, not {type(path).__name__}.")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            inspection = inspect_datasets(
                roots,
                Path(scratch),
                task=task,
                images=images,
                labels=labels,
                unlabelled=unlabelled,
                everything=True,
            )
        except DataError as error:
            if not all(Path(root).expanduser().exists() for root in roots):
                raise
            return CheckResult.of_error(error)
        dataset, problems = inspection.dataset, inspection.problems
        if show_dir:
            from .previews import draw_labels, require_own_folder

            for top in dataset.location.tops:
                require_own_folder(Path(show_dir), top)
            drawn = draw_labels(dataset, Path(show_dir), show_limit)
            logging.getLogger("swin_dense").info(f"Drew {drawn:,} pictures in {show_dir}")
    splits = {name: _counts(samples, dataset) for name, samples in dataset.splits().items()}
    overview = _overview(dataset, splits)
    return CheckResult(problems, dataset.task, dataset.format, dataset.classes, splits, overview)


def _counts(samples: list[Sample], dataset: Dataset) -> SplitCounts:
    counts = count_classes(samples)
    instances = sum(len(sample.instances) for sample in samples)
    return SplitCounts(len(samples), instances, {name: counts[name] for name in dataset.classes})


def _overview(dataset: Dataset, splits: dict[str, SplitCounts]) -> str:
    kind = " (objects with masks)" if dataset.has_masks else " (boxes only)"
    lines = [
        f"Folder:  {', '.join(map(str, dict.fromkeys(dataset.location.tops or [dataset.root])))}",
        f"Format:  {dataset.format}, for {dataset.task}{kind if dataset.task == DETECTION else ''}",
    ]
    if dataset.stuff_classes:
        lines.append(f"Stuff:   {', '.join(dataset.stuff_classes)}")
    return "\n".join([*lines, *_sizes(dataset), "", *_table(dataset, [*splits.values()])])


def _sizes(dataset: Dataset) -> list[str]:
    sizes = sorted((sample.size for sample in dataset.samples), key=lambda s: (s[0] * s[1], s))
    if not sizes:
        return []
    least, middle, most = (f"{w}x{h}" for w, h in (sizes[0], sizes[len(sizes) // 2], sizes[-1]))
    span = least if least == most else f"{least} to {most}, median {middle}"
    lines = [f"Images:  {span}; {dataset.channels} channel(s) of {dataset.pixel_type}"]
    if areas := [each.area or 0 for sample in dataset.samples for each in sample.instances]:
        small = sum(area < _SMALL for area in areas) / len(areas)
        large = sum(area >= _LARGE for area in areas) / len(areas)
        lines.append(
            f"Objects: {min(areas) ** 0.5:.0f} to {max(areas) ** 0.5:.0f} pixels across, median "
            f"{median(areas) ** 0.5:.0f}; {small:.0%} under 32, {large:.0%} over 96"
        )
    return lines


def _table(dataset: Dataset, counts: list[SplitCounts]) -> list[str]:
    splits = dataset.splits()
    rows = [["", *splits], ["images", *(f"{count.images:,}" for count in counts)]]
    if any(count.instances for count in counts):
        rows.append(["  with no objects", *(_empty(samples) for samples in splits.values())])
        rows.append(["objects", *(f"{count.instances:,}" for count in counts)])
    elif dataset.task != CLASSIFICATION:
        rows.append(["images that show"])
    rows += [[f"  {name}", *(f"{c.per_class[name]:,}" for c in counts)] for name in dataset.classes]
    return text_table(rows)


def text_table(rows: list[list[str]]) -> list[str]:
    """Lines with the first column on the left and the others on the right. Rows may be short."""
    widths = [max(map(_width, column)) for column in zip_longest(*rows, fillvalue="")]
    lines = []
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=False)]
        others = "".join(f"   {gap}{cell}" for gap, cell in zip(gaps[1:], row[1:], strict=True))
        lines.append("".join([*row[:1], *gaps[:1], others]).rstrip())
    return lines


def _empty(samples: list[Sample]) -> str:
    return f"{sum(not s.instances for s in samples):,}" if samples[0].labelled else "no labels"


def _width(text: str) -> int:
    """Columns in a terminal."""
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(bool(unicodedata.combining(character)) for character in text)
