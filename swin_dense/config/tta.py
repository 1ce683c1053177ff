"""What --tta means for a detector whose config does not say."""

import copy

from mmengine.config import Config

_VIEW_KEYS = ("ori_shape", "img_shape", "scale_factor", "flip", "flip_direction")


def add_default_tta(cfg: Config, test_pipeline: list[dict]) -> None:
    """The test scale and its mirror image, as in mmdet's tools/test.py, but with masks too."""
    cfg.setdefault("tta_model", dict(type="InstanceTTAModel"))
    if "tta_pipeline" in cfg:
        return
    load, *steps, pack = copy.deepcopy(test_pipeline)
    if "meta_keys" in pack:
        pack["meta_keys"] = tuple(dict.fromkeys((*pack["meta_keys"], *_VIEW_KEYS)))
    # Mirrored first, so that any padding stays on the right.
    flips = [dict(type="RandomFlip", prob=0.0), dict(type="RandomFlip", prob=1.0)]
    views = [flips, *([step] for step in (*steps, pack))]
    cfg.tta_pipeline = [load, dict(type="TestTimeAug", transforms=views)]
