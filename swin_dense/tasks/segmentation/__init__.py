"""Semantic segmentation. A model's output is a `ClassScores`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...images import MAX_PIXELS
from ...images.rasters import Raster
from ...outputs import OwnFiles
from ...tiles import Tiling
from ..base import Feature, Prepared, Request, Task, Tile
from .result import Segmentation
from .stitching import Blender, ClassScores, LabelMap, resize_in_strips, resize_scores


class SegmentationTask(Task):
    name = "segmentation"
    result_type = Segmentation
    headlines = {"mIoU": "mIoU", "aAcc": "pixel accuracy"}
    decimals = 2
    label_files = ("labels/{}.png", "labels/{}.tif")

    @property
    def openmmlab(self) -> Any:
        from .openmmlab import OpenMMLabSegmentation

        return OpenMMLabSegmentation()

    def decode(
        self, outputs: dict[str, np.ndarray], batch: Sequence[Prepared], metadata: Mapping[str, Any]
    ) -> list[ClassScores]:
        logits = outputs["logits"]
        if logits.shape[1] == 1:  # two classes, of which the second wins above a threshold
            threshold = metadata.get("binary_threshold", 0.3)  # mmseg's default
            level = np.log(threshold / (1 - threshold))
            logits = np.concatenate([np.full_like(logits, level), logits], axis=1)
        return [ClassScores(each, metadata.get("align_corners", False)) for each in logits]

    def finish(
        self,
        output: ClassScores,
        size: tuple[int, int],
        nodata: np.ndarray | None,
        request: Request,
    ) -> Segmentation:
        labels = LabelMap(size, request)
        for window, scores in resize_in_strips(output, size):
            labels.fill(window, scores, output.are_logits)
        labels.clear(np.s_[:, :], nodata)
        return labels.result()

    def stitch(
        self, tiles: Iterable[Tile], tiling: Tiling, size: tuple[int, int], request: Request
    ) -> Segmentation:
        blender, labels = Blender(tiling, size), LabelMap(size, request)
        for tile in tiles:
            if (scores := tile.output) is not None:
                height, width = (span.stop - span.start for span in tile.window)
                values = resize_scores(scores.of_input(), (height, width), scores.align_corners)
                labels.fill(*blender.add(tile.window, values), scores.are_logits)
                del values
            labels.clear(tile.window, tile.nodata)
            del tile, scores  # before the next tile's scores are made
        return labels.result()

    def save_labels(
        self, result: Segmentation, name: str, own: OwnFiles, raster: Raster | None
    ) -> dict[str, str]:
        from ..label_formats import save_label_map

        png, tiff = (pattern.format(name) for pattern in self.label_files)
        if fits := result.label_map.size <= MAX_PIXELS:
            with own.writing(png) as partial:
                save_label_map(result.label_image(), partial)
        if fits and not raster:
            return {"label_map": png}
        from .maps import write_geotiff

        with own.writing(tiff) as partial:
            write_geotiff(partial, result, raster.georeference if raster else {})
        return {"label_map": tiff}

    def label_images(self, result: Segmentation) -> dict[str, Any]:
        return {"label_map": result.label_image()}

    def preview_layers(self, result: Segmentation) -> dict[str, Any]:
        # A browser reads only eight bits from an image, so a label goes in two parts.
        high, low = np.divmod(result.label_map, np.uint16(256))
        layers: dict[str, Any] = dict(low=low, high=high, confidence=result.confidence)
        return {name: Image.fromarray(each.astype(np.uint8)) for name, each in layers.items()}

    def reviewer(self, names: Sequence[str]) -> Any:
        from .review import SegmentationReviewer

        return SegmentationReviewer(names)

    def dataset_writer(self, kind: str, own: OwnFiles, names: Sequence[str]) -> Any:
        from ..label_formats import LabelStudioWriter, LabelWriter

        # For the other tools, the label maps that `save_labels` writes are the labels.
        return (LabelStudioWriter if kind == "label-studio" else LabelWriter)(own, names)

    def map_features(self, result: Segmentation) -> Iterator[Feature]:
        from .maps import trace_regions

        return trace_regions(result)
