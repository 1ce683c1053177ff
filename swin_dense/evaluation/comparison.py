"""`compare`: runs' scores side by side, and the values in which their plans differ."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..console import user_facing
from ..data.checking import text_table
from ..data.description import VAL
from ..data.split_record import Split
from ..errors import CheckpointError, ConfigError
from .scores import headline_scores

_METRICS = "metrics.json"
_NOT_COMPARED = ("origins", "reasons")  # They say why a value was chosen, and not what it is.
_VAL_IMAGES = "val images"
_CELL_WIDTH = 44


@dataclass(frozen=True, repr=False)
class Comparison:
    """Each list has one item for each run, which is None where that run has no such value."""

    runs: list[str]
    scores: dict[str, list[float | None]]  # all of them, under the keys of metrics.json
    differences: dict[str, list[Any]]  # the plans' values that are not the same in all runs
    notes: list[str]  # why the scores may not compare

    def __repr__(self) -> str:
        columns = [
            headline_scores(
                {key: x for key, own in self.scores.items() if (x := own[i]) is not None}
            )
            for i in range(len(self.runs))
        ]
        rows = [["", *self.runs]]
        for name in dict.fromkeys(name for column in columns for name in column):
            rows.append([name, *(column.get(name, "-") for column in columns)])
        if self.differences:
            rows += [[], ["Where the plans differ:"]]
            rows += [[name, *_cells(values)] for name, values in self.differences.items()]
        return "\n\n".join(["\n".join(text_table(rows)), *self.notes])


def compare(*runs: Any) -> Comparison:
    """Put runs side by side. Each is a folder that `train` or `test` wrote, or their result.

    Example:
        >>> compare("work_dirs/first", "work_dirs/longer").differences["length.steps"]
        [500, 2000]
    """
    given = runs[0] if len(runs) == 1 and isinstance(runs[0], list | tuple) else runs
    if not given:
        raise ConfigError("Give the work folders of the runs to compare.")
    folders = [_folder_of(run) for run in given]
    with user_facing():
        scores = [_read_scores(folder) for folder in folders]
        plans = [_read_plan(folder) for folder in folders]
    known = [plan for plan in plans if plan]
    differences = {
        key: values
        for key, values in _by_key(plans).items()
        if any(plan.get(key) != known[0].get(key) for plan in known)
    }
    names = _short_names(folders)
    notes = []
    for name, own, plan in zip(names, scores, plans, strict=True):
        if not own:
            notes.append(f"{name} has no scores: its training has not finished, or had no val.")
        if not plan:
            notes.append(f"{name} has no checkpoint of `swin-dense train`, so its plan is unknown.")
        if own and plan and _is_test(folders[names.index(name)]):
            notes.append(f"{name} is a test. Its own data and flags are not part of the plan.")
    if {"fingerprint", _VAL_IMAGES} & differences.keys():
        notes.append(
            "The runs had different images or labels, so their validation scores may not compare. "
            "Score each on one dataset with `swin-dense test RUN --data DIR`."
        )
    if len(known) > 1 and not differences:
        notes.append("The plans are the same.")
    return Comparison(names, _by_key(scores), differences, notes)


def _folder_of(run: Any) -> Path:
    path = getattr(run, "work_dir", run)
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"A run is a work folder or what `train` returns, not {run!r}.")
    folder = Path(path).expanduser()
    if not (folder / _METRICS).is_file() and not any(folder.glob("*.pth")):
        cause = (
            "holds no run" if folder.is_dir() else "is a file" if folder.exists() else "is missing"
        )
        raise CheckpointError(f"{folder} {cause}. Give a folder that `train` or `test` wrote.")
    return folder.resolve()


def _is_test(folder: Path) -> bool:
    """`test` writes into a folder such as `test-val` inside the run's own."""
    return folder.name.startswith("test-") and not any(folder.glob("*.pth"))


def _read_scores(folder: Path) -> dict[str, float]:
    file = folder / _METRICS
    try:
        scores = json.loads(file.read_bytes()) if file.is_file() else {}
        return {key: float(value) for key, value in scores.items()}
    except (ValueError, TypeError, AttributeError):
        raise CheckpointError(
            f"{file} is damaged, or is another program's. `swin-dense test` scores the run again."
        ) from None


def _read_plan(folder: Path) -> dict[str, Any]:
    """The plan's values by dotted key, or nothing if the folder has no checkpoint of ours."""
    from ..checkpoints import read_checkpoint
    from ..plan.opening import plan_of

    folder = folder.parent if _is_test(folder) else folder
    plan = plan_of(read_checkpoint(folder)) if any(folder.glob("*.pth")) else None
    if plan is None:
        return {}
    values = {key: value for key, value in plan.to_dict().items() if key not in _NOT_COMPARED}
    if plan.split:
        files = sorted(Split.from_dict(plan.split).files(VAL))
        values[_VAL_IMAGES] = f"{len(files)}, checksum {zlib.crc32(ascii(files).encode()):08x}"
    return dict(_flatten(values))


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _by_key(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for column in columns for key in column)
    return {key: [column.get(key) for column in columns] for key in keys}


def _short_names(folders: Sequence[Path]) -> list[str]:
    """The fewest trailing parts of the paths that tell them apart."""
    for count in range(1, max(len(folder.parts) for folder in folders) + 1):
        names = [str(Path(*f.parts[-count - _is_test(f) :])) for f in folders]
        if len(set(names)) == len(set(folders)):
            break
    return names


def _cells(values: Sequence[Any]) -> list[str]:
    """The values as text. Long ones are cut around the first place in which they differ."""
    texts = list(map(_in_words, values))
    long = [text for text in texts if len(text) > _CELL_WIDTH]
    differing = (i for i, letters in enumerate(zip_longest(*long)) if len(set(letters)) > 1)
    start = max(0, next(differing, 0) - _CELL_WIDTH // 2)

    def cut(text: str) -> str:
        stop = start + _CELL_WIDTH - 6
        return "..." * (start > 0) + text[start:stop] + "..." * (stop < len(text))

    return [cut(text) if text in long else text for text in texts]


def _in_words(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_in_words, value)) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value in (None, "") else f"{value:g}" if isinstance(value, float) else str(value)
