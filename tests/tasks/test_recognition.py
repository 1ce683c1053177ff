from importlib.resources import files

import pytest
from mmengine.config import Config

from swin_dense.errors import ConfigError
from swin_dense.tasks import task_for


def upstreams(name):
    package, path = name.split("::")
    return Config.fromfile(files(package) / ".mim/configs" / path)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("mmdet::_base_/models/retinanet_r50_fpn.py", "detection"),
        ("mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py", "detection"),
        ("mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco-panoptic.py", "panoptic"),
        ("mmseg::_base_/models/ocrnet_r50-d8.py", "segmentation"),
    ],
)
def test_upstreams_models(name, task):
    assert task_for(upstreams(name)).name == task


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("mmdet::panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py", "PanopticFPN is a panoptic"),
        ("mmseg::_base_/models/vpd_sd.py", "DepthEstimator is a model of another kind"),
    ],
)
def test_models_of_no_known_task_are_refused_by_name(name, refusal):
    with pytest.raises(ConfigError, match=refusal):
        task_for(upstreams(name))
