"""Flags against the real recipes. Learning rates come from mmengine's own schedulers."""

import copy
from functools import cache

import pytest
import torch
from mmengine.registry import PARAM_SCHEDULERS

from swin_dense.config import pipelines, schedule
from swin_dense.config.files import load_config
from swin_dense.config.model import set_max_dets, set_num_classes
from swin_dense.config.walk import nodes, type_name
from swin_dense.errors import ConfigError
from swin_dense.migrations.runs import upgrade_config

MASK_RCNN, UPERNET = "mask_rcnn_swin_t_coco", "upernet_swin_t_ade20k"
_loaded = cache(load_config)


def recipe(name):
    return copy.deepcopy(_loaded(name))


def fit(cfg, steps=None, epochs=None, per_epoch=50):
    schedule.fit_schedule(cfg, schedule.length_of(cfg, per_epoch, steps, epochs))


def rates(cfg, steps):
    """The learning rate of each step, as a share of the config's."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    schedulers = [
        PARAM_SCHEDULERS.build({**settings, "optimizer": optimizer})
        for settings in cfg.param_scheduler or []
    ]
    result = []
    for _ in range(steps):
        result.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    return result


def test_step_schedule_shrinks_to_fit():
    cfg = recipe(MASK_RCNN)
    fit(cfg, steps=120)
    lr = rates(cfg, 120)
    assert lr[0] == pytest.approx(0.001)
    assert lr[11:90] == pytest.approx([1] * 79)
    assert lr[90:] == pytest.approx([0.1] * 20 + [0.01] * 10)
    assert cfg.train_cfg == dict(type="IterBasedTrainLoop", max_iters=120, val_interval=120)
    assert cfg.default_hooks.checkpoint.interval == 30
    assert not cfg.default_hooks.checkpoint.by_epoch


def test_a_fitted_schedule_is_refitted_from_the_recipe():
    cfg, direct = recipe(MASK_RCNN), recipe(MASK_RCNN)
    fit(cfg, steps=3)
    fit(cfg, epochs=40, per_epoch=200)
    fit(direct, epochs=40, per_epoch=200)
    assert (cfg.param_scheduler, cfg.train_cfg) == (direct.param_scheduler, direct.train_cfg)


@pytest.mark.parametrize("recorded", [True, False], ids=["edited", "release 0.1"])
def test_a_fitted_schedule_without_its_recipe_is_stretched(recorded):
    cfg = recipe(MASK_RCNN)
    fit(cfg, epochs=2, per_epoch=50)
    cfg.trained_with, cfg.param_scheduler[1].milestones = {}, [50]
    if not recorded:
        cfg.pop("fitted_from")
        cfg.update(upgrade_config(cfg.to_dict()))
    assert schedule.fitted_steps(cfg) == 100
    fit(cfg, epochs=2, per_epoch=20)
    assert rates(cfg, 40)[19:21] == pytest.approx([1, 0.1])


def test_milestones_that_could_count_epochs_or_steps_are_refused():
    cfg = recipe(MASK_RCNN)
    length = schedule.length_of(cfg, 50, None, 12)
    schedule.refuse_ambiguous_units(cfg, length, {"param_scheduler.1.milestones": [400, 550]})
    with pytest.raises(ConfigError, match="For epochs, give 400,550"):
        schedule.refuse_ambiguous_units(cfg, length, {"param_scheduler.1.milestones": [8, 11]})


def test_a_run_that_ends_before_its_decay_is_warned_of(caplog):
    cfg = recipe(MASK_RCNN)
    schedule.warn_if_rate_never_decays(cfg, schedule.length_of(cfg, 50, None, 36))
    assert not caplog.text
    schedule.warn_if_rate_never_decays(cfg, schedule.length_of(cfg, 50, None, 12))
    assert "at epoch 27" in caplog.text


def test_long_run_keeps_the_recipes_warm_up():
    cfg = recipe(MASK_RCNN)
    fit(cfg, epochs=12, per_epoch=7330)
    warm_up, decay = cfg.param_scheduler
    assert warm_up.end == 500
    assert decay.milestones == [9 * 7330, 11 * 7330]
    assert cfg.train_cfg.val_interval == cfg.default_hooks.checkpoint.interval == 1


@pytest.mark.parametrize("name", [MASK_RCNN, UPERNET, "swin_t_imagenet"])
@pytest.mark.parametrize("steps", [1, 2, 3, 10, 19, 20, 21, 300])
def test_any_length_reaches_the_rate_and_then_decays(name, steps):
    cfg = recipe(name)
    fit(cfg, steps=steps)
    lr = rates(cfg, steps)
    assert 0.85 < max(lr) < 1.001
    assert steps < 10 or lr[-1] < 0.11


def test_epochs_turn_a_step_based_recipe_into_a_finite_one():
    cfg = recipe(UPERNET)
    fit(cfg, epochs=3, per_epoch=20)
    assert cfg.train_dataloader.sampler.type == "DefaultSampler"
    assert cfg.param_scheduler[-1].end == 60


def steps_named(pipeline, name):
    return [step for step in nodes(pipeline) if type_name(step) == name]


def test_every_scale_follows_the_image_size():
    cfg = recipe(MASK_RCNN)
    pipelines.set_image_size(cfg, 400)
    train = cfg.train_dataloader.dataset.pipeline
    assert cfg.test_dataloader.dataset.pipeline[1].scale == (666, 400)
    assert [s[1] for s in steps_named(train, "RandomChoiceResize")[0].scales][::10] == [240, 400]
    assert steps_named(train, "RandomCrop")[0].crop_size == (192, 300)
    assert [step.scale[1] for step in steps_named(cfg.tta_pipeline, "Resize")] == [300, 400, 500]

    cfg = recipe(UPERNET)
    pipelines.set_image_size(cfg, 256)
    resize, crop = cfg.train_dataloader.dataset.pipeline[2:4]
    assert (resize.scale, resize.ratio_range) == ((1024, 256), (0.5, 2.0))
    assert crop.crop_size == cfg.model.data_preprocessor.size == (256, 256)


def test_sizes_at_any_depth_follow_the_image_size(tmp_path):
    def upstreams(name):
        (tmp_path / "config.py").write_text(f"_base_ = {name!r}")
        return load_config(tmp_path / "config.py")

    cfg = upstreams("mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py")
    pipelines.set_image_size(cfg, 200)
    assert cfg.model.data_preprocessor.batch_augments[0].size == (256, 256)
    assert steps_named(cfg.train_dataloader, "RandomCrop")[0].crop_size == (256, 256)

    cfg = upstreams("mmseg::mask2former/mask2former_r50_8xb2-160k_ade20k-512x512.py")
    pipelines.set_image_size(cfg, 128)
    resize = steps_named(cfg.train_dataloader, "RandomChoiceResize")[0]
    assert (resize.scales[0], resize.max_size) == (64, 512)


@pytest.mark.parametrize("name", [MASK_RCNN, UPERNET])
def test_no_flip_reaches_training_and_tta(name):
    cfg = recipe(name)
    pipelines.forbid_flips(cfg)
    for pipeline in (cfg.train_dataloader.dataset.pipeline, cfg.tta_pipeline):
        assert [step.prob for step in steps_named(pipeline, "RandomFlip")] == [0]


def test_classes_reach_every_head_but_the_stuff_head():
    cfg = recipe("htc_swin_t_coco")
    set_num_classes(cfg.model, 2)
    heads = cfg.model.roi_head
    assert [head.num_classes for head in heads.bbox_head + heads.mask_head] == [2] * 6
    assert heads.semantic_head.num_classes == 183


@pytest.mark.parametrize("size", [33, 200, 320, 801])
def test_fixed_padding_holds_the_padded_batch_at_any_size(size):
    cfg = recipe("mask2former_swin_t_coco")
    pipelines.set_image_size(cfg, size)
    (crop,) = steps_named(cfg.train_dataloader, "RandomCrop")
    padded = cfg.model.data_preprocessor.batch_augments[0].size[0]
    assert padded % 32 == 0 and 0 <= padded - crop.crop_size[0] < 32


def test_max_dets_raises_proposals_model_and_metric():
    cfg = recipe(MASK_RCNN)
    set_max_dets(cfg, 1500)
    assert (cfg.model.test_cfg.rpn.max_per_img, cfg.model.test_cfg.rcnn.max_per_img) == (3000, 1500)
    assert cfg.val_evaluator.max_dets == 1500
    with pytest.raises(ConfigError, match="for detectors"):
        set_max_dets(recipe(UPERNET), 5)


def test_a_config_is_dumped_without_yapf(monkeypatch):
    monkeypatch.delattr("mmengine.config.config.FormatCode")
    cfg, dumped = recipe(MASK_RCNN), {}
    exec(cfg.pretty_text, dumped)
    assert dumped["model"] == cfg.model.to_dict()
