"""From a plan to the config that mmengine runs. Nothing here decides anything."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..config import addons, loaders, model, pipelines, schedule
from ..config.augmenting import add_augmentations, drop_augmentations
from ..config.files import override
from ..config.source import SourceConfig, copy_variables
from ..config.tiling import use_tiles
from ..config.walk import overlaps, steps_of, value_at
from ..data import Prepared
from ..errors import ConfigError
from ..messages import option
from ..openmmlab.fast_types import use_fast_types
from ..tasks import task_for
from .choices import SCHEDULE_KEYS, SETTINGS
from .plan import Plan

_BRANCHES = tuple(
    f"model.roi_head.{b}_{part}" for b in ("mask", "semantic") for part in ("head", "roi_extractor")
)
# The user's intervals, which count epochs or steps as the config's own loop does.
INTERVAL_KEYS = (
    "train_cfg.val_interval",
    "train_cfg.val_begin",
    "default_hooks.checkpoint.interval",
)
_STEP_INTERVALS = ("default_hooks.logger.interval",)


def build_config(source: SourceConfig, plan: Plan, data: Prepared | None, work_dir: Path) -> Config:
    """Return the final config of a training run. `source` is left as it is."""
    cfg = build_inputs(source, plan, data, work_dir)
    task, earlier = task_for(cfg), source.cfg.get("plan") or {}
    assert plan.length is not None

    def is_set(*keys: str) -> bool:
        return source.sets(*keys) or overlaps(plan.overrides, keys)

    fine_tunes = plan.recipe == "finetune" and earlier.get("recipe") != "finetune"
    if fine_tunes:
        task.recipe.apply(cfg, plan.length, is_set)
    drop_augmentations(cfg, {*earlier.get("augment", ())} - {*plan.augment})
    add_augmentations(cfg, {*plan.augment} - {*earlier.get("augment", ())})
    _set_training(cfg, plan)

    late = {key: value for key, value in plan.overrides.items() if key.startswith(SCHEDULE_KEYS)}
    asked = plan.origins["length"] in ("flag", "earlier run") or (
        fine_tunes and not is_set("param_scheduler")
    )
    if asked or schedule.fitted_steps(cfg) not in (None, plan.length.steps):
        schedule.refuse_ambiguous_units(cfg, plan.length, late)
        schedule.fit_schedule(cfg, plan.length, least_validations=plan.validations)
        override(cfg, _own_intervals(source, plan))
    override(cfg, late)
    task.choose_best_key(cfg)
    if data and "val" not in data.splits:  # there are only a model's unedited labels
        cfg.update(val_dataloader=None, val_cfg=None, val_evaluator=None)
    for variable in ("train_pipeline", "test_pipeline"):  # the loaders hold the ones that run
        cfg.pop(variable, None)
    cfg.update(plan=plan.to_dict(), resume=False)
    return cfg


def build_inputs(source: SourceConfig, plan: Plan, data: Prepared | None, work_dir: Path) -> Config:
    """The part of `build_config` that decides the model's shape, and what an epoch holds."""
    cfg = copy.deepcopy(source.cfg)
    cfg.work_dir = str(work_dir)
    task_for(cfg).use_our_metric(cfg)
    for phase, split in (("train", "train"), ("val", "val"), ("test", "val")):
        if data and cfg.get(f"{phase}_dataloader"):
            use_split(cfg, phase, data, split if split in data.splits else "train")
    if data and source.shipped and not data.is_paper_dataset:
        cfg.train_dataloader.pop("drop_last", None)  # there may be less than a batch
    if plan.tile is None and cfg.get("tile") and "tile" not in plan.overrides:
        raise ConfigError(f"{option('image_size')} has no effect on this config, which has `tile`.")
    fit_model(cfg, plan)
    return cfg


def use_split(cfg: Config, phase: str, data: Prepared, name: str) -> None:
    """Make the loader and the metrics of `phase` read a prepared split."""
    task, split = task_for(cfg), data.splits[name]
    loaders.use_split(cfg, phase, data, split)
    task.read_labels_as_prepared(steps_of(cfg))
    if phase != "train":
        cfg[f"{phase}_evaluator"] = task.evaluator_for(cfg, cfg[f"{phase}_evaluator"], data, split)


