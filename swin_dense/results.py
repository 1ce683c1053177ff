"""What a prediction gives: one type per task, in the original image's coordinates."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from .errors import ConfigError
from .images import MAX_PIXELS, drawing, read_image
from .images.colours import palette
from .images.rasters import open_raster
from .images.rle import Patch
from .messages import require_extra

if TYPE_CHECKING:
    import supervision

DRAWN_SCORE = 0.3
TOP_CLASSES = 5
_OVERVIEW_SIDE = 8192


@dataclass(frozen=True, eq=False, kw_only=True)
class _Result:
    class_names: tuple[str, ...] = field(repr=False)
    height: int
    width: int
    # A file is read again for drawing, so that a list of results does not hold every photo.
    image: Path | np.ndarray | None = field(default=None, repr=False)
    source: Path | None = None  # the image's file or the video
    frame: int | None = None  # in a video, from 0
    time: float | None = None  # seconds since the first frame

    def _pixels(self) -> np.ndarray:
        """Reduced, for a raster that is too large to read."""
        assert self.image is not None
        if not isinstance(self.image, Path):
            return self.image
        if raster := open_raster(self.image):
            huge = self.height * self.width > MAX_PIXELS
            return raster.overview(_OVERVIEW_SIDE if huge else max(raster.size))
        return read_image(self.image)

    def _size(self) -> dict[str, int]:
        return {"width": self.width, "height": self.height}


@dataclass(frozen=True, eq=False, kw_only=True)
class Detections(_Result):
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Segmentation(_Result):
    """A class for every pixel."""

    label_map: np.ndarray = field(repr=False)  # height x width; uint8, or uint16 past 255 classes
    # The winning class's probability in 255ths, as uint8, if it was asked for.
    confidence: np.ndarray | None = field(default=None, repr=False)

    @property
    def nodata(self) -> int:
        """The label of pixels where the image has no data."""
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

    def to_dict(self) -> dict[str, Any]:
        return {**self._size(), "regions": self._regions()}

    def _regions(self) -> list[dict[str, Any]]:
        counts = drawing.class_pixel_counts(self.label_map, len(self.class_names))
        return [
            {"class": self.class_names[label], "label": label, "pixels": int(counts[label])}
            for label in np.flatnonzero(counts).tolist()
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Classification(_Result):
    """The probability of each class for the whole image."""

    scores: np.ndarray = field(repr=False)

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
        return {**self._size(), **top[0], "top": top}

    def _best(self, count: int) -> list[int]:
        return np.argsort(-self.scores, kind="stable")[:count].tolist()


Result = Detections | Segmentation | Classification


def label_dtype(classes: int) -> type[np.unsignedinteger]:
    return np.uint8 if classes < 256 else np.uint16


def names_for(outputs: int, class_names: Sequence[str]) -> tuple[str, ...]:
    """A config's head may have more outputs than its dataset has classes."""
    return (*class_names, *(f"output {label}" for label in range(len(class_names), outputs)))
