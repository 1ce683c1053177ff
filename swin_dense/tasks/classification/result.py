"""What a classifier makes of an image."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from ...images import drawing
from ...results import Result

TOP_CLASSES = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class Classification(Result):
    """The probability of each class for the whole image."""

    scores: np.ndarray = field(repr=False)  # 0 for a class that was not asked for

    @property
    def label(self) -> int:
        return int(self.scores.argmax())

    @property
    def name(self) -> str:
        return self.class_names[self.label]

    @property
    def score(self) -> float:
        return float(self.scores.max())

    def top(self, count: int = TOP_CLASSES) -> list[tuple[str, float]]:
        return [(self.class_names[i], float(self.scores[i])) for i in self._best(count)]

    def draw(self, *, max_side: int = drawing.MAX_SIDE) -> Image.Image:
        lines = [f"{score:.1%} {name}" for name, score in self.top()]
        return drawing.draw_caption(self._pixels(), lines, max_side=max_side)

    def to_dict(self) -> dict[str, Any]:
        top = [
            {"class": self.class_names[label], "label": label, "score": float(self.scores[label])}
            for label in self._best(TOP_CLASSES)
        ]
        return {**super().to_dict(), **top[0], "top": top}

    def _best(self, count: int) -> list[int]:
        best = np.argsort(-self.scores, kind="stable")[:count].tolist()
        return [label for label in best if self.scores[label] != 0] or best[:1]
