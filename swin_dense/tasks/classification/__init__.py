"""Image classification."""

from typing import Any

from ..base import Task
from .result import Classification


class ClassificationTask(Task):
    name = "classification"
    headlines = {"accuracy/top1": "top-1", "accuracy/top5": "top-5"}
    decimals = 2
    result_type = Classification
    can_tile = False

    @property
    def openmmlab(self) -> Any:
        from .openmmlab import OpenMMLabClassification

        return OpenMMLabClassification()
