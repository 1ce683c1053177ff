"""Image classification."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ...images.drawing import draw_caption
from ...openmmlab.cls.classifier import SwinClassifier
from ...results import names_for
from .. import recipes
from ..openmmlab import OpenMMLabTask
from ..traceable import Traceable, require
from . import ClassificationTask


def of_classes(
    found: Any, dataset: Any, index: int, max_side: int, **_: Any
) -> tuple[Image.Image, Image.Image]:
    name = found.class_names[dataset.get_data_info(index)["gt_label"]]
    return draw_caption(found.image, [name], max_side=max_side), found.draw(max_side=max_side)


class TraceableClassifier(Traceable):
    def __init__(self, model: Any) -> None:
        require("architecture", model, SwinClassifier)
        super().__init__(model)
        self.outputs = {"logits": ["batch", model.head.num_classes]}

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.padded(self.normalised(images)))

    def tested(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return {"logits": self.model(self.preprocessed(images)).numpy()}


class OpenMMLabClassification(ClassificationTask, OpenMMLabTask):
    scope = "mmengine"
    metric = "TopKAccuracy"
    recipe = recipes.FOR_CLASSIFIERS
    traceable = TraceableClassifier
    draw_comparison = staticmethod(of_classes)

    def recognises(self, model: Mapping[str, Any]) -> bool:
        return "num_classes" in (model.get("head") or {})

    def _result_fields(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict:
        scores = sample["pred_score"].float().cpu().numpy()
        return dict(scores=scores, class_names=names_for(len(scores), names))

    def _main_score_of(self, metric: Mapping[str, Any]) -> str:
        return "accuracy/top1"
