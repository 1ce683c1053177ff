"""Image classification. A model's output is a `Classification`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...results import names_for
from ..base import Prepared, Request, Task
from .result import Classification


class ClassificationTask(Task):
    name = "classification"
    result_type = Classification
    headlines = {"accuracy/top1": "top-1", "accuracy/top5": "top-5"}
    decimals = 2
    can_tile = can_save_labels = False

    @property
    def openmmlab(self) -> Any:
        from .openmmlab import OpenMMLabClassification

        return OpenMMLabClassification()

    def reviewer(self, names: Sequence[str]) -> Any:
        from .review import ClassificationReviewer

        return ClassificationReviewer(names)

    def decode(
        self, outputs: dict[str, np.ndarray], batch: Sequence[Prepared], metadata: Mapping[str, Any]
    ) -> list[Classification]:
        odds = np.exp(outputs["logits"] - outputs["logits"].max(axis=1, keepdims=True))
        names = names_for(odds.shape[1], metadata["classes"])
        return [
            Classification(scores=each / each.sum(), class_names=names, height=height, width=width)
            for each, (height, width) in zip(odds, (image.size for image in batch), strict=True)
        ]

    def finish(self, output: Classification, size: Any, nodata: Any, request: Request) -> Any:
        if request.classes is None:
            return output
        # A wanted class whose probability has underflowed must still outrank the unwanted ones.
        scores = output.scores.clip(np.finfo(np.float32).tiny)
        return replace(output, scores=scores * np.isin(output.class_names, request.classes))
