"""The classifier in training, evaluation and export."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from PIL import Image
from torch import Tensor

from ...config.pipelines import drop_steps
from ...config.walk import type_name
from ...images.drawing import draw_caption
from ...openmmlab.cls.classifier import SwinClassifier
from ...results import names_for
from ..openmmlab import OpenMMLabTask
from ..recipes import IsSet, Recipe, steps_are_free
from ..traceable import Traceable, require
from . import ClassificationTask


def _adapt_classifier(cfg: Config, regularisation: float, is_set: IsSet) -> None:
    if not regularisation and not is_set("model.train_cfg"):
        cfg.model.train_cfg = dict.fromkeys(cfg.model.get("train_cfg") or (), 0.0)  # no mixup
    if not regularisation and steps_are_free(is_set):
        drop_steps(cfg, lambda step: type_name(step) == "RandAugmentPhoto")


class TraceableClassifier(Traceable):
    def __init__(self, model: Any) -> None:
        require("architecture", model, SwinClassifier)
        super().__init__(model)
        self.outputs = {"logits": ["batch", model.head.num_classes]}

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.model.backbone(self.pad(self.normalise(images)))
        return self.model.head(features), features[-1]

    def expected_outputs(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return {"logits": self.model(self.preprocess(images)).numpy()}


class OpenMMLabClassification(ClassificationTask, OpenMMLabTask):
    scope = "mmengine"
    metric = "TopKAccuracy"
    recipe = Recipe(6e-4, 0.25, _adapt_classifier, batch_size=32)
    traceable = TraceableClassifier
    keeps_image_size = True

    def recognises(self, model: Mapping[str, Any]) -> bool:
        return "num_classes" in (model.get("head") or {})

    def _result_fields(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict:
        scores = sample["pred_score"].float().cpu().numpy()
        return dict(scores=scores, class_names=names_for(len(scores), names))

    def _put_fields(self, sample: Any, result: Any) -> None:
        sample.pred_score = torch.from_numpy(result.scores)

    def _main_score_of(self, metric: Mapping[str, Any]) -> str:
        return "accuracy/top1"

    def draw_comparison(
        self, found: Any, dataset: Any, index: int, max_side: int, score_thr: float | None
    ) -> tuple[Image.Image, Image.Image]:
        name = found.class_names[dataset.get_data_info(index)["gt_label"]]
        labelled = draw_caption(found.image, [name], max_side=max_side)
        return labelled, found.draw(max_side=max_side)
