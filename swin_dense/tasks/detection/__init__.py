"""Object detection and instance segmentation, by mmdet's models."""

from typing import Any

from ..base import Task
from .result import Detections


class DetectionTask(Task):
    name = "detection"
    headlines = {
        "coco/bbox_mAP": "box mAP",
        "coco/bbox_mAP_50": "box AP50",
        "coco/segm_mAP": "mask mAP",
        "coco/segm_mAP_50": "mask AP50",
    }
    decimals = 3
    result_type = Detections

    @property
    def openmmlab(self) -> Any:
        from .openmmlab import OpenMMLabDetection

        return OpenMMLabDetection()
