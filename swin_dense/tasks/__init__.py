"""All that differs between detection, segmentation and classification: one object for each."""

from collections.abc import Mapping
from typing import Any

from ..config.walk import type_name
from ..errors import ConfigError
from .base import Task
from .classification import ClassificationTask
from .detection import DetectionTask
from .segmentation import SegmentationTask

__all__ = ["TASKS", "Task", "task_for"]

TASKS = {task.name: task for task in (SegmentationTask(), ClassificationTask(), DetectionTask())}


def task_for(cfg: Mapping[str, Any]) -> Task:
    """The task of a config's model. Any other kind of model is refused."""
    model = cfg["model"]
    model = model.get("module", model)  # inside a test-time augmentation wrapper
    for task in TASKS.values():
        if task.recognises(model):
            return task
    kind = "a panoptic model" if "panoptic_fusion_head" in model else "a model of another kind"
    raise ConfigError(
        f"This config's {type_name(model)} is {kind}. swin-dense runs detectors, instance and "
        "semantic segmentors, and classifiers. Use OpenMMLab's own tools/train.py for it; "
        'the backbone type="SwinDense" works there.'
    )
