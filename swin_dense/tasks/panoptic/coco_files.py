"""Predictions in COCO's panoptic format: a JSON file, and a PNG of segment ids for each image."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from ...data.model_labels import MARK, coco_mark
from ...images.colours import colour_of
from ...outputs import OwnFiles
from ...results import to_json
from ..label_formats import LabelWriter
from .result import Panoptic

_NAME = "annotations/panoptic_default"
# An id is a colour. Multiples of an odd number never repeat, and this one's look unlike each other.
_ID_STEP, _IDS = 0x9E3779, 1 << 24


class CocoPanopticWriter(LabelWriter):
    files = (f"{_NAME}.json",)

    def __init__(self, own: OwnFiles, class_names: Sequence[str]) -> None:
        super().__init__(own, class_names)
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []
        self._things = 0

    def add(self, image: PurePosixPath, found: Panoptic) -> None:
        ids, name = np.arange(len(found) + 1) * _ID_STEP % _IDS, f"{image.stem}.png"
        colours = (ids[:, None] >> [0, 8, 16]).astype(np.uint8)
        with self._own.writing(f"{_NAME}/{name}") as partial:
            Image.fromarray(colours[found.segment_map]).save(partial, "PNG")
        segments = []
        for segment_id, each in zip(ids[1:].tolist(), found.to_dict()["segments"], strict=True):
            x0, y0, x1, y1 = map(int, each["box"])
            shape = dict(bbox=[x0, y0, x1 - x0, y1 - y0], area=each["pixels"], iscrowd=0)
            kind = dict(category_id=each["label"] + 1, score=round(each["score"], 4))
            segments.append(dict(id=segment_id, **kind, **shape))
        number, self._things = len(self._images) + 1, found.things
        entry = dict(id=number, file_name=image.name, width=found.width, height=found.height)
        self._images.append({**entry, MARK: coco_mark(segments)})
        self._annotations.append(dict(image_id=number, file_name=name, segments_info=segments))

    def finish(self) -> None:
        categories = [
            dict(id=n + 1, name=name, isthing=int(n < self._things), color=colour_of(n))
            for n, name in enumerate(self._names)
        ]
        content = dict(
            info=dict(description="Predicted by a swin-dense model"),
            licenses=[],
            categories=categories,
            images=self._images,
            annotations=self._annotations,
        )
        self._write(self.files[0], to_json(content) + b"\n")
