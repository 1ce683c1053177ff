"""The extra augmentations that `--augment` names."""

from collections.abc import Sequence

from mmengine.config import Config

from .walk import innermost_dataset

_STEPS = {"vflip": dict(type="RandomFlip", prob=0.5, direction="vertical")}


def add_augmentations(cfg: Config, names: Sequence[str]) -> None:
    """Put these augmentations into the training pipeline, before its last step packs the sample."""
    for name in names:
        innermost_dataset(cfg.train_dataloader)["pipeline"].insert(-1, dict(_STEPS[name]))
