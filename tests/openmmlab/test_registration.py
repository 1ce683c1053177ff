import pytest
import torch
from mmengine.config import Config

from swin_dense import SwinDense
from swin_dense.errors import ConfigError
from swin_dense.shipped import shipped_configs
from tests.support.command import run_python

TINY = dict(embed_dims=32, depths=[1, 1, 1, 1], num_heads=[1, 2, 4, 8])


@pytest.mark.parametrize("project", ["mmengine", "mmdet", "mmseg"])
@pytest.mark.parametrize("name", ["SwinDense", "swin_dense.SwinDense"])
def test_every_project_finds_the_backbone(project, name):
    models = pytest.importorskip(f"{project}.registry").MODELS
    assert isinstance(models.build(dict(type=name, **TINY)), SwinDense)


def test_mmengine_alone_is_enough():
    program = f"""
import sys
sys.modules.update(mmcv=None, mmdet=None, mmseg=None)
import swin_dense.openmmlab
from mmengine.registry import MODELS
print(MODELS.build(dict(type="SwinDense", **{TINY})).channels)
"""
    assert "32, 64, 128, 256" in run_python("-c", program).stdout


def test_upstream_bases_load_without_pkg_resources(tmp_path):
    (tmp_path / "a.py").write_text("_base_ = ['mmseg::_base_/models/upernet_swin.py']")
    assert Config.fromfile(tmp_path / "a.py").model.type == "EncoderDecoder"


@pytest.mark.parametrize("base", ["mask_rcnn_swin_t_coco.py", "swin_t_imagenet", "_base_/coco.py"])
def test_a_shipped_config_is_a_base_as_its_path_would_be(tmp_path, base):
    path = shipped_configs()["swin_t_imagenet"].parent / f"{base.removesuffix('.py')}.py"
    configs = []
    for spelling in (f"swin_dense::{base}", str(path)):
        (tmp_path / "a.py").write_text(f"_base_ = {spelling!r}\ntrain_cfg = dict(max_epochs=3)")
        configs.append(Config.fromfile(tmp_path / "a.py").to_dict())
    assert configs[0] == configs[1] and configs[0]["train_cfg"]["max_epochs"] == 3


def test_a_misspelt_base_names_the_nearest(tmp_path):
    (tmp_path / "a.py").write_text("_base_ = 'swin_dense::maskrcnn_swin_t_coco.py'")
    with pytest.raises(ConfigError, match="Did you mean mask_rcnn_swin_t_coco"):
        Config.fromfile(tmp_path / "a.py")


def test_a_detectors_preprocessor_normalises_five_channels():
    from mmdet.models import DetDataPreprocessor

    preprocessor = DetDataPreprocessor(mean=[1.0, 2, 3, 4, 5], std=[2.0] * 5)
    batch = preprocessor(dict(inputs=[torch.full((5, 1, 1), 5.0)]))["inputs"]
    assert batch.flatten().tolist() == [2, 1.5, 1, 0.5, 0]
