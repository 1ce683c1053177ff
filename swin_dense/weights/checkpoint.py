"""The checkpoint file: mmengine's layout in plain data, with our own record under `swin_dense`."""

import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import __version__
from ..errors import CheckpointError, WeightsError
from ..outputs import atomic_file
from .files import DamagedFile, StateDict, read_file, tensors_in
from .foreign import classes_of, task_of_keys
from .plain import to_plain
from .sources import fetch

FORMAT_VERSION = 1

_TASKS = ("detection", "segmentation", "classification")
_OWN_KEYS = ("state_dict", "meta", "swin_dense")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state_dict: StateDict = field(repr=False)
    classes: list[str] | None  # None if another program's file does not name them
    task: str | None  # None for a bare backbone
    config: dict[str, Any] | None = field(repr=False)  # None for other programs' files
    meta: dict[str, Any] = field(repr=False)
    extra: dict[str, Any] = field(repr=False)  # optimizer, param_schedulers, message_hub...
    validation: dict[str, Any] = field(default_factory=dict, repr=False)  # of these weights


def find_checkpoint(source: str | os.PathLike[str]) -> Path:
    """A file itself, a work folder's latest checkpoint, or the download of a URL or hub id."""
    try:
        return fetch(source)
    except WeightsError as error:
        raise CheckpointError(str(error)) from error


def read_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open our checkpoint or another program's, running no code from it.

    The config is plain data, but nothing has checked the types that it names.
    """
    path = find_checkpoint(source)
    try:
        content = read_file(path)
        if isinstance(content, Mapping) and "swin_dense" in content:
            _check_record(content["swin_dense"], path)
        state_dict = tensors_in(content, str(path))
    except DamagedFile:
        raise
    except WeightsError as error:
        raise CheckpointError(str(error)) from error
    meta = content.get("meta")
    meta = _without_config(meta) if isinstance(meta, Mapping) else {}
    extra = {k: v for k, v in content.items() if k not in _OWN_KEYS and k not in state_dict}
    classes: list[str] | None
    if record := content.get("swin_dense"):
        classes, task, config = list(record["classes"]), record["task"], record["config"]
    else:
        classes, task, config = classes_of(path, meta), task_of_keys(state_dict), None
    validation = (record or {}).get("validation", {})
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
        "format_version": isinstance(version, int) and version == FORMAT_VERSION,
        "task": record.get("task") in _TASKS,
        "classes": isinstance(classes, (list, tuple)) and all(isinstance(c, str) for c in classes),
        "config": isinstance(record.get("config"), dict),
        "validation": isinstance(record.get("validation", {}), dict),
    }
    if invalid := [key for key, is_valid in valid.items() if not is_valid]:
        raise CheckpointError(
            f"{path} is damaged or was edited: its `swin_dense` entry has no valid {invalid[0]}. "
            "Use the checkpoint as training wrote it."
        )
