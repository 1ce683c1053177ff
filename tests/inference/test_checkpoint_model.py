"""Segmentors that are not shaped or run like our UPerNet, against their own `test_step`."""

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.hub import get_config

from swin_dense import Predictor
from swin_dense.config.files import save_config
from swin_dense.config.model import set_num_classes
from swin_dense.config.slim import slim
from swin_dense.config.walk import nodes
from swin_dense.inference.checkpoint_model import CheckpointModel
from tests.inference.models import CLASSES, build, photo, save, small_config
from tests.support.tiny import RECIPES


def upstream(name):
    """Our UPerNet's config with the neck and heads of one of mmseg's."""
    cfg = small_config(RECIPES["segmentation"])
    theirs = get_config(f"mmseg::{name}.py").model
    cfg.model = {**theirs, "backbone": cfg.model.backbone, "pretrained": None}
    slim(cfg)
    for part in nodes(cfg.model):
        narrow = {"embed_dims": 32, "num_feats": 16, "ocr_channels": 16, "num_layers": 1}
        part.update({key: value for key, value in narrow.items() if key in part})
        if part.get("type") == "PointHead":
            part["in_channels"] = [32]
        elif part.get("type") == "FPNHead":
            part["in_channels"] = [32] * 4
        elif part.get("type") == "OCRHead":  # at the first head's resolution
            part.update(in_index=2, in_channels=128)
    set_num_classes(cfg.model, len(CLASSES))
    return cfg


VARIANTS = {
    "binary": dict(decode_head=dict(num_classes=2, out_channels=1, threshold=0.4)),
    "padded": dict(data_preprocessor=dict(test_cfg=dict(size_divisor=48))),
    "aligned corners": dict(decode_head=dict(align_corners=True)),
    "sliding": dict(test_cfg=dict(mode="slide", crop_size=(48, 48), stride=(32, 32))),
    "mirrored": {},
}


def variant(name):
    cfg = small_config(RECIPES["segmentation"])
    cfg.merge_from_dict(dict(model=VARIANTS[name]))
    if name == "mirrored":
        cfg.test_dataloader.dataset.pipeline.insert(2, dict(type="RandomFlip", prob=1.0))
        cfg.test_pipeline = cfg.test_dataloader.dataset.pipeline
    return cfg


def centre(classifier, axes, model, packed):
    """Gives each class a mean logit of 0 on this image."""
    logits = []
    hook = classifier.register_forward_hook(lambda *call: logits.append(call[2]))
    model.test_step(pseudo_collate([packed]))
    classifier.bias -= logits[-1].mean(dim=axes)
    hook.remove()


@pytest.mark.parametrize(
    "name",
    [
        "mask2former/mask2former_r50_8xb2-160k_ade20k-512x512",
        "ocrnet/ocrnet_r101-d8_4xb2-40k_cityscapes-512x1024",
        "point_rend/pointrend_r50_4xb4-160k_ade20k-512x512",
        *VARIANTS,
    ],
)
@torch.no_grad()
def test_other_segmentors_predict_what_mmseg_does(name, tmp_path):
    cfg = variant(name) if name in VARIANTS else upstream(name)
    model = build(cfg)
    for weight in (weight for weight in model.parameters() if weight.ndim > 1):
        torch.nn.init.kaiming_normal_(weight)  # or one class wins everywhere
    packed = CheckpointModel(model, cfg, CLASSES).prepare(photo(), native_size=False).data
    if "ocrnet" in name:  # where it still would
        centre(model.decode_head[-1].conv_seg, (0, 2, 3), model, packed)
    elif "point_rend" in name:
        centre(model.decode_head[0].conv_seg, (0, 2, 3), model, packed)
    elif "mask2former" in name:
        centre(model.decode_head.cls_embed, (0, 1), model, packed)
    (sample,) = model.test_step(pseudo_collate([packed]))
    expected = sample.pred_sem_seg.data[0].numpy()
    assert np.mean(expected == expected[0, 0]) < 0.99

    path = save(cfg, tmp_path / "model.pth", model)
    save_config(cfg, tmp_path / "config.py")
    for predictor in (Predictor(path), Predictor(path, config=tmp_path / "config.py")):
        assert np.array_equal(predictor(photo()).label_map, expected)
    assert Predictor(path, tile=48)(photo()).label_map.shape == expected.shape
