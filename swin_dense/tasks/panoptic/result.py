"""What a panoptic model makes of an image."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from ...data.segments import class_and_object_maps
from ...images import drawing, rle
from ...results import Result
from ..detection.result import Detections
from ..segmentation.result import Segmentation


@dataclass(frozen=True, eq=False, kw_only=True)
class Panoptic(Result):
    """Segments that do not overlap, surest first: each object, and each class of stuff."""

    segment_map: np.ndarray = field(repr=False)  # height x width uint16: index + 1, or 0 for void
    labels: np.ndarray  # indices into class_names
    scores: np.ndarray  # the probability of each segment's class
    things: int = field(repr=False)  # so many of class_names are things, and the others are stuff

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> list[str]:
        return [self.class_names[label] for label in self.labels]

    @property
    def is_thing(self) -> np.ndarray:
        return self.labels < self.things

    def mask(self, index: int) -> np.ndarray:
        """One segment's mask as a height x width array of bool."""
        return self.segment_map == range(1, len(self) + 1)[index]

    def without(self, pixels: np.ndarray) -> "Panoptic":
        """Make void the pixels where this is true. A segment that has no others is dropped."""
        numbers = np.where(pixels, 0, self.segment_map)
        kept = drawing.class_pixel_counts(numbers, len(self) + 1)[1:] > 0
        renumbered = np.append(0, kept.cumsum()).astype(np.uint16)[numbers]
        return replace(
            self, segment_map=renumbered, labels=self.labels[kept], scores=self.scores[kept]
        )

    def to_detections(self) -> Detections:
        """The things, as objects with boxes and masks."""
        return self._as_objects()[self.is_thing]

    def to_segmentation(self) -> Segmentation:
        """Each pixel's class. Void is `nodata`."""
        classes, _ = class_and_object_maps(self.segment_map, self.labels, self.things)
        return Segmentation(label_map=classes, **self._origin())

    def draw(self, *, max_side: int = drawing.MAX_SIDE) -> Image.Image:
        classes, objects = class_and_object_maps(self.segment_map, self.labels, self.things)
        return drawing.draw_label_map(
            self._pixels(), classes, self.class_names, objects=objects, max_side=max_side
        )

    def to_dict(self) -> dict[str, Any]:
        segments = [
            {**each, "is_thing": each["label"] < self.things, "pixels": int(rle.area(each["mask"]))}
            for each in self._as_objects().to_dict()["detections"]
        ]
        return {**super().to_dict(), "segments": segments}

    def _as_objects(self) -> Detections:
        masks = [mask for number, mask in rle.encode_each(self.segment_map).items() if number]
        boxes = np.array([*map(rle.bounds, masks)], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        found: dict[str, Any] = dict(labels=self.labels, scores=self.scores, threshold=0)
        return Detections(boxes=boxes, masks=masks, **found, **self._origin())

    def _origin(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Result.__dataclass_fields__}
