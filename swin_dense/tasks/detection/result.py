"""What a detector finds in an image."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ...errors import ConfigError
from ...images import drawing
from ...images.rle import Patch
from ...messages import require_extra
from ...results import DRAWN_SCORE, Result

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False, kw_only=True)
class Detections(Result):
    """The objects in an image, best first."""

    boxes: np.ndarray  # N x 4 float32: x0, y0, x1, y1
    scores: np.ndarray
    labels: np.ndarray  # indices into class_names
    masks: list[dict[str, Any]] | None = field(repr=False)  # COCO RLE; None from a box detector
    # The least score that is drawn or saved as a label.
    threshold: float = field(default=DRAWN_SCORE, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> "Detections":
        """The objects at a number, a slice, a list of numbers, or where an array is true."""
        if isinstance(index, bool | np.bool_ | str):  # as from `found.names == "cat"`, on a list
            raise TypeError(f'{index!r} is no index. For a class, use `filter(classes="cat")`.')
        kept = np.arange(len(self))[index].reshape(-1)
        return replace(
            self,
            boxes=self.boxes[kept],
            scores=self.scores[kept],
            labels=self.labels[kept],
            masks=None if self.masks is None else [self.masks[i] for i in kept],
        )

    def filter(
        self, *, score_thr: float = 0, classes: str | Iterable[str] | None = None
    ) -> "Detections":
        """The objects that score at least `score_thr` and are of one of these classes."""
        kept = self.scores >= score_thr
        if classes is not None:
            wanted = {classes} if isinstance(classes, str) else set(classes)
            for name in wanted - {*self.class_names}:
                raise ConfigError(f"`classes` has {name!r}, which is not in `class_names`.")
            kept &= np.array([name in wanted for name in self.names], bool)
        return self[kept]

    @property
    def names(self) -> list[str]:
        return [self.class_names[label] for label in self.labels]

    def mask(self, index: int) -> np.ndarray:
        """One object's mask as a height x width array of bool."""
        if self.masks is None:
            raise ValueError("This model predicts boxes only.")
        return Patch.from_rle(self.masks[index]).within(0, 0, self.width, self.height)

    def draw(
        self, *, score_thr: float | None = None, max_side: int = drawing.MAX_SIDE
    ) -> Image.Image:
        shown = self.filter(score_thr=self.threshold if score_thr is None else score_thr)
        pixels = self._pixels()
        scale = np.tile(np.divide(pixels.shape[1::-1], (self.width, self.height)), 2)
        return drawing.draw_instances(
            pixels,
            shown.boxes * scale,
            shown.labels,
            self.class_names,
            scores=shown.scores,
            masks=shown.masks,
            max_side=max_side,
        )

    def to_supervision(self, *, masks: bool = True) -> "supervision.Detections":
        """For that library's trackers, zones and annotators. Masks stay run-length encoded."""
        require_extra("video", "`to_supervision`", "supervision")
        import supervision

        compact = None
        if masks and self.masks:
            size = self.height, self.width
            compact = supervision.CompactMask.from_coco_rle(self.masks, image_shape=size).repack()
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=compact,
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            data={"class_name": np.array(self.names, str)},
        )

    def to_dict(self) -> dict[str, Any]:
        objects = [
            {"class": self.class_names[label], "label": label, "score": score, "box": box}
            for label, score, box in zip(
                self.labels.tolist(), self.scores.tolist(), self.boxes.tolist(), strict=True
            )
        ]
        for entry, mask in zip(objects, self.masks or (), strict=False):
            entry["mask"] = mask
        return {**self._size(), "detections": objects}