def fit_model(cfg: Config, plan: Plan) -> None:
    """Apply what training, testing and prediction share: the model's shape, and its inputs."""
    cfg.task = plan.task
    if plan.data:
        model.set_num_classes(cfg.model, len(plan.classes), plan.stuff_classes)
        model.fit_to_labels(cfg, plan.masks, plan.stuff_maps)
    if plan.data or plan.pixels.type != "uint8":
        model.set_pixels(cfg, plan.pixels)
    if plan.image_size and not plan.tile and _needs_edit(cfg, plan, "image_size"):
        pipelines.set_image_size(cfg, plan.image_size)
    if not plan.flip and _needs_edit(cfg, plan, "flip"):
        pipelines.forbid_flips(cfg)
    if plan.proposals and _needs_edit(cfg, plan, "proposals"):
        model.raise_proposals(cfg.model, plan.proposals)
    if plan.max_dets and _needs_edit(cfg, plan, "max_dets"):
        model.set_max_dets(cfg, plan.max_dets)
    generator = model.anchor_generator(cfg.model)
    if plan.anchors and generator and _needs_edit(cfg, plan, "anchors"):
        generator.update(scales=list(plan.anchors.scales), ratios=list(plan.anchors.ratios))
    override(cfg, _early_overrides(cfg, plan))
    copy_variables(cfg, {*plan.overrides})
    task_for(cfg).complete_config(cfg)
    use_fast_types(cfg.model)
    cfg.pop("tile", None)
    if plan.tile and not task_for(cfg).can_tile:
        raise ConfigError(f"{option('tile')} is for detectors and segmentors, not for {plan.task}.")
    if plan.tile:
        use_tiles(cfg, plan.tile)


def set_device(cfg: Config, plan: Plan) -> None:
    cfg.device = plan.device
    addons.set_precision(cfg, plan.precision)
    if plan.seed is not None:
        cfg.randomness = {**(cfg.get("randomness") or {}), "seed": plan.seed}
    for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
        loader = cfg.get(name)
        if loader and plan.origins.get("workers") == "device":
            loader.update(num_workers=plan.workers, pin_memory=plan.device.startswith("cuda"))
            loader.persistent_workers = bool(plan.workers)
        if loader and not loader.get("num_workers"):  # torch refuses these without workers
            loader.update(persistent_workers=False)
            loader.pop("prefetch_factor", None)


def _needs_edit(cfg: Config, plan: Plan, name: str) -> bool:
    origin = plan.origins.get(name)
    differs = getattr(plan, name) != SETTINGS[name].read(cfg)
    return origin == "flag" or (origin not in (None, "cfg_options") and differs)


def _early_overrides(cfg: Config, plan: Plan) -> dict[str, Any]:
    """The overrides that precede the schedule, but for those of a branch that has no labels."""
    removed = [key for key in _BRANCHES if plan.data and value_at(cfg, key) is None]
    return {
        key: value
        for key, value in plan.overrides.items()
        if not key.startswith((*SCHEDULE_KEYS, *(f"{r}." for r in removed)))
    }


def _set_training(cfg: Config, plan: Plan) -> None:
    if "optimizer" not in cfg.optim_wrapper:
        raise ConfigError("A config with several optimizers needs OpenMMLab's own tools/train.py.")
    cfg.update(class_names=list(plan.classes), load_from=plan.load_from, accumulate=plan.accumulate)
    if plan.load_from or _needs_edit(cfg, plan, "pretrained") or cfg.model.get("pretrained"):
        model.set_backbone_weights(cfg.model, None if plan.load_from else plan.pretrained)
    if plan.freeze and _needs_edit(cfg, plan, "freeze"):
        cfg.model.backbone.frozen_stages = plan.freeze
    cfg.train_dataloader.batch_size = plan.batch_size
    set_device(cfg, plan)
    if plan.lr:
        cfg.optim_wrapper.optimizer.lr = plan.lr
    if _needs_edit(cfg, plan, "backbone_share"):
        addons.set_backbone_share(cfg, plan.backbone_share)
    if plan.muon:
        addons.use_muon(cfg)
    if plan.auto_scale_lr:
        addons.scale_rate_with_batch(cfg)
    if plan.layer_decay and _needs_edit(cfg, plan, "layer_decay"):
        addons.decay_by_layer(cfg, plan.layer_decay)
    if plan.class_weights:
        model.set_class_weights(cfg, plan.class_weights)
    if plan.val_loss:
        addons.log_val_loss(cfg)
    if plan.ema:
        addons.use_ema(cfg)
    if plan.patience:
        addons.stop_early(cfg, plan.patience, task_for(cfg).main_score(cfg))
    if plan.log_to:
        addons.log_to(cfg, plan.log_to)


def _own_intervals(source: SourceConfig, plan: Plan) -> Mapping[str, int]:
    """The intervals that the user's config sets, in the units of the fitted loop."""
    assert plan.length is not None
    per_epoch, was_by_epoch = (
        plan.length.steps_per_epoch,
        bool(source.cfg.train_cfg.get("max_epochs")),
    )
    factor = per_epoch ** (was_by_epoch - plan.length.by_epoch)
    return {
        key: max(1, round(value * (1 if key in _STEP_INTERVALS else factor)))
        for key in (*INTERVAL_KEYS, *_STEP_INTERVALS)
        if key in source.own_keys and (value := value_at(source.cfg, key))
    }
