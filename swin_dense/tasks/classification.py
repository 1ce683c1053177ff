"""Image classification."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..openmmlab.cls.traceable import TraceableClassifier
from ..results import Classification, names_for
from . import comparisons, recipes
from .base import Task


class ClassificationTask(Task):
    name = "classification"
    scope = "mmengine"
    headlines = {"accuracy/top1": "top-1", "accuracy/top5": "top-5"}
    decimals = 2
    metric = "TopKAccuracy"
    result_type = Classification
    recipe = recipes.FOR_CLASSIFIERS
    traceable = TraceableClassifier
    draw_comparison = staticmethod(comparisons.of_classes)
    can_tile = False

    def recognises(self, model: Mapping[str, Any]) -> bool:
        return "num_classes" in (model.get("head") or {})

    def _result_fields(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict:
        scores = sample["pred_score"].float().cpu().numpy()
        return dict(scores=scores, class_names=names_for(len(scores), names))

    def _main_score_of(self, metric: Mapping[str, Any]) -> str:
        return "accuracy/top1"
