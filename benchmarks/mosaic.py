"""Training on tiles against training on shrunken images, on mosaics of a COCO-format dataset.

python -m benchmarks.mosaic DATASET [--iters 120] [--runs tile:256 shrunk:256] [--seed 0]

DATASET has train2017/, val2017/ and annotations/instances_*.json. Each photo is reduced to a cell
of a grey sheet, so that its objects are small. All runs train the same Mask R-CNN, with narrow
heads on the pretrained Swin-T, one schedule and no augmentation but flips. They are scored on the
same whole mosaics.
"""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import swin_dense
from benchmarks import measure
from swin_dense.images import rle

CELL, CELLS, PHOTOS = 160, 8, 30  # pixels in a cell, cells on a side, the most photos in a mosaic
SIDE = CELL * CELLS
ARRANGEMENTS = {"train": 3, "val": 1}  # how many mosaics each photo is in
WIDTH = 64
MODEL = {
    **{
        f"model.{key}": WIDTH
        for key in (
            *("neck.out_channels", "rpn_head.in_channels", "rpn_head.feat_channels"),
            *("roi_head.bbox_roi_extractor.out_channels", "roi_head.bbox_head.in_channels"),
            *("roi_head.mask_roi_extractor.out_channels", "roi_head.mask_head.in_channels"),
            "roi_head.mask_head.conv_out_channels",
        )
    },
    "model.roi_head.bbox_head.fc_out_channels": 256,
    "model.roi_head.mask_head.num_convs": 2,
    "model.backbone.drop_path_rate": 0.0,
    "model.train_cfg.rcnn.sampler.num": 256,
}


def pipeline(size: int) -> list[dict[str, Any]]:
    return [
        dict(type="LoadImage"),
        dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
        dict(type="Resize", scale=(size, size), keep_ratio=True),  # tiles leave this out
        dict(type="RandomFlip", prob=0.5),
        dict(type="PackDetInputs"),
    ]


def write_mosaics(source: Path, target: Path, split: str) -> list[float]:
    """Returns the objects' heights."""
    name = f"annotations/instances_{split}2017.json"
    coco = json.loads((source / name).read_text())
    objects = defaultdict(list)
    for annotation in coco["annotations"]:
        objects[annotation["image_id"]].append(annotation)
    random, photos = np.random.default_rng(0), coco["images"]
    groups = [
        group
        for _ in range(ARRANGEMENTS[split])
        for group in np.array_split(random.permutation(len(photos)), -(-len(photos) // PHOTOS))
    ]
    for folder in ("annotations", f"{split}2017"):
        (target / folder).mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, group in enumerate(groups, 1):
        sheet = Image.new("RGB", (SIDE, SIDE), "grey")
        for index, cell in zip(group, random.permutation(CELLS**2).tolist(), strict=False):
            entry, (x, y) = photos[index], (cell % CELLS * CELL, cell // CELLS * CELL)
            photo = Image.open(source / f"{split}2017" / entry["file_name"])
            photo.thumbnail((CELL, CELL))
            sheet.paste(photo, (x, y))
            for each in objects[entry["id"]]:
                mask = rle.decode(rle.to_rle(each["segmentation"], entry["height"], entry["width"]))
                small = Image.fromarray(mask.astype(np.float32))
                small = small.resize(photo.size, Image.Resampling.BOX)
                placed = rle.Patch(x, y, np.array(small) >= 0.5).to_rle(SIDE, SIDE)
                if area := rle.area(placed):
                    shape = dict(segmentation=placed, bbox=rle.bounds(placed), area=area)
                    annotations.append(
                        each | shape | dict(id=len(annotations) + 1, image_id=number)
                    )
        images.append(dict(id=number, file_name=f"{number}.png", height=SIDE, width=SIDE))
        sheet.save(target / f"{split}2017" / f"{number}.png", compress_level=1)
    (target / name).write_text(json.dumps(coco | dict(images=images, annotations=annotations)))
    return [each["bbox"][3] for each in annotations]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--iters", type=int, default=120)
    parser.add_argument("--runs", nargs="+", default=["tile:256", "shrunk:256"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work-dir", type=Path, help="keep the mosaics and the runs here")
    args = parser.parse_args()
    measure.print_header(torch.device("cuda" if torch.cuda.is_available() else "cpu"), ["mmdet"])
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.work_dir or Path(temporary)
        for split in ARRANGEMENTS:
            heights = write_mosaics(args.dataset, folder / "data", split)
            print(f"{split}: {len(heights)} objects, of median height {np.median(heights):.0f}")
        for run in args.runs:
            kind, _, size = run.partition(":")
            # A whole mosaic holds many more objects than a tile.
            settings = {
                "tile": dict(tile=int(size)),
                "shrunk": dict(image_size=int(size), max_dets=300),
            }
            started = sum(os.times()[:4])  # with the loaders' workers
            done = swin_dense.train(
                "mask_rcnn_swin_t_coco",
                data=folder / "data",
                work_dir=folder / f"{kind}-{size}-seed-{args.seed}",
                iters=args.iters,
                batch_size=2,
                seed=args.seed,
                recipe="paper",
                lr=2e-4,
                cfg_options=MODEL | {"train_dataloader.dataset.pipeline": pipeline(int(size))},
                **settings[kind],
            )
            assert done is not None
            scores = [done.scores[f"coco/{key}"] for key in ("bbox_mAP", "bbox_mAP_50", "segm_mAP")]
            rows.append((run, *scores, round(sum(os.times()[:4]) - started)))
    measure.print_table(["run", "box mAP", "box AP50", "mask mAP", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
