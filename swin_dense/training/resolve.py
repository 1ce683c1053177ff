"""A config, options and a dataset in; the one config that the runner runs out."""

import logging
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..checkpoints import Checkpoint, find_checkpoint, published_config, published_source
from ..config import addons, loaders, pipelines
from ..config.batch import scale_rate_with_batch, take_over_amp
from ..config.class_weights import balance_classes
from ..config.files import override
from ..config.model import ModelShape, fit_model, set_max_dets
from ..config.tiling import use_tiles
from ..config.walk import as_list, innermost_dataset, steps_of
from ..data import Prepared, PreparedSplit, Problem, prepare, small_objects_warning
from ..data.problems import WARNING
from ..errors import ConfigError, DataError
from ..messages import option
from ..options import EvaluateOptions, RunOptions, TrainOptions
from ..shipped import shipped_name
from ..tasks import TASKS, task_for
from .plan import choose_recipe, is_full_dataset, plan_run
from .processes import on_rank_zero
from .remembered import keeps_old_split, recall_data, remember, warn_of_another_model

_log = logging.getLogger("swin_dense")

_TRAINING_ONLY = [
    "train_dataloader",
    "train_cfg",
    "optim_wrapper",
    "param_scheduler",
    "val_dataloader",
    "val_cfg",
    "val_evaluator",
    "amp",
]
# What fitting the schedule writes. The user's values for these keys are set after it.
_SCHEDULE_KEYS = (
    "train_cfg",
    "param_scheduler",
    "default_hooks",
    "log_processor",
    "train_dataloader.sampler",
)


def resolve_for_training(
    cfg: Config, options: TrainOptions, resumed: dict[str, Any] | None
) -> None:
    """The data, then the flags, then `cfg_options`; the schedule follows from the result.

    `resumed` is what the run that is being resumed has recorded of itself.
    """
    _start(cfg, options, "train")
    legacy = keeps_old_split(resumed)
    if loaders.reads_prepared_files(cfg) and not options.names_data:
        # A final config. Its prepared files may have moved, or be out of date.
        options, legacy = recall_data(options, cfg), keeps_old_split(cfg.trained_with)
    data = _prepare(cfg, options, "train", legacy=legacy) if options.names_data else None
    if data:
        for phase, split in (("train", "train"), ("val", "val"), ("test", "val")):
            if cfg.get(f"{phase}_dataloader"):
                _use_split(cfg, phase, data, data.splits[split])
        fit_model(cfg, ModelShape.of_data(data))
        if shipped_name(options.config) and not is_full_dataset(cfg, data):
            cfg.train_dataloader.pop("drop_last", None)  # there may be less than a batch
    _apply_shared_options(cfg, options, "train")
    _apply_training_options(cfg, options, data)
    last = {k: v for k, v in options.cfg_options.items() if k.startswith(_SCHEDULE_KEYS)}
    override(cfg, {key: value for key, value in options.cfg_options.items() if key not in last})
    cfg.task = task_for(cfg).name
    loaders.require_own_files(cfg, ("train", "val"))
    take_over_amp(cfg)
    _apply_tiles(cfg, options)
    if data and not cfg.get("tile"):
        _warn_of_small_objects(cfg, data)

    recipe = choose_recipe(cfg, options, data, resumed)
    plan_run(cfg, options, recipe == "finetune", last)
    TASKS[cfg.task].openmmlab.choose_best_key(cfg)
    cfg.class_names = loaders.classes_of(cfg, "train")
    if not options.recipe:  # a final config keeps the recipe that made it
        recipe = cfg.get("trained_with", {}).get("recipe", recipe)
    remember(cfg, options, data, recipe=recipe, legacy=legacy)


def resolve_for_testing(cfg: Config, options: EvaluateOptions, checkpoint: Checkpoint) -> None:
    _start(cfg, options, "test")
    if checkpoint.task not in (None, cfg.task):
        raise ConfigError(
            f"{checkpoint.path} is a {checkpoint.task} model, but {options.config} is for "
            f"{cfg.task}. Give the config that it was trained with."
        )
    if options.split and not options.names_data:
        root = innermost_dataset(cfg.test_dataloader).get("data_root") or "data"
        options = replace(options, data=Path(root))
    if options.names_data:
        legacy = keeps_old_split((checkpoint.config or {}).get("trained_with"))
        choices = dict(classes=checkpoint.classes, splits=[options.split or "val"], legacy=legacy)
        data = _prepare(cfg, options, "test", **choices)
        shape = ModelShape(checkpoint.classes or data.classes)
        if checkpoint.config:
            shape = ModelShape.of_trained(checkpoint.config, shape.classes)
        _require_same_pixels(data, shape, options.data or options.images)
        fit_model(cfg, shape)
        _use_split(cfg, "test", data, next(iter(data.splits.values())))
    if options.out:
        dump = dict(type=TASKS[cfg.task].openmmlab.dump_metric, out_file_path=str(options.out))
        cfg.test_evaluator = [*as_list(cfg.test_evaluator), dump]
    cfg.update(dict.fromkeys(_TRAINING_ONLY), load_from=str(checkpoint.path), resume=False)
    _apply_shared_options(cfg, options, "test")
    override(cfg, options.cfg_options)
    warn_of_another_model(cfg, checkpoint)
    loaders.require_own_files(cfg, ("test",))
    cfg.class_names = loaders.classes_of(cfg, "test")
    if options.image_size:  # in place of the tiles that the model was trained on
        cfg.pop("tile", None)
    _apply_tiles(cfg, options)
    if options.tta:
        pipelines.use_tta(cfg)


