"""What a detector finds in an image."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
from PIL import Image

from ...errors import ConfigError
from ...images import drawing
from ...images.outlines import editable_outline, single_ring
from ...images.rasters import open_raster
from ...images.rle import Patch
from ...installation import require_packages
from ...results import DRAWN_SCORE, Result
from ..base import Threshold

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False, kw_only=True)
class Detections(Result):
    """The objects in an image, best first."""

    boxes: np.ndarray  # N x 4 float32: x0, y0, x1, y1
    scores: np.ndarray
    labels: np.ndarray  # indices into class_names
    masks: list[dict[str, Any]] | None = field(repr=False)  # COCO RLE; None from a box detector
    # The lowest score that is kept and drawn: one number, or one for each class by name.
    threshold: Threshold = field(default=DRAWN_SCORE, repr=False)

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
        self, *, score_thr: Threshold = 0, classes: str | Iterable[str] | None = None
    ) -> "Detections":
        """Keep the objects that score at least `score_thr` and are of one of these classes.

        `score_thr` may be a dict by class name. A class that it leaves out keeps all objects.
        """
        by_name = score_thr if isinstance(score_thr, Mapping) else {}
        wanted = {classes} if isinstance(classes, str) else set(classes or ())
        for keyword, names in dict(score_thr=by_name.keys(), classes=wanted).items():
            for name in names - {*self.class_names}:
                raise ConfigError(f"`{keyword}` has {name!r}, which is not in `class_names`.")
        lowest: Any = score_thr
        if isinstance(score_thr, Mapping):
            lowest = [score_thr.get(name, 0) for name in self.names]
        kept = self.scores >= np.asarray(lowest, self.scores.dtype)
        if classes is not None:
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

    def polygons(self) -> list[list[np.ndarray]]:
        """For each object, the N x 2 points (x, y) of each of its parts.

        Filled, they match the mask with an IoU of 0.98 or more. A hole is joined to its part by
        a cut of no width, and an empty mask has no parts. A box detector gives each box's corners.
        """
        if self.masks is None:
            return [[box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)] for box in self.boxes]
        patches = map(Patch.from_rle, self.masks)
        outlines = (editable_outline(patch) if patch.pixels.size else None for patch in patches)
        return [[single_ring(part) for part in shapely.get_parts(each)] for each in outlines]

    def crops(self, *, margin: int = 0) -> list[np.ndarray]:
        """For each object, a copy of the pixels in its box and `margin` more on each side."""
        raster = open_raster(self.image) if isinstance(self.image, Path) else None
        pixels: Any = None if raster else self._pixels()
        size = self.width, self.height
        starts = (np.floor(self.boxes[:, :2]).astype(int) - margin).clip(0, np.subtract(size, 1))
        stops = (np.ceil(self.boxes[:, 2:]).astype(int) + margin).clip(starts + 1, size)

        def rows(top: int, bottom: int) -> Any:  # a raster may be too large to read whole
            return raster.read(slice(top, bottom), None)[0] if raster else pixels[top:bottom]

        corners = np.hstack([starts, stops]).tolist()
        return [rows(y0, y1)[:, x0:x1].copy() for x0, y0, x1, y1 in corners]

    def draw(
        self, *, score_thr: Threshold | None = None, max_side: int = drawing.MAX_SIDE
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
        require_packages("`to_supervision`", "supervision")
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
        return {**super().to_dict(), "detections": objects}
