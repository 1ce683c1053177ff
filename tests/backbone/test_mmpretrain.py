"""mmpretrain's arguments, defaults and weights.

mmpretrain 1.2 does not import beside transformers 5, so it is no dependency, and the test of its
own configs runs only where it is installed. The others use mmdet's Swin, which has the same keys,
and torchvision's, which shifts as mmpretrain's does.
"""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from swin_dense import SwinDense, load_weights
from swin_dense.errors import ConfigError, WeightsError
from tests.backbone.nets import assert_same, images, randomise

ARCH = dict(embed_dims=8, depths=[2, 2, 2, 2], num_heads=[1, 2, 2, 4])
PAGE = Path(__file__).parents[2] / "docs/drop-in.md"


@pytest.mark.parametrize(
    ("variant", "windows"), [("v1", 7), ("v2", 8), ("v2", [4, 4, 4, 2])], ids=str
)
def test_img_size_selects_a_classifiers_features(variant, windows):
    from torchvision.models import swin_transformer as swin

    each = windows if isinstance(windows, list) else [windows] * 4
    v2 = dict(block=swin.SwinTransformerBlockV2, downsample_layer=swin.PatchMergingV2)

    def torchvisions(window):
        size = ARCH["embed_dims"], ARCH["depths"], ARCH["num_heads"], [window] * 2
        return swin.SwinTransformer([4, 4], *size, **(v2 if variant == "v2" else {}))

    theirs = torchvisions(each[0])
    theirs.features[-1] = torchvisions(each[-1]).features[-1]
    randomise(theirs).eval()
    side = 32 * each[-1]
    arguments = dict(window_size=windows) if isinstance(windows, list) else {}
    ours = SwinDense(ARCH, variant=variant, img_size=side, **arguments).eval()
    load_weights(ours, theirs.state_dict())
    for x in images(1, side, side), images(1, side + 32, side + 64):
        assert_same(ours(x), [theirs.norm(theirs.features(x)).permute(0, 3, 1, 2)])


def test_its_other_arguments():
    with torch.device("meta"):
        net = SwinDense(
            "B",
            stage_cfgs=dict(block_cfgs=dict(window_size=12)),
            pad_small_map=True,
            out_indices=(0, 3),
            frozen_stages=0,
            norm_eval=True,
        )
    assert (net.arch, net.window_size, net.channels) == ("base", 12, (128, 1024))
    assert net.shift_small_maps
    trains = [stage.blocks[0].norm1.weight.requires_grad for stage in net.stages]
    assert trains == [False, True, True, True]
    depths = {"patch_embed.proj": 0, "stages.0.downsample.norm": 2, "stages.2.blocks.1.mlp": 6}
    for name, depth in (depths | {"norm3": 25}).items():
        assert net.get_layer_depth(f"backbone.{name}.weight", "backbone.") == (depth, 26)


@pytest.mark.parametrize(
    "arguments",
    [
        dict(arch="giant"),
        dict(arch=dict(ARCH, extra_norm_every_n_blocks=6)),
        dict(out_after_downsample=True),
        dict(patch_cfg=dict(kernel_size=7)),
        dict(norm_cfg=None),
        dict(drop_rate=0.1),
        dict(stage_cfgs=dict(block_cfgs=dict(ffn_ratio=2))),
        dict(stage_cfgs=[dict()]),
        dict(window_size=[8, 8, 4]),
        dict(pretrained_window_sizes=[12, 12, 12, 6]),  # without variant="v2"
    ],
    ids=str,
)
def test_what_is_not_built_is_refused_by_name(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        SwinDense(**{"arch": ARCH, "img_size": 224, **arguments})


@pytest.mark.parametrize("load", [load_weights, SwinDense.load_state_dict])
def test_a_load_that_gives_other_features_is_not_silent(load, caplog):
    pytest.importorskip("mmdet")
    from tests.backbone.test_against_mmdet import upstream

    classifier = upstream(out_indices=(3,)).state_dict()
    load(SwinDense(ARCH, img_size=224), classifier)
    load(SwinDense(**ARCH), upstream().state_dict())
    assert "other features" not in caplog.text
    load(SwinDense(**ARCH, out_indices=(3,)), classifier)
    assert caplog.text.count("other features") == 1

    older = {key.replace("norm3", "norm"): value for key, value in classifier.items()}
    load(net := SwinDense(ARCH, img_size=224), older)
    assert torch.equal(net.norm3.weight, classifier["norm3.weight"])
    with pytest.raises(WeightsError, match='variant="v1"'):
        load(SwinDense(ARCH, variant="v2", img_size=224), classifier)


def mmpretrain_configs():
    if not (spec := find_spec("mmpretrain")):
        return []
    folder = Path(spec.origin).parent / ".mim/configs"
    paths = [*folder.glob("swin_transformer*/*.py"), *folder.glob("simmim/bench*/*.py")]
    # mmpretrain itself cannot read these two: they edit a test pipeline that their base lacks.
    return sorted(path for path in paths if "8xb128_in21k-192px" not in path.stem)


@pytest.mark.parametrize("path", mmpretrain_configs(), ids=lambda path: path.stem)
def test_mmpretrains_own_configs(path, tmp_path):
    from mmengine.config import Config
    from mmengine.optim import build_optim_wrapper
    from mmengine.registry import DefaultScope
    from mmengine.runner import load_checkpoint
    from mmpretrain.registry import MODELS
    from mmpretrain.structures import DataSample

    migration = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[0]
    if "v2" in path.stem:
        migration = migration.replace('"SwinDense"', '"SwinDense", variant="v2"')
    (tmp_path / "mine.py").write_text(migration.replace("your_swin_config.py", str(path)))
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        models, rates = [], []
        for cfg in map(Config.fromfile, (path, tmp_path / "mine.py")):
            arch = dict(ARCH, extra_norm_every_n_blocks=0) if "v2" in path.stem else ARCH
            cfg.model.backbone.update(arch=arch, init_cfg=None)
            cfg.model.head.in_channels = 64
            models.append(MODELS.build(cfg.model).eval())
            models[-1].init_weights()
            wrapper = build_optim_wrapper(models[-1], dict(cfg.optim_wrapper, type="OptimWrapper"))
            groups = wrapper.optimizer.param_groups
            rates.append(
                sorted((p.numel(), g["lr"], g["weight_decay"]) for g in groups for p in g["params"])
            )
    theirs, ours = models
    assert isinstance(ours.backbone, SwinDense) and rates[0] == rates[1]
    torch.save(dict(state_dict=randomise(theirs).state_dict()), tmp_path / "theirs.pth")
    load_checkpoint(ours, str(tmp_path / "theirs.pth"), strict=True)
    side = cfg.model.backbone.img_size
    with torch.no_grad():
        for x in images(1, side, side), images(1, side + 37, side + 70):
            assert_same(ours.backbone(x), theirs.backbone(x))
            assert_same(ours(x), theirs(x))
    samples = [DataSample().set_gt_label(label) for label in (0, 1)]
    ours.train().loss(images(2, 64, 64), samples)["loss"].backward()
    assert all(parameter.grad is not None for parameter in ours.parameters())
