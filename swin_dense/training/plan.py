"""Which recipe a run follows and how long it is, and saying so at its start."""

import logging
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..checkpoints import PUBLISHED
from ..config import schedule
from ..config.addons import patience_of
from ..config.batch import describe_batch
from ..config.files import override
from ..config.loaders import training_images
from ..data import Prepared
from ..messages import option
from ..options import TrainOptions
from ..shipped import shipped_name
from ..tasks import TASKS
from ..tasks.recipes import default_steps

_log = logging.getLogger("swin_dense")

_RECIPE_KEYS = ("optim_wrapper", "param_scheduler", "train_cfg", "auto_scale_lr")
_STEPS_TO_LEARN = 100  # the least, with new heads
_VALIDATIONS_PER_PATIENCE = 4


def choose_recipe(
    cfg: Config, options: TrainOptions, data: Prepared | None, resumed: dict[str, Any] | None
) -> str:
    """`resumed` is what the run being resumed has recorded. "paper" leaves the config as it is."""
    if options.recipe:
        return options.recipe
    if not shipped_name(options.config):
        return "paper"
    if resumed is not None:
        return resumed.get("recipe", "paper")
    tuned = options.lr or options.auto_scale_lr or options.overrides(*_RECIPE_KEYS)
    return "paper" if data is None or tuned or is_full_dataset(cfg, data) else "finetune"


def is_full_dataset(cfg: Config, data: Prepared) -> bool:
    classes, images = TASKS[cfg.task].openmmlab.recipe.full_dataset
    return len(data.classes) == classes and data.splits["train"].images > 0.9 * images


def plan_run(cfg: Config, options: TrainOptions, finetune: bool, overrides: dict[str, Any]) -> None:
    """Derive the length and the schedule from the resolved config, then set `overrides` of them."""
    recipe, loader = TASKS[cfg.task].openmmlab.recipe, cfg.train_dataloader

    def is_set(*keys: str) -> bool:
        by_flag = options.lr and "optim_wrapper.optimizer.lr" in keys
        return bool(by_flag) or options.overrides(*keys)

    if finetune and not options.batch_size and not is_set("train_dataloader.batch_size"):
        loader.batch_size = min(loader.get("batch_size", 1), recipe.max_batch_size)
    images = training_images(cfg)
    per_epoch = schedule.steps_per_epoch(cfg, images)
    iters, epochs = (overrides.get(f"train_cfg.max_{unit}") for unit in ("iters", "epochs"))
    if not (iters or epochs):
        iters, epochs = options.iters, options.epochs
    if finetune and not (iters or epochs):
        iters = default_steps(images, per_epoch)
    length = schedule.length_of(cfg, per_epoch, iters, epochs)
    if finetune:
        recipe.apply(cfg, length, is_set)
    asked = finetune or options.iters or options.epochs
    if asked or schedule.fitted_steps(cfg) not in (None, length.steps):
        schedule.refuse_ambiguous_units(cfg, length, overrides)
        validations = _VALIDATIONS_PER_PATIENCE * (patience_of(cfg) or 0)
        schedule.fit_schedule(cfg, length, least_validations=validations)
    override(cfg, overrides)
    _announce(cfg, options, finetune, schedule.length_of(cfg, per_epoch, None, None))


def _announce(cfg: Config, options: TrainOptions, finetune: bool, length: schedule.Length) -> None:
    name = shipped_name(options.config)
    recipe = "finetune" if finetune else "paper" if name else "the config's own"
    lr = cfg.optim_wrapper.optimizer.get("lr", 0)
    factors = cfg.optim_wrapper.get("paramwise_cfg") or {}
    factor = factors.get("backbone_lr_mult") or (
        (factors.get("custom_keys") or {}).get("backbone", {}).get("lr_mult", 1)
    )
    _log.info(
        f"Recipe: {recipe}. {length.steps:,} steps ({length.epochs:.1f} epochs) at a learning rate "
        f"of {lr:.2g}, the backbone's {lr * factor:.2g}, from {_start_weights(cfg)}."
    )
    _log.info(describe_batch(cfg, compare=not finetune))
    schedule.warn_if_rate_never_decays(cfg, length)
    if cfg.get("load_from"):
        return
    if length.steps < _STEPS_TO_LEARN:
        _log.warning(
            f"{length.steps} steps are too few for new heads to learn. Expect scores near zero: "
            f"give {option('iters', 300)} or more."
        )
    if options.names_data and name in PUBLISHED and not options.resume:
        _log.info(
            f"{option('load_from', 'published')} would start from the whole published model, "
            "heads included."
        )


def _start_weights(cfg: Config) -> str:
    backbone = cfg.model.backbone
    if source := cfg.get("load_from"):
        return f"the whole model {Path(source).name}"
    source = backbone.get("pretrained") or (backbone.get("init_cfg") or {}).get("checkpoint")
    if not source:
        return "random weights"
    return f"the backbone {'trained on ImageNet' if source is True else source} and new heads"
