"""What `Predictor` needs of a model, be it a checkpoint in PyTorch or an exported file."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..tasks.classification.result import Classification
from ..tasks.detection.result import Detections


@dataclass(frozen=True)
class Prepared:
    """An image or a tile, resized for the network."""

    data: Any  # whatever the model's `run` takes
    batch_key: Hashable  # the size of `data`: padding to a common size would change Swin's output
    size: tuple[int, int]  # height and width before resizing


@dataclass(frozen=True)
class ClassScores:
    """A segmentor's output, without padding, at any resolution."""

    values: Any  # classes x h x w: a float32 array, or a tensor on any device
    align_corners: bool = False  # for resizing them to the image
    are_logits: bool = True  # or else probabilities, which need not sum to one


Output = Detections | ClassScores | Classification


class Model(Protocol):
    path: Path
    task: str
    class_names: tuple[str, ...]
    channels: int
    pixel_type: str | None  # that of the training images, if it is known
    tile: int | None  # the size of the tiles that it was trained on
    best_threshold: float | None  # the score threshold with the best F1 in validation

    def prepare(self, pixels: np.ndarray, *, native_size: bool) -> Prepared:
        """Resizes H x W x `channels` pixels in RGB order as in testing, unless `native_size`.

        Several threads call it at once, also while `run` is at work.
        """

    def run(self, batch: Sequence[Prepared]) -> list[Output]:
        """One output for each input; all have one `batch_key`.

        Detections are in the coordinates of `size`, best first, and their `image` is left unset.
        """
