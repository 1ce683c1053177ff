"""docs/drop-in.md's examples, on upstream's own configs."""

import re
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from mmengine.runner import load_checkpoint
from mmengine.utils import get_installed_path

import swin_dense.openmmlab
from tests.backbone.nets import assert_same, images, randomise
from tests.configs.models import build

PAGE = Path(__file__).parents[2] / "docs/drop-in.md"
MIGRATION, *_ = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
WIDTHS = [32, 64, 128, 256]
CASES = {
    "mmdet swin/retinanet_swin-t-p4-w7_fpn_1x_coco": {"neck.in_channels": WIDTHS[1:]},
    "mmdet mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco": {
        "panoptic_head.in_channels": WIDTHS,
        "panoptic_head.pixel_decoder.encoder.num_layers": 1,
        "panoptic_head.transformer_decoder.num_layers": 1,
        "train_cfg.num_points": 64,
        "data_preprocessor.batch_augments": None,  # which pads to 1024x1024
    },
    "mmseg swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512": {
        "decode_head": dict(in_channels=WIDTHS, channels=16),
        "auxiliary_head": dict(in_channels=WIDTHS[2], channels=16),
        "data_preprocessor.size": (64, 64),
    },
}


def narrowed(path, settings):
    cfg = Config.fromfile(path)
    cfg.model.backbone.update(embed_dims=WIDTHS[0], num_heads=[1, 2, 4, 8], init_cfg=None)
    cfg.merge_from_dict({f"model.{key}": value for key, value in settings.items()})
    return cfg


def optimizer_for(cfg, model):
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        return build_optim_wrapper(model, cfg.optim_wrapper)


def batch_for(package):
    from mmdet.testing import demo_mm_inputs
    from mmengine.structures import PixelData
    from mmseg.structures import SegDataSample

    batch = demo_mm_inputs(2, [[3, 64, 64]] * 2, num_items=[2, 1], with_mask=True)
    if package == "mmseg":
        labels = torch.randint(150, (2, 1, 64, 64))
        batch["data_samples"] = [SegDataSample(gt_sem_seg=PixelData(data=each)) for each in labels]
    return batch


@pytest.mark.parametrize("case", CASES)
def test_changing_the_type_is_the_whole_migration(case, tmp_path):
    package, name = case.split()
    original = f"{get_installed_path(package)}/.mim/configs/{name}.py"
    (tmp_path / "mine.py").write_text(MIGRATION.replace("your_swin_config.py", original))
    configs = [narrowed(path, CASES[case]) for path in (original, tmp_path / "mine.py")]
    theirs, ours = (build(cfg) for cfg in configs)
    assert isinstance(ours.backbone, swin_dense.SwinDense)

    randomise(theirs.backbone)
    torch.save(dict(state_dict=theirs.state_dict()), tmp_path / "theirs.pth")
    load_checkpoint(ours, str(tmp_path / "theirs.pth"), strict=True)
    ours.init_weights()
    x = images(1, 70, 90)
    assert_same(ours.eval().backbone(x), theirs.eval().backbone(x))

    # Sums identify the parameters across the two sets of names.
    wrappers = [optimizer_for(*pair) for pair in zip(configs, (theirs, ours), strict=True)]
    settings = [
        sorted(
            (
                parameter.numel(),
                round(parameter.double().sum().item(), 6),
                g["lr"],
                g["weight_decay"],
            )
            for g in wrapper.optimizer.param_groups
            for parameter in g["params"]
            if any(parameter is own for own in model.backbone.parameters())
        )
        for wrapper, model in zip(wrappers, (theirs, ours), strict=True)
    ]
    assert settings[0] == settings[1]

    before = ours.backbone.patch_embed.proj.weight.clone()
    assert ours.train().train_step(batch_for(package), wrappers[1])["loss"].isfinite()
    assert not torch.equal(ours.backbone.patch_embed.proj.weight, before)
