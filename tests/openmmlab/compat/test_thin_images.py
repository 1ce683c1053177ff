"""A strip of 1x5000 pixels, through every kind of shipped pipeline and model."""

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose
from mmengine.registry import TRANSFORMS, DefaultScope

from swin_dense.config.pipelines import set_image_size
from tests.configs.models import batch_of, build, config, scope_of, slimmed

SHAPES = [(1, 5000), (5000, 1)]


def strip(shape):
    height, width = shape
    mask = dict(size=list(shape), counts=[0, height * width])
    return dict(
        img=np.full((*shape, 3), 200, np.uint8),
        img_path="strip.png",
        img_id=0,
        gt_label=0,
        instances=[dict(bbox=[0, 0, width, height], bbox_label=0, ignore_flag=0, mask=mask)],
        gt_seg_map=np.ones(shape, np.uint8),
        seg_fields=["gt_seg_map"],
    )


def without_label_files(cfg, pipeline):
    is_segmentor = cfg.default_scope == "mmseg"
    return [step for step in pipeline if not (is_segmentor and step.type == "LoadAnnotations")]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "name", ["cascade_mask_rcnn_swin_t_coco", "upernet_swin_t_ade20k", "swin_t_imagenet"]
)
def test_it_is_trained_on_and_predicted(name, shape):
    cfg = slimmed(name)
    set_image_size(cfg, 64)
    model = build(cfg)
    train, test = (
        batch_of(cfg, without_label_files(cfg, loader.dataset.pipeline), [strip(shape)])
        for loader in (cfg.train_dataloader, cfg.test_dataloader)
    )
    losses = model(**model.data_preprocessor(train, True), mode="loss")
    assert model.parse_losses(losses)[0].isfinite()
    with torch.no_grad():
        (found,) = model.test_step(test)
    if "pred_sem_seg" in found:
        assert found.pred_sem_seg.shape == shape
    elif "pred_instances" in found:
        assert found.pred_instances.masks.shape[1:] == shape
    else:
        assert found.pred_score.sum().item() == pytest.approx(1)


def test_each_view_of_tta_keeps_a_pixel():
    cfg = config("mask_rcnn_swin_t_coco")
    with scope_of(cfg):
        views = Compose(cfg.tta_pipeline)(strip((1, 5000)))["inputs"]
    assert [view.shape[1:] for view in views[::2]] == [(1, 1000), (1, 1333), (1, 1667)]


@pytest.mark.parametrize(
    ("scope", "step"),
    [
        ("mmdet", dict(type="FixScaleResize", scale=(1000, 600), keep_ratio=True)),
        ("mmdet", dict(type="Resize", scale_factor=0.2)),
        ("mmdet", dict(type="ResizeShortestEdge", scale=600, max_size=1000, keep_ratio=True)),
        ("mmseg", dict(type="ResizeShortestEdge", scale=600, max_size=1000)),
    ],
)
def test_so_do_upstreams_other_ways_to_resize(scope, step):
    with DefaultScope.overwrite_default_scope(scope):
        resize = TRANSFORMS.build(step)
    assert resize(dict(img=np.zeros((1, 5000, 3), np.uint8)))["img"].shape == (1, 1000, 3)
