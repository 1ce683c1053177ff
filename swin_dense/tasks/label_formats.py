"""Predictions as a dataset to correct in a labelling tool: `images/`, and labels in its format.

Each image's labels are marked as a model's, so that they stay out of val until they are edited.
"""

import csv
import io
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

import numpy as np
import shapely
import yaml
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..data import model_labels
from ..data.label_maps import background_of
from ..data.model_labels import MARK
from ..images import rle
from ..images.outlines import Shape, editable_outline, has_holes, rings_of, single_ring
from ..outputs import OwnFiles
from ..results import to_json
from .detection.result import Detections
from .segmentation.result import Segmentation


@dataclass(frozen=True)
class _Object:
    label: int
    score: float
    box: Sequence[float]  # x0, y0, x1, y1
    outline: Shape | None = None  # None from a box detector
    mask: rle.Rle | None = None  # only if it has holes


def save_label_map(label_image: Image.Image, path: Path) -> None:
    text = PngInfo()
    text.add_text(MARK, model_labels.mask_mark(label_image))
    label_image.save(path, "PNG", pnginfo=text)


class LabelWriter:
    """Writes the class list, which is all that a segmentor's label maps need."""

    files: tuple[str, ...] = ("classes.txt",)  # those of the whole dataset
    image_folder = "images"

    def __init__(self, own: OwnFiles, class_names: Sequence[str]) -> None:
        self._own, self._names = own, class_names
        self.objects = 0
        self.changes: Counter[str] = Counter()  # how many objects the format could not keep as is

    def add(self, image: PurePosixPath, found: Any) -> None:
        """Write the labels of the image that was copied to this path."""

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
        number, annotations = len(self._images) + 1, []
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
            annotations.append(dict(**record, bbox=box, **shape, iscrowd=0, score=each.score))
            self._annotations.write((b",\n" if self.objects else b"\n") + to_json(annotations[-1]))
        entry = dict(id=number, file_name=image.name, width=found.width, height=found.height)
        self._images.append({**entry, MARK: model_labels.coco_mark(annotations)})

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
        text = model_labels.marked_yolo("".join(lines))
        self._write(f"labels/train/{image.stem}.txt", text.encode())

    def finish(self) -> None:
        self._write("classes.txt", "".join(f"{name}\n" for name in self._names).encode())
        # No `val`: CVAT imports every split that is named, and these labels are no truth to score.
        settings = dict(train=self.image_folder, names=dict(enumerate(self._names)))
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
        content[MARK] = model_labels.labelme_mark(shapes)
        self._write(str(image.with_suffix(".json")), to_json(content))


class LabelStudioWriter(LabelWriter):
    """Tasks with predictions, and the labelling interface whose names they use.

    A region is one polygon, so parts and holes are joined by cuts of no width. A segmentor's
    regions are the connected areas of each class but the background.
    """

    files = ("tasks.json", "label_config.xml", "classes.txt")

    def __init__(self, own: OwnFiles, class_names: Sequence[str]) -> None:
        super().__init__(own, class_names)
        self._tasks = tempfile.SpooledTemporaryFile(1 << 24)  # noqa: SIM115
        self._control = "RectangleLabels"

    def add(self, image: PurePosixPath, found: Detections | Segmentation) -> None:
        size = dict(original_width=found.width, original_height=found.height, image_rotation=0)
        percent = 100 / np.array([found.width, found.height])
        objects = self._objects_of(found) if isinstance(found, Detections) else self._areas(found)
        regions: list[dict[str, Any]] = []
        for each in objects:
            if each.outline is None:
                (x, y), (right, bottom) = (np.reshape(each.box, (2, 2)) * percent).clip(0, 100)
                edges = np.round([x, y, right - x, bottom - y], 4).tolist()
                value = dict(zip(("x", "y", "width", "height"), edges, strict=True), rotation=0)
            else:
                self._control = "PolygonLabels"
                points = (single_ring(each.outline) * percent).clip(0, 100).round(4).tolist()
                value = dict(points=points, closed=True)
                if len(rings_of(each.outline)) > 1:
                    self.changes["have holes or parts, which cuts join into one polygon"] += 1
            kind = self._control.lower()
            region = dict(id=f"r{len(regions)}", type=kind, from_name="label", to_name="image")
            value[kind] = [self._names[each.label]]
            regions.append(dict(region, **size, value=value, score=each.score))
        # Label Studio serves the file if its document root is the folder above this dataset's.
        address = quote(f"{self._own.folder.resolve().name}/{image}", errors="surrogateescape")
        data = {
            "image": f"/data/local-files/?d={address}",
            MARK: model_labels.label_studio_mark(region["value"] for region in regions),
        }
        score = min((region["score"] for region in regions), default=0.0)  # to sort the tasks by
        predictions = [dict(model_version="swin-dense", score=score, result=regions)]
        task = to_json(dict(data=data, predictions=predictions))
        self._tasks.write((b",\n" if self._tasks.tell() else b"\n") + task)

    def _areas(self, found: Segmentation) -> Iterator[_Object]:
        background = background_of(list(self._names))
        for label, mask in rle.encode_each(found.label_map).items():
            if label != found.nodata and self._names[label] != background:
                for part in shapely.get_parts(editable_outline(rle.Patch.from_rle(mask))):
                    yield _Object(label, 1.0, part.bounds, part)
                    self.objects += 1

    def finish(self) -> None:
        super().finish()
        with self._own.writing("tasks.json") as partial, partial.open("wb") as file, self._tasks:
            file.write(b"[")
            self._tasks.seek(0)
            shutil.copyfileobj(self._tasks, file)
            file.write(b"\n]\n")
        lines = [
            '<View>\n  <Image name="image" value="$image" zoom="true"/>',
            f'  <{self._control} name="label" toName="image">',
            *(f"    <Label value={quoteattr(name)}/>" for name in self._names),
            f"  </{self._control}>\n</View>\n",
        ]
        self._write("label_config.xml", "\n".join(lines).encode())


DATASET_WRITERS = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "labelme": LabelMeWriter,
    "label-studio": LabelStudioWriter,
}
