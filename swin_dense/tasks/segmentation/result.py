"""What a semantic segmentor makes of an image."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ...images import drawing, rle
from ...images.colours import palette
from ...installation import require_packages
from ...results import Result

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False, kw_only=True)
class Segmentation(Result):
    """A class for every pixel."""

    label_map: np.ndarray = field(repr=False)  # height x width; uint8, or uint16 past 255 classes
    # The winning class's probability in 255ths, as uint8, if it was asked for.
    confidence: np.ndarray | None = field(default=None, repr=False)

    @property
    def nodata(self) -> int:
        """The label of pixels that hold no data, or whose class was not asked for."""
        return int(np.iinfo(self.label_map.dtype).max)

    @property
    def areas(self) -> dict[str, int]:
        """The number of pixels of each class that is present."""
        return {entry["class"]: entry["pixels"] for entry in self._regions()}

    def label_image(self) -> Image.Image:
        """The label map for saving as PNG. Its values are labels; a palette only colours them."""
        image = Image.fromarray(self.label_map)
        if self.label_map.dtype == np.uint8:
            image.putpalette(palette().tobytes())
        return image

    def draw(self, *, max_side: int = drawing.MAX_SIDE) -> Image.Image:
        return drawing.draw_label_map(
            self._pixels(), self.label_map, self.class_names, max_side=max_side
        )

    def to_supervision(self) -> "supervision.Detections":
        """For that library's annotators and zones: one mask for each class that is present."""
        require_packages("`to_supervision`", "supervision")
        import supervision

        masks = rle.encode_each(self.label_map)
        masks.pop(self.nodata, None)
        if not masks:
            return supervision.Detections.empty()
        boxes = np.array([rle.bounds(mask) for mask in masks.values()], np.float32)
        boxes[:, 2:] += boxes[:, :2]
        compact = supervision.CompactMask.from_coco_rle(
            [*masks.values()], image_shape=(self.height, self.width)
        )
        return supervision.Detections(
            xyxy=boxes,
            mask=compact.repack(),
            class_id=np.array([*masks]),
            data={"class_name": np.array([self.class_names[label] for label in masks], str)},
        )

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "regions": self._regions()}

    def _regions(self) -> list[dict[str, Any]]:
        counts = drawing.class_pixel_counts(self.label_map, len(self.class_names))
        return [
            {"class": self.class_names[label], "label": label, "pixels": int(counts[label])}
            for label in np.flatnonzero(counts).tolist()
        ]
