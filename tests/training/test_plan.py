"""Which recipe a run gets, on the real shipped configs. No model is built."""

import copy
import logging
from functools import cache

import pytest

from swin_dense.config.files import load_config, save_config
from swin_dense.config.walk import nodes, type_name
from swin_dense.errors import ConfigError
from swin_dense.options import TrainOptions
from swin_dense.tasks.recipes import default_steps
from swin_dense.training.resolve import resolve_for_training
from tests.support.tiny import write_class_folders

MASK_RCNN, UPERNET = "mask_rcnn_swin_t_coco", "upernet_swin_t_ade20k"
_loaded = cache(load_config)


@pytest.fixture
def resolved(shapes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "swin_dense")

    def resolve(name, resumed=None, data=shapes, **keywords):
        cfg = copy.deepcopy(_loaded(name))
        cfg.work_dir = str(tmp_path / "run")
        resolve_for_training(cfg, TrainOptions(config=name, data=data, **keywords), resumed)
        return cfg

    return resolve


def test_a_shipped_config_on_other_data_is_fine_tuned(resolved, caplog):
    cfg = resolved(MASK_RCNN, image_size=320)
    assert cfg.train_cfg.max_iters == 340 and cfg.param_scheduler[-1].end == 340
    assert "Recipe: finetune. 340 steps (85.0 epochs)" in caplog.text
    assert "microsoft/swin-tiny" in caplog.text and "load_from='published'" in caplog.text
    assert "too few" not in caplog.text
    (resize,) = (n for n in nodes(cfg.train_dataloader) if "Resize" in type_name(n))
    assert resize["scale"] == cfg.val_dataloader.dataset.pipeline[1].scale == (533, 320)


@pytest.mark.parametrize(
    "keywords",
    [
        dict(lr=1e-4),
        dict(recipe="paper"),
        dict(cfg_options={"optim_wrapper.optimizer.weight_decay": 0.05}),
        dict(cfg_options={"train_cfg.val_interval": 4}),
        dict(resumed={}),  # a work folder of release 0.1
    ],
)
def test_the_papers_recipe_stays(resolved, keywords, caplog):
    cfg, paper = resolved(MASK_RCNN, iters=48, **keywords), _loaded(MASK_RCNN)
    assert cfg.optim_wrapper == paper.optim_wrapper and cfg.model.train_cfg == paper.model.train_cfg
    assert cfg.train_dataloader.dataset.pipeline == paper.train_dataloader.dataset.pipeline
    assert "Recipe: paper" in caplog.text and "48 steps are too few" in caplog.text


def test_a_users_own_config_keeps_its_recipe(resolved, tmp_path):
    save_config(_loaded(UPERNET), tmp_path / f"{UPERNET}.py")
    assert resolved(str(tmp_path / f"{UPERNET}.py")).optim_wrapper.optimizer.lr == 6e-5


def test_the_recipe_leaves_what_the_user_has_set(resolved):
    mine = {"model.backbone.drop_path_rate": 0.25, "model.decode_head.loss_decode.loss_weight": 3}
    cfg = resolved(UPERNET, recipe="finetune", iters=8, lr=1e-5, cfg_options=mine)
    assert (cfg.model.backbone.drop_path_rate, cfg.optim_wrapper.optimizer.lr) == (0.25, 1e-5)
    assert cfg.model.decode_head.loss_decode.loss_weight == 3
    assert cfg.optim_wrapper.clip_grad.max_norm == 5


def test_one_setting_of_a_head_leaves_the_rest_of_the_recipe(resolved):
    mine = {"model.roi_head.mask_head.loss_mask.loss_weight": 1.0}
    model = resolved(MASK_RCNN, iters=8, cfg_options=mine).model
    assert model.roi_head.mask_head.loss_mask.loss_weight == 1
    assert model.roi_head.bbox_head.loss_bbox.loss_weight == 2
    mine = {"model.train_cfg.rcnn.1.sampler.num": 512}
    model = resolved("cascade_mask_rcnn_swin_t_coco", iters=8, cfg_options=mine).model
    assert [stage.sampler.num for stage in model.train_cfg.rcnn] == [256, 512, 256]


def test_longer_runs_return_towards_the_paper(resolved):
    short, long = (resolved(UPERNET, epochs=epochs) for epochs in (10, 1000))
    assert (short.model.backbone.drop_path_rate, long.model.backbone.drop_path_rate) == (0, 0.3)
    assert (short.optim_wrapper.optimizer.lr, long.optim_wrapper.optimizer.lr) == (6e-4, 3e-4)
    assert long.train_dataloader.dataset.pipeline[2].ratio_range == (0.5, 2.0)
    assert len(long.train_dataloader.dataset.pipeline) > len(
        short.train_dataloader.dataset.pipeline
    )


def test_a_classifier_starts_from_imagenet_in_small_batches(resolved, tmp_path):
    data = write_class_folders(tmp_path / "data")
    cfg = resolved("swin_t_imagenet", data=data, class_weights=True)
    assert cfg.model.backbone.pretrained is True and cfg.model.head.class_weight == [1, 1]
    assert cfg.train_dataloader.batch_size == 32 and not cfg.train_dataloader.get("drop_last")
    from_scratch = resolved("swin_t_imagenet", data=data, pretrained="none")
    assert "pretrained" not in from_scratch.model.backbone
    assert "backbone_lr_mult" not in from_scratch.optim_wrapper.paramwise_cfg


@pytest.mark.parametrize(("images", "steps"), [(4, 300), (100, 1200), (400, 2400), (10**4, 60_000)])
def test_the_default_length_follows_the_dataset(images, steps):
    assert default_steps(images, images // 2) == steps


def test_class_weights_favour_rare_classes(resolved):
    head = resolved(UPERNET, class_weights="auto").model.decode_head
    background, *objects = head.loss_decode[0].class_weight
    assert background < 1 < min(objects)
    stages = resolved("cascade_mask_rcnn_swin_t_coco", class_weights="auto").model.roi_head
    assert [len(stage.loss_cls.class_weight) for stage in stages.bbox_head] == [4] * 3
    with pytest.raises(ConfigError, match="ATSS has none"):
        resolved("atss_swin_t_coco", class_weights="auto")


def test_patience_gets_enough_validations(resolved):
    cfg = resolved(UPERNET, iters=240, patience=3)
    assert cfg.train_cfg.val_interval == 20 and cfg.default_hooks.early_stopping.monitor == "mIoU"


def test_objects_that_resizing_makes_too_small_are_warned_of(resolved, caplog):
    resolved(MASK_RCNN, image_size=64)
    resolved(MASK_RCNN, tile=32)
    assert "Resizing shrinks" not in caplog.text
    resolved(MASK_RCNN, image_size=16)
    assert "Resizing shrinks" in caplog.text and "tile=" in caplog.text
