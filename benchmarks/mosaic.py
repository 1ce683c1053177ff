"""Tiled prediction on a mosaic of labelled photos, against the same photos one by one.

python -m benchmarks.mosaic CHECKPOINT DATA --side 320 --tile 512

Each validation photo is scaled to the short side that the model was trained for, and the photos
are laid edge to edge in rows. Both sets of detections are scored on the mosaic's labels.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks import measure
from swin_dense import Predictor
from swin_dense.data import prepare
from swin_dense.images import read_image
from swin_dense.images.rle import Patch
from swin_dense.results import Detections

WIDTH = 3000


def _records(found: Any, x: int, y: int, size: tuple[int, int], ids: list[int]) -> list[dict]:
    assert isinstance(found, Detections) and found.masks is not None
    records = []
    for (x0, y0, x1, y1), score, label, mask in zip(
        found.boxes.tolist(), found.scores.tolist(), found.labels, found.masks, strict=True
    ):
        patch = Patch.from_rle(mask)
        moved = Patch(patch.x + x, patch.y + y, patch.pixels).to_rle(*size)
        box = [x0 + x, y0 + y, x1 - x0, y1 - y0]
        records.append(
            dict(image_id=1, category_id=ids[label], bbox=box, score=score, segmentation=moved)
        )
    return records


def _scores(truth: COCO, records: list[dict]) -> list[str]:
    figures = []
    for kind in ("bbox", "segm"):
        scoring = COCOeval(truth, truth.loadRes([dict(each) for each in records]), kind)
        scoring.params.maxDets = [len(records)]
        scoring.params.areaRng, scoring.params.areaRngLbl = [[0, 1e10]], ["all"]
        scoring.evaluate()
        scoring.accumulate()
        precision = np.ma.masked_less(scoring.eval["precision"], 0)
        figures += [f"{precision.mean():.3f}", f"{precision[0].mean():.3f}"]
    return [*figures, str(sum(each["score"] > 0.5 for each in records))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data", type=Path)
    parser.add_argument("--side", type=int, required=True, help="the --image-size of training")
    parser.add_argument("--tile", type=int, default=512)
    parser.add_argument("--picture", type=Path, help="draw the tiled result here")
    args = parser.parse_args()
    measure.print_header(torch.device("cpu"))
    single, tiled = Predictor(args.checkpoint), Predictor(args.checkpoint, tile=args.tile)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        data = prepare(args.data, "detection", folder, classes=single.class_names, splits=["val"])
        coco = COCO(data.splits["val"].file)
    ids = [category["id"] for category in coco.dataset["categories"]]

    places, x, y = [], 0, 0
    for image in coco.dataset["images"]:
        width = min(round(image["width"] * args.side / image["height"]), WIDTH)
        x, y = (0, y + args.side) if x + width > WIDTH else (x, y)
        places.append((image, x, y, width))
        x += width
    size = y + args.side, WIDTH
    mosaic, alone = np.zeros((*size, 3), np.uint8), []
    objects: list[dict] = []
    for image, x, y, width in places:
        photo = Image.fromarray(read_image(image["file_name"], 3)).resize((width, args.side))
        mosaic[y : y + args.side, x : x + width] = photo
        alone += _records(single(photo), x, y, size, ids)
        for annotation in coco.imgToAnns[image["id"]]:
            mask = Image.fromarray(coco.annToMask(annotation)).resize(photo.size, 0)
            rows, columns = np.nonzero(np.array(mask))
            box = [x + columns.min(), y + rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
            rle = Patch(x, y, np.array(mask, bool)).to_rle(*size)
            shape = dict(bbox=box, segmentation=rle, area=len(rows))
            objects.append(annotation | dict(shape, image_id=1))
    whole = tiled(mosaic)
    if args.picture:
        whole.draw().save(args.picture)

    with contextlib.redirect_stdout(io.StringIO()):
        images = [dict(id=1, height=size[0], width=size[1])]
        coco.dataset.update(images=images, annotations=objects)
        coco.createIndex()
        rows_of_table = [
            ["one by one", *_scores(coco, alone)],
            [f"--tile {args.tile}", *_scores(coco, _records(whole, 0, 0, size, ids))],
        ]
    print(f"{len(places)} photos, {len(objects)} objects, {size[1]}x{size[0]} pixels")
    header = ["", "box mAP", "box AP50", "mask mAP", "mask AP50", "found over 0.5"]
    measure.print_table(header, rows_of_table)


if __name__ == "__main__":
    main()
