"""Predictions as a dataset to correct in a labelling tool: `images/`, and labels in its format."""

import csv
import io
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import shapely
import yaml

from ..images import rle
from ..images.outlines import Shape, editable_outline, has_holes, rings_of, single_ring
from ..outputs import OwnFiles
from ..results import to_json
from .detection.result import Detections


@dataclass(frozen=True)
class _Object:
    label: int
    score: float
    box: Sequence[float]  # x0, y0, x1, y1
    outline: Shape | None = None  # None from a box detector
    mask: rle.Rle | None = None  # only if it has holes


class LabelWriter:
    """Writes the class list, which is all that a segmentor's label maps need."""

    files: tuple[str, ...] = ("classes.txt",)  # those of the whole dataset
    image_folder = "images"

    def __init__(self, own: OwnFiles, class_names: Sequence[str]) -> None:
        self._own, self._names = own, class_names
        self.objects = 0
        self.changes: Counter[str] = Counter()  # how many objects the format could not keep as is

    def add(self, image: PurePosixPath, found: Detections) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        text = io.StringIO()
        if all(re.search(r"\d", name) for name in self._names):  # or `30 km/h` reads as a value
            csv.writer(text).writerows([("value", "name"), *enumerate(self._names)])
        else:
            text.writelines(f"{name}\n" for name in self._names)
        self._write("classes.txt", text.getvalue().encode())

    def _write(self, name: str, content: bytes) -> None:
        with self._own.writing(name) as partial:
            partial.write_bytes(content)

    def _objects_of(self, found: Detections) -> Iterator[_Object]:
        for index, box in enumerate(found.boxes.astype(float).round(2).tolist()):
            label, score = int(found.labels[index]), round(float(found.scores[index]), 4)
            mask = None if found.masks is None else found.masks[index]
            if mask and (patch := rle.Patch.from_rle(mask)).pixels.size:
                outline = editable_outline(patch)
                holed = has_holes(outline)
                box = patch.box if holed else outline.bounds
                yield _Object(label, score, box, outline, mask if holed else None)
            elif min(box[2] - box[0], box[3] - box[1]) < 1:
                self.changes["are thinner than a pixel, and are left out"] += 1
                continue
            elif mask:
                self.changes["have an empty mask, and are outlined by their box"] += 1
                yield _Object(label, score, box, shapely.box(*box))
            else:
                yield _Object(label, score, box)
            self.objects += 1


class CocoWriter(LabelWriter):
    """A polygon for each part; RLE for an object with holes, which COCO's polygons lack."""

    files = ("annotations/instances_default.json",)  # where CVAT looks

    def __init__(self, own: OwnFiles, class_names: Sequence[str]) -> None:
        super().__init__(own, class_names)
        self._images: list[dict[str, Any]] = []
        self._annotations = tempfile.SpooledTemporaryFile(1 << 24)  # noqa: SIM115

    def add(self, image: PurePosixPath, found: Detections) -> None:
        number = len(self._images) + 1
        self._images.append(
            dict(id=number, file_name=image.name, width=found.width, height=found.height)
        )
        for each in self._objects_of(found):
            x0, y0, x1, y1 = each.box
            box = [x0, y0, round(x1 - x0, 2), round(y1 - y0, 2)]
            record = dict(id=self.objects + 1, image_id=number, category_id=each.label + 1)
            shape: Any = dict(segmentation=[], area=round(box[2] * box[3], 2))
            if each.mask:
                runs = rle.run_lengths(each.mask["counts"]).tolist()  # which more tools read
                shape = dict(segmentation={**each.mask, "counts": runs}, area=sum(runs[1::2]))
            elif each.outline is not None:
                polygons = [ring.ravel().tolist() for ring in rings_of(each.outline)]
                shape = dict(segmentation=polygons, area=each.outline.area)
            text = to_json(dict(**record, bbox=box, **shape, iscrowd=0, score=each.score))
            self._annotations.write((b",\n" if self.objects else b"\n") + text)

    def finish(self) -> None:
        head = dict(
            info=dict(description="Predicted by a swin-dense model"),
            licenses=[],
            categories=[dict(id=n, name=name) for n, name in enumerate(self._names, 1)],
            images=self._images,
        )
        with self._own.writing(self.files[0]) as partial, partial.open("wb") as file:
            file.write(to_json(head)[:-1] + b', "annotations": [')
            with self._annotations:
                self._annotations.seek(0)
                shutil.copyfileobj(self._annotations, file)
            file.write(b"\n]}\n")


class YoloWriter(LabelWriter):
    """A line holds one ring, so parts and holes are joined to it by cuts of no width."""

    files = ("classes.txt", "data.yaml")
    image_folder = "images/train"

    def add(self, image: PurePosixPath, found: Detections) -> None:
        lines = []
        for each in self._objects_of(found):
            if each.outline is None:
                corners = np.reshape(each.box, (2, 2))
                points = np.array([corners.mean(axis=0), corners[1] - corners[0]])
            else:
                points = single_ring(each.outline)
                if len(rings_of(each.outline)) > 1:
                    self.changes["have holes or parts, which cuts join into one polygon"] += 1
            fractions = (points / (found.width, found.height)).ravel()
            lines.append(" ".join([str(each.label), *(f"{x:.7f}" for x in fractions)]) + "\n")
        self._write(f"labels/train/{image.stem}.txt", "".join(lines).encode())

    def finish(self) -> None:
        self._write("classes.txt", "".join(f"{name}\n" for name in self._names).encode())
        settings: dict[str, Any] = dict.fromkeys(
            ("train", "val"), self.image_folder
        )  # Ultralytics needs both
        settings["names"] = dict(enumerate(self._names))
        self._write("data.yaml", yaml.safe_dump(settings, allow_unicode=True).encode())


class LabelMeWriter(LabelWriter):
    """Parts share a `group_id`; holes are joined by cuts, since its masks cannot be edited."""

    def add(self, image: PurePosixPath, found: Detections) -> None:
        shapes = []
        for number, each in enumerate(self._objects_of(found)):
            x0, y0, x1, y1 = each.box
            parts: list[dict[str, Any]]
            if each.outline is None:
                parts = [dict(shape_type="rectangle", points=[[x0, y0], [x1, y1]])]
            else:
                rings = map(single_ring, shapely.get_parts(each.outline))
                parts = [dict(shape_type="polygon", points=ring.tolist()) for ring in rings]
            if each.mask:
                self.changes["have holes, which cuts join to their polygon"] += 1
            group = number if len(parts) > 1 else None
            common = dict(label=self._names[each.label], group_id=group, score=each.score)
            shapes += [{**common, "flags": {}, **part} for part in parts]
        content: dict[str, Any] = dict(
            version="5.4.0",
            flags={},
            shapes=shapes,
            imagePath=image.name,
            imageData=None,
            imageHeight=found.height,
            imageWidth=found.width,
        )
        self._write(str(image.with_suffix(".json")), to_json(content))


DATASET_WRITERS = {"coco": CocoWriter, "yolo": YoloWriter, "labelme": LabelMeWriter}
