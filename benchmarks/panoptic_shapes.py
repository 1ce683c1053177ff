"""Train a tiny panoptic Mask2Former from random weights on generated scenes, and print its PQ.

python -m benchmarks.panoptic_shapes FOLDER
"""

import sys
import time
from pathlib import Path

import swin_dense
from tests.support.scenes import write_scenes
from tests.support.tiny import write_tiny_config


def main(folder: Path) -> None:
    data = write_scenes(folder / "scenes", dict(train=400, val=40), side=52)
    config = write_tiny_config("mask2former_swin_t_coco_panoptic", folder)
    start = time.process_time()
    run = swin_dense.train(
        config,
        data=data,
        work_dir=folder / "run",
        recipe="finetune",
        image_size=52,
        iters=800,
        batch_size=4,
        lr=2e-3,
        seed=0,
        cfg_options={
            "optim_wrapper.paramwise_cfg.backbone_lr_mult": 0.5,
            "train_dataloader.dataset.pipeline.3.ratio_range": (0.8, 1.25),
        },
    )
    assert run is not None  # one process
    print(run, run.per_class, f"{time.process_time() - start:.0f} CPU seconds", sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
