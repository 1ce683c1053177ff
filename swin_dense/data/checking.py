"""`check`: a dataset in figures, for a person or for a program."""

import logging
import os
import tempfile
import unicodedata
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from ..errors import ConfigError, DataError
from ..messages import option
from .checks.advice import small_objects_warning, typical_sizes
from .description import CLASSIFICATION, DETECTION, MAX_CLASSES, Dataset, Sample, count_classes
from .folder import Folder, PathLike
from .inspection import inspect_dataset, paused_collector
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
        verdict = f"{errors} kind(s) of error stop training." if errors else "Ready to train."
        return "\n\n".join([self._overview, *map(str, self.problems), verdict]).lstrip()


@paused_collector()
def check(
    data: PathLike | None = None,
    *,
    task: str | None = None,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    show_dir: PathLike | None = None,
    show_limit: int = 200,
) -> CheckResult:
    """Read a dataset as training would, and report what it holds and what is wrong with it.

    `images` and `labels` say which files are which, where the folder leaves that open.
    With `show_dir`, up to `show_limit` images of each split are drawn there with their labels.
    """
    if task not in (None, *MAX_CLASSES):
        raise ConfigError(f"{option('task', task)} is none of {', '.join(MAX_CLASSES)}.")
    if not isinstance(show_limit, int) or show_limit < 1:
        raise ConfigError(f"{option('show_limit', show_limit)} is not a positive whole number.")
    for name, path in dict(data=data, images=images, labels=labels, show_dir=show_dir).items():
        if not isinstance(path, str | os.PathLike | None):
            raise ConfigError(f"{option(name)} must be a path, not {type(path).__name__}.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Folder(data, Path(scratch), images=images, labels=labels)
        if show_dir:
            from .previews import draw_labels, require_own_folder

            for top in folder.tops:
                require_own_folder(Path(show_dir), top)
        try:
            dataset, problems = inspect_dataset(folder, task=task, everything=True)
        except DataError as error:
            return CheckResult.of_error(error)
        if small := small_objects_warning(typical_sizes(dataset), dataset.task):
            problems.insert(sum(problem.severity == ERROR for problem in problems), small)
        if show_dir:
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
        f"Folder:  {dataset.root}",
        f"Format:  {dataset.format}, for {dataset.task}{kind if dataset.task == DETECTION else ''}",
    ]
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
    first = max(_width(row[0]) for row in rows)
    other = max((len(cell) for row in rows for cell in row[1:]), default=0) + 3
    return [
        (
            row[0] + " " * (first - _width(row[0])) + "".join(c.rjust(other) for c in row[1:])
        ).rstrip()
        for row in rows
    ]


def _empty(samples: list[Sample]) -> str:
    return f"{sum(not s.instances for s in samples):,}" if samples[0].labelled else "no labels"


def _width(text: str) -> int:
    """Columns in a terminal."""
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(bool(unicodedata.combining(character)) for character in text)
