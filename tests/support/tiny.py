"""Tiny configs, datasets and trained models, each made once per test process."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

RECIPES = {
    "detection": "mask_rcnn_swin_t_coco",
    "segmentation": "upernet_swin_t_ade20k",
    "classification": "swin_t_imagenet",
}


@dataclass(frozen=True)
class Trained:
    config: Path
    data: Path
    work_dir: Path
    output: str


def write_tiny_config(name, folder):
    """A shipped config with a slimmed model and no loader workers."""
    from swin_dense.config.files import load_config, save_config
    from swin_dense.config.slim import slim

    cfg = load_config(name)
    slim(cfg)
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
    path = folder / f"{name}.py"
    save_config(cfg, path)
    return path


def write_class_folders(root):
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for name, colour in {"blue": (30, 30, 200), "red": (200, 30, 30)}.items():
            (root / split / name).mkdir(parents=True)
            for number in range(3):
                pixels = random.normal(colour, 10, (40, 48, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{split}{number}.png")
    return root
