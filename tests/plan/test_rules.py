"""What the `finetune` recipe makes of a dataset and a device."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from mmdet.models.task_modules import AnchorGenerator
from mmdet.structures.bbox import bbox_overlaps

from swin_dense.config.files import load_config
from swin_dense.config.walk import nodes, type_name
from swin_dense.plan import rules
from swin_dense.tasks import task_for

FASTER_RCNN, UPERNET = "faster_rcnn_swin_t_coco", "upernet_swin_t_ade20k"


def overlap_of_anchors(cfg, size, box):
    """The mean of the best IoUs of such boxes at random places, by mmdet's own anchors."""
    generator = AnchorGenerator(
        **{k: cfg.model.rpn_head.anchor_generator[k] for k in ("strides", "ratios", "scales")}
    )
    maps = [(size // stride, size // stride) for stride, _ in generator.strides]
    corners = torch.rand(50, 2, generator=torch.Generator().manual_seed(0)) * (
        size - torch.tensor(box)
    )
    anchors = torch.cat(generator.grid_priors(maps, device="cpu"))
    return (
        bbox_overlaps(torch.cat([corners, corners + torch.tensor(box)], 1), anchors).amax(1).mean()
    )


@pytest.mark.parametrize("box", [(120, 4), (4, 120), (13, 13)])
def test_anchors_fit_the_boxes(planned, boxes, box):
    data = boxes((256, 256), box, 3)
    (plan, cfg), (_, paper) = (
        planned(FASTER_RCNN, data=data),
        planned(FASTER_RCNN, data=data, recipe="paper"),
    )
    assert plan.image_size == 256 and plan.origins["anchors"] == "data" and "overlap" in str(plan)
    assert all(0.4 < ratio / (box[1] / box[0]) < 2.5 for ratio in plan.anchors.ratios)
    assert overlap_of_anchors(paper, 256, box) < 0.25 and overlap_of_anchors(cfg, 256, box) > 0.5


def test_a_flag_or_the_config_overrides_a_rule(planned, boxes, inheriting):
    mine = inheriting(FASTER_RCNN, "model = dict(rpn_head=dict(anchor_generator=dict(scales=[8])))")
    plan, cfg = planned(mine, data=boxes((256, 256), (120, 4), 150), image_size=320, max_dets=160)
    assert (plan.image_size, cfg.model.test_cfg.rcnn.max_per_img) == (320, 160)
    assert cfg.model.rpn_head.anchor_generator.ratios == [0.5, 1, 2]


@pytest.mark.parametrize(
    ("image", "box", "size", "tile"),
    [
        ((320, 256), (60, 60), 256, None),  # not enlarged for nothing
        ((256, 256), (8, 8), 384, None),
        ((2000, 1500), (60, 60), 800, None),
        ((2000, 1500), (200, 200), 448, None),  # on a CPU
        ((2000, 1500), (10, 10), 800, 512),
    ],
)
def test_the_size_follows_the_images_and_their_objects(planned, boxes, image, box, size, tile):
    plan, cfg = planned(FASTER_RCNN, data=boxes(image, box, 3), device="cpu")
    assert (plan.image_size, plan.tile, cfg.get("tile")) == (size, tile, tile)
    assert min(cfg.val_dataloader.dataset.pipeline[1].scale) == size


def test_crowded_images_raise_every_limit(planned, boxes, caplog):
    data = boxes((256, 256), (14, 14), 196)
    _, cfg = planned("faster_rcnn_lite_swin_t_coco", data=data)
    assert cfg.model.test_cfg.rcnn.max_per_img == cfg.val_evaluator.max_dets == 300
    assert (cfg.model.test_cfg.rpn.max_per_img, cfg.model.test_cfg.rpn.nms_pre) == (1200, 3000)
    assert "finds at most" not in caplog.text
    planned(FASTER_RCNN, data=data, recipe="paper")
    assert "196 objects, and the model finds at most 100" in caplog.text


@pytest.mark.parametrize(
    ("objects", "keywords", "proposals", "before_nms"),
    [
        (20, {}, 150, 300),
        (60, {}, 400, 1000),  # though 100 detections are enough
        (60, dict(recipe="paper"), 150, 300),
        (60, dict(cfg_options={"model.test_cfg.rpn.max_per_img": 80}), 80, 300),
        (60, dict(max_dets=600), 1200, 1200),
    ],
)
def test_proposals_follow_the_crowding(planned, boxes, objects, keywords, proposals, before_nms):
    data = boxes((256, 256), (14, 14), objects)
    plan, cfg = planned("faster_rcnn_lite_swin_t_coco", data=data, **keywords)
    rpn = cfg.model.test_cfg.rpn
    assert (rpn.max_per_img, rpn.nms_pre) == (proposals, before_nms)
    assert ("400  (an image holds up to 60 objects)" in str(plan)) == (before_nms >= 1000)


def test_classes_with_a_side_are_not_mirrored(planned, boxes):
    plan, cfg = planned(FASTER_RCNN, data=boxes((64, 64), (20, 20), 2, ["left hand", "right hand"]))
    assert not any(step["prob"] for step in nodes(cfg) if type_name(step) == "RandomFlip")
    assert "left hand" in plan.reasons["flip"]


def test_narrow_heads_learn_faster_and_the_backbone_hardly_does(planned):
    wide, _ = planned(UPERNET, iters=100)
    narrow, _ = planned(UPERNET, iters=100, cfg_options={"model.decode_head.channels": 96})
    assert narrow.lr == pytest.approx(8 * wide.lr)
    assert narrow.lr * narrow.backbone_share == pytest.approx(
        1.5 * wide.lr * wide.backbone_share, 0.02
    )


@pytest.mark.parametrize(
    ("name", "keywords", "optimizer"),
    [
        (FASTER_RCNN, {}, "MuonAdamW"),
        (FASTER_RCNN, dict(lr=1e-4), "MuonAdamW"),
        (FASTER_RCNN, dict(recipe="paper"), "AdamW"),
        (FASTER_RCNN, dict(cfg_options={"optim_wrapper.optimizer.type": "AdamW"}), "AdamW"),
        ("dino_swin_t_coco", {}, "AdamW"),
    ],
)
def test_new_heads_learn_by_muon(planned, name, keywords, optimizer):
    plan, cfg = planned(name, **keywords)
    assert cfg.optim_wrapper.optimizer.type == optimizer
    assert ("Muon" in str(plan)) == (optimizer != "AdamW")


def test_a_resumed_run_keeps_its_optimizer(planned):
    plan, _ = planned(FASTER_RCNN)
    assert planned(FASTER_RCNN, plan)[1].optim_wrapper.optimizer.type == "MuonAdamW"
    origins = {name: origin for name, origin in plan.origins.items() if name != "muon"}
    _, cfg = planned(FASTER_RCNN, replace(plan, muon=False, origins=origins))
    assert cfg.optim_wrapper.optimizer.type == "AdamW"


@pytest.mark.parametrize(
    ("gigabytes", "images", "size", "batch"),
    [
        (80, 5000, 800, 8),
        (80, 5000, 320, 16),
        (80, 40, 320, 2),
        (24, 5000, 800, 2),
        (4, 5000, 800, 1),
    ],
)
def test_the_batch_follows_the_gpus_memory(monkeypatch, gigabytes, images, size, batch):
    gpu = SimpleNamespace(total_memory=gigabytes * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    cfg = load_config(FASTER_RCNN)
    assert (
        rules.batch_size(
            cfg, task_for(cfg).recipe, images, size, torch.device("cuda:0"), "bf16"
        ).value
        == batch
    )


@pytest.mark.parametrize(("images", "steps"), [(4, 300), (100, 1200), (400, 2400), (10**4, 60_000)])
def test_the_default_length_follows_the_dataset(images, steps):
    assert rules.length(images, images // 2, by_epoch=False).value.steps == steps


def test_offline_the_start_is_imagenet_and_the_run_says_why(planned, caplog):
    plan, cfg = planned(UPERNET)
    assert plan.load_from is None and "swin-tiny" in cfg.model.backbone.init_cfg.checkpoint
    assert "HF_HUB_OFFLINE is set" in caplog.text
    caplog.clear()
    planned(UPERNET, pretrained="imagenet")
    assert "published" not in caplog.text
