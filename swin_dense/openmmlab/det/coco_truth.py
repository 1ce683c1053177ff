"""A COCO annotation file, renumbered for scoring a model's classes."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import DataError
from ...images.box_matching import Objects
from ...messages import option

_log = logging.getLogger("swin_dense")


@dataclass(frozen=True)
class CocoTruth:
    """Images are numbered from 0 in the order of their ids, and categories are the model's labels.

    Annotations are numbered from 1, because COCO's matching uses 0 for "unmatched".
    """

    source: str
    classes: list[str]
    category_ids: list[int]  # the file's own id for each class, for results files
    image_numbers: dict[Any, int]
    images: list[dict[str, Any]]
    annotations: list[dict[str, Any]]

    @classmethod
    def from_coco(cls, coco: dict[str, Any], classes: Sequence[str], source: str) -> "CocoTruth":
        annotations = coco.get("annotations") or []
        uses = Counter(annotation["category_id"] for annotation in annotations)
        ids_of_class = _match_by_name(classes, coco["categories"], source)
        labels = {id_: label for label, ids in enumerate(ids_of_class) for id_ in ids}
        spare_id = max((category["id"] for category in coco["categories"]), default=0) + 1
        images = sorted(coco["images"], key=lambda image: image["id"])  # decides between ties
        numbers = {image["id"]: number for number, image in enumerate(images)}
        return cls(
            source=source,
            classes=list(classes),
            category_ids=[
                max(ids, key=uses.__getitem__, default=spare_id + label)
                for label, ids in enumerate(ids_of_class)
            ],
            image_numbers=numbers,
            images=[
                dict(id=numbers[image["id"]], height=image["height"], width=image["width"])
                for image in images
            ],
            annotations=[
                dict(
                    id=number,
                    image_id=numbers[annotation["image_id"]],
                    category_id=labels[annotation["category_id"]],
                    bbox=annotation["bbox"],
                    area=annotation.get("area", annotation["bbox"][2] * annotation["bbox"][3]),
                    iscrowd=int(annotation.get("iscrowd") or 0),
                    segmentation=annotation.get("segmentation"),
                )
                for number, annotation in enumerate(annotations, start=1)
                if annotation["category_id"] in labels and annotation["image_id"] in numbers
            ],
        )

    def number_of(self, image_id: Any) -> int:
        if image_id not in self.image_numbers:
            raise DataError(
                f"{self.source} has no image with the id {image_id!r}, which was predicted. "
                "Give the metric the same annotation file as the dataset."
            )
        return self.image_numbers[image_id]

    def as_coco(self, with_masks: bool) -> dict[str, Any]:
        if with_masks:
            annotations = self._mask_annotations()
        else:
            annotations = [
                {key: value for key, value in annotation.items() if key != "segmentation"}
                for annotation in self.annotations
            ]
        categories = [dict(id=label, name=str(label)) for label in range(len(self.classes))]
        return dict(images=self.images, annotations=annotations, categories=categories)

    def objects_by_image(self) -> list[Objects]:
        rows: list[list[Any]] = [[] for _ in self.images]
        for each in self.annotations:
            x, y, width, height = each["bbox"]
            box = (x, y, x + width, y + height)
            rows[each["image_id"]].append((*box, each["category_id"], each["iscrowd"]))
        return list(map(Objects.of_rows, rows))

    def _mask_annotations(self) -> list[dict[str, Any]]:
        bare = sum(not annotation["segmentation"] for annotation in self.annotations)
        if bare and bare == len(self.annotations):
            raise DataError(f"{self.source} has boxes but no masks. Score it with metric='bbox'.")
        if bare:
            _log.info(f"Mask scores ignore the {bare:,} objects that have only a box.")
        return [a if a["segmentation"] else _as_ignored_region(a) for a in self.annotations]


def _as_ignored_region(annotation: dict[str, Any]) -> dict[str, Any]:
    x, y, width, height = annotation["bbox"]
    outline = [x, y, x + width, y, x + width, y + height, x, y + height]
    return {**annotation, "segmentation": [outline], "iscrowd": 1}


def _match_by_name(
    classes: Sequence[str], categories: list[dict[str, Any]], source: str
) -> list[list[int]]:
    """The ids of each class's categories. Classes that share a name take them in turn."""
    ids_of_name = defaultdict(list)
    for category in categories:
        ids_of_name[category["name"]].append(category["id"])
    if categories and ids_of_name.keys().isdisjoint(classes):
        raise DataError(
            f"No category in {source} ({', '.join(map(str, list(ids_of_name)[:5]))}) is one of the "
            f"model's classes ({', '.join(classes[:5])}). Set the dataset's metainfo.classes, or "
            f"pass the dataset with {option('data')}."
        )
    sharing, seen = Counter(classes), Counter[str]()
    matched = []
    for name in classes:
        matched.append(ids_of_name[name][seen[name] :: sharing[name]])
        seen[name] += 1
    return matched
