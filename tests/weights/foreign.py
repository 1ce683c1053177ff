"""Whole models built by mmdet, mmseg and transformers, and the files that they save."""

import copy
from functools import cache

import numpy as np
import torch
from mmengine.config import Config
from mmengine.logging import HistoryBuffer
from mmengine.runner import save_checkpoint

from swin_dense.config.model import set_num_classes
from swin_dense.config.slim import slim
from swin_dense.config.walk import nodes
from tests.backbone.nets import images, randomise
from tests.configs import models

CLASSES = ["cat", "traffic light", "dog"]
MASK_RCNN, CASCADE = "mask_rcnn_swin_t_coco", "cascade_mask_rcnn_swin_t_coco"
UPERNET = "upernet_swin_t_ade20k"
UPSTREAM_CONFIGS = {
    MASK_RCNN: "mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py",
    UPERNET: "mmseg::swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py",
}


@cache
def _load_upstream(name):
    from mmengine.utils import get_installed_path

    package, path = name.split("::")
    return Config.fromfile(f"{get_installed_path(package)}/.mim/configs/{path}")


def upstream_config(name):
    """`package::path`, as the installed library ships it."""
    return copy.deepcopy(_load_upstream(name))


def their_config(name, classes=3):
    """The slimmed counterpart of one of our configs, with upstream's classes alone."""
    if name in UPSTREAM_CONFIGS:
        cfg = upstream_config(UPSTREAM_CONFIGS[name])
    else:  # upstream ships none
        cfg = models.config(name)
        plain = {"FastRoIExtractor": "SingleRoIExtractor", "SwinDense": "SwinTransformer"}
        for node in nodes(cfg.model):
            if "type" in node:
                node["type"] = plain.get(node["type"], node["type"].removeprefix("Fast"))
    slim(cfg)
    set_num_classes(cfg.model, classes)
    return cfg


def their_model(name, classes=3, seed=0):
    model = randomise_all(models.build(their_config(name, classes)), seed)
    assert not any(type(part).__module__.startswith("swin_dense") for part in model.modules())
    return model


def our_model(name, classes=3, **backbone):
    cfg = models.slimmed(name)
    cfg.model.backbone.update(backbone)
    set_num_classes(cfg.model, classes)
    return models.build(cfg)


def transformers_upernet(classes=CLASSES):
    import transformers

    backbone = transformers.SwinConfig(
        embed_dim=32, depths=[1, 1, 2, 1], num_heads=[1, 2, 4, 8], out_indices=[1, 2, 3, 4]
    )
    config = transformers.UperNetConfig(
        backbone_config=backbone,
        hidden_size=32,
        auxiliary_in_channels=128,
        auxiliary_channels=32,
        id2label=dict(enumerate(classes)),
    )
    return randomise_all(transformers.UperNetForSemanticSegmentation(config)).eval()


def randomise_all(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, buffer in model.named_buffers():
        if "running_" in name:
            buffer.uniform_(0.5, 1.5, generator=generator).sub_(float("mean" in name))
    randomise(model, seed)
    for name, parameter in model.named_parameters():
        if name.endswith("conv_logits.bias"):  # or every mask may be empty
            parameter.data.abs_()
    return model


def save_as_mmengine(state, path, classes=CLASSES):
    """With what a Runner adds, which a plain `torch.load` refuses."""
    hub = {"log_scalars": {"train/loss": HistoryBuffer([2.0], [1])}, "best": np.float64(0.4)}
    meta = {"epoch": 12, "dataset_meta": {"classes": tuple(classes)}} if classes else {}
    save_checkpoint({"state_dict": state, "meta": meta, "message_hub": hub}, str(path))
    return path


@torch.no_grad()
def predictions(model):
    """By name: a detector's boxes, scores, labels and masks, or a segmentor's logits."""
    x = images(1, 64, 96)
    if hasattr(model, "decode_head"):
        return {"logits": model.predict(x)[0].seg_logits.data}
    from mmdet.structures import DetDataSample

    sizes = dict(img_shape=(64, 96), ori_shape=(64, 96), scale_factor=(1.0, 1.0))
    found = model.predict(x, [DetDataSample(metainfo=sizes)])[0].pred_instances[:10]
    assert len(found) == 10
    masks = torch.from_numpy(found.masks.numpy())
    assert masks.any()
    return dict(found.items(), masks=masks)


def assert_same_predictions(actual, expected):
    actual, expected = dict(actual), dict(expected)
    if "masks" in expected:  # a pixel that is all but on the threshold may fall either way
        assert (actual.pop("masks") != expected.pop("masks")).sum() <= 2
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
