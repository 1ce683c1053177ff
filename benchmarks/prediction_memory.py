"""Peak memory of the whole `swin-dense predict` process, pictures included, on generated inputs.

python -m benchmarks.prediction_memory CHECKPOINT --size 8000 4000 [--copies N] [predict's flags]

`--kind tif` makes GeoTIFFs in which every pixel has data, and `--kind mp4` one video of N frames.
With `--untrained whole`, CHECKPOINT is a shipped config's name, and its weights are random.
`--untrained minimal` also shrinks the model until a gigapixel takes minutes on one core.
"""

import argparse
import copy
import json
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import measure


def picture(width: int, height: int, grain: int = 24, seed: int = 0) -> Image.Image:
    shape = max(1, height // grain), max(1, width // grain), 3
    colours = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height))


def write_inputs(folder: Path, kind: str, width: int, height: int, copies: int) -> None:
    first = folder / f"0.{kind}"
    if kind == "mp4":
        from swin_dense.inference.video import video_writer

        with first.open("wb") as file, video_writer(file, Fraction(25)) as write:
            for number in range(copies):
                write(picture(width, height, seed=number // 25), number / 25)
        return
    if kind == "tif":
        import rasterio

        place = dict(crs="EPSG:32633", transform=rasterio.Affine(0.3, 0, 5e5, 0, -0.3, 5.4e6))
        layout = dict(tiled=True, compress="jpeg", photometric="ycbcr", bigtiff="yes", **place)
        with rasterio.open(first, "w", "GTiff", width, height, 3, dtype="uint8", **layout) as file:
            for top in range(0, height, 1024):
                strip = np.array(picture(width, min(1024, height - top), 128, seed=top))
                file.write(strip.transpose(2, 0, 1), window=((top, top + len(strip)), (0, width)))
    else:
        picture(width, height).save(first)
    for number in range(1, copies):
        (folder / f"{number}.{kind}").hardlink_to(first)


def write_untrained(path: Path, config: str, classes: int, minimal: bool) -> None:
    from mmengine.registry import MODELS, DefaultScope

    from swin_dense.checkpoints import write_checkpoint
    from swin_dense.config.files import load_config
    from swin_dense.config.model import set_num_classes
    from swin_dense.config.slim import slim
    from swin_dense.config.walk import nodes
    from swin_dense.tasks import task_for

    cfg = load_config(config)
    set_num_classes(cfg.model, classes)
    if minimal:
        slim(cfg)
        for part in nodes(cfg.model):  # a patch of 32 pixels makes every level 8 times as coarse
            for key in {"strides", "featmap_strides"} & part.keys():
                part[key] = [8 * stride for stride in part[key]]
            if "scales" in part:
                part["scales"] = [scale / 8 for scale in part["scales"]]
        cfg.model.backbone.update(patch_size=32, strides=(32, 2, 2, 2))
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = MODELS.build(copy.deepcopy(cfg.model))
    for weight in (weight for weight in model.parameters() if weight.ndim > 1):
        torch.nn.init.kaiming_normal_(weight)  # or one class wins everywhere
    names = [f"class {label}" for label in range(classes)]
    task = task_for(cfg).name
    write_checkpoint(
        path, state_dict=model.state_dict(), classes=names, task=task, config=cfg.to_dict()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", help="or, with --untrained, a shipped config's name")
    parser.add_argument("--size", type=int, nargs=2, required=True, metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--kind", choices=("jpg", "tif", "mp4"), default="jpg")
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--untrained", choices=("whole", "minimal"))
    parser.add_argument("--classes", type=int, default=4, help="of an untrained model")
    args, flags = parser.parse_known_args()
    measure.print_header(torch.device("cpu"))
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as out:
        model = Path(inputs, "model.pth") if args.untrained else args.checkpoint
        if args.untrained:
            minimal = args.untrained == "minimal"
            measure.in_fresh_process(write_untrained, model, args.checkpoint, args.classes, minimal)
        measure.in_fresh_process(write_inputs, Path(inputs), args.kind, *args.size, args.copies)
        command = [sys.executable, "-m", "swin_dense", "predict", str(model), inputs]
        elapsed, peak = measure.command_cost([*command, "--out", out, *flags])
        first = (json.loads(Path(out, "predictions.json").read_bytes())["images"] or [{}])[0]
    found = "".join(
        f", {len(first[k])} {k} in each" for k in ("detections", "regions") if k in first
    )
    print(f"{args.copies} image(s){found}: {peak / 1e9:.2f} GB, {elapsed:.0f} s")


if __name__ == "__main__":
    main()
