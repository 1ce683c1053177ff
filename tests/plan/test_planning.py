"""Where each value of a plan comes from, on the real shipped configs."""

import copy
from dataclasses import replace

import pytest

from swin_dense.config.files import load_config, save_config
from swin_dense.config.model import Anchors
from swin_dense.config.source import read_source
from swin_dense.config.walk import differences, nodes, type_name
from swin_dense.errors import ConfigError
from swin_dense.options import TrainOptions
from swin_dense.plan.building import build_config
from swin_dense.plan.plan import Plan
from swin_dense.plan.planning import plan_training
from tests.support.tiny import write_class_folders

MASK_RCNN, UPERNET = "mask_rcnn_swin_t_coco", "upernet_swin_t_ade20k"
LR = "optim_wrapper.optimizer.lr"


def changed_keys(before, now):
    return {change.key for change in differences(before.to_dict(), now.to_dict(), "", ["plan"])}


def test_a_shipped_config_on_other_data_is_fine_tuned(planned, caplog):
    plan, cfg = planned(MASK_RCNN, image_size=320)
    assert cfg.train_cfg.max_iters == 340 and cfg.param_scheduler[-1].end == 340
    assert "finetune recipe" in str(plan) and "340 steps, 85.0 epochs" in str(plan)
    assert "microsoft/swin-tiny" in str(plan) and "too few" not in caplog.text
    assert (plan.origins["image_size"], plan.origins["length"]) == ("flag", "data")
    (resize,) = (n for n in nodes(cfg.train_dataloader) if "Resize" in type_name(n))
    assert resize["scale"] == cfg.val_dataloader.dataset.pipeline[1].scale == (533, 320)
    assert Plan.from_dict(cfg.to_dict()["plan"]) == replace(plan, split=None)


@pytest.mark.parametrize("name", [MASK_RCNN, "mask2former_swin_t_coco"])
@pytest.mark.parametrize("recipe", ["finetune", "paper"])
def test_only_fine_tuning_keeps_resized_masks_in_place(planned, name, recipe):
    _, cfg = planned(name, recipe=recipe)
    kinds = {n.get("resize_type") for n in nodes(cfg.train_dataloader) if "Resize" in type_name(n)}
    assert kinds == {"AlignedResize" if recipe == "finetune" else None}


def test_building_a_config_is_pure(shapes, tmp_path):
    source = read_source(UPERNET)
    before = copy.deepcopy(source.cfg.to_dict())
    options = TrainOptions(config=UPERNET, data=shapes, pretrained="none", ema=True)
    plan, data = plan_training(source, options, tmp_path)
    first, second = (build_config(source, plan, data, tmp_path).to_dict() for _ in range(2))
    assert first == second and source.cfg.to_dict() == before


@pytest.mark.parametrize(
    ("lines", "keywords", "changes"),
    [
        ([], {}, set()),
        ([], dict(lr=1e-5), {LR}),
        ([], dict(cfg_options={LR: 1e-5}), {LR}),
        (["optim_wrapper = dict(optimizer=dict(lr=1e-4))"], {}, {LR}),  # the paper's own value
        (["_base_.optim_wrapper.optimizer.lr = 1e-4"], {}, {LR}),
        (
            ["model = dict(backbone=dict(drop_path_rate=0.05))"],
            {},
            {"model.backbone.drop_path_rate"},
        ),
        (
            ["optim_wrapper = dict(optimizer=dict(weight_decay=0.1))"],
            {},
            {"optim_wrapper.optimizer.weight_decay"},
        ),
        (
            ["optim_wrapper = dict(paramwise_cfg=dict(bias_decay_mult=0))"],
            {},
            {"optim_wrapper.paramwise_cfg.bias_decay_mult"},
        ),
    ],
)
def test_what_the_user_sets_is_all_that_changes(planned, inheriting, lines, keywords, changes):
    plan, cfg = planned(inheriting(MASK_RCNN, *lines), **keywords)
    assert plan.recipe == "finetune"
    assert changed_keys(planned(MASK_RCNN)[1], cfg) == changes


def test_the_order_of_precedence(planned, inheriting):
    mine = inheriting(UPERNET, "optim_wrapper = dict(optimizer=dict(lr=3e-3))")
    earlier, _ = planned(UPERNET, iters=50)
    for keywords, lr, origin in [
        (dict(config=mine, lr=2e-3, cfg_options={LR: 1e-3}), 1e-3, "cfg_options"),
        (dict(config=mine, lr=2e-3), 2e-3, "flag"),
        (dict(config=mine), 3e-3, "config"),
        (dict(config=UPERNET, iters=5000), earlier.lr, "recipe"),
    ]:
        plan, cfg = planned(resumed=earlier, **keywords)
        assert (plan.lr, cfg.optim_wrapper.optimizer.lr, plan.origins["lr"]) == (lr, lr, origin)


