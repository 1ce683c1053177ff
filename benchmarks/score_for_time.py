"""The score that a lite model reaches for its CPU time, beside a U-Net's.

python -m benchmarks.score_for_time DATA --task detection --iters 300
python -m benchmarks.score_for_time DATA --task segmentation --iters 300 --unet-seconds 300

Each run is a process of its own, on one thread, from ImageNet weights. Its CPU seconds cover
everything from Python's start to the last score. Ours is the plain `train` command with only the
length and the seed given, so its score is that of the best of its validations.

The U-Net is segmentation_models_pytorch's, on ResNet-18. It trains on the same split of 8-bit
photos, with the same kinds of loss and augmentation, until the time is up. Both are scored at the
images' own size, by the mean IoU of the classes that occur in the validation labels.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks import measure
from swin_dense.data import IGNORE, prepare, read_label_map
from swin_dense.images import read_image
from swin_dense.ops.devices import autocast, cpu_has_bf16

CONFIGS = dict(detection="mask_rcnn_lite_swin_t_coco", segmentation="upernet_lite_swin_t_ade20k")
SCORES = {"coco/bbox_mAP": "box mAP", "coco/segm_mAP": "mask mAP", "mIoU": "mIoU"}
ONE_THREAD = dict(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

UNET_SIZE, UNET_BATCH = 256, 4  # the short side and the crop, as for the lite UPerNet
MEAN, STD = torch.tensor([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]])[..., None, None]


def run(command: list[Any]) -> tuple[dict[str, float], float]:
    """The scores that a command leaves in its work folder, and its CPU seconds."""
    with TemporaryDirectory() as folder:
        words = [sys.executable, "-m", *map(str, command), "--work-dir", folder]
        before = os.times()
        done = subprocess.run(words, env=os.environ | ONE_THREAD, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
        seconds = sum(os.times()[2:4]) - sum(before[2:4])
        metrics = json.loads(Path(folder, "metrics.json").read_bytes())
    return {name: metrics[key] for key, name in SCORES.items() if key in metrics}, seconds


def resized(image: Tensor, short_side: float) -> Tensor:
    size = [round(side * short_side / min(image.shape[1:])) for side in image.shape[1:]]
    return F.interpolate((image[None] - MEAN) / STD, size, mode="bilinear", antialias=True)


def random_crop(image: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    image = resized(image, UNET_SIZE * np.random.uniform(1, 1.4))[0]
    labels = F.interpolate(labels[None, None], image.shape[1:], mode="nearest-exact")[0, 0]
    top, left = (np.random.randint(side - UNET_SIZE + 1) for side in labels.shape)
    crops = [each[..., top : top + UNET_SIZE, left : left + UNET_SIZE] for each in (image, labels)]
    image, labels = [each.flip(-1) for each in crops] if np.random.random() < 0.5 else crops
    return image, labels.long()


@torch.no_grad()
def mean_iou(model: Any, samples: list[tuple[Tensor, Tensor]], classes: int) -> float:
    confusion = torch.zeros(classes**2, dtype=torch.long)
    for image, labels in samples:
        pixels = resized(image, UNET_SIZE)
        height, width = pixels.shape[2:]
        padded = F.pad(pixels, (0, -width % 32, 0, -height % 32))
        logits = model.eval()(padded)[..., :height, :width]
        found = F.interpolate(logits, labels.shape, mode="bilinear")[0].argmax(0)
        pairs = (labels.long() * classes + found)[labels != IGNORE]
        confusion += torch.bincount(pairs, minlength=classes**2)
    confusion = confusion.view(classes, classes)
    right, labelled = confusion.diag(), confusion.sum(1)
    return 100 * (right / (labelled + confusion.sum(0) - right))[labelled > 0].mean().item()


def train_unet(args: argparse.Namespace) -> None:
    """Train in this process, and stop early enough for the scoring to end at `unet_seconds`."""
    import segmentation_models_pytorch as smp

    torch.manual_seed(args.seeds[0])
    np.random.seed(args.seeds[0])
    data = prepare(args.data, "segmentation", args.work_dir / "prepared")
    train, val = (
        [
            (
                torch.tensor(read_image(sample["image"], 3)).permute(2, 0, 1),
                torch.tensor(read_label_map(sample)),
            )
            for sample in json.loads(data.splits[name].file.read_bytes())["samples"]
        ]
        for name in ("train", "val")
    )
    classes = len(data.classes)
    model = smp.Unet("tu-resnet18.a1_in1k", classes=classes).to(memory_format=torch.channels_last)
    dice = smp.losses.DiceLoss("multiclass", log_loss=True, ignore_index=IGNORE)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)

    mean_iou(model, val[:1], classes)  # the first pass is slower
    before = time.process_time()
    mean_iou(model, val[:1], classes)
    start = time.process_time()
    end = args.unet_seconds[0] - len(val) * (start - before)
    order: list[int] = []
    model.train()
    while (now := time.process_time()) < end:
        done = (now - start) / (end - start)
        optimizer.param_groups[0]["lr"] = args.unet_lr * min(0.01 + done / 0.05, 1 - done)
        while len(order) < UNET_BATCH:
            order += np.random.permutation(len(train)).tolist()
        crops = [random_crop(*train[order.pop(0)]) for _ in range(UNET_BATCH)]
        images, labels = map(torch.stack, zip(*crops, strict=True))
        with autocast(images.device, "bf16" if cpu_has_bf16() else "fp32"):  # as ours does
            logits = model(images.contiguous(memory_format=torch.channels_last))
        logits = logits.float().contiguous()
        optimizer.zero_grad()
        (F.cross_entropy(logits, labels, ignore_index=IGNORE) + dice(logits, labels)).backward()
        optimizer.step()
    (args.work_dir / "metrics.json").write_text(json.dumps({"mIoU": mean_iou(model, val, classes)}))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--task", choices=CONFIGS, default="segmentation")
    parser.add_argument("--config", help="in place of the task's lite config")
    parser.add_argument("--iters", type=int, nargs="*", default=[], help="our runs' lengths")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--unet-seconds", type=float, nargs="*", default=[], help="its CPU time")
    parser.add_argument("--unet-lr", type=float, default=1e-3)
    parser.add_argument("--work-dir", type=Path, help="train one U-Net here, in this process")
    args = parser.parse_args()
    if not (args.iters or args.unet_seconds) or (args.unet_seconds and args.task != "segmentation"):
        parser.error("give --iters, or for segmentation --unet-seconds, or both")
    if args.work_dir:
        return train_unet(args)

    torch.set_num_threads(1)
    measure.print_header(torch.device("cpu"), ["segmentation_models_pytorch"])
    config = args.config or CONFIGS[args.task]
    ours = ["swin_dense", "train", config, "--data", args.data, "--iters"]
    unet = ["benchmarks.score_for_time", args.data, "--unet-lr", args.unet_lr, "--unet-seconds"]
    commands = {f"{config}, {n} steps": [*ours, n, "--seed"] for n in args.iters}
    commands |= {f"U-Net, {n:g} s": [*unet, n, "--seeds"] for n in args.unet_seconds}
    rows = []
    for name, command in commands.items():
        runs = []
        for seed in args.seeds:
            scores, seconds = run([*command, seed])
            runs.append(scores | {"CPU seconds": seconds})
            print(f"{name}, seed {seed}: {scores}, {seconds:.0f} CPU seconds", flush=True)
        means = {key: statistics.mean(each[key] for each in runs) for key in runs[0]}
        rows.append(
            [name, *(f"{mean:.3g}" if mean < 100 else round(mean) for mean in means.values())]
        )
    measure.print_table([f"mean of {len(args.seeds)} seed(s)", *means], rows)


if __name__ == "__main__":
    main()