def _start(cfg: Config, options: TrainOptions | EvaluateOptions, phase: str) -> None:
    task = task_for(cfg)
    if not cfg.get(f"{phase}_dataloader"):
        raise ConfigError(
            f"{options.config} has no `{phase}_dataloader`: it is not a whole config."
        )
    cfg.task, cfg.launcher = task.name, options.launcher
    task.use_our_metric(cfg)


def _prepare(cfg: Config, options: RunOptions, purpose: str, **choices: Any) -> Prepared:
    root = options.data
    stuff_head = (cfg.model.get("roi_head") or {}).get("semantic_head") or {}
    choices.update(images=options.images, labels=options.labels)
    choices.update(stuff_classes=stuff_head.get("num_classes"))
    source = zlib.crc32(repr((root and root.absolute(), choices)).encode(errors="replace"))
    folder = Path(cfg.work_dir, "prepared", f"{purpose}-{source:08x}")
    data = on_rank_zero(partial(prepare, root, cfg.task, folder, **choices))
    sizes = ", ".join(f"{split.images} {name}" for name, split in data.splits.items())
    where = root or options.images or options.labels
    _log.info(f"Data: {where} ({data.format}): {len(data.classes)} classes; {sizes} images")
    for problem in data.problems:
        if not _is_heeded(problem, options):
            _log.log(
                logging.WARNING if problem.severity == WARNING else logging.INFO, problem.message
            )
    return data


def _is_heeded(problem: Problem, options: RunOptions) -> bool:
    if problem.option == "tile":  # `_warn_of_small_objects` knows this config's size
        return True
    if problem.option == "max_dets" and options.tile:  # the limit then holds for each tile
        return True
    return bool(problem.option) and (getattr(options, str(problem.option)) or 0) >= problem.value


def _warn_of_small_objects(cfg: Config, data: Prepared) -> None:
    scale = pipelines.test_scale(cfg)
    if scale and (problem := small_objects_warning(data.sizes, cfg.task, scale)):
        _log.warning(problem.message)


def _use_split(cfg: Config, phase: str, data: Prepared, split: PreparedSplit) -> None:
    task = TASKS[cfg.task].openmmlab
    loaders.use_split(cfg, phase, data, split)
    task.read_labels_as_prepared(steps_of(cfg))
    if phase != "train":
        cfg[f"{phase}_evaluator"] = task.evaluator_for(cfg, cfg[f"{phase}_evaluator"], data, split)


def _require_same_pixels(data: Prepared, shape: ModelShape, root: object) -> None:
    if data.pixel_type != shape.pixel_type or (data.channels not in (1, shape.channels)):
        raise DataError(
            f"The images in {root} have {data.channels} channel(s) of {data.pixel_type}, but the "
            f"model was trained on {shape.channels} of {shape.pixel_type}. "
            "Test it on images of that kind."
        )


def _apply_shared_options(cfg: Config, options: RunOptions, phase: str) -> None:
    if options.batch_size:
        cfg[f"{phase}_dataloader"].batch_size = options.batch_size
    if options.image_size:
        pipelines.set_image_size(cfg, options.image_size)
    if options.no_flip:
        pipelines.forbid_flips(cfg)
    if options.max_dets:
        set_max_dets(cfg, options.max_dets)
    if options.seed is not None:
        cfg.randomness = {**(cfg.get("randomness") or {}), "seed": options.seed}
    if options.device:
        cfg.device = options.device
    if options.amp:
        cfg.amp = options.amp


def _apply_tiles(cfg: Config, options: RunOptions) -> None:
    if not (tile := options.tile or cfg.get("tile")):
        return
    if not TASKS[cfg.task].can_tile:
        raise ConfigError(f"{option('tile')} is for detectors and segmentors, not for {cfg.task}.")
    if options.image_size:
        raise ConfigError(f"{option('image_size')} has no effect on this config, which has `tile`.")
    use_tiles(cfg, tile)


def _apply_training_options(cfg: Config, options: TrainOptions, data: Prepared | None) -> None:
    if options.pretrained:
        cfg.model.backbone.pop("pretrained", None)
        cfg.model.backbone["init_cfg"] = (
            None
            if options.pretrained.lower() == "none"
            else dict(type="Pretrained", checkpoint=options.pretrained)
        )
    if options.load_from == "published":
        cfg.load_from = published_source(options.config)
    elif options.load_from:
        remote = "://" in options.load_from or published_config(options.load_from)
        cfg.load_from = options.load_from if remote else str(find_checkpoint(options.load_from))
    if options.lr:
        cfg.optim_wrapper.optimizer.lr = options.lr
    if options.accumulate:
        cfg.accumulate = options.accumulate
    if options.auto_scale_lr:
        scale_rate_with_batch(cfg)
    hooks = as_list(cfg.get("custom_hooks"))
    if options.val_loss and dict(type="ValLossHook") not in hooks:
        cfg.custom_hooks = [*hooks, dict(type="ValLossHook")]
    if options.ema:
        addons.use_ema(cfg)
    if options.patience:
        if not (key := TASKS[cfg.task].openmmlab.main_score(cfg)):
            raise ConfigError(
                f"{option('patience')} cannot tell which of this config's scores to watch. "
                "Add mmengine's EarlyStoppingHook to its `custom_hooks`."
            )
        addons.stop_early(cfg, options.patience, key)
    if options.layer_decay:
        addons.decay_by_layer(cfg, options.layer_decay)
    if loggers := [*(options.log_to or ()), *(["tensorboard"] if options.tensorboard else ())]:
        addons.log_to(cfg, loggers)
    if options.class_weights:
        if data is None:
            raise ConfigError(f"{option('class_weights')} counts classes in {option('data')}.")
        weights = balance_classes(cfg, data.class_counts)
        _log.info(f"Class weights: {min(weights):.2f} to {max(weights):.2f} for the rarest.")