def test_a_resumed_run_needs_none_of_its_flags(planned):
    flags = dict(
        image_size=96, epochs=7, batch_size=4, lr=1e-3, no_flip=True, max_dets=150, amp="bf16"
    )
    plan, cfg = planned(MASK_RCNN, cfg_options={"model.rpn_head.feat_channels": 32}, **flags)
    assert not changed_keys(cfg, planned(MASK_RCNN, resumed=plan, data=None)[1])


def test_a_final_config_gives_the_same_run_and_takes_edits(planned, tmp_path):
    plan, cfg = planned(
        MASK_RCNN, image_size=96, augment="vflip", cfg_options={"model.neck.num_outs": 5}
    )
    save_config(cfg, tmp_path / "run/final.py")
    again, rebuilt = planned(tmp_path / "run/final.py", data=None)
    assert not changed_keys(cfg, rebuilt)
    assert (again.origins["image_size"], again.overrides) == ("flag", plan.overrides)
    cfg.optim_wrapper.optimizer.lr = 0.5
    save_config(cfg, tmp_path / "run/edited.py")
    assert planned(tmp_path / "run/edited.py", resumed=plan, data=None)[0].lr == 0.5


def test_the_users_own_length_and_intervals_hold(planned, inheriting):
    _, cfg = planned(inheriting(MASK_RCNN, "train_cfg = dict(max_epochs=20, val_interval=5)"))
    assert (cfg.train_cfg.max_epochs, cfg.train_cfg.val_interval) == (20, 5)
    assert cfg.param_scheduler[-1].end == 80
    _, cfg = planned(inheriting(MASK_RCNN, "train_cfg = dict(val_interval=5)"), iters=100)
    assert cfg.train_cfg.val_interval == 20  # five epochs of four steps
    own = "param_scheduler = [dict(type='MultiStepLR', milestones=[30])]"
    _, cfg = planned(inheriting(MASK_RCNN, own))
    assert (cfg.param_scheduler[0].milestones, cfg.train_cfg.max_epochs) == ([30], 36)


def test_the_papers_recipe_stays(planned, caplog):
    (plan, cfg), paper = planned(MASK_RCNN, iters=48, recipe="paper"), load_config(MASK_RCNN)
    assert cfg.optim_wrapper == paper.optim_wrapper and cfg.model.train_cfg == paper.model.train_cfg
    assert cfg.train_dataloader.dataset.pipeline == paper.train_dataloader.dataset.pipeline
    assert cfg.model.rpn_head == paper.model.rpn_head and cfg.load_from is None
    assert "paper recipe" in str(plan) and "48 steps are too few" in caplog.text


def test_a_config_that_inherits_none_of_ours_keeps_its_recipe(planned, tmp_path):
    save_config(load_config(UPERNET), tmp_path / f"{UPERNET}.py")
    plan, _ = planned(tmp_path / f"{UPERNET}.py")
    assert (plan.lr, plan.image_size) == (6e-5, 512) and "its own recipe" in str(plan)


def test_one_setting_of_a_head_leaves_the_rest_of_the_recipe(planned):
    mine = {"model.roi_head.mask_head.loss_mask.loss_weight": 1.0}
    model = planned(MASK_RCNN, iters=8, cfg_options=mine)[1].model
    assert model.roi_head.mask_head.loss_mask.loss_weight == 1
    assert model.roi_head.bbox_head.loss_bbox.loss_weight == 2
    mine = {"model.train_cfg.rcnn.1.sampler.num": 512}
    model = planned("cascade_mask_rcnn_swin_t_coco", iters=8, cfg_options=mine)[1].model
    assert [stage.sampler.num for stage in model.train_cfg.rcnn] == [256, 512, 256]


def test_a_configs_pipeline_variables_take_effect(planned, inheriting):
    steps = "[*_base_.train_pipeline[:2], dict(type='Resize', scale=(99, 77)),"
    steps += "*_base_.train_pipeline[4:]]"
    _, cfg = planned(inheriting(MASK_RCNN, f"train_pipeline = {steps}"))
    assert cfg.train_dataloader.dataset.pipeline[2] == dict(type="Resize", scale=(99, 77))
    steps = "[*_base_.train_pipeline[:4], dict(type='Color'), _base_.train_pipeline[4]]"
    mine = planned(inheriting(MASK_RCNN, f"train_pipeline = {steps}"))[
        1
    ].train_dataloader.dataset.pipeline
    assert (
        mine.pop(4).type == "Color"
        and mine == planned(MASK_RCNN)[1].train_dataloader.dataset.pipeline
    )
    plan, cfg = planned(MASK_RCNN, cfg_options={"test_pipeline.1.scale": (300, 200)})
    assert cfg.val_dataloader.dataset.pipeline[1].scale == (300, 200) and plan.image_size == 200
    cfg = read_source(inheriting(MASK_RCNN, "data_root = 'elsewhere'")).cfg
    assert cfg.train_dataloader.dataset.data_root == "elsewhere"
    assert cfg.val_evaluator.ann_file.startswith("elsewhere")


