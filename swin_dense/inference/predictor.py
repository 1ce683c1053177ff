"""A trained model as a function from images to typed results."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..console import user_facing
from ..errors import ConfigError
from ..messages import option, require_extra
from ..options import COUNT, SWITCH, Kind
from ..results import DRAWN_SCORE, Result
from ..tasks.detection.result import Detections
from ..tiles import Tiling
from .input_files import OnError
from .inputs import Failure, ImageSource, Still, still_of, stills_in
from .model import Model
from .running import OnTile, predict_in_tiles, predict_whole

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
    "batch_size": COUNT,
    "confidence": SWITCH,
    "on_error": Kind("a function", callable),
    "on_tile": Kind("a function", callable),
}


class Predictor:
    """Runs a trained detector, segmentor or classifier on images and videos.

    Args:
        checkpoint: a file, a work folder for its latest checkpoint, a shipped config's name for
            its published weights, or an exported .onnx file, which runs without torch.
        config: a path or a shipped config's name, for a checkpoint that swin-dense did not write.
        device: where to run. The default is a GPU if there is one.
        score_thr: the lowest score of a detection. The default is the model's own, as in testing.
        max_dets: the most detections per image. The default is the model's own, per tile.
        tta: merge the predictions on the config's scaled and mirrored views.
        tile: predict at the image's own resolution, in overlapping tiles of this many pixels.
            The default is the size that the model was trained on, if any; 0 is none.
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
        _check(checkpoint=checkpoint, config=config, score_thr=score_thr, tta=tta)
        _check(max_dets=max_dets, tile=tile, tile_overlap=tile_overlap)
        self._tiling = Tiling.of(int(tile), tile_overlap) if tile else None
        self._score_thr, self._max_dets = score_thr, max_dets

        with user_facing():
            self._model = _load(
                checkpoint, config, device, tta, max_dets=max_dets, score_thr=score_thr
            )
        best = self._model.best_threshold
        self._threshold = next(x for x in (score_thr, best, DRAWN_SCORE) if x is not None)
        if tile is None and self._model.tile:
            self._tiling = Tiling.of(self._model.tile, tile_overlap)
        if self._tiling is None and tile_overlap is not None:
            raise ConfigError(f"{option('tile_overlap')} needs {option('tile')}.")
        if self._tiling and self.task == "classification":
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
        """Predicts on a path, a PIL image, an H x W x C array in RGB order or a C x H x W tensor.

        `on_tile(done, total)` is called after each tile.
        """
        (result,) = self._results([still_of(image)], 1, False, None, on_tile)
        return result

    def predict(
        self,
        sources: ImageSource | Iterable[ImageSource],
        *,
        batch_size: int = 1,
        confidence: bool = False,
        on_error: OnError | None = None,
        on_tile: OnTile | None = None,
    ) -> Iterator[Result]:
        """One result for each image and each frame, in order, as they are asked for.

        Args:
            sources: an image, a folder or a video, or any iterable of them.
            batch_size: the most images or tiles in one pass. Only those of one size share it.
            confidence: give each `Segmentation` the winning class's probability too.
            on_error: called with the name and the `DataError` of an input that cannot be used,
                which is then skipped. The default is to raise the error when its turn comes.
            on_tile: called with the tiles done and their total, after each tile.
        """
        _check(batch_size=batch_size, confidence=confidence)
        _check(on_error=on_error, on_tile=on_tile)
        return self._results(stills_in(sources), int(batch_size), confidence, on_error, on_tile)

    def _results(
        self,
        stills: Iterable[Still | Failure],
        batch_size: int,
        confidence: bool,
        on_error: OnError | None,
        on_tile: OnTile | None,
    ) -> Iterator[Result]:
        if self._tiling:
            results = predict_in_tiles(
                self._model, stills, self._tiling, batch_size, confidence, on_tile
            )
        else:
            results = predict_whole(self._model, stills, batch_size, confidence)
        for result in results:
            if isinstance(result, Detections):
                result = result.filter(score_thr=self._score_thr or 0)[: self._max_dets]
                result = replace(result, threshold=self._threshold)
            if not isinstance(result, Failure):
                yield result
            elif on_error is None:
                raise result.error
            else:
                on_error(result.name, result.error)


def _load(checkpoint: Any, config: Any, device: Any, tta: bool, **limits: Any) -> Model:
    if Path(checkpoint).suffix.lower() != ".onnx":
        from .loading import load_model

        return load_model(checkpoint, config, device, tta=tta, **limits)
    if config or tta:
        name = option("config" if config else "tta")
        raise ConfigError(f"{name} needs a checkpoint, and {checkpoint} is an exported file.")
    require_extra("export", f"Running {checkpoint}", "onnx", "onnxruntime")
    from .exported_model import ExportedModel
    from .onnx_files import read_export

    path = Path(checkpoint).expanduser()
    model = ExportedModel(read_export(path), path, device and str(device), **limits)
    if model.task == "backbone":
        raise ConfigError(f"{path} is a backbone alone, and predicts nothing. Export the model.")
    return model


def _check(**keywords: object) -> None:
    for name, value in keywords.items():
        left_out = value is None and name not in ("checkpoint", "batch_size")
        if not left_out and not _KINDS[name].accepts(value):
            raise ConfigError(f"{option(name)} takes {_KINDS[name].wanted}, not {value!r}.")
