"""The checkpoint file: mmengine's layout in plain data, with our own record under `swin_dense`."""

import enum
import json
import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import __version__
from ..errors import CheckpointError
from ..outputs import atomic_file
from .downloads import HUB_FILES
from .files import StateDict, read_file, tensors_in
from .published import published_classes
from .sources import find_checkpoint

FORMAT_VERSION = 2  # format 1 has no plan, and `migrations` makes one

_OWN_KEYS = ("state_dict", "meta", "swin_dense")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state_dict: StateDict = field(repr=False)
    classes: list[str] | None  # None if another program's file does not name them
    task: str | None  # None for other programs' files
    config: dict[str, Any] | None = field(repr=False)  # likewise
    meta: dict[str, Any] = field(repr=False)
    extra: dict[str, Any] = field(repr=False)  # optimizer, param_schedulers, message_hub...
    validation: dict[str, Any] = field(default_factory=dict, repr=False)  # of these weights


def read_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open our checkpoint or another program's, running no code from it.

    The config is plain data, but nothing has checked the types that it names.
    """
    path = find_checkpoint(source)
    content = read_file(path)
    if isinstance(content, Mapping) and "swin_dense" in content:
        _check_record(content["swin_dense"], path)
    state_dict = tensors_in(content, str(path))
    meta = content.get("meta")
    meta = _without_config(meta) if isinstance(meta, Mapping) else {}
    extra = {k: v for k, v in content.items() if k not in _OWN_KEYS and k not in state_dict}
    if not (record := content.get("swin_dense")):
        return Checkpoint(path, state_dict, _foreign_classes(path, meta), None, None, meta, extra)
    classes, task, config = list(record["classes"]), record["task"], record["config"]
    validation = record.get("validation", {})
    return Checkpoint(path, state_dict, classes, task, config, meta, extra, validation)


def write_checkpoint(
    path: str | os.PathLike[str],
    *,
    state_dict: Mapping[str, Tensor],
    classes: Sequence[str],
    task: str,
    config: Mapping[str, Any],
    meta: Mapping[str, Any] | None = None,
    extra: Mapping[str, Any] | None = None,
    validation: Mapping[str, Any] | None = None,
) -> None:
    """Write atomically. `extra` goes to the top level, where mmengine keeps `optimizer`."""
    record = to_plain(
        dict(format_version=FORMAT_VERSION, task=task, classes=list(classes), config=config),
        "swin_dense",
    )
    if validation:
        record["validation"] = to_plain(validation, "validation")
    _check_record(record, Path(path))
    meta = to_plain(_without_config(meta or {}), "meta")
    dataset_meta = {**(meta.get("dataset_meta") or {}), "classes": tuple(record["classes"])}
    weights: Any = OrderedDict(to_plain(state_dict, "state_dict"))
    # Without the modules' versions, some of mmdet's heads take their keys for old ones.
    weights._metadata = to_plain(getattr(state_dict, "_metadata", {}))
    content = {
        **to_plain(extra or {}, "checkpoint"),
        "state_dict": weights,
        "meta": {**meta, "dataset_meta": dataset_meta},
        "swin_dense": record,
    }
    with atomic_file(Path(path)) as file:
        torch.save(content, file)


def to_plain(value: Any, where: str = "value") -> Any:
    """A copy made of dicts, lists, tuples, strings, numbers, None, dtypes and CPU tensors.

    Tuples stay tuples, since OpenMMLab tells them from lists. `where` names `value` in errors.
    """
    if value is None or isinstance(value, torch.dtype):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, (np.ndarray, np.generic)):
        return to_plain(value.tolist(), where)
    if isinstance(value, enum.Enum):
        return to_plain(value.value, where)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {to_plain(k, where): to_plain(v, f"{where}.{k}") for k, v in value.items()}
    if isinstance(value, (list, tuple, range, Set)):
        items = [to_plain(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return tuple(items) if isinstance(value, tuple) else items
    if not isinstance(value, type) and hasattr(value, "to_dict"):  # mmengine's Config
        return to_plain(value.to_dict(), where)
    raise CheckpointError(
        f"A checkpoint holds only plain data, but {where} is {value!r}. "
        "Use strings, numbers, lists and dicts; name classes by their registered names."
    )


def _without_config(meta: Mapping[str, Any]) -> dict[str, Any]:
    """`Runner.resume` runs `meta["config"]` as Python."""
    return {key: value for key, value in meta.items() if key != "config"}


def _check_record(record: Any, path: Path) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has checkpoint format version {version}, and swin-dense {__version__} reads "
            f"up to version {FORMAT_VERSION}. Upgrade swin-dense to open it."
        )
    record = record if isinstance(record, dict) else {}
    classes = record.get("classes")
    valid = {
        "format_version": isinstance(version, int) and version >= 1,
        "task": isinstance(record.get("task"), str),
        "classes": isinstance(classes, (list, tuple)) and all(isinstance(c, str) for c in classes),
        "config": isinstance(record.get("config"), dict),
        "validation": _has_sound_thresholds(record.get("validation", {})),
    }
    if invalid := [key for key, is_valid in valid.items() if not is_valid]:
        raise CheckpointError(
            f"{path} is damaged or was edited: its `swin_dense` entry has no valid {invalid[0]}. "
            "Use the checkpoint as training wrote it."
        )


def _has_sound_thresholds(found: Any) -> bool:
    if not isinstance(found, dict) or not isinstance(found.get("per_class", {}), dict):
        return False
    threshold = found.get("score_thr", 0)
    in_range = isinstance(threshold, (int, float)) and 0 <= threshold <= 1
    return in_range and all(map(_has_sound_thresholds, found.get("per_class", {}).values()))


def _foreign_classes(path: Path, meta: Mapping[str, Any]) -> list[str] | None:
    """From mmengine's meta, the older meta of the official forks, or transformers' config.json."""
    dataset = meta.get("dataset_meta")
    dataset = dataset if isinstance(dataset, Mapping) else {}
    for names in (dataset.get("classes"), dataset.get("CLASSES"), meta.get("CLASSES")):
        if isinstance(names, str):  # ("balloon") without its comma
            return [names]
        if isinstance(names, Iterable) and (classes := [str(name) for name in names]):
            return classes
    config = path.with_name("config.json")
    if path.name in HUB_FILES and config.is_file():
        return _hub_classes(config)
    return published_classes(path)


def _hub_classes(config: Path) -> list[str] | None:
    try:
        labels = json.loads(config.read_bytes()).get("id2label") or {}
        if set(labels) != {str(index) for index in range(len(labels))}:
            raise ValueError("id2label must number the classes from 0, without gaps")
        classes = [str(labels[str(index)]) for index in range(len(labels))]
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise CheckpointError(
            f"Cannot read the class names in {config}: {error}. Fix it, or copy it again."
        ) from error
    unnamed = all(name == f"LABEL_{index}" for index, name in enumerate(classes))
    return None if unnamed else classes