def test_joined_datasets_are_not_discarded(planned, inheriting):
    joined = (
        "dict(_delete_=True, type='ConcatDataset', datasets=[_base_.train_dataloader.dataset] * 2)"
    )
    with pytest.raises(ConfigError, match="joins 2 datasets"):
        planned(inheriting(MASK_RCNN, f"train_dataloader = dict(dataset={joined})"))


def test_settings_of_a_mask_head_do_not_bring_it_back(planned, boxes, caplog):
    mine = {"model.roi_head.mask_head.num_convs": 2}
    _, cfg = planned(MASK_RCNN, data=boxes((64, 64), (20, 20), 2), cfg_options=mine)
    assert "mask_head" not in cfg.model.roi_head and "have no effect" in caplog.text


def test_no_weights_means_none_anywhere(planned, inheriting):
    mine = inheriting(UPERNET, "model = dict(pretrained='https://example.org/weights.pth')")
    assert "example.org" not in str(planned(mine, pretrained="none")[1].to_dict())
    assert planned(mine, pretrained="other.pth")[1].model.get("pretrained") is None


def test_longer_runs_return_towards_the_paper(planned):
    short, long = (planned(UPERNET, epochs=epochs)[1] for epochs in (10, 1000))
    assert (short.model.backbone.drop_path_rate, long.model.backbone.drop_path_rate) == (0, 0.3)
    assert (short.optim_wrapper.optimizer.lr, long.optim_wrapper.optimizer.lr) == (6e-4, 3e-4)
    steps = short.train_dataloader.dataset.pipeline, long.train_dataloader.dataset.pipeline
    assert steps[1][2].ratio_range == (0.5, 2.0) and len(steps[1]) > len(steps[0])


def test_a_classifier_starts_from_imagenet_in_small_batches(planned, tmp_path):
    data = write_class_folders(tmp_path / "data")
    _, cfg = planned("swin_t_imagenet", data=data, class_weights=True, pretrained="imagenet")
    assert cfg.model.backbone.pretrained is True and cfg.model.head.class_weight == [1, 1]
    assert cfg.train_dataloader.batch_size == 32 and not cfg.train_dataloader.get("drop_last")
    _, from_scratch = planned("swin_t_imagenet", data=data, pretrained="none")
    assert "pretrained" not in from_scratch.model.backbone
    assert "backbone_lr_mult" not in from_scratch.optim_wrapper.paramwise_cfg


def test_class_weights_favour_rare_classes(planned):
    head = planned(UPERNET, class_weights="auto")[1].model.decode_head
    background, *objects = head.loss_decode[0].class_weight
    assert background < 1 < min(objects)
    stages = planned("cascade_mask_rcnn_swin_t_coco", class_weights="auto")[1].model.roi_head
    assert [len(stage.loss_cls.class_weight) for stage in stages.bbox_head] == [4] * 3
    with pytest.raises(ConfigError, match="ATSS has none"):
        planned("atss_swin_t_coco", class_weights="auto")


def test_there_are_enough_validations_for_a_best_and_for_patience(planned):
    assert planned(UPERNET, iters=60)[1].train_cfg.val_interval == 20
    _, cfg = planned(UPERNET, iters=240, patience=3)
    assert cfg.train_cfg.val_interval == 20 and cfg.default_hooks.early_stopping.monitor == "mIoU"


@pytest.mark.parametrize("recipe", ["paper", "finetune"])
def test_a_model_that_reads_text_starts_from_the_published_one(planned, monkeypatch, recipe):
    monkeypatch.setattr("swin_dense.plan.planning._cannot_load", lambda cfg, source: None)
    name = "grounding_dino_swin_t_coco"
    assert planned(name, recipe=recipe)[1].load_from == f"published:{name}"
    assert planned(name, recipe=recipe, pretrained="imagenet")[1].load_from is None


@pytest.mark.parametrize(
    ("name", "label", "value"),
    [
        ("anchors", "anchors", Anchors(scales=(8,), ratios=(1,))),
        ("proposals", "proposals", 300),
        ("max_dets", "detections", 200),
    ],
)
def test_a_value_that_the_model_lacks_has_no_line(name, label, value):
    inherited = dict(task="detection", origins={name: "earlier run"})
    assert label not in Plan(**inherited).settings()
    assert label in Plan(**inherited, **{name: value}).settings()
