"""The classifier for tracing."""

from typing import Any

import numpy as np
from torch import Tensor

from ..traceable import Traceable, require
from .classifier import SwinClassifier


class TraceableClassifier(Traceable):
    def __init__(self, model: Any) -> None:
        require("architecture", model, SwinClassifier)
        super().__init__(model)
        self.outputs = {"logits": ["batch", model.head.num_classes]}

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.padded(self.normalised(images)))

    def tested(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return {"logits": self.model(self.preprocessed(images)).numpy()}
