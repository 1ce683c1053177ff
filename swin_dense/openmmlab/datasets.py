"""The dataset over the files that `swin_dense.data.prepare` writes, for all three tasks."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS


@DATASETS.register_module()
class PreparedDataset(BaseDataset):
    """The files are already checked and cleaned, so nothing is dropped here unless asked."""

    def load_data_list(self) -> list[dict[str, Any]]:
        content = json.loads(Path(self.ann_file).read_bytes())
        return _instance_items(content) if "images" in content else _sample_items(content)

    def filter_data(self) -> list[dict[str, Any]]:
        rules = {} if self.test_mode else self.filter_cfg or {}
        return [
            item
            for item in self.data_list
            if min(item["width"], item["height"]) >= rules.get("min_size", 0)
            and (item.get("instances") != [] or not rules.get("filter_empty_gt"))
        ]


def empty_mask(height: int, width: int) -> dict[str, Any]:
    """The mask of an object that is labelled with a box alone, as an RLE."""
    return dict(size=[height, width], counts=[height * width])


def _instance_items(coco: dict[str, Any]) -> list[dict[str, Any]]:
    no_outline = {each["id"]: empty_mask(each["height"], each["width"]) for each in coco["images"]}
    labels = {category["id"]: label for label, category in enumerate(coco["categories"])}
    instances = defaultdict(list)
    for annotation in coco["annotations"]:
        x, y, width, height = annotation["bbox"]
        instances[annotation["image_id"]].append(
            dict(
                bbox=[x, y, x + width, y + height],
                bbox_label=labels[annotation["category_id"]],
                ignore_flag=annotation["iscrowd"],
                mask=annotation.get("segmentation") or no_outline[annotation["image_id"]],
            )
        )
    return [
        dict(
            img_id=image["id"],
            img_path=image["file_name"],
            width=image["width"],
            height=image["height"],
            seg_map_path=image.get("stuff_map"),
            instances=instances[image["id"]],
        )
        for image in coco["images"]
    ]


def _sample_items(content: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        dict(
            img_path=sample["image"],
            width=sample["width"],
            height=sample["height"],
            sample=sample,
            seg_fields=[],
            **({"gt_label": sample["label"]} if "label" in sample else {}),
        )
        for sample in content["samples"]
    ]
