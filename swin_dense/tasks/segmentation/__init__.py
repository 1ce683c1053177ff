"""Semantic segmentation, by mmseg's models."""

from typing import Any

from ..base import Task
from .result import Segmentation


class SegmentationTask(Task):
    name = "segmentation"
    headlines = {"mIoU": "mIoU", "aAcc": "pixel accuracy"}
    decimals = 2
    result_type = Segmentation

    @property
    def openmmlab(self) -> Any:
        from .openmmlab import OpenMMLabSegmentation

        return OpenMMLabSegmentation()
