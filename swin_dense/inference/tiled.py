"""Predicting on an image at its own resolution, a few tiles at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..results import Detections, Segmentation, label_dtype
from ..tiles.blending import Blender
from ..tiles.grid import Tiling, Window
from ..tiles.seams import joined_objects
from .inputs import ImageSource, pixels_of
from .label_maps import arg_max, resized
from .model import Model

OnTile = Callable[[int, int], object]


def predict_tiled(
    model: Model,
    image: ImageSource,
    tiling: Tiling,
    batch_size: int = 1,
    on_tile: OnTile | None = None,
) -> Detections | Segmentation:
    pixels = pixels_of(image, model.channels, model.pixel_type)
    size, names = pixels.shape[:2], model.class_names
    windows = tiling.windows(size)

    def outputs() -> Iterator[tuple[Window, Any]]:
        for start in range(0, len(windows), batch_size):
            batch = windows[start : start + batch_size]
            prepared = [model.prepare(pixels[window], native_size=True) for window in batch]
            yield from zip(batch, model.run(prepared), strict=True)
            if on_tile is not None:
                on_tile(start + len(batch), len(windows))

    if model.task == "detection":
        return replace(joined_objects(outputs(), tiling, size, names), image=pixels)
    blender, labels = Blender(tiling, size), np.empty(size, label_dtype(len(names)))
    for window, scores in outputs():
        values = resized(scores.values, pixels[window].shape[:2], scores.align_corners)
        part, values = blender.add(window, values)
        labels[part] = arg_max(values)
    return Segmentation(
        label_map=labels, class_names=names, height=size[0], width=size[1], image=pixels
    )
