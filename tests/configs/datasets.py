"""Generated images, laid out as COCO, ADE20K and ImageNet are where the configs look for them."""

import json
import shutil

import numpy as np
from mmdet.datasets import CocoDataset, CocoPanopticDataset
from PIL import Image
from pycocotools import mask as coco_mask

from swin_dense.data.stuff_maps import draw_stuff_maps
from swin_dense.demo.shapes import write_shapes
from tests.support.scenes import write_scenes
from tests.support.tiny import write_class_folders

SIDE = 64
_SKY = 157


def write_datasets(root):
    _write_coco(root / "data/coco")
    _write_ade20k(root / "data/ade/ADEChallengeData2016", root / "data/coco")
    _write_panoptic(root / "data/coco")
    write_class_folders(root / "data/imagenet")
    return root


def _write_coco(root):
    write_shapes(root, train=4, val=2, side=SIDE)
    names = CocoDataset.METAINFO["classes"]
    whole = coco_mask.encode(np.ones((SIDE, SIDE * 5 // 4), np.uint8, order="F"))
    sky = dict(category_id=_SKY, segmentation=dict(whole, counts=whole["counts"].decode()))
    for split in ("train", "val"):
        (root / split).rename(root / f"{split}2017")
        file = root / f"annotations/instances_{split}.json"
        things = json.loads(file.read_text())
        file.unlink()
        things["categories"] = [dict(id=i, name=name) for i, name in enumerate(names, 1)]
        stuff = dict(
            images=things["images"],
            annotations=[dict(sky, id=i["id"], image_id=i["id"]) for i in things["images"]],
            categories=[dict(id=_SKY, name="sky-other")],
        )
        for kind, content in dict(instances=things, stuff=stuff).items():
            (root / f"annotations/{kind}_{split}2017.json").write_text(json.dumps(content))
    list(draw_stuff_maps(root, root / "stuffthingmaps"))
    for image in root.glob("*2017/*.png"):
        Image.open(image).save(image.with_suffix(".jpg"))
        image.unlink()
    for file in root.glob("annotations/*.json"):
        file.write_text(file.read_text().replace(".png", ".jpg"))


def _write_panoptic(root):
    names = CocoPanopticDataset.METAINFO
    kinds = dict(things=names["thing_classes"], stuff=names["stuff_classes"])
    write_scenes(root, dict(train2017=4, val2017=2), side=SIDE, **kinds)


def _write_ade20k(root, coco):
    for split, source in dict(training="train2017", validation="val2017").items():
        shutil.copytree(coco / source, root / "images" / split)
        (root / "annotations" / split).mkdir(parents=True)
        for file in (coco / "stuffthingmaps" / source).iterdir():
            labels = np.minimum(np.array(Image.open(file)), 150)  # 0, the first thing, is ignored
            Image.fromarray(labels).save(root / "annotations" / split / file.name)
