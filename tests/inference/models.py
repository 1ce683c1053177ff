"""Checkpoints of slimmed, untrained models, and photos to run them on."""

import copy

import numpy as np
import torch
from mmengine.registry import MODELS, DefaultScope

from swin_dense.checkpoints import write_checkpoint
from swin_dense.config.files import load_config
from swin_dense.config.model import set_num_classes
from swin_dense.config.pipelines import set_image_size
from swin_dense.config.slim import slim
from swin_dense.tasks import task_for

CLASSES = ("cat", "собака", "<b>&")


def small_config(name):
    cfg = load_config(name)
    slim(cfg)
    set_image_size(cfg, 64)
    set_num_classes(cfg.model, len(CLASSES))
    return cfg


def build(cfg):
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        return MODELS.build(copy.deepcopy(cfg.model)).eval()


def save(cfg, path, model=None, **more):
    weights = (model or build(cfg)).state_dict()
    write_checkpoint(
        path,
        state_dict=weights,
        classes=CLASSES,
        task=task_for(cfg).name,
        config=cfg.to_dict(),
        **more,
    )
    return path


def photo(height=50, width=70, seed=0):
    """Blocks of colour, so that even an untrained model's output varies across it."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3))
    return blocks.astype(np.uint8).repeat(8, axis=0).repeat(8, axis=1)[:height, :width].copy()
