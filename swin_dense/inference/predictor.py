"""A checkpoint as a function from an image to a typed result."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate

from ..errors import ConfigError
from ..openmmlab.loading import LoadImage
from ..results import Detections, Result, Segmentation, result_of
from ..tiles.grid import Tiling
from ..tiles.seams import joined_objects
from .inputs import ImageSource, pixels_of
from .label_maps import best_classes, blended_classes, class_scores, resized
from .loading import load_model

logger = logging.getLogger("swin_dense")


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
        device: str | torch.device | None = None,
        score_thr: float | None = None,
        max_dets: int | None = None,
        tta: bool = False,
        tile: int | None = None,
        tile_overlap: int | None = None,
    ) -> None:
        if score_thr is not None and not 0 <= score_thr <= 1:
            raise ConfigError(f"--score-thr is {score_thr}; scores lie between 0 and 1.")
        if max_dets is not None and max_dets < 1:
            raise ConfigError(f"--max-dets is {max_dets}; give 1 or more.")
        if tile is None and tile_overlap is not None:
            raise ConfigError("--tile-overlap needs --tile.")
        self._tiling = None if tile is None else Tiling.of(tile, tile_overlap)
        self._score_thr, self._max_dets = score_thr, max_dets
        self._loaded = load_model(
            checkpoint, config, device, tta=tta, max_dets=max_dets, score_thr=score_thr
        )
        if tile is not None and self.task == "classification":
            raise ConfigError(f"--tile is for detectors and segmentors; {checkpoint} classifies.")
        if self.task != "detection" and (score_thr, max_dets) != (None, None):
            logger.warning("--score-thr and --max-dets do nothing in %s.", self.task)
        self._pipeline = self._loaded.build_pipeline(native_size=tile is not None)

    @property
    def task(self) -> str:
        """One of "detection", "segmentation" and "classification"."""
        return self._loaded.task

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._loaded.class_names

    def __call__(
        self, image: ImageSource, *, on_tile: Callable[[int, int], object] | None = None
    ) -> Result:
        """Predicts on a path, a PIL image, or an array of height x width x bands in RGB order.

        `on_tile(done, total)` is called after each tile.
        """
        pixels = pixels_of(image, self._loaded.bands, self._loaded.pixel_type)
        with torch.inference_mode():
            result = self._tiled(pixels, on_tile) if self._tiling else self._whole(pixels)
        if isinstance(result, Detections):
            result = self._limited(result)
        if isinstance(image, str | os.PathLike):
            result = replace(result, image=Path(image).absolute())
        return result

    def _whole(self, pixels: np.ndarray) -> Any:
        if self.task == "segmentation":
            scores, head = self._class_scores(pixels), self._segmentor().decode_head
            return self._segmentation(
                pixels, best_classes(scores, pixels.shape[:2], head.align_corners)
            )
        (sample,) = self._loaded.model.test_step(pseudo_collate([self._packed(pixels)]))
        return result_of(sample, self.class_names, pixels)

    def _tiled(self, pixels: np.ndarray, on_tile: Callable[[int, int], object] | None) -> Result:
        tiling, size = self._tiling, pixels.shape[:2]
        assert tiling is not None
        done, total = 0, len(tiling.spans(size[0])) * len(tiling.spans(size[1]))
        predict = self._whole if self.task == "detection" else self._tile_scores

        def on(rows: slice, columns: slice) -> Any:
            nonlocal done
            output = predict(pixels[rows, columns])
            done += 1
            if on_tile is not None:
                on_tile(done, total)
            return output

        if self.task == "detection":
            return joined_objects(on, pixels, tiling)
        return self._segmentation(pixels, blended_classes(on, size, tiling, len(self.class_names)))

    def _packed(self, pixels: np.ndarray) -> dict[str, Any]:
        # Upstream's packing steps insist on an id and a path.
        loaded = LoadImage(self._loaded.bands)({"img": pixels, "img_id": 0, "img_path": None})
        return self._pipeline(loaded)

    def _segmentor(self) -> Any:
        return getattr(self._loaded.model, "module", self._loaded.model)  # inside a TTA wrapper

    def _class_scores(self, pixels: np.ndarray) -> torch.Tensor:
        return class_scores(self._segmentor(), self._packed(pixels), pixels.shape[:2])

    def _tile_scores(self, pixels: np.ndarray) -> torch.Tensor:
        head = self._segmentor().decode_head
        return resized(self._class_scores(pixels), pixels.shape[:2], head.align_corners)

    def _segmentation(self, pixels: np.ndarray, label_map: np.ndarray) -> Segmentation:
        height, width = label_map.shape
        return Segmentation(
            label_map=label_map,
            class_names=self.class_names,
            height=height,
            width=width,
            image=pixels,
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
