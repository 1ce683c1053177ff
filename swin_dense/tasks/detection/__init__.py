"""Object detection and instance segmentation. A model's output is a `Detections`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from ...images.outlines import exact_outline
from ...images.pasting import paste_masks
from ...images.rle import Patch
from ...outputs import OwnFiles
from ...tiles import Tiling
from ..base import Feature, Prepared, Request, Task, Tile
from .result import Detections
from .stitching import join_objects

MASK_MAPS = "mask_probabilities"


class DetectionTask(Task):
    name = "detection"
    result_type = Detections
    headlines = {
        "coco/bbox_mAP": "box mAP",
        "coco/bbox_mAP_50": "box AP50",
        "coco/segm_mAP": "mask mAP",
        "coco/segm_mAP_50": "mask AP50",
    }
    decimals = 3
    finds_objects = True
    # The file's masks have the size of its input. Ours are pasted at the image's own.
    onnx_substitutes = {"masks": MASK_MAPS}

    @property
    def openmmlab(self) -> Any:
        from .openmmlab import OpenMMLabDetection

        return OpenMMLabDetection()

    def decode(
        self, outputs: dict[str, np.ndarray], batch: Sequence[Prepared], metadata: Mapping[str, Any]
    ) -> list[Detections]:
        owners = outputs.pop("image_index")
        return [
            _decode_image({name: x[owners == i] for name, x in outputs.items()}, image, metadata)
            for i, image in enumerate(batch)
        ]

    def finish(
        self, output: Detections, size: tuple[int, int], nodata: np.ndarray | None, request: Request
    ) -> Detections:
        found = output.filter(score_thr=request.score_thr or 0, classes=request.classes)
        found = _drop_nodata(found, nodata)[: request.max_dets]
        return replace(found, threshold=request.score_thr or 0)

    def stitch(
        self, tiles: Iterable[Tile], tiling: Tiling, size: tuple[int, int], request: Request
    ) -> Detections:
        found = (
            (tile.window, _drop_nodata(tile.output, tile.nodata))
            for tile in tiles
            if tile.output is not None
        )
        joined = join_objects(found, tiling, size, request.class_names)
        return self.finish(joined, size, None, request)

    def preview_layers(self, result: Detections) -> dict[str, Any]:
        outlines = result.polygons() if result.masks else []
        return {"outlines": [[ring.tolist() for ring in rings] for rings in outlines]}

    def reviewer(self, names: Sequence[str]) -> Any:
        from .review import DetectionReviewer

        return DetectionReviewer(names)

    def dataset_writer(self, kind: str, own: OwnFiles, names: Sequence[str]) -> Any:
        from ..label_formats import DATASET_WRITERS

        return DATASET_WRITERS[kind](own, names)

    def map_features(self, result: Detections) -> Iterator[Feature]:
        for index, box in enumerate(result.boxes):
            outline = shapely.box(*box)
            if result.masks and (patch := Patch.from_rle(result.masks[index])).pixels.size:
                outline = exact_outline(patch)
            if outline.area > 0:
                yield outline, int(result.labels[index]), float(result.scores[index])


def _decode_image(
    found: dict[str, np.ndarray], image: Prepared, metadata: Mapping[str, Any]
) -> Detections:
    (height, width), masks = image.size, None
    scale = np.divide(image.data.shape[:0:-1], (width, height)).astype(np.float32)
    boxes = found["boxes"] / np.tile(scale, 2)
    if MASK_MAPS in found:
        masks = paste_masks(found[MASK_MAPS], boxes, height, width, metadata["mask_threshold"])
    return Detections(
        boxes=boxes,
        scores=found["scores"],
        labels=found["labels"],
        masks=masks,
        class_names=tuple(metadata["classes"]),
        height=height,
        width=width,
    )


def _drop_nodata(found: Detections, nodata: np.ndarray | None) -> Detections:
    """Drop the objects that lie mostly on no-data pixels, and cut those out of the others."""
    if nodata is None or not nodata.any():
        return found
    kept, masks = np.zeros(len(found), bool), []
    for index, box in enumerate(found.boxes.clip(0)):
        x0, y0, x1, y1 = np.append(np.floor(box[:2]), np.ceil(box[2:])).astype(int)
        missing = nodata[y0:y1, x0:x1]
        if found.masks is not None:
            patch = Patch.from_rle(found.masks[index])
            x0, y0, x1, y1 = patch.box
            under = nodata[y0:y1, x0:x1]
            masks.append(Patch(x0, y0, patch.pixels & ~under).to_rle(found.height, found.width))
            missing = under[patch.pixels] if patch.pixels.size else missing
        kept[index] = 2 * np.count_nonzero(missing) <= missing.size
    return replace(found, masks=None if found.masks is None else masks)[kept]
