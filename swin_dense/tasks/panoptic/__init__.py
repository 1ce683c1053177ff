"""Panoptic segmentation. A model's output is a `Panoptic`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...errors import ConfigError
from ...images.outlines import exact_outline
from ...images.rle import Patch
from ...messages import option
from ...outputs import OwnFiles
from ..base import Feature, Request, Task
from .result import Panoptic


class PanopticTask(Task):
    name = "panoptic"
    result_type = Panoptic
    headlines = {
        "coco_panoptic/PQ": "PQ",
        "coco_panoptic/PQ_th": "PQ of things",
        "coco_panoptic/PQ_st": "PQ of stuff",
    }
    decimals = 2
    can_tile = False
    refused = {
        "tile": "its segments are not joined across tiles",
        "tta": "its segments are not merged across views",
        "max_dets": "it keeps every segment that it is sure of",
        "model": "its labels cannot be reviewed, but a detector or a segmentor reads them too",
    }

    @property
    def openmmlab(self) -> Any:
        from .openmmlab import OpenMMLabPanoptic

        return OpenMMLabPanoptic()

    def finish(
        self, output: Panoptic, size: tuple[int, int], nodata: np.ndarray | None, request: Request
    ) -> Panoptic:
        if request.classes is not None:
            unwanted = [False, *(name not in request.classes for name in output.names)]
            output = output.without(np.array(unwanted)[output.segment_map])
        return output if nodata is None else output.without(nodata)

    def preview_layers(self, result: Panoptic) -> dict[str, Any]:
        """The layers of a segmentor, so that the page draws each pixel's class."""
        labels = result.to_segmentation().label_map
        confidence = np.append(0, 255 * result.scores).round().astype(np.uint8)[result.segment_map]
        layers = dict(low=labels, high=np.zeros_like(labels), confidence=confidence)
        return {name: Image.fromarray(each) for name, each in layers.items()}

    def dataset_writer(self, kind: str, own: OwnFiles, names: Sequence[str]) -> Any:
        from .coco_files import CocoPanopticWriter

        if kind != "coco":
            raise ConfigError(
                f"{option('save_labels', kind)} is not for a panoptic model: that format cannot "
                f"tell things from stuff. Use {option('save_labels', 'coco')}."
            )
        return CocoPanopticWriter(own, names)

    def map_features(self, result: Panoptic) -> Iterator[Feature]:
        for each in result.to_dict()["segments"]:
            yield exact_outline(Patch.from_rle(each["mask"])), each["label"], each["score"]
