"""All that differs between the tasks, in a folder for each.

A task has two halves. The package itself holds the half that needs no torch (see `base.Task`), and
its module `openmmlab` holds the other (see `openmmlab.OpenMMLabTask`).
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import ConfigError
from .base import Task
from .classification import ClassificationTask
from .detection import DetectionTask
from .panoptic import PanopticTask
from .segmentation import SegmentationTask

if TYPE_CHECKING:
    from .openmmlab import OpenMMLabTask

TASKS: dict[str, Task] = {
    task.name: task
    for task in (SegmentationTask(), ClassificationTask(), PanopticTask(), DetectionTask())
}


def task_for(cfg: Mapping[str, Any]) -> "OpenMMLabTask":
    """Return the task of a config's model, with both halves. Any other model is refused."""
    from ..config.walk import type_name

    model = cfg["model"]
    model = model.get("module", model)  # inside a test-time augmentation wrapper
    for task in TASKS.values():
        if task.openmmlab.recognises(model):
            return task.openmmlab
    kind = "a panoptic model" if "panoptic_fusion_head" in model else "a model of another kind"
    raise ConfigError(
        f"This config's {type_name(model)} is {kind}. swin-dense runs detectors, instance and "
        "semantic segmentors, panoptic MaskFormers, and classifiers. Use OpenMMLab's own "
        'tools/train.py for it; the backbone type="SwinDense" works there.'
    )
