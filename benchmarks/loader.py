"""Training images a second from one core: python -m benchmarks.loader COCO_FOLDER

Both sides run a real DataLoader with one worker on mmdet's CocoDataset and the paper's
augmentation, with the same seeds. The worker and the main process share one core, so the figure
includes pickling, and the main process's padding of the masks and reading of their bitmaps.
"""

import argparse
import contextlib
import copy
import io
import os
import time
from functools import partial
from statistics import median

import cv2
import torch
from mmengine.registry import DefaultScope
from mmengine.runner import Runner

from swin_dense.config.files import load_config
from swin_dense.training.engine.batches import StepBatches, start_worker, with_faster_steps


def epoch(batches: StepBatches) -> tuple[float, float]:
    """Images a second, and the main thread's milliseconds for each image."""
    start, start_of_thread, images = time.perf_counter(), time.thread_time(), 0
    for (batch,) in batches:
        size = [max(image.shape[axis] for image in batch["inputs"]) for axis in (1, 2)]
        for sample in batch["data_samples"]:
            images += sample.gt_instances.masks.pad(tuple(size)).masks.ndim == 3
    seconds, busy = time.perf_counter() - start, time.thread_time() - start_of_thread
    return images / seconds, 1000 * busy / images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="with annotations/instances_train2017.json and train2017/")
    parser.add_argument("--config", default="mask_rcnn_swin_t_coco")
    parser.add_argument("--images", type=int, default=200, help="at most")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    cv2.setNumThreads(0)

    ours = load_config(args.config).train_dataloader
    ours.update(num_workers=1, persistent_workers=True, pin_memory=False)
    ours.dataset.update(data_root=args.folder, indices=args.images)
    theirs = copy.deepcopy(ours)
    theirs.dataset.pipeline[0] = dict(type="LoadImageFromFile")
    with DefaultScope.overwrite_default_scope("mmdet"), contextlib.redirect_stdout(io.StringIO()):
        loaders = {
            name: StepBatches(Runner.build_dataloader(settings, seed=0), seed=0, accumulate=1)
            for name, settings in (("mmdet", theirs), ("swin-dense", with_faster_steps(ours)))
        }
    loaders["swin-dense"].loader.worker_init_fn = partial(start_worker, None)
    rounds = [[epoch(batches) for batches in loaders.values()] for _ in range(args.rounds + 1)][1:]
    print("| | images a second | main thread, ms an image |\n|---|---|---|")
    for name, figures in zip(loaders, zip(*rounds, strict=True), strict=True):
        rate, busy = map(median, zip(*figures, strict=True))
        print(f"| {name} | {rate:.0f} | {busy:.1f} |")


if __name__ == "__main__":
    main()
