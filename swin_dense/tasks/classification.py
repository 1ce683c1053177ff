"""Image classification."""

from collections.abc import Mapping
from typing import Any

from ..results import Classification
from . import comparisons
from .base import Task


class ClassificationTask(Task):
    name = "classification"
    scope = "mmengine"
    headlines = {"accuracy/top1": "top-1", "accuracy/top5": "top-5"}
    decimals = 2
    metric = "TopKAccuracy"
    result_type = Classification
    draw_comparison = staticmethod(comparisons.of_classes)
    can_tile = False

    def recognises(self, model: Mapping[str, Any]) -> bool:
        return "num_classes" in (model.get("head") or {})

    def _main_score_of(self, metric: Mapping[str, Any]) -> str:
        return "accuracy/top1"
