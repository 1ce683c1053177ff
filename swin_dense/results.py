"""What a prediction gives: one type per task, in the original image's coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .images import drawing, read_image
from .images.colours import palette
from .images.rle import Patch

DRAWN_SCORE = 0.3
TOP_CLASSES = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class _Result:
    class_names: tuple[str, ...] = field(repr=False)
    height: int
    width: int
    # A file is read again for drawing, so that a list of results does not hold every photo.
    image: Path | np.ndarray | None = field(default=None, repr=False)

    def _pixels(self) -> np.ndarray:
        assert self.image is not None
        return read_image(self.image) if isinstance(self.image, Path) else self.image

    def _size(self) -> dict[str, int]:
        return {"width": self.width, "height": self.height}


@dataclass(frozen=True, eq=False, kw_only=True)
class Detections(_Result):
    """The objects in an image, best first."""

    boxes: np.ndarray  # N x 4 float32: x0, y0, x1, y1
    scores: np.ndarray
    labels: np.ndarray  # indices into class_names
    masks: list[dict[str, Any]] | None = field(repr=False)  # COCO RLE; None from a box detector

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        return [self.class_names[label] for label in self.labels]

    def mask(self, index: int) -> np.ndarray:
        """One object's mask as a height x width array of bool."""
        if self.masks is None:
            raise ValueError("This model predicts boxes only.")
        return Patch.from_rle(self.masks[index]).within(0, 0, self.width, self.height)

    def draw(
        self, *, score_thr: float = DRAWN_SCORE, max_side: int = drawing.MAX_SIDE
    ) -> Image.Image:
        shown = np.flatnonzero(self.scores >= score_thr)
        return drawing.draw_instances(
            self._pixels(),
            self.boxes[shown],
            self.labels[shown],
            self.class_names,
            scores=self.scores[shown],
            masks=None if self.masks is None else [self.masks[i] for i in shown],
            max_side=max_side,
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

    label_map: np.ndarray = field(repr=False)  # height x width; uint8, or uint16 past 256 classes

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
    return np.uint8 if classes <= 256 else np.uint16


def names_for(outputs: int, class_names: Sequence[str]) -> tuple[str, ...]:
    """A config's head may have more outputs than its dataset has classes."""
    return (*class_names, *(f"output {label}" for label in range(len(class_names), outputs)))
