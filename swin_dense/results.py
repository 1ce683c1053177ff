"""What the results of all tasks share. Each task's own type is in `tasks/NAME/result.py`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .images import MAX_PIXELS, read_image
from .images.rasters import open_raster

DRAWN_SCORE = 0.3  # a detector's threshold, if validation has not found a better one
_OVERVIEW_SIDE = 8192


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """A prediction, in the coordinates of the original image."""

    class_names: tuple[str, ...] = field(repr=False)
    height: int
    width: int
    # A file is read again for drawing, so that a list of results does not hold every photo.
    image: Path | np.ndarray | None = field(default=None, repr=False)
    source: Path | None = None  # the image's file or the video
    frame: int | None = None  # in a video, from 0
    time: float | None = None  # seconds since the first frame

    def draw(self) -> Image.Image:
        """Return the image with the prediction drawn on it."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Return the result as an entry of `predictions.json`."""
        return {"width": self.width, "height": self.height}

    def _pixels(self) -> np.ndarray:
        """Return the image, or an overview of a raster that is too large to read whole."""
        assert self.image is not None
        if not isinstance(self.image, Path):
            return self.image
        if raster := open_raster(self.image):
            huge = self.height * self.width > MAX_PIXELS
            return raster.overview(_OVERVIEW_SIDE if huge else max(raster.size))
        return read_image(self.image)


def label_dtype(classes: int) -> type[np.unsignedinteger]:
    return np.uint8 if classes < 256 else np.uint16


def names_for(outputs: int, class_names: Sequence[str]) -> tuple[str, ...]:
    """Name every output of a head, which may have more outputs than its dataset has classes."""
    return (*class_names, *(f"output {label}" for label in range(len(class_names), outputs)))


def to_json(value: Any) -> bytes:
    # A file name that is not UTF-8 holds lone surrogates, which this writes as JSON's escapes.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def proposals_for(limit: int, own_limit: int) -> int:
    """How many boxes a detector's earlier stages must let through, once its limit is changed."""
    return 2 * limit if limit > own_limit else limit
