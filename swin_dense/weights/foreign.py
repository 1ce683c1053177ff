"""What other people's checkpoints say about their classes and task."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from .folders import HUB_FILES

_TASK_BY_HEAD = {
    "decode_head": "segmentation",
    "roi_head": "detection",
    "bbox_head": "detection",
    "panoptic_head": "detection",
    "head": "classification",
    "classifier": "classification",
}


def task_of_keys(keys: Iterable[str]) -> str | None:
    modules = {module for key in keys for module in key.split(".")[:3]}
    return next((task for head, task in _TASK_BY_HEAD.items() if head in modules), None)


def classes_of(path: Path, meta: Mapping[str, Any]) -> list[str] | None:
    """From mmengine's meta, the older meta of the official forks, or transformers' config.json."""
    dataset = meta.get("dataset_meta")
    dataset = dataset if isinstance(dataset, Mapping) else {}
    for names in (dataset.get("classes"), dataset.get("CLASSES"), meta.get("CLASSES")):
        if isinstance(names, str):  # ("balloon") without its comma
            return [names]
        if isinstance(names, Iterable) and (classes := [str(name) for name in names]):
            return classes
    config = path.with_name("config.json")
    return _hub_classes(config) if path.name in HUB_FILES and config.is_file() else None


def _hub_classes(config: Path) -> list[str] | None:
    try:
        labels = json.loads(config.read_bytes()).get("id2label") or {}
        if set(labels) != {str(index) for index in range(len(labels))}:
            raise ValueError("id2label must number the classes from 0, without gaps")
        classes = [str(labels[str(index)]) for index in range(len(labels))]
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise CheckpointError(
            f"Cannot read the class names in {config}: {error}. Mend it, or copy it again."
        ) from error
    unnamed = all(name == f"LABEL_{index}" for index, name in enumerate(classes))
    return None if unnamed else classes
