"""A checkpoint as a function from an image to a typed result."""

import logging
import os
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..console import user_facing
from ..errors import ConfigError
from ..messages import option
from ..options import COUNT, SWITCH, Kind
from ..results import Detections, Result, Segmentation, label_dtype
from ..tiles.grid import Tiling
from .inputs import ImageSource, pixels_of
from .label_maps import arg_max, resized_strips
from .model import ClassScores, Model
from .tiled import OnTile, predict_tiled

if TYPE_CHECKING:
    import torch

_log = logging.getLogger("swin_dense")

_SOURCE = Kind("a path or a name", lambda value: isinstance(value, str | os.PathLike))
_PIXELS = Kind("a number of pixels", lambda n: isinstance(n, Integral) and n is not True)
_KINDS = {
    "checkpoint": _SOURCE,
    "config": _SOURCE,
    "score_thr": Kind(
        "a number from 0 to 1",
        lambda x: isinstance(x, Real) and not isinstance(x, bool) and 0 <= float(x) <= 1,
    ),
    "max_dets": COUNT,
    "tta": SWITCH,
    "tile": _PIXELS,
    "tile_overlap": _PIXELS,
}


class Predictor:
    """Runs a trained detector, segmentor or classifier on one image at a time.

    Args:
        checkpoint: a file, or a work folder for its latest checkpoint.
        config: a path or a shipped config's name, for a checkpoint that swin-dense did not write.
        device: where to run. The default is a GPU if there is one.
        score_thr: the lowest score of a detection. The default is the model's own, as in testing.
        max_dets: the most detections per image. The default is the model's own, per tile.
        tta: merge the predictions on the config's scaled and mirrored views.
        tile: predict at the image's own resolution, in overlapping tiles of this many pixels.
        tile_overlap: the least overlap in pixels. The default is a quarter of the tile.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        *,
        config: str | os.PathLike[str] | None = None,
        device: "str | torch.device | None" = None,
        score_thr: float | None = None,
        max_dets: int | None = None,
        tta: bool = False,
        tile: int | None = None,
        tile_overlap: int | None = None,
    ) -> None:
        _check(checkpoint=checkpoint or False, config=config, score_thr=score_thr, tta=tta)
        _check(max_dets=max_dets, tile=tile, tile_overlap=tile_overlap)
        if tile is None and tile_overlap is not None:
            raise ConfigError(f"{option('tile_overlap')} needs {option('tile')}.")
        self._tiling = None if tile is None else Tiling.of(tile, tile_overlap)
        self._score_thr, self._max_dets = score_thr, max_dets

        with user_facing():
            from .loading import load_model

            self._model: Model = load_model(
                checkpoint, config, device, tta=tta, max_dets=max_dets, score_thr=score_thr
            )
        if tile is not None and self.task == "classification":
            raise ConfigError(
                f"{option('tile')} is for detectors and segmentors; {checkpoint} classifies."
            )
        if self.task != "detection" and (score_thr, max_dets) != (None, None):
            _log.warning(
                f"{option('score_thr')} and {option('max_dets')} do nothing in {self.task}."
            )

    @property
    def task(self) -> str:
        """One of "detection", "segmentation" and "classification"."""
        return self._model.task

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._model.class_names

    def __call__(self, image: ImageSource, *, on_tile: OnTile | None = None) -> Result:
        """Predicts on a path, a PIL image, or an array of height x width x channels in RGB order.

        `on_tile(done, total)` is called after each tile.
        """
        if self._tiling:
            result: Result = predict_tiled(self._model, image, self._tiling, on_tile=on_tile)
        else:
            result = self._whole(pixels_of(image, self._model.channels, self._model.pixel_type))
        if isinstance(result, Detections):
            result = self._limited(result)
        if isinstance(image, str | os.PathLike):
            result = replace(result, image=Path(image).absolute())
        return result

    def _whole(self, pixels: np.ndarray) -> Result:
        (output,) = self._model.run([self._model.prepare(pixels, native_size=False)])
        if not isinstance(output, ClassScores):
            return replace(output, image=pixels)
        height, width = pixels.shape[:2]
        labels = np.empty((height, width), label_dtype(len(self.class_names)))
        for window, scores in resized_strips(output, (height, width)):
            labels[window] = arg_max(scores)
        return Segmentation(
            label_map=labels, class_names=self.class_names, height=height, width=width, image=pixels
        )

    def _limited(self, found: Detections) -> Detections:
        sure = int(np.count_nonzero(found.scores >= (self._score_thr or 0)))
        kept = slice(min(sure, self._max_dets or sure))
        return replace(
            found,
            boxes=found.boxes[kept],
            scores=found.scores[kept],
            labels=found.labels[kept],
            masks=None if found.masks is None else found.masks[kept],
        )


def _check(**keywords: object) -> None:
    for name, value in keywords.items():
        if value is not None and not _KINDS[name].accepts(value):
            raise ConfigError(f"{option(name)} takes {_KINDS[name].wanted}, not {value!r}.")
